"""Filling a cache with prompts."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from mcsd_jax.core.processors import Prefix
from mcsd_jax.kernels import platforms
from mcsd_jax.kernels.platforms import Platform, by_platform
from mcsd_jax.models.cache import groups
from mcsd_jax.models.cache.stages import loop_in_stages
from mcsd_jax.models.protocol import Model, causal, feed, placement_of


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

    def latest(
        self, values: Float[Array, "batch tokens dim"], earlier: Float[Array, "batch dim"]
    ) -> Float[Array, "batch dim"]:
        """The value at each row's last real token, or the `earlier` one if it has none."""
        last = jnp.take_along_axis(values, (self.counts - 1).clip(0)[:, None, None], axis=1)[:, 0]
        return jnp.where(self.counts[:, None] > 0, last, earlier)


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

    @property
    def state_owner(self) -> "Observer":
        """The part of it that owns the state. Drafters with the same one share their prefixes."""
        return self

    @property
    def rewinds(self) -> bool:
        """Whether its state is right again after its caches are cut short, once it has observed one more token."""
        return False


class Caches(NamedTuple):
    """What a model and its observer keep of some rows of text."""

    cache: Any
    draft: Any

    @classmethod
    def blank(cls, model: Model, observer: Observer, batch: int, capacity: int) -> "Caches":
        return cls(model.init_cache(batch, capacity), observer.init(batch, capacity))

    def resized(self, model: Model, observer: Observer, capacity: int) -> "Caches":
        blank = Caches.blank(model, observer, len(groups.lengths_of(self.cache)), capacity)
        is_same = jax.tree.map(jnp.shape, jax.tree.leaves(blank)) == jax.tree.map(jnp.shape, jax.tree.leaves(self))
        return self if is_same else groups.with_rows(blank, 0, self)


def prefill(
    model: Model,
    tokens: Int[Array, "batch width"],
    counts: Int[Array, "batch"],
    capacity: int,
    observer: Observer | None = None,
) -> Caches:
    """A cache of at least `capacity` slots that holds each row's first `counts` tokens, and the observer's state."""
    (batch, width), observer = tokens.shape, observer or Observer()
    way, blank = functools.partial(_way, model, batch, width), functools.partial(Caches.blank, model, observer)
    start = blank(batch, prefill_capacity(model, batch, width, capacity))

    def fill(way: tuple[bool, int]) -> Caches:
        alone, chunk = way
        read = functools.partial(read_on, model, observer, chunk=chunk, most=width + -width % chunk)

        def add_row(row: Array, filled: Caches) -> Caches:
            own = read(blank(1, width + -width % chunk), tokens[row][None], counts[row][None])
            return groups.with_rows(filled, row, own)

        return jax.lax.fori_loop(0, batch, add_row, start) if alone else read(start, tokens, counts)

    return by_platform(way, fill)


def prefill_capacity(model: Model, batch: int, width: int, least: int) -> int:
    """The last chunk is written whole, and the cache has one shape on every platform."""
    return max(least, *(width + -width % _way(model, batch, width, each)[1] for each in platforms.every()))


def read_on(
    model: Model,
    observer: Observer,
    known: Caches,
    tokens: Int[Array, "batch width"],
    counts: Int[Array, "batch"],
    *,
    chunk: int,
    most: int,
) -> Caches:
    """Go on from what is `known` of each row, up to its first `counts` tokens. No chunk ends past slot `most`.

    It goes by chunks until the longest row is read, so that unused width costs nothing and memory stays bounded.
    """
    tokens = jnp.pad(tokens, ((0, 0), (0, -tokens.shape[1] % chunk)), constant_values=-1)
    (offsets, _), text = causal(len(tokens), chunk), Prefix(tokens, counts + 1, counts + 1)

    def add_chunk(known: Caches) -> Caches:
        starts = groups.lengths_of(known.cache)
        positions, real = starts[:, None] + offsets, (counts - starts).clip(0, chunk)
        fed = jnp.take_along_axis(tokens, positions, axis=1, mode="clip")
        output = feed(model, fed, positions, None, known.cache, observer.layers, offsets < real[:, None])
        seen = Seen(model, text, positions, real, output.hidden, output.states)
        return Caches(groups.append(known.cache, output.entries, real), observer.observe(known.draft, seen))

    return loop_in_stages(
        lambda known: (groups.lengths_of(known.cache) < counts).any(),
        add_chunk,
        known,
        needed=lambda known: groups.lengths_of(known.cache).max() + chunk,
        most=most,
        capacity=groups.capacity_of(known.cache),
    )


def _way(model: Model, batch: int, width: int, platform: Platform) -> tuple[bool, int]:
    """Whether each row is read alone, and its tokens in each call."""
    alone = platform.prefills_rows_alone and batch > 1 and placement_of(model).mesh is None
    return alone, min(platform.prefill_chunk(1 if alone else batch), width)
