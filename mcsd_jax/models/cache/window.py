"""The group for sliding layers, which keeps only the latest tokens."""

import dataclasses

import jax
import numpy as np
from jaxtyping import Array, Int

from mcsd_jax.kernels import slots
from mcsd_jax.models.cache.full import Cache


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Window(Cache):
    """A ring, with position `i` at index `i % capacity`. A tree needs no room in it, since only its path is written.

    Attributes:
        most: the capacity at which it stops growing. A smaller ring holds only rows that are too short to wrap.
    """

    most: int = dataclasses.field(metadata={"static": True})

    rewinds = False
    wraps = True

    def rewound(self, length: Int[Array, ""]) -> "Window":
        return self

    def bytes_per_row(self, tokens: int) -> int:
        return super().bytes_per_row(min(tokens, self.most))

    def _written(
        self, stored: slots.Stored, new: slots.Stacked, layer: int, counts: Array
    ) -> slots.Stored:
        return slots.write_around(stored, new, np.int32(layer), self.lengths, counts)
