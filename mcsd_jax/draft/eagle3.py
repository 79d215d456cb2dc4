"""EAGLE-3 (Li et al., arXiv 2503.01840): one layer that goes on from the target's own states.

Slot `i` pairs the target's features at position `i` with token `i + 1`. The target has not read a drafted node, so
that node's slot takes its parent's output in the place of features.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from mcsd_jax.draft.context import Context
from mcsd_jax.draft.expander import Frontier
from mcsd_jax.draft.network import Network, static, stored_as
from mcsd_jax.draft.shape import PREVIOUS
from mcsd_jax.models.architecture import States, Step
from mcsd_jax.models.cache.full import Cache, KeyValues
from mcsd_jax.models.layout import Weight, layout
from mcsd_jax.models.prefill import Seen, causal
from mcsd_jax.models.protocol import Model

Mix = Callable[[int, Any, States], tuple[States, Any]]  # a layer's attention, from its number, block and inputs


class _State(NamedTuple):
    """A slot for each token that the target has read, and the features in the last, which the root is paired with."""

    cache: Cache
    features: Float[Array, "batch width"]


class _Work(NamedTuple):
    entries: KeyValues
    outputs: Float[Array, "batch slots width"]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class Eagle3(Network):
    """The flags have the names that checkpoints give them.

    Attributes:
        norm_before_fc, fc_norm: normalise the target's states first: all together, or each alone.
        norm_before_residual: the residual stream starts from the normalised features.
        norm_output: a child gets its parent's output after the final norm.
    """

    norm_before_fc: bool = static(default=False)
    fc_norm: bool = static(default=False)
    norm_before_residual: bool = static(default=False)
    norm_output: bool = static(default=False)

    def own_layout(self) -> dict[str, Weight]:
        width, taps = self.architecture.width, len(self.layers)
        doubled = layout(dataclasses.replace(self.architecture, width=2 * width))
        weights = {path: doubled[path] for path in ("blocks.0.query.weight", "blocks.0.key_value.weight")}
        weights["hidden_norm.weight"] = stored_as("layers.0.hidden_norm.weight", width)
        if self.norm_before_fc:
            weights["input_norm.weight"] = stored_as("input_norm.weight", taps * self.target_width)
        for tap in range(taps * self.fc_norm):
            weights[f"fc_norm.{tap}.weight"] = stored_as(f"fc_norm.{tap}.weight", self.target_width)
        return weights

    def features(self, states: Sequence[States]) -> States:
        if self.fc_norm:
            states = [self.norm(f"fc_norm.{tap}")(each) for tap, each in enumerate(states)]
        joined = jnp.concatenate(states, axis=-1)
        return self.linear("fc")(self.norm("input_norm")(joined) if self.norm_before_fc else joined)

    def run(
        self, target: Model, tokens: Int[Array, "batch tokens"], features: States, mix: Mix
    ) -> tuple[States, States, list[Any]]:
        """What the output layer reads, what a child takes as its features, and each layer's entries."""
        normed, entries = self.norm("hidden_norm")(features), []
        x = normed if self.norm_before_residual else features
        for number, block in enumerate(self.blocks()):
            inputs = block.attention_norm(x if number else self.embedded(target, tokens))
            branch, own = mix(number, block, inputs if number else jnp.concatenate([inputs, normed], axis=-1))
            x = block.after_mixer(x, branch)
            entries.append(own)
        hidden = self.norm("final_norm")(x)
        return hidden, hidden if self.norm_output else x, entries

    def init(self, batch: int, capacity: int) -> _State:
        return _State(self.empty_cache(batch, capacity), jnp.zeros((batch, self.architecture.width), jnp.float32))

    def observe(self, state: _State, seen: Seen) -> _State:
        # Accepted nodes get their slots anew, from true features. Only the keys and values are ever computed.
        following = jnp.take_along_axis(seen.text.tokens, seen.positions + 1, axis=1, mode="clip").clip(0)
        features, (_, mask) = self.features(seen.states), causal(*following.shape)
        *_, entries = self.run(seen.target, following, features, _attending(state.cache, seen.positions, mask))
        last = jnp.take_along_axis(features, (seen.counts - 1).clip(0)[:, None, None], axis=1)[:, 0]
        last = jnp.where(seen.counts[:, None] > 0, last, state.features)
        return _State(state.cache.append(KeyValues.stack(entries), seen.counts), last)

    def begin(self, state: _State, context: Context, depth: int, fed: int) -> _Work:
        # The root's parent is in the first slot, which so holds its features.
        return _Work(state.cache.blank(depth * fed), jnp.repeat(state.features[:, None], depth * fed, axis=1))

    def expand(self, state: _State, work: _Work, frontier: Frontier, context: Context) -> tuple[Array, Array, _Work]:
        # The root's slot is run again here, so that every level is alike. The token before it has one in the cache.
        cache = dataclasses.replace(state.cache, lengths=(state.cache.lengths - 1).clip(0))
        visible = frontier.visible.at[..., PREVIOUS].set(False)
        cache = cache.with_pending(work.entries, frontier.slot_positions - 1, visible)
        alone = jnp.broadcast_to(jnp.eye(frontier.tokens.shape[1], dtype=bool), frontier.mask.shape)
        features = jnp.take_along_axis(work.outputs, frontier.parent_slots[..., None], axis=1)
        mix = _attending(cache, frontier.positions - 1, alone)
        hidden, outputs, entries = self.run(context.target, frontier.tokens.clip(0), features, mix)
        work = _Work(
            work.entries.written(cache.encode(KeyValues.stack(entries)), frontier.slot),
            jax.lax.dynamic_update_slice_in_dim(work.outputs, outputs, frontier.slot, axis=1),
        )
        return hidden, self.logits(context.target, hidden), work


def _attending(cache: Cache, positions: Int[Array, "batch tokens"], mask: Bool[Array, "batch tokens tokens"]) -> Mix:
    def mix(number: int, block: Any, inputs: States) -> tuple[States, Any]:
        mixer = block.layer.mixer
        return mixer(block, inputs, Step(positions, mixer.rotary.angles(positions), mask, cache, jnp.int32(number)))

    return mix
