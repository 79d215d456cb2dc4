"""What a mixer says that it has to remember. Layers that say the same share a group."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from mcsd_jax.core.sharding import Placement
from mcsd_jax.kernels.platforms import aligned
from mcsd_jax.models.cache.full import Cache, KeyValues
from mcsd_jax.models.cache.recurrent import Recurrent, Updates
from mcsd_jax.models.cache.window import Window


@dataclasses.dataclass(frozen=True)
class KeyMemory:
    """Keys and values: of every token, or of the latest `window` and the one before."""

    kv_heads: int
    dim: int
    window: int | None = None

    def heads(self, placement: Placement) -> int:
        """As cached: repeated just enough that each device holds those that its queries read."""
        return math.lcm(self.kv_heads, placement.model_ways if "heads" in placement.split else 1)

    def empty(self, layers: int, batch: int, capacity: int, dtype: Any, placement: Placement) -> Cache:
        most = None if self.window is None else aligned(self.window + 1)
        sizes = {"heads": self.heads(placement), "capacity": min(capacity, most or capacity), "head_dim": self.dim}
        cache = Cache.empty(layers=layers, batch=batch, **sizes, dtype=dtype)
        cache = dataclasses.replace(cache, entries=placement.constrain(cache.entries, None, "batch", "heads"))
        return cache if most is None else Window(**vars(cache), most=most)

    def stack(self, layers: Sequence[Sequence[Array]], dtype: Any) -> KeyValues:
        return _stacked(layers, dtype)


@functools.partial(jax.jit, static_argnums=1, inline=True)  # one program, where a model runs outside `jit`
def _stacked(layers: Sequence[Sequence[Array]], dtype: Any) -> KeyValues:
    return KeyValues.stack([[array.astype(dtype) for array in layer] for layer in layers])


@dataclasses.dataclass(frozen=True)
class StateMemory:
    """A delta-net's state, by key head, and the inputs of a convolution with this many `taps`."""

    heads: int
    group: int
    key_dim: int
    value_dim: int
    taps: int

    def empty(self, layers: int, batch: int, capacity: int, dtype: Any, placement: Placement) -> Recurrent:
        values = self.group * self.value_dim
        shapes = (self.key_dim, values), (self.taps - 1, 2 * self.key_dim + values)
        arrays = [jnp.zeros((layers, batch, self.heads, *shape), jnp.float32) for shape in shapes]
        states, history = placement.constrain(arrays, None, "batch", "delta_heads")
        return Recurrent(states, history, jnp.zeros(batch, jnp.int32), None, self.group)

    def stack(self, layers: Sequence[Sequence[Array]], dtype: Any) -> Updates:
        return Updates.stack(layers)


Memory = KeyMemory | StateMemory
