"""Prefill: filling the KV caches with prompts, a chunk at a time."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PyTree

from mcsd_jax.core.processors import Prefix
from mcsd_jax.kernels import platforms
from mcsd_jax.kernels.billing import chunks_per_prefill_call
from mcsd_jax.kernels.platforms import Platform, by_platform
from mcsd_jax.models.cache import groups
from mcsd_jax.models.cache.stages import loop_in_stages
from mcsd_jax.models.protocol import Model, backbone, causal, feed, placement_of


class Seen(NamedTuple):
    """Tokens that have just entered the target's KV cache, as passed to a drafter so that it can update its own state.

    They are a chunk of the prompts, or the tokens that one round of verification accepted.

    Attributes:
        target: the model, from which a drafter may borrow weights.
        text: each row's tokens as far as they are known, which includes at least one token after these.
        positions: where these tokens stand in `text`.
        counts: how many of these tokens are real in each row. The rest are padding, and a count may be 0.
        hidden, states: the target's last hidden state at each token, and its states at the observer's `layers`.
        path: each token's node in the drafted tree, or None for tokens that the drafter did not propose, as in a
            prompt.
        work: whatever the drafter's `propose` returned beside its tree, for reuse here, if there is a `path`.
    """

    target: Model
    text: Prefix
    positions: Int[Array, "batch tokens"]
    counts: Int[Array, "batch"]
    hidden: Float[Array, "batch tokens width"]
    states: tuple[Float[Array, "batch tokens width"], ...]
    path: Int[Array, "batch tokens"] | None = None
    work: PyTree = None

    def latest(
        self, values: Float[Array, "batch tokens dim"], earlier: Float[Array, "batch dim"]
    ) -> Float[Array, "batch dim"]:
        """Returns the value at each row's last real token, or the `earlier` value for a row that has none."""
        last = jnp.take_along_axis(values, (self.counts - 1).clip(0)[:, None, None], axis=1)[:, 0]
        return jnp.where(self.counts[:, None] > 0, last, earlier)


class Observer:
    """Keeps a state that is updated whenever tokens enter the target's KV cache. Every drafter is an observer.

    The state is a pytree of caches, and of arrays whose first axis is the batch.
    """

    @property
    def layers(self) -> tuple[int, ...]:
        """The target's layers whose hidden states `observe` needs."""
        return ()

    def init(self, batch: int, capacity: int) -> PyTree:
        """Returns the state before any token. No row grows past `capacity` tokens."""
        return None

    def observe(self, state: PyTree, seen: Seen) -> PyTree:
        """Returns `state` updated with the tokens in `seen`, which have just entered the target's KV cache."""
        return state

    @property
    def state_owner(self) -> "Observer":
        """The object that really keeps this observer's state, such as the draft model inside a `TreeDrafter`.

        Drafters that return the same object here have interchangeable states, so they can share a prefix cache.
        """
        return self

    @property
    def rewinds(self) -> bool:
        """Whether the state that was built for a text can be cut back to a prefix of that text, for prefix caching.

        To do so, the engine shortens the state's KV caches, and then passes the prefix's last token to `observe` again.
        """
        return False


class Caches(NamedTuple):
    """All that the models remember of some rows of text: the target's KV cache, and the drafter's state."""

    cache: PyTree
    draft: PyTree

    @classmethod
    def blank(cls, model: Model, observer: Observer, batch: int, capacity: int) -> "Caches":
        return cls(model.init_cache(batch, capacity), observer.init(batch, capacity))

    def resized(self, model: Model, observer: Observer, capacity: int) -> "Caches":
        """Returns the same contents with room for `capacity` tokens, which every row must fit in."""
        blank = Caches.blank(model, observer, len(groups.lengths_of(self.cache)), capacity)
        new_shapes = [jnp.shape(leaf) for leaf in jax.tree.leaves(blank)]
        is_same = new_shapes == [jnp.shape(leaf) for leaf in jax.tree.leaves(self)]
        return self if is_same else groups.with_rows(blank, 0, self)


