"""Descriptions of what a layer caches. Layers with equal descriptions are cached together, in one `Group`."""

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
    """Describes an attention layer's KV cache. With a `window`, it needs room for only the latest `window + 1` tokens.

    Attributes:
        value_dim: the size of a value, if it is not `dim`.
    """

    kv_heads: int
    dim: int
    window: int | None = None
    value_dim: int | None = None

    def heads(self, placement: Placement) -> int:
        """Returns the number of KV heads in the cache. Heads are repeated if there are more devices than heads."""
        return math.lcm(self.kv_heads, placement.model_ways if "heads" in placement.split else 1)

    def empty(
        self, layers: int, batch: int, capacity: int, dtype: DTypeLike, placement: Placement
    ) -> Cache:
        max_capacity = None if self.window is None else aligned(self.window + 1)
        cache = Cache.empty(
            layers=layers,
            batch=batch,
            heads=self.heads(placement),
            capacity=capacity if max_capacity is None else min(capacity, max_capacity),
            head_dim=self.dim,
            value_dim=self.value_dim,
            dtype=dtype,
        )
        cache = dataclasses.replace(
            cache, layers=placement.constrain(cache.layers, "batch", "heads")
        )
        if max_capacity is None:
            return cache
        return Window(**vars(cache), max_capacity=max_capacity)

    def stack(self, layers: Sequence[Sequence[Array]], dtype: DTypeLike) -> KeyValues:
        return _stacked(layers, dtype)


# Without this `jit`, an eager call would dispatch a separate cast for every layer.
@functools.partial(jax.jit, static_argnums=1, inline=True)
def _stacked(layers: Sequence[Sequence[Array]], dtype: DTypeLike) -> KeyValues:
    return KeyValues.stack([[array.astype(dtype) for array in layer] for layer in layers])


@dataclasses.dataclass(frozen=True)
class StateMemory:
    """Describes a gated delta-net layer's cache: a recurrent state for each key head, and its convolution's latest
    inputs.

    Attributes:
        group: the number of value heads that share each key head.
        taps: the length of the convolution's kernel.
    """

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
