"""The target's one call of a round."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PyTree

from mcsd_jax.core.proposal import Proposal
from mcsd_jax.kernels import native
from mcsd_jax.kernels.platforms import Platform, by_platform
from mcsd_jax.models.cache import groups
from mcsd_jax.models.protocol import Model, backbone, causal, feed, placement_of


class Scores(NamedTuple):
    """The target's hidden states, cache entries and logits for every node. The `entries` are encoded for its cache."""

    hidden: Float[Array, "batch nodes width"]
    entries: PyTree
    states: tuple[Float[Array, "batch nodes width"], ...]
    logits: Float[Array, "batch nodes vocab"]


def score_tree(
    target: Model,
    cache: PyTree,
    proposal: Proposal,
    layers: tuple[int, ...] = (),
    width: int | None = None,
) -> Scores:
    """Scores a tree in one call, in which a node sees the cache, its ancestors and itself.

    Only the first `width` nodes are fed, if that is given. The rest get zeros.
    """
    size = proposal.tokens.shape[1]
    fed = slice(width or size)
    positions = groups.lengths_of(cache)[:, None] + proposal.depths[:, fed]
    mask = proposal.ancestors[:, fed, fed]
    output = feed(
        target, proposal.tokens[:, fed], positions, mask, cache, layers, proposal.live[:, fed]
    )
    hidden, states, logits = jax.tree.map(
        lambda array: jnp.pad(array, [(0, 0), (0, size - fed.stop), (0, 0)]),
        (output.hidden, output.states, target.logits(output.hidden).astype(jnp.float32)),
    )
    return Scores(hidden, groups.encode(cache, output.entries, size), states, logits)


def score_live_nodes(
    target: Model, cache: PyTree, proposal: Proposal, layers: tuple[int, ...]
) -> Scores:
    """Runs `score_tree` at the narrowest of a few compiled widths that covers every row's live nodes."""
    size = proposal.tokens.shape[1]

    def at_one_of(widths: list[int]) -> Scores:
        if len(widths) == 1:
            return score_tree(target, cache, proposal, layers)
        # The branches only read the cache: written inside one, it would be copied.
        branches = [
            functools.partial(score_tree, target, cache, proposal, layers, width)
            for width in widths
        ]
        return jax.lax.switch((proposal.live_width > jnp.array(widths)).sum(), branches)

    return by_platform(functools.partial(call_widths, target, size), at_one_of)


def call_widths(target: Model, size: int, platform: Platform) -> list[int]:
    """Returns the widths at which a tree of `size` is scored. There are few, since each compiles the target again."""
    narrower = () if skips_padding(target, platform) else platform.narrow_widths
    return [*(width for width in narrower if width < size), size]


def skips_padding(model: Model, platform: Platform) -> bool:
    """Returns whether a call of the model costs only its live tokens, as it does on the native CPU kernels."""
    is_alone = platform.cheap_loops and placement_of(model).mesh is None
    return is_alone and backbone(model).keeps_zero_states and native.load() is not None


def score_paths(
    target: Model,
    cache: PyTree,
    proposal: Proposal,
    layers: tuple[int, ...],
    leaves: tuple[int, ...],
    depth: int,
) -> Scores:
    """Scores a tree without tree attention: the path to each leaf is a sequence with its own copy of the cache."""
    batch = len(proposal.tokens)
    copies = len(leaves)
    ends = jnp.array(leaves)
    paths = jax.vmap(lambda row: jax.vmap(lambda leaf: row.path_to(leaf, depth + 1))(ends))(
        proposal
    )
    tokens = jnp.take_along_axis(proposal.tokens, paths.reshape(batch, -1), axis=1).reshape(
        batch * copies, -1
    )
    repeated = groups.repeated(cache, copies)
    offsets, mask = causal(*tokens.shape)
    output = feed(
        target, tokens, groups.lengths_of(repeated)[:, None] + offsets, mask, repeated, layers
    )
    # Each node takes its scores from the first path that holds it.
    slots: Int[Array, "batch nodes"] = (
        proposal.ancestors[:, ends].argmax(1) * (depth + 1) + proposal.depths
    )
    hidden, states = jax.tree.map(
        lambda array: jnp.take_along_axis(
            array.reshape(batch, -1, array.shape[-1]), slots[..., None], axis=1
        ),
        (output.hidden, output.states),
    )
    entries = groups.map_groups(
        lambda group, new: group.encode(new).joined_rows(copies).take(slots), cache, output.entries
    )
    return Scores(hidden, entries, states, target.logits(hidden).astype(jnp.float32))
