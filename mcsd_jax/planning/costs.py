"""What a call of a model costs on this device, found in a second or two rather than by compiling the whole model."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from mcsd_jax.core.categorical import draw_several
from mcsd_jax.core.processors import Prefix
from mcsd_jax.core.tree import DynamicTree
from mcsd_jax.draft.growing import TreeDrafter
from mcsd_jax.draft.shapes.dynamic import DynamicShape
from mcsd_jax.models.cache.groups import with_lengths
from mcsd_jax.models.prefill import Seen
from mcsd_jax.models.protocol import Model, causal, feed, placement_of
from mcsd_jax.models.scoring import hidden_width
from mcsd_jax.models.transformer import Transformer
from mcsd_jax.planning.agreement import trial_context
from mcsd_jax.system.timing import seconds_of

_CONTEXT, _LEVELS_TIMED, _MOST_LAYERS = 128, 4, 6
_BYTES_TIMED = 2**28  # enough weights that starting a call is a small part of it


class Call:
    """A model's call on `width` tokens a row. A few layers are timed, and stand for them all.

    Args:
        text: tokens to feed, each row from another place in it.
        logits: whether the call goes on to the output layer and a draw, as all but a prefill's do.
        share: the part of the model that `model` is, if `few_layers` has cut it already.
    """

    def __init__(
        self, model: Model, text: Sequence[int], *, batch: int, width: int, logits: bool = True, share: float = 1.0
    ) -> None:
        model, own_share = few_layers(model)
        self._share, self._placement = share * own_share, placement_of(model)
        # Flattened once, or walking the model would be timed too.
        leaves, structure = jax.tree.flatten(self._placement.with_auto_axes(model))
        tokens = np.resize(np.array(text, np.int32), (batch, width))
        with self._placement.auto_context():
            self._body = functools.partial(_body, structure, leaves, tokens, _cache(structure, leaves, batch))
            hidden = self._body()
            self._idle = functools.partial(_idle, hidden)
            self._output = functools.partial(_output, structure, leaves, hidden) if logits else self._idle
            jax.block_until_ready((self._idle(), self._output()))

    def __call__(self) -> float:
        """One measurement in seconds, without the host's round trip, which the compiled loop does not pay."""
        with self._placement.auto_context():
            seconds_of(self._idle)  # wakes the device
            idle, body, output = map(seconds_of, (self._idle, self._body, self._output))
        return max(body - idle, 0.1 * body) / self._share + max(output - idle, 0)


class DrafterCalls:
    """A drafter's own work, in a tree whose calls feed `width` nodes a row. One program is run to two depths."""

    def __init__(self, target: Model, drafter: TreeDrafter, *, batch: int, width: int) -> None:
        self._placement, self._depth = (
            placement_of(target),
            min(_LEVELS_TIMED, drafter.expander.most_depth or _LEVELS_TIMED),
        )
        shape = DynamicShape(None, 1, DynamicTree(size=4 * width, depth=self._depth, beam=width))
        leaves, structure = jax.tree.flatten(self._placement.with_auto_axes((target, drafter.expander)))
        with self._placement.auto_context():
            state, tokens = _drafter_state(structure, leaves, batch), np.zeros((batch, _CONTEXT), np.int32)
            self._run = functools.partial(_drafter_round, structure, shape, leaves, state, tokens)
            jax.block_until_ready(self._run(1))

    def level(self) -> float:
        first, all_levels = self._seconds(1), self._seconds(self._depth)
        return max(all_levels - first, 0.1 * first) / max(self._depth - 1, 1)

    def round(self) -> float:
        """Without its levels."""
        return max(self._seconds(1) - self.level(), 0.0)

    def _seconds(self, depth: int) -> float:
        with self._placement.auto_context():
            return seconds_of(functools.partial(self._run, depth))


def few_layers(model: Model) -> tuple[Model, float]:
    """A model to time in place of `model`, and its share of the layers' weights.

    It has the first layers, whose inputs and so whose routing are the real ones, and if it can one of each kind.
    """
    if not isinstance(model, Transformer):
        return model, 1.0
    layers, sizes = model.architecture.layers, [sum(a.nbytes for a in jax.tree.leaves(each)) for each in model.blocks]
    kinds = [(layer.mixer.memory(model.architecture, lean=True), layer.feed_forward) for layer in layers[:_MOST_LAYERS]]
    enough = max(_BYTES_TIMED * model.placement.model_ways // sizes[0], 2, 1 + max(map(kinds.index, kinds)))
    count = min(enough, len(kinds))
    architecture = dataclasses.replace(model.architecture, layers=layers[:count])
    return Transformer(architecture, model.weights, model.source, model.placement), sum(sizes[:count]) / sum(sizes)


@functools.partial(jax.jit, static_argnums=(0, 2))
def _cache(structure: Any, leaves: list[Array], batch: int) -> Any:
    return _used_cache(jax.tree.unflatten(structure, leaves), batch)


def _used_cache(model: Model, batch: int) -> Any:
    return with_lengths(model.init_cache(batch, 2 * _CONTEXT), jnp.full(batch, _CONTEXT, jnp.int32))


@functools.partial(jax.jit, static_argnums=0)
def _body(structure: Any, leaves: list[Array], tokens: Int[Array, "batch width"], cache: Any) -> Array:
    offsets, mask = causal(*tokens.shape)
    return feed(jax.tree.unflatten(structure, leaves), tokens, _CONTEXT + offsets, mask, cache).hidden


@functools.partial(jax.jit, static_argnums=0)
def _output(structure: Any, leaves: list[Array], hidden: Float[Array, "batch width hidden"]) -> Array:
    weights = jax.nn.softmax(jax.tree.unflatten(structure, leaves).logits(hidden).astype(jnp.float32))
    return jax.vmap(jax.vmap(lambda row: draw_several(row, row[:2][None], row[:1] < 0, replace=False)[0]))(weights)


@functools.partial(jax.jit, static_argnums=(0, 2))
def _drafter_state(structure: Any, leaves: list[Array], batch: int) -> Any:
    """The target's cache, if the drafter reads it, and the drafter's own state."""
    target, expander = jax.tree.unflatten(structure, leaves)
    state = with_lengths(expander.init(batch, 2 * _CONTEXT), jnp.full(batch, _CONTEXT - 1 - _LEVELS_TIMED, jnp.int32))
    return _used_cache(target, batch) if expander.reads_cache else None, state


@functools.partial(jax.jit, static_argnums=(0, 1))
def _drafter_round(
    structure: Any, shape: DynamicShape, leaves: list[Array], state: Any, tokens: Array, depth: int
) -> Array:
    target, expander = jax.tree.unflatten(structure, leaves)
    batch, lengths = len(tokens), jnp.full(len(tokens), _CONTEXT, jnp.int32)
    text, positions = Prefix(tokens, lengths, lengths), _CONTEXT - 1 - _LEVELS_TIMED + causal(batch, _LEVELS_TIMED)[0]
    states = jnp.cos(tokens[:, :_LEVELS_TIMED, None] + jnp.arange(hidden_width(target), dtype=jnp.float32))
    seen = Seen(
        target, text, positions, jnp.full(batch, _LEVELS_TIMED, jnp.int32), states, (states,) * len(expander.layers)
    )
    drafter = TreeDrafter(expander, dataclasses.replace(shape, min_depth=depth))
    cache, own = state
    return drafter.propose(expander.observe(own, seen), trial_context(target, text, cache))[0].tokens


@jax.jit
def _idle(hidden: Array) -> Array:
    return hidden[:, 0, 0]
