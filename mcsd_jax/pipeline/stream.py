"""An answer's text, piece by piece."""

import collections
from collections.abc import Iterator

from mcsd_jax.decode.result import Origin
from mcsd_jax.engine.answer import Answer
from mcsd_jax.pipeline.job import Job
from mcsd_jax.text.terminal import coloured, printable


class Stream:
    """Yields strings that join to the text of one of a job's answers."""

    def __init__(self, job: Job, index: int = 0) -> None:
        self._engine = job.engine(1)
        self._id = self._engine.add_task(job.task(index))
        self._pieces: collections.deque[tuple[str, Origin]] = collections.deque()
        self._answer: Answer | None = None

    @property
    def answer(self) -> Answer:
        """The complete `Answer` once the stream ends, or the answer so far if it was abandoned or interrupted."""
        return self._answer or self._engine.answer_so_far(self._id)

    def __iter__(self) -> "Stream":
        return self

    def __next__(self) -> str:
        if not self._wait_for_text():
            raise StopIteration
        return "".join(self._pieces.popleft()[0] for _ in range(len(self._pieces)))

    def with_origins(self) -> Iterator[tuple[str, Origin]]:
        """Yields the text a token at a time, each with its `Origin`: an accepted draft, or the target's own token.

        A character that is split between tokens comes with the last of them.
        """
        while self._wait_for_text():
            yield self._pieces.popleft()

    def show(self, *, colour: bool = True) -> None:
        """Prints the text as it comes, with accepted drafts in colour.

        A drafter's first candidate for a position is green, and a later candidate is magenta.
        """
        with_colours = (coloured(piece, origin.name) for piece, origin in self.with_origins())
        for piece in with_colours if colour else map(printable, self):
            print(piece, end="", flush=True)
        print(flush=True)

    def _wait_for_text(self) -> bool:
        """Decodes until there is new text. Returns false if the answer ends first."""
        while not self._pieces and self._engine.busy:
            for update in self._engine.step():
                self._pieces += update.pieces
                self._answer = update.answer
        return bool(self._pieces)
