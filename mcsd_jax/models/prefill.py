"""Filling a cache with prompts."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from mcsd_jax.core.processors import Prefix
from mcsd_jax.kernels import platforms
from mcsd_jax.kernels.platforms import Platform, by_platform
from mcsd_jax.models.cache import groups
from mcsd_jax.models.cache.stages import loop_in_stages
from mcsd_jax.models.protocol import Model, feed, placement_of


class Seen(NamedTuple):
    """Tokens that the target has just read, and that stay: a chunk of the prompts, or a round's accepted paths.

    Attributes:
        target: to borrow weights from.
        text: each row's tokens as far as they are known, which is at least one past these.
        positions: of these tokens in it.
        counts: how many of them are real in each row, which may be none.
        hidden, states: the target's `Output` for them.
        path, work: if the drafter proposed these tokens itself, their nodes and what `propose` returned.
    """

    target: Model
    text: Prefix
    positions: Int[Array, "batch tokens"]
    counts: Int[Array, "batch"]
    hidden: Float[Array, "batch tokens width"]
    states: tuple[Float[Array, "batch tokens width"], ...]
    path: Int[Array, "batch tokens"] | None = None
    work: Any = None


class Observer:
    """Follows what the target reads. Its state is a pytree of caches, and of arrays whose first axis is the batch."""

    @property
    def layers(self) -> tuple[int, ...]:
        """Those of the target whose states it reads."""
        return ()

    def init(self, batch: int, capacity: int) -> Any:
        """The state before any token. Rows never grow past `capacity`."""
        return None

    def observe(self, state: Any, seen: Seen) -> Any:
        """The state after these tokens."""
        return state


def causal(batch: int, width: int) -> tuple[Int[Array, "batch width"], Bool[Array, "batch width width"]]:
    """The positions and mask of ordinary text."""
    positions = jnp.broadcast_to(jnp.arange(width, dtype=jnp.int32), (batch, width))
    return positions, positions[:, :, None] >= positions[:, None, :]


def prefill(
    model: Model,
    tokens: Int[Array, "batch width"],
    counts: Int[Array, "batch"],
    capacity: int,
    observer: Observer | None = None,
) -> tuple[Any, Any]:
    """A cache of at least `capacity` slots that holds each row's first `counts` tokens, and the observer's state."""
    (batch, width), observer = tokens.shape, observer or Observer()

    def way(platform: Platform) -> tuple[bool, int]:
        alone = platform.prefills_rows_alone and batch > 1 and placement_of(model).mesh is None
        return alone, min(platform.prefill_chunk(1 if alone else batch), width)

    def empty(batch: int, capacity: int) -> tuple[Any, Any]:
        return model.init_cache(batch, capacity), observer.init(batch, capacity)

    # The last chunk is written whole, and the cache has one shape on every platform.
    start = empty(batch, max(capacity, *(width + -width % chunk for _, chunk in map(way, platforms.every()))))

    def fill(way: tuple[bool, int]) -> tuple[Any, Any]:
        alone, chunk = way

        def add_row(row: Array, filled: tuple[Any, Any]) -> tuple[Any, Any]:
            own = _read(model, observer, tokens[row][None], counts[row][None], chunk, empty(1, width + -width % chunk))
            return groups.with_row(filled, row, own)

        return (
            jax.lax.fori_loop(0, batch, add_row, start)
            if alone
            else _read(model, observer, tokens, counts, chunk, start)
        )

    return by_platform(way, fill)


def _read(
    model: Model,
    observer: Observer,
    tokens: Int[Array, "batch width"],
    counts: Int[Array, "batch"],
    chunk: int,
    empty: tuple[Any, Any],
) -> tuple[Any, Any]:
    """Chunk by chunk up to the longest row, so that unused width costs nothing and memory stays bounded."""
    batch, width = tokens.shape
    tokens = jnp.pad(tokens, ((0, 0), (0, -width % chunk)), constant_values=-1)
    (offsets, mask), text = causal(batch, chunk), Prefix(tokens, counts + 1, counts + 1)

    def done(filled: tuple[Any, Any]) -> Int[Array, ""]:
        return groups.lengths_of(filled[0]).max()

    def add_chunk(filled: tuple[Any, Any]) -> tuple[Any, Any]:
        (cache, state), start = filled, done(filled)
        positions, real = start + offsets, (counts - start).clip(0, chunk)
        output = feed(
            model, jax.lax.dynamic_slice_in_dim(tokens, start, chunk, 1), positions, mask, cache, observer.layers
        )
        seen = Seen(model, text, positions, real, output.hidden, output.states)
        return groups.append(cache, output.entries, real), observer.observe(state, seen)

    return loop_in_stages(
        lambda filled: done(filled) < counts.max(),
        add_chunk,
        empty,
        needed=lambda filled: done(filled) + chunk,
        most=tokens.shape[1],
        capacity=groups.capacity_of(empty[0]),
    )