def prefill(
    model: Model,
    tokens: Int[Array, "batch width"],
    counts: Int[Array, "batch"],
    capacity: int,
    observer: Observer | None = None,
) -> Caches:
    """Returns caches that hold each row's first `counts` tokens, with room for at least `capacity`."""
    batch, width = tokens.shape
    observer = observer or Observer()
    blank = functools.partial(Caches.blank, model, observer)
    start = blank(batch, prefill_capacity(model, batch, width, capacity))

    def fill(chunking: tuple[bool, int]) -> Caches:
        row_by_row, chunk = chunking
        padded_width = width + -width % chunk
        extend = functools.partial(
            continue_prefill, model, observer, chunk=chunk, most=padded_width
        )

        def add_row(row: Array, filled: Caches) -> Caches:
            return groups.with_rows(
                filled, row, extend(blank(1, padded_width), tokens[row][None], counts[row][None])
            )

        if row_by_row:
            return jax.lax.fori_loop(0, batch, add_row, start)
        return extend(start, tokens, counts)

    return by_platform(functools.partial(_chunking, model, batch, width), fill)


def prefill_capacity(model: Model, batch: int, width: int, least: int) -> int:
    """Returns a cache capacity of at least `least` that holds prompts of `width` tokens, padded to whole chunks.

    Platforms have different chunk sizes, and this covers all of them, so that the cache has one shape everywhere.
    """
    chunks = [_chunking(model, batch, width, platform)[1] for platform in platforms.every()]
    padded_widths = [width + -width % chunk for chunk in chunks]
    return max(least, *padded_widths)


def prefill_chunk(model: Model, platform: Platform, batch: int = 1) -> int:
    """Returns how many of each row's prompt tokens one prefill call of the model processes."""
    return platform.prefill_chunk(batch) * chunks_per_prefill_call(backbone(model), platform)


def continue_prefill(
    model: Model,
    observer: Observer,
    caches: Caches,
    tokens: Int[Array, "batch width"],
    counts: Int[Array, "batch"],
    *,
    chunk: int,
    most: int,
) -> Caches:
    """Extends `caches` until they hold each row's first `counts` tokens. No chunk may end past position `most`.

    The loop stops when the longest row is done, so unused width costs nothing.
    """
    tokens = jnp.pad(tokens, ((0, 0), (0, -tokens.shape[1] % chunk)), constant_values=-1)
    offsets, _ = causal(len(tokens), chunk)
    text = Prefix(tokens, counts + 1, counts + 1)

    def add_chunk(caches: Caches) -> Caches:
        starts = groups.lengths_of(caches.cache)
        positions = starts[:, None] + offsets
        real = (counts - starts).clip(0, chunk)
        fed = jnp.take_along_axis(tokens, positions, axis=1, mode="clip")
        output = feed(
            model, fed, positions, None, caches.cache, observer.layers, offsets < real[:, None]
        )
        seen = Seen(model, text, positions, real, output.hidden, output.states)
        return Caches(
            groups.append(caches.cache, output.entries, real), observer.observe(caches.draft, seen)
        )

    return loop_in_stages(
        lambda caches: (groups.lengths_of(caches.cache) < counts).any(),
        add_chunk,
        caches,
        needed=lambda caches: groups.lengths_of(caches.cache).max() + chunk,
        most=most,
        capacity=groups.capacity_of(caches.cache),
    )


def _chunking(model: Model, batch: int, width: int, platform: Platform) -> tuple[bool, int]:
    """Returns whether the rows are prefilled one by one, and how many tokens of a row each call takes."""
    row_by_row = platform.prefills_rows_alone and batch > 1 and placement_of(model).mesh is None
    return row_by_row, min(prefill_chunk(model, platform, 1 if row_by_row else batch), width)
