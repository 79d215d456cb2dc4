"""Attention over a cached prefix and a masked set of new tokens."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from mcsd_jax import hardware
from mcsd_jax.models.cache import Cache
from mcsd_jax.models.products import match, mix


class _Softmax(NamedTuple):
    """A softmax-weighted sum over the keys seen so far, with weights relative to `peak`."""

    peak: Float[Array, "batch kv_heads queries 1"]
    mass: Float[Array, "batch kv_heads queries 1"]
    total: Float[Array, "batch kv_heads queries dim"]

    def merge(self, other: "_Softmax") -> "_Softmax":
        peak = jnp.maximum(self.peak, other.peak)
        mine, theirs = jnp.exp(self.peak - peak), jnp.exp(other.peak - peak)
        return _Softmax(peak, mine * self.mass + theirs * other.mass, mine * self.total + theirs * other.total)


def attend(
    queries: Float[Array, "batch heads tokens dim"],
    keys: Float[Array, "batch kv_heads tokens dim"],
    values: Float[Array, "batch kv_heads tokens dim"],
    *,
    positions: Int[Array, "batch tokens"],
    mask: Bool[Array, "batch tokens tokens"],
    cache: Cache | None,
    layer: Int[Array, ""] | int,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
) -> Float[Array, "batch heads tokens dim"]:
    """Attend to `layer` of the cache and to the new tokens that `mask` allows. Differentiable without a cache.

    Args:
        scale: multiplies the scores; the default is `dim ** -0.5`.
        window: each token sees only this many positions, its own included.
        softcap: bounds the scores with a tanh.
    """
    batch, heads, tokens, dim = queries.shape
    group = heads // keys.shape[1]
    grouped = queries.astype(jnp.float32).reshape(batch, -1, group * tokens, dim) * (
        dim**-0.5 if scale is None else scale
    )

    def softmax_over(keys: Array, values: Array, key_positions: Array, visible: Array) -> _Softmax:
        scores = match(grouped, keys)
        if softcap is not None:
            scores = softcap * jnp.tanh(scores / softcap)
        if window is not None:  # by position: a tree's nodes do not stand in the order of their positions
            visible &= positions[:, :, None] - key_positions[:, None, :] < window
        visible = jnp.tile(jnp.broadcast_to(visible, (batch, tokens, keys.shape[2])), (1, group, 1))[:, None]
        scores = jnp.where(visible, scores, -jnp.inf)
        peak = jax.lax.stop_gradient(scores.max(-1, keepdims=True, initial=jnp.finfo(jnp.float32).min))
        weights = jnp.exp(scores - peak)
        return _Softmax(peak, weights.sum(-1, keepdims=True), mix(weights, values))

    key_positions = positions
    if cache is not None:
        keys, values = keys.astype(cache.dtype), values.astype(cache.dtype)
        if (pending := cache.pending) is not None:
            earlier = cache.read(pending.entries, layer, 0, pending.positions.shape[1])
            keys, values = (jnp.concatenate(pair, axis=2) for pair in zip(earlier, (keys, values), strict=True))
            key_positions = jnp.concatenate([pending.positions, positions], axis=1)
            mask = jnp.concatenate([pending.visible, mask], axis=2)
    softmax = softmax_over(*_quarantine(keys, values), key_positions, mask)

    if cache is not None:
        size = min(hardware.attention_block(), cache.capacity)

        def add_block(index: Array | int, softmax: _Softmax) -> _Softmax:
            slots = index * size + jnp.arange(size)[None]
            visible = (slots < cache.lengths[:, None])[:, None]
            return softmax.merge(softmax_over(*cache.read(cache.entries, layer, index * size, size), slots, visible))

        if size == cache.capacity:
            softmax = add_block(0, softmax)
        else:  # only the blocks in use, so that cost follows the length and not the capacity
            first = 0 if window is None else jnp.maximum(cache.lengths.min() - window, 0) // size
            softmax = jax.lax.fori_loop(first, (cache.lengths.max() + size - 1) // size, add_block, softmax)
    return (softmax.total / softmax.mass).reshape(queries.shape)


def _quarantine(keys: Array, values: Array) -> tuple[Array, Array]:
    """Move a NaN from a value to its key. A mask hides a key, but a weight of 0 does not hide a value."""
    finite = jnp.isfinite(values)
    return jnp.where(finite, keys, jnp.nan), jnp.where(finite, values, 0)
