"""The walk that the rules of Multi-Candidate Speculative Decoding share (Yang et al., arXiv 2401.06706)."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from mcsd_jax.core.proposal import Kind, Proposal
from mcsd_jax.verify.base import Verdict, ratio, residual


class _Position(NamedTuple):
    node: Int[Array, ""]  # This is the deepest node accepted so far.
    child: Int[Array, ""]  # This is its next child to try, or 0 if none is left.
    p: Float[Array, "vocab"]
    q: Float[Array, "vocab"]
    odds: Float[Array, "nodes"]


def walk(
    proposal: Proposal,
    p: Float[Array, "nodes vocab"],
    coins: Float[Array, "nodes"],
    next_q: Callable[[Float[Array, "vocab"], Int[Array, ""]], Float[Array, "vocab"]],
) -> Verdict:
    """Starting at the root, tries a node's children in order, and descends into the first one that is accepted.

    `next_q(q, token)` gives the distribution from which the sibling after a sampled `token` was drawn.
    """
    nodes, vocab = p.shape

    def child_after(previous: Array, parent: Array) -> Array:
        is_child = (proposal.parents == parent) & proposal.live
        return (is_child & (jnp.arange(nodes) > previous)).argmax()

    def try_child(at: _Position) -> _Position:
        token = proposal.tokens[at.child]
        sampled = proposal.kinds[at.child] == Kind.SAMPLED
        # A child that was chosen without a random draw, as by prompt look-up, has a one-hot draft distribution,
        # whatever `q` says.
        drawn_from = jnp.where(sampled, at.q, jnp.arange(vocab) == token)
        odds = jnp.minimum(ratio(at.p[token], drawn_from[token]), 1.0)
        accepted = coins[at.child] < odds
        node = jnp.where(accepted, at.child, at.node)
        return _Position(
            node=node,
            child=child_after(at.child, node),
            p=jnp.where(accepted, p[at.child], residual(at.p, drawn_from)),
            q=jnp.where(
                accepted, proposal.q[at.child], jnp.where(sampled, next_q(at.q, token), at.q)
            ),
            odds=at.odds.at[at.child].set(odds),
        )

    root = jnp.zeros((), int)
    start = _Position(root, child_after(root, root), p[0], proposal.q[0], jnp.zeros(nodes, p.dtype))
    end = jax.lax.while_loop(lambda at: at.child > 0, try_child, start)
    return Verdict(end.node, end.p, end.odds)
