"""How the rules that judge a whole tree choose their path."""

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from mcsd_jax.core.proposal import Proposal


def first_to_pass(
    proposal: Proposal, coins: Float[Array, "nodes"], odds: Float[Array, "nodes"]
) -> Int[Array, ""]:
    """Returns the first node in post-order whose coin passes. The root comes last, and always passes."""
    below = proposal.ancestors & proposal.live[:, None]
    sizes = below.sum(0)
    to_the_left = (below * (proposal.earlier_siblings * sizes).sum(1)).sum(1)
    passed = (coins < odds).at[0].set(True)
    return jnp.where(passed, to_the_left + sizes, len(sizes) + 1).argmin()
