"""Filling a cache with prompts."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from mcsd_jax import hardware
from mcsd_jax.models.cache import Cache
from mcsd_jax.models.protocol import Model, feed


def causal(batch: int, width: int) -> tuple[Int[Array, "batch width"], Bool[Array, "batch width width"]]:
    """The positions and mask of ordinary text."""
    positions = jnp.broadcast_to(jnp.arange(width, dtype=jnp.int32), (batch, width))
    return positions, positions[:, :, None] >= positions[:, None, :]


def prefill(model: Model, tokens: Int[Array, "batch width"], counts: Int[Array, "batch"], capacity: int) -> Cache:
    """A cache of at least `capacity` slots that holds each row's first `counts` tokens.

    It goes chunk by chunk up to the longest row, so padding costs nothing and memory stays bounded.
    """
    batch, width = tokens.shape
    chunk = min(hardware.prefill_chunk(batch), width)
    tokens = jnp.pad(tokens, ((0, 0), (0, -width % chunk)))
    offsets, mask = causal(batch, chunk)

    def add_chunk(index: Array, cache: Cache) -> Cache:
        start = index * chunk
        _, entries = feed(model, jax.lax.dynamic_slice_in_dim(tokens, start, chunk, 1), start + offsets, mask, cache)
        return cache.append(entries, (counts - start).clip(0, chunk))

    empty = model.init_cache(batch, max(capacity, width + chunk))
    return jax.lax.fori_loop(0, (counts.max() + chunk - 1) // chunk, add_chunk, empty)
