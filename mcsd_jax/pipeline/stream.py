"""An answer's text, piece by piece."""

from collections.abc import Iterator, Sequence

from mcsd_jax.decode.result import Origin
from mcsd_jax.pipeline.answer import Answer
from mcsd_jax.pipeline.job import Job
from mcsd_jax.terminal import coloured, printable


class Stream:
    """Yields strings that join to the answer's text.

    Attributes:
        answer: the whole answer once the stream ends. If it is left or interrupted, what there was by then.
    """

    def __init__(self, job: Job, index: int = 0) -> None:
        self.answer: Answer | None = None
        self._job, self._index, self._shown = job, index, 0
        self._texts = self._run()

    def __iter__(self) -> "Stream":
        return self

    def __next__(self) -> str:
        return next(piece for text in self._texts if (piece := self._unshown(text)))

    def with_origins(self) -> Iterator[tuple[str, Origin]]:
        """The same text a token at a time, with where each came from. A split character goes with its last token."""
        done = 0
        for text in self._texts:
            assert self.answer is not None
            tokens, origins = self.answer.tokens, self.answer.origins
            for count in range(done + 1, len(tokens) + 1):
                reached = len(self._job.text(self._index, tokens[:count]).rstrip("\ufffd"))
                if piece := self._unshown(text[:reached]):
                    yield piece, origins[count - 1]
                if reached <= len(text):  # or else some of it is held back, and it comes again
                    done = count
            if piece := self._unshown(text):
                yield piece, origins[-1]

    def show(self, *, colour: bool = True) -> None:
        """Print the text as it comes: first candidates in green, and later ones in magenta."""
        with_colours = (coloured(piece, origin.name) for piece, origin in self.with_origins())
        for piece in with_colours if colour else map(printable, self):
            print(piece, end="", flush=True)
        print(flush=True)

    def _run(self) -> Iterator[str]:
        """After each round, all the text that may be shown."""
        for [answer] in self._job.run_by_rounds([self._index]):
            self.answer = answer
            yield settled(answer.text, self._job.stop)
        if self.answer is not None:
            yield self.answer.text

    def _unshown(self, text: str) -> str:
        piece = text[self._shown :]
        self._shown += len(piece)
        return piece


def settled(text: str, stop: Sequence[str]) -> str:
    """`text` without an end that the next token may change: half a character, or the start of a stop string."""
    text = text.rstrip("\ufffd")
    held = max((size for each in stop for size in range(1, len(each)) if text.endswith(each[:size])), default=0)
    return text[: len(text) - held]
