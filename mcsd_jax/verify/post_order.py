"""How `traversal` and `univer`, which judge a whole tree at once, choose the end of the accepted path."""

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from mcsd_jax.core.proposal import Proposal


def first_to_pass(
    proposal: Proposal, coins: Float[Array, "nodes"], odds: Float[Array, "nodes"]
) -> Int[Array, ""]:
    """Returns the end of the accepted path: the first node, children before parents, that passes its random test.

    A node passes if its uniform random number in `coins` is under its `odds`. The root comes last, and always passes.
    """
    is_under = proposal.ancestors & proposal.live[:, None]
    subtree_sizes = is_under.sum(0)
    nodes_to_the_left = (is_under * (proposal.earlier_siblings * subtree_sizes).sum(1)).sum(1)
    passed = (coins < odds).at[0].set(True)
    return jnp.where(passed, nodes_to_the_left + subtree_sizes, len(subtree_sizes) + 1).argmin()
