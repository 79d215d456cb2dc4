"""An answer's text, piece by piece."""

from collections.abc import Iterator

from mcsd_jax.decode.result import Origin
from mcsd_jax.pipeline.answer import Answer
from mcsd_jax.pipeline.job import Job, Progress
from mcsd_jax.text.terminal import coloured, printable


class Stream:
    """Yields strings that join to the answer's text."""

    def __init__(self, job: Job, index: int = 0) -> None:
        self._rounds = job.run_by_rounds([index])
        self._progress: Progress | None = None

    @property
    def answer(self) -> Answer | None:
        """The whole answer once the stream ends. If it is left or interrupted, what there was by then."""
        return None if self._progress is None else self._progress.answer()

    def __iter__(self) -> "Stream":
        return self

    def __next__(self) -> str:
        while not (text := "".join(piece for piece, _ in self._ready())):
            self._progress = next(self._rounds)
        return text

    def with_origins(self) -> Iterator[tuple[str, Origin]]:
        """The same text a token at a time, with where each came from. A split character goes with its last token."""
        yield from self._ready()
        for progress in self._rounds:
            self._progress = progress
            yield from self._ready()

    def show(self, *, colour: bool = True) -> None:
        """Print the text as it comes: first candidates in green, and later ones in magenta."""
        with_colours = (coloured(piece, origin.name) for piece, origin in self.with_origins())
        for piece in with_colours if colour else map(printable, self):
            print(piece, end="", flush=True)
        print(flush=True)

    def _ready(self) -> Iterator[tuple[str, Origin]]:
        if self._progress is not None:
            yield from ((piece, self._progress.origins[token]) for piece, token in self._progress.transcript.take())
