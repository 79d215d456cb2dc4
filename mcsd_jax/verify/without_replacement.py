"""Multi-candidate speculative sampling without replacement (Yang et al., arXiv 2401.06706)."""

from jaxtyping import Array, Float

from mcsd_jax.core.proposal import Proposal
from mcsd_jax.verify.base import Verdict, without
from mcsd_jax.verify.walk import walk


def judge(
    proposal: Proposal, p: Float[Array, "nodes vocab"], coins: Float[Array, "nodes"]
) -> Verdict:
    """Rejection sampling over each node's children in turn, for siblings that were drawn without replacement.

    Each came from the draft's distribution with its earlier siblings' tokens removed.
    """
    return walk(proposal, p, coins, next_q=without)
