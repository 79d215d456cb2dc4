"""The KV cache of sliding-window layers, which keeps only the latest tokens."""

import dataclasses

import jax
import numpy as np
from jaxtyping import Array, Int

from mcsd_jax.kernels import kv_cache
from mcsd_jax.models.cache.full import Cache


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Window(Cache):
    """A ring buffer, with position `i` at index `i % capacity`.

    It needs no spare room for a draft tree, since only the accepted tokens are written.

    Attributes:
        max_capacity: the size at which the ring stops growing. Below that size, no row is long enough to wrap around.
    """

    max_capacity: int = dataclasses.field(metadata={"static": True})

    rewinds = False
    wraps = True

    def rewound(self, length: Int[Array, ""]) -> "Window":
        return self

    def bytes_per_row(self, tokens: int) -> int:
        return super().bytes_per_row(min(tokens, self.max_capacity))

    def _written(
        self, stored: kv_cache.Stored, new: kv_cache.Stacked, layer: int, counts: Array
    ) -> kv_cache.Stored:
        return kv_cache.write_around(stored, new, np.int32(layer), self.lengths, counts)
