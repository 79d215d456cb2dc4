"""The multi-token head in a target's checkpoint: one extra layer like the target's, run once for each tree level."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from mcsd_jax.draft.sources.network import attention_input, stored_as
from mcsd_jax.draft.sources.stepping import Entry, Mix, Stepping
from mcsd_jax.models.architecture import States
from mcsd_jax.models.layout import Weight
from mcsd_jax.models.protocol import Model


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class MultiToken(Stepping):
    """A drafter made of the multi-token prediction (MTP) layer in the target's own checkpoint.

    Each token is paired with the preceding hidden state, taken after the final norm: the target's for the root, and
    this layer's own for deeper nodes.
    """

    def own_layout(self) -> dict[str, Weight]:
        width = self.architecture.width
        return {
            "fc.weight": stored_as("fc.weight", width, 2 * width),
            "token_norm.weight": stored_as("pre_fc_norm_embedding.weight", width),
            "hidden_norm.weight": stored_as("pre_fc_norm_hidden.weight", width),
        }

    def features(self, states: Sequence[States]) -> States:
        return states[0]

    def run(
        self, target: Model, tokens: Int[Array, "batch tokens"], features: States, mix: Mix[Entry]
    ) -> tuple[States, States, list[Entry]]:
        halves = (
            self.norm("token_norm")(self.embedded(target, tokens)),
            self.norm("hidden_norm")(features),
        )
        x = self.linear("fc")(jnp.concatenate(halves, axis=-1))
        [block] = self.blocks()
        branch, entries = mix(0, block, attention_input(block, x))
        hidden = self.norm("final_norm")(block.after_mixer(x, branch))
        return hidden, hidden, [entries]
