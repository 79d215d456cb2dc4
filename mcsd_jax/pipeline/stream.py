"""An answer's text, piece by piece."""

from collections.abc import Iterator, Sequence

from mcsd_jax.pipeline.answer import Answer
from mcsd_jax.pipeline.job import Job


class Stream:
    """Yields strings that join to the answer's text.

    Attributes:
        answer: the whole answer once the stream ends. If it is left or interrupted, what there was by then.
    """

    def __init__(self, job: Job, index: int = 0) -> None:
        self.answer: Answer | None = None
        self._pieces = self._run(job, index)

    def __iter__(self) -> "Stream":
        return self

    def __next__(self) -> str:
        return next(self._pieces)

    def _run(self, job: Job, index: int) -> Iterator[str]:
        shown = 0
        for [self.answer] in job.run_by_rounds([index]):
            if piece := settled(self.answer.text, job.stop)[shown:]:
                shown += len(piece)
                yield piece
        if self.answer is not None and (rest := self.answer.text[shown:]):
            yield rest


def settled(text: str, stop: Sequence[str]) -> str:
    """`text` without an end that the next token may change: half a character, or the start of a stop string."""
    text = text.rstrip("\ufffd")
    held = max((size for each in stop for size in range(1, len(each)) if text.endswith(each[:size])), default=0)
    return text[: len(text) - held]
