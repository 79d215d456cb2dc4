"""Filling a cache with prompts."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from mcsd_jax import hardware
from mcsd_jax.models.cache import Cache
from mcsd_jax.models.protocol import Model, feed, placement_of
from mcsd_jax.models.transformer import Transformer


def causal(batch: int, width: int) -> tuple[Int[Array, "batch width"], Bool[Array, "batch width width"]]:
    """The positions and mask of ordinary text."""
    positions = jnp.broadcast_to(jnp.arange(width, dtype=jnp.int32), (batch, width))
    return positions, positions[:, :, None] >= positions[:, None, :]


def prefill(model: Model, tokens: Int[Array, "batch width"], counts: Int[Array, "batch"], capacity: int) -> Cache:
    """A cache of at least `capacity` slots that holds each row's first `counts` tokens."""
    batch, model = len(tokens), model.rolled() if isinstance(model, Transformer) else model
    if batch == 1 or not hardware.on_cpu() or placement_of(model).mesh is not None:
        return _prefill_together(model, tokens, counts, capacity)

    # A CPU gains nothing from a wider call, so short rows need not be padded to the longest.
    def add_row(row: Array, cache: Cache) -> Cache:
        alone = _prefill_together(model, tokens[row][None], counts[row][None], tokens.shape[1])
        place = functools.partial(jax.lax.dynamic_update_slice_in_dim, start_index=row, axis=1)
        return dataclasses.replace(cache, entries=jax.tree.map(place, cache.entries, alone.entries))

    empty = model.init_cache(batch, _room(capacity, tokens.shape[1], hardware.prefill_chunk(1)))
    return dataclasses.replace(jax.lax.fori_loop(0, batch, add_row, empty), lengths=counts)


def _prefill_together(
    model: Model, tokens: Int[Array, "batch width"], counts: Int[Array, "batch"], capacity: int
) -> Cache:
    """Chunk by chunk up to the longest row, so that unused width costs nothing and memory stays bounded."""
    batch, width = tokens.shape
    chunk = min(hardware.prefill_chunk(batch), width)
    tokens = jnp.pad(tokens, ((0, 0), (0, -width % chunk)))
    offsets, mask = causal(batch, chunk)

    def add_chunk(index: Array, cache: Cache) -> Cache:
        start = index * chunk
        _, entries = feed(model, jax.lax.dynamic_slice_in_dim(tokens, start, chunk, 1), start + offsets, mask, cache)
        return cache.append(entries, (counts - start).clip(0, chunk))

    empty = model.init_cache(batch, _room(capacity, width, chunk))
    return jax.lax.fori_loop(0, (counts.max() + chunk - 1) // chunk, add_chunk, empty)


def _room(capacity: int, width: int, chunk: int) -> int:
    """A row that is full still takes the writes of the other rows' last chunk."""
    return max(capacity, width + min(chunk, width))
