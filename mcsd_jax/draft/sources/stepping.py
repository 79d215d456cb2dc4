"""Drafters that continue from the target's hidden states one token at a time, as EAGLE does.

The drafter's input at position `i` pairs the target's features at position `i` with token `i + 1`. The target has not
read a drafted node, so the node's children are paired with the drafter's own output in place of those features.
"""

import abc
import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from mcsd_jax.draft.context import Context
from mcsd_jax.draft.shapes.base import PREVIOUS
from mcsd_jax.draft.sources.base import Frontier
from mcsd_jax.draft.sources.network import Network, angles_of
from mcsd_jax.models.architecture import States, Step
from mcsd_jax.models.cache.full import Cache, KeyValues
from mcsd_jax.models.layers.block import Block
from mcsd_jax.models.prefill import Seen
from mcsd_jax.models.protocol import Model, causal

# This is what attention returns beside its output: the layer's new keys and values while decoding, and None in
# training.
Entry = TypeVar("Entry")
# Runs a layer's attention, given the layer's number, block and inputs. It returns the output and the new cache entries.
Mix = Callable[[int, Block, States], tuple[States, Entry]]


class _SteppingState(NamedTuple):
    """An EAGLE-like drafter's state between rounds: its KV cache, and the `features` for the next tree's root.

    Such a drafter pairs each token with features made from the target's hidden states at the token before.
    """

    cache: Cache
    features: Float[Array, "batch width"]


class _ExpandedNodes(NamedTuple):
    """The drafter's keys, values and output hidden states, for the tree nodes that it has run on in this round."""

    entries: KeyValues
    outputs: Float[Array, "batch nodes width"]


class Stepping(Network):
    """An EAGLE-like drafter, which runs its layers once for each level of a tree.

    A subclass says how the target's hidden states become features, and how its layers combine those with a token.
    """

    @abc.abstractmethod
    def features(self, states: Sequence[States]) -> States:
        """Turns the target's hidden states into the features that the drafter reads beside each token.

        `states` are those at `layers`, or only the last hidden state if `layers` is empty.
        """

    @abc.abstractmethod
    def run(
        self, target: Model, tokens: Int[Array, "batch tokens"], features: States, mix: Mix[Entry]
    ) -> tuple[States, States, list[Entry]]:
        """Runs the drafter's layers on `tokens` and their `features`, with `mix` as the attention.

        Returns the hidden states for the LM head, the features to pair with each token's children, and each layer's new
        keys and values.
        """

    def init(self, batch: int, capacity: int) -> _SteppingState:
        return _SteppingState(
            self.empty_cache(batch, capacity),
            jnp.zeros((batch, self.architecture.width), jnp.float32),
        )

    def observe(self, state: _SteppingState, seen: Seen) -> _SteppingState:
        # While drafting, the drafter's own outputs replaced the target's hidden states. Those are now known, so the
        # accepted tokens are run again on them, to get the keys and values for the cache.
        following = jnp.take_along_axis(
            seen.text.tokens, seen.positions + 1, axis=1, mode="clip"
        ).clip(0)
        features = self.features(seen.states or [seen.hidden])
        _, mask = causal(*following.shape)
        *_, entries = self.run(
            seen.target, following, features, _attending(state.cache, seen.positions, mask)
        )
        last = seen.latest(features, state.features)
        return _SteppingState(state.cache.append(KeyValues.stack(entries), seen.counts), last)

    def begin(
        self, state: _SteppingState, context: Context, depth: int, fed: int
    ) -> _ExpandedNodes:
        # Each node reads its parent's output from this buffer. The root reads index 0, so the buffer is filled with the
        # features from the target's hidden states.
        return _ExpandedNodes(
            state.cache.blank(depth * fed), jnp.repeat(state.features[:, None], depth * fed, axis=1)
        )

    def expand(
        self, state: _SteppingState, work: _ExpandedNodes, frontier: Frontier, context: Context
    ) -> tuple[Array, Array, _ExpandedNodes]:
        # The KV cache already ends with an entry for the tree's root. Hiding that entry and running the root again lets
        # every level of the tree share this code.
        cache = dataclasses.replace(state.cache, lengths=(state.cache.lengths - 1).clip(0))
        visible = frontier.visible.at[..., PREVIOUS].set(False)
        cache = cache.with_pending(work.entries, frontier.slot_positions - 1, visible)
        alone = jnp.broadcast_to(jnp.eye(frontier.tokens.shape[1], dtype=bool), frontier.mask.shape)
        features = jnp.take_along_axis(work.outputs, frontier.parent_slots[..., None], axis=1)
        mix = _attending(cache, frontier.positions - 1, alone)
        hidden, outputs, entries = self.run(context.target, frontier.tokens.clip(0), features, mix)
        work = _ExpandedNodes(
            work.entries.written(cache.encode(KeyValues.stack(entries)), frontier.slot),
            jax.lax.dynamic_update_slice_in_dim(work.outputs, outputs, frontier.slot, axis=1),
        )
        return hidden, self.logits(context.target, hidden), work


def _attending(
    cache: Cache, positions: Int[Array, "batch tokens"], mask: Bool[Array, "batch tokens tokens"]
) -> Mix[Sequence[Array]]:
    def mix(number: int, block: Block, inputs: States) -> tuple[States, Sequence[Array]]:
        step = Step(
            positions, angles_of(block, positions), mask, cache.for_layer(number), jnp.int32(number)
        )
        return block.layer.mixer(block, inputs, step)

    return mix
