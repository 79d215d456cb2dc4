"""Adaptive length: stop drafting once a rejection is likely (SpecDec++, Huang et al., arXiv 2405.19715).

Stopping only decides whether nodes get children. Tokens already drawn stay, so the output is exact with any head.
"""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from mcsd_jax.draft.base import Context
from mcsd_jax.draft.head import Head


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Stopping:
    """A row stops when the predicted chance that its deepest level is reached falls under 1 - `stop_threshold`.

    Attributes:
        head: predicts each token's acceptance. Without one, the prediction is the draft's own probability.
        min_depth: levels that are always drafted.
    """

    head: Head | None
    min_depth: Int[Array, ""]

    def predict(
        self, hidden: Float[Array, "batch nodes width"], confidence: Float[Array, "batch nodes"], context: Context
    ) -> Float[Array, "batch nodes"]:
        """The chance that each node just fed is accepted, if its parent is."""
        if self.head is None:
            return confidence
        return jnp.nan_to_num(self.head(hidden, confidence, context.sampling.greedy[:, None]))

    def goes_on(
        self,
        depth: Int[Array, ""],
        fed: Float[Array, "batch fed"],
        drawn: Float[Array, "batch drawn"],
        context: Context,
    ) -> Bool[Array, "batch"]:
        """Whether to draft past `depth` levels, given products of predictions along the paths to the last two."""
        # A head judges a token once it has been fed, but the draft's probability is known as soon as it is drawn.
        survival = drawn if self.head is None else fed
        return (depth < self.min_depth) | (survival.sum(-1) >= 1 - context.stop_threshold)
