"""The target's one call of a round."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from mcsd_jax.core.proposal import Proposal
from mcsd_jax.kernels.platforms import Platform, by_platform
from mcsd_jax.models.cache.full import Cache, KeyValues
from mcsd_jax.models.prefill import causal
from mcsd_jax.models.protocol import Model, feed


class Scores(NamedTuple):
    """The target's view of every node. The entries are in the cache's storage type."""

    hidden: Float[Array, "batch nodes width"]
    logits: Float[Array, "batch nodes vocab"]
    entries: KeyValues


def score_tree(target: Model, cache: Cache, proposal: Proposal, width: int | None = None) -> Scores:
    """Tree attention: a node sees the prefix, its ancestors and itself. Nodes from `width` on get zeros."""
    size = proposal.tokens.shape[1]
    fed = slice(width or size)
    positions = cache.lengths[:, None] + proposal.depths[:, fed]
    hidden, entries = feed(target, proposal.tokens[:, fed], positions, proposal.ancestors[:, fed, fed], cache)

    def pad(array: Array, axis: int) -> Array:
        return jnp.pad(array, [(0, size - fed.stop if index == axis else 0) for index in range(array.ndim)])

    logits = target.logits(hidden).astype(jnp.float32)
    return Scores(pad(hidden, 1), pad(logits, 1), jax.tree.map(lambda array: pad(array, 3), cache.encode(entries)))


def score_live_nodes(target: Model, cache: Cache, proposal: Proposal) -> Scores:
    """`score_tree` at the narrowest of a few compiled widths that covers every row's live nodes."""
    size = proposal.tokens.shape[1]

    def at_one_of(widths: list[int]) -> Scores:
        needed = jnp.where(proposal.live, jnp.arange(size) + 1, 0).max()
        # The branches only read the cache: written inside one, it would be copied.
        branches = [functools.partial(score_tree, target, cache, proposal, width) for width in widths]
        return jax.lax.switch((needed > jnp.array(widths)).sum(), branches)

    return by_platform(functools.partial(call_widths, size), at_one_of)


def call_widths(size: int, platform: Platform) -> list[int]:
    """At most three, since each compiles the target again."""
    least = max(platform.free_width, 8 * (size > 16))
    narrower = [width for width in (least << doublings for doublings in range(8)) if width < size]
    return sorted({*narrower[:1], *narrower[-1:], size})


def score_paths(target: Model, cache: Cache, proposal: Proposal, leaves: tuple[int, ...], depth: int) -> Scores:
    """The same scores without tree attention: the path to each leaf is a sequence with its own copy of the cache."""
    batch, copies, ends = len(cache.lengths), len(leaves), jnp.array(leaves)
    paths = jax.vmap(lambda row: jax.vmap(lambda leaf: row.path_to(leaf, depth + 1))(ends))(proposal)
    tokens = jnp.take_along_axis(proposal.tokens, paths.reshape(batch, -1), axis=1).reshape(batch * copies, -1)
    repeated = dataclasses.replace(
        cache,
        entries=jax.tree.map(lambda array: jnp.repeat(array, copies, axis=1), cache.entries),
        lengths=jnp.repeat(cache.lengths, copies),
    )
    offsets, mask = causal(*tokens.shape)
    hidden, entries = feed(target, tokens, repeated.lengths[:, None] + offsets, mask, repeated)

    def by_row(array: Array) -> Array:
        layers, _, heads, _, dim = array.shape
        return (
            array.reshape(layers, batch, copies, heads, -1, dim).swapaxes(2, 3).reshape(layers, batch, heads, -1, dim)
        )

    # Each node takes its scores from the first path that holds it.
    slots: Int[Array, "batch nodes"] = proposal.ancestors[:, ends].argmax(1) * (depth + 1) + proposal.depths
    hidden = jnp.take_along_axis(hidden.reshape(batch, -1, hidden.shape[-1]), slots[..., None], axis=1)
    entries = jax.tree.map(by_row, cache.encode(entries)).take(slots)
    return Scores(hidden, target.logits(hidden).astype(jnp.float32), entries)
