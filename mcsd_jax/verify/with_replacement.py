"""Multi-candidate speculative sampling with independent draws (Yang et al., arXiv 2401.06706)."""

from jaxtyping import Array, Float

from mcsd_jax.core.proposal import Proposal
from mcsd_jax.verify.base import Verdict
from mcsd_jax.verify.walk import walk


def judge(
    proposal: Proposal, p: Float[Array, "nodes vocab"], coins: Float[Array, "nodes"]
) -> Verdict:
    """Rejection sampling over each node's children in turn, for siblings that were drawn with replacement.

    All came from the same draft distribution, so a token that repeats is tried again.
    """
    return walk(proposal, p, coins, next_q=lambda q, _: q)
