"""Descriptions of what a layer has to remember. Layers with equal descriptions share a group of the cache."""

import dataclasses
import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array

from mcsd_jax.core.sharding import Placement
from mcsd_jax.kernels.platforms import aligned
from mcsd_jax.models.cache.full import Cache, KeyValues
from mcsd_jax.models.cache.recurrent import Recurrent, Updates
from mcsd_jax.models.cache.window import Window


@dataclasses.dataclass(frozen=True)
class KeyMemory:
    """A layer remembers the keys and values of every token, or of the latest `window` tokens and one more.

    Attributes:
        value_dim: the size of a value, if it is not `dim`.
    """

    kv_heads: int
    dim: int
    window: int | None = None
    value_dim: int | None = None

    def heads(self, placement: Placement) -> int:
        """Returns the heads that are cached. They are repeated until each device holds those that its queries read."""
        return math.lcm(self.kv_heads, placement.model_ways if "heads" in placement.split else 1)

    def empty(
        self, layers: int, batch: int, capacity: int, dtype: DTypeLike, placement: Placement
    ) -> Cache:
        most = None if self.window is None else aligned(self.window + 1)
        sizes = {
            "heads": self.heads(placement),
            "capacity": min(capacity, most or capacity),
            "head_dim": self.dim,
        }
        cache = Cache.empty(
            layers=layers, batch=batch, **sizes, value_dim=self.value_dim, dtype=dtype
        )
        cache = dataclasses.replace(
            cache, layers=placement.constrain(cache.layers, "batch", "heads")
        )
        return cache if most is None else Window(**vars(cache), most=most)

    def stack(self, layers: Sequence[Sequence[Array]], dtype: DTypeLike) -> KeyValues:
        return _stacked(layers, dtype)


# Outside `jit`, this makes one program of all layers.
@functools.partial(jax.jit, static_argnums=1, inline=True)
def _stacked(layers: Sequence[Sequence[Array]], dtype: DTypeLike) -> KeyValues:
    return KeyValues.stack([[array.astype(dtype) for array in layer] for layer in layers])


@dataclasses.dataclass(frozen=True)
class StateMemory:
    """A delta-net layer remembers a state for each key head, and the latest inputs of a convolution of `taps`."""

    heads: int
    group: int
    key_dim: int
    value_dim: int
    taps: int

    def empty(
        self, layers: int, batch: int, capacity: int, dtype: DTypeLike, placement: Placement
    ) -> Recurrent:
        values = self.group * self.value_dim
        shapes = (self.key_dim, values), (self.taps - 1, 2 * self.key_dim + values)
        arrays = [jnp.zeros((layers, batch, self.heads, *shape), jnp.float32) for shape in shapes]
        states, history = placement.constrain(arrays, None, "batch", "delta_heads")
        return Recurrent(states, history, jnp.zeros(batch, jnp.int32), None, self.group)

    def stack(self, layers: Sequence[Sequence[Array]], dtype: DTypeLike) -> Updates:
        return Updates.stack(layers)


Memory = KeyMemory | StateMemory
