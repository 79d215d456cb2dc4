"""Verification by shared noise, after Daliri, Musco and Suresh (arXiv 2408.07978), who treat chains.

The target picks its token at each node by the noise of `core.noise`, exactly as plain decoding would, and the child
that has this token is accepted. The drafter has no say in the output, so it may shape its tree in any way.
"""

import jax.numpy as jnp
from jaxtyping import Array, Float

from mcsd_jax.core.proposal import Proposal
from mcsd_jax.verify.base import Verdict


def judge(
    proposal: Proposal, p: Float[Array, "nodes vocab"], coins: Float[Array, "nodes"]
) -> Verdict:
    """Accepts the longest path on which every node holds the token that the target picked at its parent.

    The target has already sampled at each node, and `p` is one-hot at that token. So the random numbers in `coins` are
    not needed.
    """
    is_picked = proposal.live & (p[proposal.parents.clip(0), proposal.tokens] > 0)
    is_picked = is_picked.at[0].set(True)
    is_reached = (is_picked | ~proposal.ancestors).all(-1)
    node = jnp.where(is_reached, proposal.depths, -1).argmax()
    return Verdict(node, p[node], jnp.zeros(len(p), p.dtype))
