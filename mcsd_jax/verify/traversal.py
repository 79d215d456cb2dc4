"""Traversal Verification (Weng et al., arXiv 2505.12398). On a chain it is block verification (arXiv 2403.10444).

It judges whole paths, so a likely token can make up for an unlikely one before it. From the root down, each node gets a
weight: the chance that the path to it is accepted. The path ends at the first node in post-order whose coin passes. All
parents of a level are processed at once, so the sequential steps number the levels times the siblings, whatever the
tree's size.
"""

import functools
import itertools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from mcsd_jax.core.proposal import Kind, Proposal
from mcsd_jax.kernels.platforms import repeat
from mcsd_jax.verify.base import Verdict, ratio, without
from mcsd_jax.verify.post_order import first_to_pass


class _Parent(NamedTuple):
    """A node's state in Traversal Verification, given that the children processed so far were rejected.

    `weight` is the chance that the path to the node is accepted. `p` and `q` are what is left of the target's and the
    draft's distributions there.
    """

    weight: Float[Array, "*parents"]
    p: Float[Array, "*parents vocab"]
    q: Float[Array, "*parents vocab"]


def judge(
    proposal: Proposal, p: Float[Array, "nodes vocab"], coins: Float[Array, "nodes"]
) -> Verdict:
    """Applies Traversal Verification to one row's tree, whose siblings must have been drawn without replacement."""
    nodes = len(p)
    levels = proposal.level_bounds
    if not levels:
        return Verdict(jnp.zeros((), int), p[0], jnp.ones(1, p.dtype))
    by_level, by_rank = _tables(proposal)

    def weigh(
        parents: Int[Array, "parents"], weights: Array, max_children: int
    ) -> tuple[_Parent, Float[Array, "nodes"]]:
        """Computes the weight of each child of `parents`: the chance that the path to that child is accepted.

        Returns the parents as they are once every child is rejected, and `weights` with the children's filled in.
        """
        children = by_rank.at[parents].get(mode="fill", fill_value=nodes)

        def weigh_rank(rank: Array, state: tuple[_Parent, Array]) -> tuple[_Parent, Array]:
            after, own = jax.vmap(functools.partial(_weigh_child, proposal))(
                state[0], children[:, rank]
            )
            return after, jnp.where(jnp.arange(by_rank.shape[1]) == rank, own[:, None], state[1])

        start = _Parent(
            *(jnp.take(array, parents, axis=0, mode="clip") for array in (weights, p, proposal.q))
        )
        state = (start, jnp.zeros(children.shape, p.dtype))
        needed = (children < nodes).sum(1).max()
        after, of_children = repeat(weigh_rank, state, most=max_children, needed=needed)
        return after, weights.at[children].set(of_children, mode="drop")

    def weigh_level(
        first: int, width: int, max_children: int, level: Array, state: tuple[Array, Array]
    ) -> tuple[Array, Array]:
        parents = by_level[first + level, :width]
        after, weights = weigh(parents, state[0], max_children)
        return weights, state[1].at[parents].set(after.weight, mode="drop")

    # A node's weight is the chance that the path to it is accepted. The loop carries two arrays: the weight that each
    # node got from its parent, and the weight that it has left once all of its children are rejected. The second is the
    # probability of the node's own accept-or-reject test.
    state = (jnp.zeros(nodes, p.dtype).at[0].set(1.0), jnp.zeros(nodes, p.dtype))
    first = 0
    for (width, max_children), alike in itertools.groupby(levels):
        count = len(list(alike))
        needed = (by_level[first:, 0] < nodes).sum()
        state = repeat(
            functools.partial(weigh_level, first, width, max_children),
            state,
            most=count,
            needed=needed,
            unroll=1,
        )
        first += count
    weights, left = state
    odds = jnp.where(by_rank[:, 0] < nodes, left, weights).at[0].set(1.0)
    node = first_to_pass(proposal, coins, odds)
    # Recomputing the chosen node's residual distribution costs less than storing that of every node.
    return Verdict(node, weigh(node[None], weights, by_rank.shape[1])[0].p[0], odds)


def _weigh_child(
    proposal: Proposal, parent: _Parent, child: Int[Array, ""]
) -> tuple[_Parent, Float[Array, ""]]:
    """Returns the parent's state once `child` is rejected, and the chance that the path to `child` is accepted.

    If `child` is past the last node, it is padding, and the parent is unchanged.
    """
    weight, p, q = parent
    exists = child < len(proposal.tokens)
    token = proposal.tokens[child]
    sampled = exists & (proposal.kinds[child] == Kind.SAMPLED)
    excess = jnp.maximum(weight * p - jnp.where(sampled, q, jnp.arange(len(p)) == token), 0.0)
    mass = excess.sum()
    after = _Parent(
        # If the target's distribution holds a NaN, the node keeps its chance of acceptance. The path can then end
        # there, and the row finishes as NONFINITE.
        weight=jnp.where(exists & ~jnp.isnan(mass), ratio(mass, mass + (1 - weight)), weight),
        p=jnp.where(exists & (mass > 0), ratio(excess, mass), p),
        q=jnp.where(sampled, without(q, token), q),
    )
    return after, jnp.minimum(ratio(weight * p[token], jnp.where(sampled, q[token], 1.0)), 1.0)


def _tables(
    proposal: Proposal,
) -> tuple[Int[Array, "levels parents"], Int[Array, "nodes children"]]:
    """Lists the parents in each level, and the children of each node. Both are padded with the number of nodes."""
    nodes = len(proposal.tokens)
    bounds = proposal.level_bounds
    numbers = jnp.arange(nodes, dtype=jnp.int32)

    def listed(members: Array, width: int) -> Array:
        places = jnp.where(members, jnp.cumsum(members, axis=1) - 1, -1)
        return jnp.where(places[:, None] == jnp.arange(width)[:, None], numbers, nodes).min(-1)

    children = (proposal.parents == numbers[:, None]) & proposal.live
    parents = (proposal.depths == jnp.arange(len(bounds))[:, None]) & children.any(1)
    max_parents, max_siblings = map(max, zip(*bounds, strict=True))
    return listed(parents, max_parents), listed(children, max_siblings)
