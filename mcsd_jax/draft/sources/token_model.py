"""Expanding nodes with a small language model."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from mcsd_jax.draft.context import Context
from mcsd_jax.draft.head import embedding_of
from mcsd_jax.draft.shapes.base import PREVIOUS
from mcsd_jax.draft.sources.base import Expander, Frontier
from mcsd_jax.models.cache import groups
from mcsd_jax.models.prefill import Seen
from mcsd_jax.models.protocol import Model, causal, feed


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class TokenModel(Expander):
    """Its state is the model's cache, with all but each row's last two tokens. Its work is each slot's entries."""

    model: Model

    rewinds = True

    @property
    def context_length(self) -> int:
        return self.model.context_length

    @property
    def models(self) -> tuple[Model]:
        return (self.model,)

    def init(self, batch: int, capacity: int) -> Any:
        return self.model.init_cache(batch, capacity)

    def begin(self, state: Any, context: Context, depth: int, fed: int) -> Any:
        return groups.map_groups(lambda group: group.blank(depth * fed), state)

    def embed(self, tokens: Array) -> Array:
        return embedding_of(self.model, tokens)

    def expand(self, state: Any, work: Any, frontier: Frontier, context: Context) -> tuple[Array, Array, Any]:
        cache = groups.with_pending(state, work, frontier.slot_positions, frontier.visible)
        hidden, entries, _ = feed(
            self.model, frontier.tokens, frontier.positions, frontier.mask, cache, live=frontier.live
        )
        work = groups.map_groups(
            lambda group, old, new: old.written(group.encode(new), frontier.slot), state, work, entries
        )
        return hidden, self.model.logits(hidden), work

    def observe(self, state: Any, seen: Seen) -> Any:
        (offsets, _), cached = causal(*seen.positions.shape), groups.lengths_of(state)
        missing = (seen.text.length - 2).clip(0, self.model.context_length) - cached
        counts = jnp.where(seen.counts > 0, missing.clip(max=offsets.shape[1]), 0)
        if seen.path is None:
            positions = cached[:, None] + offsets
            tokens = jnp.take_along_axis(seen.text.tokens, positions, axis=1, mode="clip")
            output = feed(self.model, tokens, positions, None, state, live=offsets < counts[:, None])
            return groups.append(state, output.entries, counts)
        # It has fed these already, after the token before the root, if there is one.
        from_previous = jnp.roll(seen.path, 1, axis=1).at[:, 0].set(PREVIOUS)
        return groups.commit(state, seen.work, jnp.where(seen.positions[:, :1] > 0, from_previous, seen.path), counts)
