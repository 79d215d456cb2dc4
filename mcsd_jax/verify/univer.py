"""UniVer (arXiv 2605.04543), a rule that judges a whole tree, with siblings drafted as in arXiv 2502.18779.

A node's children are the draft's most likely tokens, and one token sampled from the rest. The sampled child is accepted
as often as `p` allows, and the others share the probability that is left. As in `traversal`, the path ends at the first
node in post-order whose coin passes.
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
    """Applies the UniVer acceptance rule to one row's tree, in which each node has at most one sampled child."""
    numbers = jnp.arange(len(p))
    parents = proposal.parents.clip(0)
    tokens = proposal.tokens
    children = (proposal.parents == numbers[:, None]) & proposal.live
    sampled = proposal.kinds == Kind.SAMPLED
    earlier = proposal.earlier_siblings
    # Two siblings that were not sampled may hold the same token, as when prompt look-up guesses the draft's top token.
    # Only the first of the two then counts.
    is_fixed_child = (proposal.kinds == Kind.FIXED) & (numbers > 0)
    is_repeat = (earlier & (tokens[:, None] == tokens) & ~sampled).any(1)
    picked = is_fixed_child & ~is_repeat
    q = jnp.where((children & sampled).any(1, keepdims=True), proposal.q, 0.0)

    def excess(weights: Array) -> Array:
        return jnp.maximum(weights[:, None] * p - q, 0.0)

    def weigh_level(depth: Array, weights: Array) -> Array:
        residuals = excess(weights)
        of_draw = jnp.minimum(ratio(weights[parents] * p[parents, tokens], q[parents, tokens]), 1.0)
        draw_is_rejected = 1 - jnp.where(children & sampled, of_draw, 0).sum(1)
        left = ratio(draw_is_rejected, (1 - weights) + residuals.sum(1))
        shares = jnp.where(
            sampled, of_draw, jnp.where(picked, left[parents] * residuals[parents, tokens], 0.0)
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
    # If the target's distribution holds a NaN, the node keeps its chance of acceptance. The path can then end there,
    # and the row finishes as NONFINITE.
    odds = jnp.where(jnp.isnan(mass), weights, ratio(mass, mass + (1 - weights))).at[0].set(1.0)
    node = first_to_pass(proposal, coins, odds)
    return Verdict(node, jnp.where(mass[node] > 0, ratio(rest[node], mass[node]), p[node]), odds)
