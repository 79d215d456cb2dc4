"""A whole-tree rule for top picks and one draw, after UniVer (arXiv 2605.04543), drafted as in arXiv 2502.18779.

The sampled child takes what it can of `p`, and the fixed picks share what it leaves. As in `traversal`, the path
ends at the first node in post-order whose coin passes.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from mcsd_jax.core.proposal import Kind, Proposal
from mcsd_jax.verify.base import Verdict, ratio
from mcsd_jax.verify.post_order import first_to_pass


def judge(
    proposal: Proposal, p: Float[Array, "nodes vocab"], coins: Float[Array, "nodes"]
) -> Verdict:
    """A node may have any fixed children, and at most one that is sampled."""
    numbers = jnp.arange(len(p))
    parents = proposal.parents.clip(0)
    tokens = proposal.tokens
    children = (proposal.parents == numbers[:, None]) & proposal.live
    sampled = proposal.kinds == Kind.SAMPLED
    earlier = proposal.earlier_siblings
    # A look-up may have guessed a token that is a top pick too, and its share goes to the first of them.
    picked = (
        (proposal.kinds == Kind.FIXED)
        & (numbers > 0)
        & ~(earlier & (tokens[:, None] == tokens) & ~sampled).any(1)
    )
    q = jnp.where((children & sampled).any(1, keepdims=True), proposal.q, 0.0)

    def excess(weights: Array) -> Array:
        return jnp.maximum(weights[:, None] * p - q, 0.0)

    def weigh_level(depth: Array, weights: Array) -> Array:
        owed = excess(weights)
        of_draw = jnp.minimum(ratio(weights[parents] * p[parents, tokens], q[parents, tokens]), 1.0)
        left = ratio(
            1 - jnp.where(children & sampled, of_draw, 0).sum(1), (1 - weights) + owed.sum(1)
        )
        shares = jnp.where(
            sampled, of_draw, jnp.where(picked, left[parents] * owed[parents, tokens], 0.0)
        )
        given_earlier_failed = jnp.minimum(
            ratio(shares, 1 - jnp.where(earlier, shares, 0).sum(1)), 1.0
        )
        return jnp.where(proposal.live & (proposal.depths == depth), given_earlier_failed, weights)

    weights = jax.lax.fori_loop(
        1, proposal.depths.max() + 1, weigh_level, (numbers == 0).astype(p.dtype)
    )
    rest = excess(weights).at[jnp.where(picked, parents, len(p)), tokens].set(0.0, mode="drop")
    mass = rest.sum(1)
    # A node whose `p` is not finite keeps its weight, so that the fault is reached and reported.
    odds = jnp.where(jnp.isnan(mass), weights, ratio(mass, mass + (1 - weights))).at[0].set(1.0)
    node = first_to_pass(proposal, coins, odds)
    return Verdict(node, jnp.where(mass[node] > 0, ratio(rest[node], mass[node]), p[node]), odds)
