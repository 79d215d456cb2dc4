"""Traversal Verification (Weng et al., arXiv 2505.12398). On a chain it is block verification (arXiv 2403.10444).

It judges whole paths, so a likely token can make up for an unlikely one before it. Each node gets a weight from
the top down, and the path ends at the first node in post-order whose coin passes.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from mcsd_jax.proposal import Kind, Proposal
from mcsd_jax.verify.base import Verdict, ratio, without
from mcsd_jax.verify.post_order import first_to_pass


class _Weighing(NamedTuple):
    parent: Int[Array, ""]  # whose children are being weighed
    p: Float[Array, "vocab"]
    q: Float[Array, "vocab"]
    weights: Float[Array, "nodes"]  # a parent's falls with each child weighed


def judge(proposal: Proposal, p: Float[Array, "nodes vocab"], coins: Float[Array, "nodes"]) -> Verdict:
    """Siblings must have been drawn without replacement."""
    nodes, vocab = p.shape
    numbers = jnp.arange(nodes, dtype=jnp.int32)

    def weigh(at: _Weighing, child: Array) -> tuple[_Weighing, Array]:
        parent, token = proposal.parents[child], proposal.tokens[child]
        sampled, weight = proposal.kinds[child] == Kind.SAMPLED, at.weights[parent]
        target = jnp.where(parent == at.parent, at.p, p[parent])
        draft = jnp.where(parent == at.parent, at.q, proposal.q[parent])
        drawn_from = jnp.where(sampled, draft, jnp.arange(vocab) == token)
        excess = jnp.maximum(weight * target - drawn_from, 0.0)
        mass = excess.sum()
        # A node whose `p` is not finite keeps its weight, so that the fault is reached and reported.
        left = jnp.where(jnp.isnan(mass), weight, ratio(mass, mass + (1 - weight)))
        own = jnp.minimum(ratio(weight * target[token], drawn_from[token]), 1.0)
        weighed = _Weighing(
            parent=parent,
            p=jnp.where(mass > 0, ratio(excess, mass), target),
            q=jnp.where(sampled, without(draft, token), draft),
            weights=at.weights.at[parent].set(left).at[child].set(own),
        )
        at = jax.tree.map(lambda new, old: jnp.where(proposal.live[child], new, old), weighed, at)
        return at, at.p

    start = _Weighing(numbers[0], p[0], proposal.q[0], (numbers == 0).astype(p.dtype))
    end, residuals = jax.lax.scan(weigh, start, numbers[1:])
    odds = end.weights.at[0].set(1.0)
    node = first_to_pass(proposal, coins, odds)
    last_child = jnp.where((proposal.parents == node) & proposal.live, numbers, 0).max()
    distribution = p[node] if nodes == 1 else jnp.where(last_child > 0, residuals[last_child - 1], p[node])
    return Verdict(node, distribution, odds)
