"""EAGLE-3 (Li et al., arXiv 2503.01840): a drafter that reads the inputs of several target layers."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from mcsd_jax.draft.sources.network import attention_input, stored_as
from mcsd_jax.draft.sources.stepping import Entry, Mix, Stepping
from mcsd_jax.kernels.quantized import static
from mcsd_jax.models.architecture import States
from mcsd_jax.models.layout import Weight, layout
from mcsd_jax.models.protocol import Model


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class Eagle3(Stepping):
    """An EAGLE-3 network. Its flags have the names that published configs give them.

    Attributes:
        norm_before_fc: whether the target's states are normalised together, after they are concatenated.
        fc_norm: whether each of the target's states is normalised alone, before they are concatenated.
        norm_before_residual: whether the residual stream starts from the normalised features.
        norm_output: whether a child gets its parent's output after the final norm, rather than before it.
    """

    norm_before_fc: bool = static(default=False)
    fc_norm: bool = static(default=False)
    norm_before_residual: bool = static(default=False)
    norm_output: bool = static(default=False)

    def own_layout(self) -> dict[str, Weight]:
        width = self.architecture.width
        layers_read = len(self.layers)
        doubled = layout(dataclasses.replace(self.architecture, width=2 * width))
        weights = {
            path: doubled[path] for path in ("blocks.0.query.weight", "blocks.0.key_value.weight")
        }
        weights["hidden_norm.weight"] = stored_as("layers.0.hidden_norm.weight", width)
        if self.norm_before_fc:
            weights["input_norm.weight"] = stored_as(
                "input_norm.weight", layers_read * self.target_width
            )
        if self.fc_norm:
            for index in range(layers_read):
                path = f"fc_norm.{index}.weight"
                weights[path] = stored_as(path, self.target_width)
        return weights

    def features(self, states: Sequence[States]) -> States:
        if self.fc_norm:
            states = [self.norm(f"fc_norm.{index}")(each) for index, each in enumerate(states)]
        joined = jnp.concatenate(states, axis=-1)
        return self.linear("fc")(self.norm("input_norm")(joined) if self.norm_before_fc else joined)

    def run(
        self, target: Model, tokens: Int[Array, "batch tokens"], features: States, mix: Mix[Entry]
    ) -> tuple[States, States, list[Entry]]:
        normed = self.norm("hidden_norm")(features)
        entries = []
        x = normed if self.norm_before_residual else features
        for number, block in enumerate(self.blocks()):
            inputs = attention_input(block, x if number else self.embedded(target, tokens))
            branch, own = mix(
                number, block, inputs if number else jnp.concatenate([inputs, normed], axis=-1)
            )
            x = block.after_mixer(x, branch)
            entries.append(own)
        hidden = self.norm("final_norm")(x)
        return hidden, hidden if self.norm_output else x, entries
