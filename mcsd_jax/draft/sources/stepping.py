"""Drafters that go on from the target's own states, one token at a time.

Slot `i` pairs the target's features at position `i` with token `i + 1`. The target has not read a drafted node, so
that node's slot takes its parent's output in the place of features.
"""

import abc
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from mcsd_jax.draft.context import Context
from mcsd_jax.draft.shapes.base import PREVIOUS
from mcsd_jax.draft.sources.base import Frontier
from mcsd_jax.draft.sources.network import Network
from mcsd_jax.models.architecture import States, Step
from mcsd_jax.models.cache.full import Cache, KeyValues
from mcsd_jax.models.prefill import Seen
from mcsd_jax.models.protocol import Model, causal

Mix = Callable[[int, Any, States], tuple[States, Any]]  # a layer's attention, from its number, block and inputs


class _State(NamedTuple):
    """A slot for each token that the target has read, and the features in the last, which the root is paired with."""

    cache: Cache
    features: Float[Array, "batch width"]


class _Work(NamedTuple):
    entries: KeyValues
    outputs: Float[Array, "batch slots width"]


class Stepping(Network):
    """A subclass says what the features are, and how its layers join them with a token."""

    @abc.abstractmethod
    def features(self, states: Sequence[States]) -> States:
        """From the target's states at its `layers`, or from the last hidden state if it names none."""

    @abc.abstractmethod
    def run(
        self, target: Model, tokens: Int[Array, "batch tokens"], features: States, mix: Mix
    ) -> tuple[States, States, list[Any]]:
        """What the output layer reads, what a child takes as its features, and each layer's entries."""

    def init(self, batch: int, capacity: int) -> _State:
        return _State(self.empty_cache(batch, capacity), jnp.zeros((batch, self.architecture.width), jnp.float32))

    def observe(self, state: _State, seen: Seen) -> _State:
        # Accepted nodes get their slots anew, from true features. Only the keys and values are ever computed.
        following = jnp.take_along_axis(seen.text.tokens, seen.positions + 1, axis=1, mode="clip").clip(0)
        features, (_, mask) = self.features(seen.states or [seen.hidden]), causal(*following.shape)
        *_, entries = self.run(seen.target, following, features, _attending(state.cache, seen.positions, mask))
        last = seen.latest(features, state.features)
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
