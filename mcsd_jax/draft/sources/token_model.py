"""Expanding nodes with a small language model."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from mcsd_jax.core.sharding import Placement
from mcsd_jax.draft.context import Context
from mcsd_jax.draft.shapes.base import PREVIOUS
from mcsd_jax.draft.sources.base import Expander, Frontier
from mcsd_jax.draft.translated import with_model_changed
from mcsd_jax.models.cache import groups
from mcsd_jax.models.prefill import Seen
from mcsd_jax.models.protocol import Model, backbone, causal, feed, placement_of
from mcsd_jax.models.shrink import keep_tokens, quantize
from mcsd_jax.models.source import Source


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class TokenModel(Expander):
    """Wraps a small language model as an `Expander`, the source of the logits from which a tree is drafted.

    Its state is the model's KV cache, which holds all but each row's last two tokens. During a round, the drafted
    nodes' keys and values are held apart in `work`, and only the accepted path's enter the cache.
    """

    model: Model

    rewinds = True

    @property
    def context_length(self) -> int:
        return self.model.context_length

    @property
    def models(self) -> tuple[Model]:
        return (self.model,)

    @property
    def placement(self) -> Placement:
        return placement_of(self.model)

    @property
    def source(self) -> Source:
        return backbone(self.model).source

    def quantized(self, bits: int) -> "TokenModel":
        return TokenModel(with_model_changed(self.model, functools.partial(quantize, bits=bits)))

    def with_first_tokens(self, count: int) -> "TokenModel":
        return TokenModel(
            with_model_changed(self.model, functools.partial(keep_tokens, count=count))
        )

    def init(self, batch: int, capacity: int) -> PyTree:
        return self.model.init_cache(batch, capacity)

    def begin(self, state: PyTree, context: Context, depth: int, fed: int) -> PyTree:
        return groups.map_groups(lambda group: group.blank(depth * fed), state)

    def embed(self, tokens: Array) -> Array:
        return backbone(self.model).embed(tokens)

    def expand(
        self, state: PyTree, work: PyTree, frontier: Frontier, context: Context
    ) -> tuple[Array, Array, PyTree]:
        cache = groups.with_pending(state, work, frontier.slot_positions, frontier.visible)
        hidden, entries, _ = feed(
            self.model,
            frontier.tokens,
            frontier.positions,
            frontier.mask,
            cache,
            live=frontier.live,
        )
        work = groups.map_groups(
            lambda group, old, new: old.written(group.encode(new), frontier.slot),
            state,
            work,
            entries,
        )
        return hidden, self.model.logits(hidden), work

    def observe(self, state: PyTree, seen: Seen) -> PyTree:
        offsets, _ = causal(*seen.positions.shape)
        cached = groups.lengths_of(state)
        missing = (seen.text.length - 2).clip(0, self.model.context_length) - cached
        counts = jnp.where(seen.counts > 0, missing.clip(max=offsets.shape[1]), 0)
        if seen.path is None:
            positions = cached[:, None] + offsets
            tokens = jnp.take_along_axis(seen.text.tokens, positions, axis=1, mode="clip")
            output = feed(
                self.model, tokens, positions, None, state, live=offsets < counts[:, None]
            )
            return groups.append(state, output.entries, counts)
        # The model computed keys and values for the accepted path while it drafted, so those are committed. They start
        # with the token before the root, unless the root is the text's first token.
        from_previous = jnp.roll(seen.path, 1, axis=1).at[:, 0].set(PREVIOUS)
        return groups.commit(
            state, seen.work, jnp.where(seen.positions[:, :1] > 0, from_previous, seen.path), counts
        )
