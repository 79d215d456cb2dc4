"""The target's answers, kept on disk batch by batch.

Each answer is stored with the target's last hidden states. They are far smaller than its distributions, which
the output layer alone recovers, so training never runs the target's body again.
"""

import dataclasses
import enum
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from mcsd_jax.core.sampling import Prefix
from mcsd_jax.lab.corpus.texts import Text
from mcsd_jax.models.protocol import Model
from mcsd_jax.models.scoring import text_prefixes
from mcsd_jax.system.errors import InputError


class Split(enum.Enum):
    """Whole prompts are set aside, since the tokens of one answer are alike."""

    TRAINING = enum.auto()
    HELD_OUT = enum.auto()
    CALIBRATION = enum.auto()

    @classmethod
    def of(cls, index: int) -> "Split":
        return {1: cls.HELD_OUT, 2: cls.CALIBRATION}.get(index % 8, cls.TRAINING)


class Answers(NamedTuple):
    """A batch of answered prompts.

    Attributes:
        sequences: prompt and answer, then -1.
        starts, lengths: where each answer starts, and how long it is.
        hidden: the target's state from which each token of the answer was drawn.
        indices: each prompt's place in the input.
    """

    sequences: Int[Array, "batch width"]
    starts: Int[Array, "batch"]
    lengths: Int[Array, "batch"]
    hidden: Float[Array, "batch new hidden"]
    indices: Int[Array, "batch"]

    @property
    def mask(self) -> Bool[Array, "batch new"]:
        return jnp.arange(self.hidden.shape[1]) < self.lengths[:, None]

    def row(self, index: int) -> "Answers":
        return jax.tree.map(lambda array: array[index : index + 1], self)

    def logits(self, target: Model) -> Float[Array, "batch new vocab"]:
        return target.logits(self.hidden.astype(jnp.float32)).astype(jnp.float32)

    def prefixes(self) -> Prefix:
        """The text before each token of the answers."""
        return text_prefixes(self.sequences, self._positions, self.starts)

    def before_each_token(self, states: Float[Array, "batch width hidden"]) -> Float[Array, "batch new hidden"]:
        """From a model's states over `sequences`, those that predict the answers' tokens."""
        return jnp.take_along_axis(states, self._positions[..., None] - 1, axis=1, mode="clip")

    @property
    def _positions(self) -> Int[Array, "batch new"]:
        return self.starts[:, None] + jnp.arange(self.hidden.shape[1])


def join(rows: Sequence[Answers], least_width: int = 1) -> Answers:
    """One batch, at the least of a few widths that holds them all."""
    width = -(-max(least_width, *(int((row.starts + row.lengths).max()) for row in rows)) // 128) * 128

    def fitted(row: Answers) -> Answers:
        missing = max(width - row.sequences.shape[1], 0)
        return row._replace(sequences=np.pad(row.sequences[:, :width], ((0, 0), (0, missing)), constant_values=-1))  # type: ignore[arg-type]

    return jax.tree.map(lambda *arrays: np.concatenate(arrays), *map(fitted, rows))


def as_float16(states: Array) -> Array:
    limit = float(jnp.finfo(jnp.float16).max)
    return states.clip(-limit, limit).astype(jnp.float16)


@dataclasses.dataclass(frozen=True)
class AnswerFolder:
    """The batches in a folder, which are read one at a time."""

    path: Path
    batches: int

    def __len__(self) -> int:
        return self.batches

    def __getitem__(self, batch: int) -> Answers:
        return Answers(*self._read(batch, *Answers._fields))

    def places(self, *splits: Split) -> list[tuple[int, int]]:
        """The batch and row of each answer in these splits, in the order of the prompts."""
        found = [(int(i), b, row) for b in range(self.batches) for row, i in enumerate(*self._read(b, "indices"))]
        return [(batch, row) for index, batch, row in sorted(found) if Split.of(index) in splits]

    def longest(self) -> int:
        """The most tokens of a prompt and its answer."""
        return max(int(np.add(*self._read(batch, "starts", "lengths")).max()) for batch in range(self.batches))

    def row(self, batch: int, row: int) -> Answers:
        return self[batch].row(row)

    def texts(self, batch: int) -> list[tuple[int, Text]]:
        """Each prompt's index, and its tokens with its answer's."""
        rows = zip(*self._read(batch, "indices", "sequences", "starts", "lengths"), strict=True)
        return [(int(index), Text(tokens[: start + length], int(start))) for index, tokens, start, length in rows]

    def file(self, batch: int) -> Path:
        return self.path / f"{batch:06}.npz"

    def _read(self, batch: int, *names: str) -> list[Any]:
        try:
            with self.file(batch).open("rb") as file, np.load(file) as arrays:
                return [arrays[name] for name in names]
        except (zipfile.BadZipFile, EOFError, KeyError, ValueError):
            raise InputError(f"{self.file(batch)} is damaged; delete it, and it is made again") from None
