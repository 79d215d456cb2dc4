"""Step 2 of a round: the target scores every node of the drafted trees in one call."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PyTree

from mcsd_jax.core.noise import waiting_times
from mcsd_jax.core.proposal import Proposal
from mcsd_jax.decode.state import State
from mcsd_jax.draft.base import Drafter
from mcsd_jax.kernels.argmax import first_argmax
from mcsd_jax.kernels.billing import Billing
from mcsd_jax.kernels.platforms import Platform, by_platform, map_first
from mcsd_jax.models.cache import groups
from mcsd_jax.models.protocol import Model, backbone, causal, feed


class Scores(NamedTuple):
    """The target's outputs for every node of a tree.

    `hidden` is its last hidden state, and `states` are those of the layers that the drafter reads. `entries` are the
    nodes' keys and values, already in the format that the KV cache stores.
    """

    hidden: Float[Array, "batch nodes width"]
    entries: PyTree
    states: tuple[Float[Array, "batch nodes width"], ...]
    logits: Float[Array, "batch nodes vocab"]


class ScoredTrees(NamedTuple):
    """A round's trees, once the target has scored them.

    Attributes:
        work: the scratch arrays that the drafter's `propose` returned, to be passed on to its `observe`.
        policy: the target's logits after temperature and filters, minus their maximum.
        p: the target's distribution at each node. Under the `coupled` verifier it is one-hot, at the token that the
            target samples there.
    """

    proposal: Proposal
    work: PyTree
    scores: Scores
    policy: Float[Array, "batch nodes vocab"]
    p: Float[Array, "batch nodes vocab"]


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


def score_live_nodes(target: Model, cache: PyTree, proposal: Proposal, drafter: Drafter) -> Scores:
    """Runs `score_tree` on the smallest of a few compiled sizes that holds every row's nodes, to skip padding."""
    layers = drafter.layers

    def at_one_of(widths: list[int]) -> Scores:
        if len(widths) == 1:
            return score_tree(target, cache, proposal, layers)
        # The branches only read the KV cache. XLA would copy a cache that was written inside a branch.
        branches = [
            functools.partial(score_tree, target, cache, proposal, layers, width)
            for width in widths
        ]
        return jax.lax.switch((proposal.live_width > jnp.array(widths)).sum(), branches)

    return by_platform(functools.partial(call_widths, target, drafter), at_one_of)


def call_widths(target: Model, drafter: Drafter, platform: Platform) -> list[int]:
    """Returns the node counts for which the target's call is compiled, when it scores this drafter's trees."""
    if not drafter.adaptive:
        return [drafter.size]
    billing = Billing.of(backbone(target), platform)
    return billing.compiled_widths(drafter.size, platform, often_empty=drafter.often_empty)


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

    def paths_of(row: Proposal) -> Int[Array, "leaves depth+1"]:
        return jax.vmap(lambda leaf: row.path_to(leaf, depth + 1))(ends)

    paths = jax.vmap(paths_of)(proposal)
    tokens = jnp.take_along_axis(proposal.tokens, paths.reshape(batch, -1), axis=1)
    tokens = tokens.reshape(batch * copies, -1)
    repeated = groups.repeated(cache, copies)
    offsets, mask = causal(*tokens.shape)
    output = feed(
        target, tokens, groups.lengths_of(repeated)[:, None] + offsets, mask, repeated, layers
    )
    # Each node takes its scores from the first path that holds it.
    first_path = proposal.ancestors[:, ends].argmax(1)
    indices = first_path * (depth + 1) + proposal.depths
    hidden, states = jax.tree.map(
        lambda array: jnp.take_along_axis(
            array.reshape(batch, -1, array.shape[-1]), indices[..., None], axis=1
        ),
        (output.hidden, output.states),
    )
    entries = groups.map_groups(
        lambda group, new: group.encode(new).joined_rows(copies).take(indices),
        cache,
        output.entries,
    )
    return Scores(hidden, entries, states, target.logits(hidden).astype(jnp.float32))


def one_hot_picks(
    state: State, proposal: Proposal, policy: Float[Array, "batch nodes vocab"]
) -> Float[Array, "batch nodes vocab"]:
    """Returns the target's sample at each node, one-hot. It is drawn with Gumbel noise that the drafter shares."""
    ids = jnp.arange(policy.shape[-1])
    answer_indices = state.emitted[:, None] + proposal.depths

    def picks_at(nodes: Int[Array, "nodes"]) -> Int[Array, "nodes batch"]:
        is_sampled = ~state.rows.sampling.greedy
        times = waiting_times(state.rows.keys, is_sampled, answer_indices[:, nodes], ids)
        # The argmax needs no normalised probabilities. Their sum could round differently for another size of tree or
        # batch, and so change the token that a seed gives.
        return first_argmax(jnp.exp(policy[:, nodes]) / times).T

    picks = map_first(picks_at, jnp.arange(policy.shape[1]), proposal.live_width).T
    return (ids == picks[..., None]).astype(jnp.float32)
