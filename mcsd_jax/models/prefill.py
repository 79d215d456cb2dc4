"""Filling a cache with prompts."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from mcsd_jax.kernels import platforms
from mcsd_jax.kernels.platforms import Platform, by_platform
from mcsd_jax.models.cache.full import Cache
from mcsd_jax.models.cache.stages import loop_in_stages
from mcsd_jax.models.protocol import Model, feed, placement_of


def causal(batch: int, width: int) -> tuple[Int[Array, "batch width"], Bool[Array, "batch width width"]]:
    """The positions and mask of ordinary text."""
    positions = jnp.broadcast_to(jnp.arange(width, dtype=jnp.int32), (batch, width))
    return positions, positions[:, :, None] >= positions[:, None, :]


def prefill(model: Model, tokens: Int[Array, "batch width"], counts: Int[Array, "batch"], capacity: int) -> Cache:
    """A cache of at least `capacity` slots that holds each row's first `counts` tokens."""
    batch, width = tokens.shape

    def way(platform: Platform) -> tuple[bool, int]:
        alone = platform.prefills_rows_alone and batch > 1 and placement_of(model).mesh is None
        return alone, min(platform.prefill_chunk(1 if alone else batch), width)

    # The last chunk is written whole, and the cache has one shape on every platform.
    padded = max(width + -width % chunk for _, chunk in map(way, platforms.every()))
    empty = model.init_cache(batch, max(capacity, padded))

    def fill(way: tuple[bool, int]) -> Cache:
        alone, chunk = way
        return (_row_by_row if alone else _together)(model, tokens, counts, chunk, empty)

    return by_platform(way, fill)


def _row_by_row(
    model: Model, tokens: Int[Array, "batch width"], counts: Int[Array, "batch"], chunk: int, empty: Cache
) -> Cache:
    def add_row(row: Array, cache: Cache) -> Cache:
        alone = _together(model, tokens[row][None], counts[row][None], chunk, model.init_cache(1, padded))
        place = functools.partial(jax.lax.dynamic_update_slice_in_dim, start_index=row, axis=1)
        return dataclasses.replace(cache, entries=jax.tree.map(place, cache.entries, alone.entries))

    batch, padded = len(tokens), tokens.shape[1] + -tokens.shape[1] % chunk
    return dataclasses.replace(jax.lax.fori_loop(0, batch, add_row, empty), lengths=counts)


def _together(
    model: Model, tokens: Int[Array, "batch width"], counts: Int[Array, "batch"], chunk: int, empty: Cache
) -> Cache:
    """Chunk by chunk up to the longest row, so that unused width costs nothing and memory stays bounded."""
    batch, width = tokens.shape
    tokens = jnp.pad(tokens, ((0, 0), (0, -width % chunk)))
    offsets, mask = causal(batch, chunk)

    def read(cache: Cache) -> Int[Array, ""]:
        return cache.lengths.max()

    def add_chunk(cache: Cache) -> Cache:
        start = read(cache)
        _, entries = feed(model, jax.lax.dynamic_slice_in_dim(tokens, start, chunk, 1), start + offsets, mask, cache)
        # Rows that have ended write their zeros in the same place as the others, where there is sure to be room.
        level = dataclasses.replace(cache, lengths=jnp.full_like(counts, start))
        longer = level.append(entries, (counts - start).clip(0, chunk))
        return dataclasses.replace(longer, lengths=counts.clip(max=start + chunk))

    return loop_in_stages(
        lambda cache: read(cache) < counts.max(),
        add_chunk,
        empty,
        needed=lambda cache: read(cache) + chunk,
        most=tokens.shape[1],
        capacity=empty.capacity,
    )
