"""The mixer of softmax attention."""

import dataclasses
import math
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array

from mcsd_jax.core.sharding import Placement
from mcsd_jax.models.architecture import Architecture, Matrix, Modules, Scale, States, Step
from mcsd_jax.models.cache.attend import attend
from mcsd_jax.models.cache.full import Cache
from mcsd_jax.models.layers.rotary import Angles, Rotary, rotate


def cache_heads(architecture: Architecture, placement: Placement) -> int:
    """Key/value heads as cached: repeated just enough that each device holds those that its queries read."""
    return math.lcm(architecture.kv_heads, placement.model_ways if "heads" in placement.split else 1)


def empty_cache(architecture: Architecture, placement: Placement, batch: int, capacity: int, dtype: Any) -> Cache:
    cache = Cache.empty(
        layers=len(architecture.layers),
        batch=batch,
        heads=cache_heads(architecture, placement),
        capacity=capacity,
        head_dim=architecture.head_dim,
        dtype=dtype,
    )
    return dataclasses.replace(cache, entries=placement.constrain(cache.entries, None, "batch", "heads"))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Attention:
    """Grouped-query attention.

    Attributes:
        scale, window, softcap: as for `attend`.
        rotary: None if this layer takes no positions.
        norm_heads: whether each query and key is normalised.
    """

    scale: float
    rotary: Rotary | None = None
    window: int | None = None
    softcap: float | None = None
    qkv_bias: bool = False
    out_bias: bool = False
    norm_heads: bool = False

    def modules(self, architecture: Architecture) -> Modules:
        width, dim = (None, architecture.width), architecture.head_dim
        heads, kv_heads = ("heads", architecture.heads * dim), ("kv_heads", architecture.kv_heads * dim)
        return {
            "query": Matrix(heads, width, self.qkv_bias),
            "key_value": Matrix(kv_heads, width, self.qkv_bias, ("key", "value")),
            "out": Matrix(width, heads, self.out_bias),
            **dict.fromkeys(("query_norm", "key_norm") * self.norm_heads, Scale(dim)),
        }

    def heads(self, block: Any, x: States, angles: Angles | None) -> tuple[Array, Array, Array]:
        """Queries, keys and values, each `[batch, heads, tokens, dim]`."""
        architecture, key_value = block.architecture, block.key_value(x)
        queries, keys, values = (
            projected.reshape(*x.shape[:2], -1, architecture.head_dim).swapaxes(1, 2)
            for projected in (block.query(x), key_value[:, :, 0], key_value[:, :, 1])
        )
        if self.norm_heads:
            queries, keys = block.query_norm(queries), block.key_norm(keys)
        if angles is not None:
            queries, keys = rotate(queries, angles), rotate(keys, angles)
        copies = cache_heads(architecture, block.placement) // architecture.kv_heads
        keys, values = (jnp.repeat(heads, copies, axis=1) for heads in (keys, values))
        return block.placement.constrain((queries, keys, values), "batch", "heads")

    def __call__(self, block: Any, x: States, step: Step) -> tuple[States, tuple[Array, Array]]:
        queries, keys, values = self.heads(block, x, step.angles)
        attended = attend(
            queries,
            keys,
            values,
            positions=step.positions,
            mask=step.mask,
            cache=step.cache,
            layer=step.layer,
            scale=self.scale,
            window=self.window,
            softcap=self.softcap,
        )
        return block.out(attended.swapaxes(1, 2).reshape(*x.shape[:2], -1)), (keys, values)
