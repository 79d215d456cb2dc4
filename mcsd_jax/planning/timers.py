"""Times the calls that the cost model is made of. Only a few layers of each model are compiled and run."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import PyTreeDef
from jaxtyping import Array, Float, Int, PyTree

from mcsd_jax.core.arrays import power_of_two
from mcsd_jax.core.noise import first_greatest, waiting_times
from mcsd_jax.core.processors import Prefix
from mcsd_jax.core.tree import DynamicTree
from mcsd_jax.decode.score import skips_padding
from mcsd_jax.draft.growing import TreeDrafter
from mcsd_jax.draft.shapes.dynamic import DynamicShape
from mcsd_jax.draft.sources.token_model import TokenModel
from mcsd_jax.kernels.quantized import bytes_of
from mcsd_jax.models.cache.groups import with_lengths
from mcsd_jax.models.prefill import Seen
from mcsd_jax.models.protocol import Model, causal, feed, placement_of, platform_of
from mcsd_jax.models.scoring import hidden_width
from mcsd_jax.models.shrink import bits_of
from mcsd_jax.models.transformer import Transformer
from mcsd_jax.planning.agreement import trial_context
from mcsd_jax.planning.costs import SAMPLING, TARGET, Timings
from mcsd_jax.system.timing import in_turns, seconds_of

_CONTEXT, _LEVELS_TIMED, _MOST_LAYERS, _TREE_WIDTH = 128, 4, 6, 8
_BYTES_TIMED = 2**28  # With this many weights, starting a call is a small part of its time.

Timers = dict[str, dict[int, Callable[[], float]]]  # By role and by tokens, a function that takes one measurement.


def draft_roles(is_model: bool, bits: int | None, vocabulary: int | None = None) -> tuple[str, str | None]:
    """Returns the names of a draft call, and of a drafter's work in each round. A draft model has no such work."""
    rounding = f"int{bits} " if bits else ""
    if is_model:
        return f"{rounding}draft" + (f" of {vocabulary} tokens" if vocabulary else ""), None
    return f"{rounding}drafter's level", f"{rounding}drafter's round"


def of_target(target: Model, text: Sequence[int]) -> Timers:
    sizes = platform_of(target).timed_tokens
    return {TARGET: _of_model(target, text, sizes), SAMPLING: {1: _Sampling(target)}}


def of_drafter(
    target: Model, drafter: TreeDrafter, text: Sequence[int], *, bits: int | None = None, vocabulary: int | None = None
) -> Timers:
    """Returns the timers of a drafter, made as cheap as `bits` and `vocabulary` say."""
    sizes = (2, _TREE_WIDTH, max(platform_of(target).timed_tokens) // 2)
    level, per_round = draft_roles(bool(drafter.expander.models), bits, vocabulary)
    if per_round is None:
        model, share = few_layers(drafter.expander.models[0])  # It is cut first, so that only those are quantised.
        cheap = TreeDrafter(TokenModel(model)).cheaper(bits, vocabulary)
        return {level: _of_model(cheap.expander.models[0], text, sizes, share)}
    drafter, ways = drafter.cheaper(bits, vocabulary), placement_of(target).data_ways
    timed = {size: _DrafterCalls(target, drafter, *_batch_and_width(size, ways)) for size in sizes}
    return {level: {size: timed[size].level for size in sizes}, per_round: {size: timed[size].round for size in sizes}}


def can_quantize(drafter: TreeDrafter) -> bool:
    """Returns whether the drafter is a draft model whose weights are floats."""
    return any(isinstance(model, Transformer) and bits_of(model.weights) > 8 for model in drafter.expander.models)


def run(timers: Timers, repeats: int) -> Timings:
    seconds = in_turns({(role, size): timer for role in timers for size, timer in timers[role].items()}, repeats)
    return {role: {size: seconds[role, size] for size in timers[role]} for role in timers}


def _of_model(
    model: Model, text: Sequence[int], sizes: Sequence[int], share: float = 1.0
) -> dict[int, Callable[[], float]]:
    (model, own_share), ways = few_layers(model), placement_of(model).data_ways
    # Where the kernels skip padding, sizes can share a program. Much padding would still make a small call seem dear.
    pads = skips_padding(model, platform_of(model))
    shapes = {size: _batch_and_width(power_of_two(size) if pads else size, ways) for size in sizes}
    return {size: _ModelCall(model, text, *shapes[size], size * ways, share * own_share) for size in sizes}


def _batch_and_width(tokens: int, ways: int) -> tuple[int, int]:
    return ways * max(tokens // _TREE_WIDTH, 1), min(tokens, _TREE_WIDTH)


class _ModelCall:
    """A model's call on `[batch, width]` tokens of `text`, of which the first `live` are not padding.

    Args:
        share: the part of the whole model's layers that `model` has.
    """

    def __init__(self, model: Model, text: Sequence[int], batch: int, width: int, live: int, share: float) -> None:
        self._share, self._placement = share, placement_of(model)
        # The model is flattened once, or walking it would be timed too.
        leaves, structure = jax.tree.flatten(self._placement.with_auto_axes(model))
        tokens, is_live = np.resize(np.array(text, np.int32), (batch, width)), np.arange(batch * width) < live
        with self._placement.auto_context():
            cache = _cache(structure, leaves, batch)
            self._body = functools.partial(_body, structure, leaves, tokens, is_live.reshape(batch, width), cache)
            hidden = self._body()
            self._idle = functools.partial(_idle, hidden)
            self._output = functools.partial(_output, structure, leaves, hidden)
            jax.block_until_ready((self._idle(), self._output()))

    def __call__(self) -> float:
        """Returns one measurement in seconds, without the host's round trip, which the compiled loop does not pay."""
        with self._placement.auto_context():
            seconds_of(self._idle)  # This wakes the device.
            idle, body, output = map(seconds_of, (self._idle, self._body, self._output))
        return max(body - idle, 0.1 * body) / self._share + max(output - idle, 0)


class _Sampling:
    """The passes over the vocabulary that one node takes, from its logits to the target's pick."""

    def __init__(self, target: Model) -> None:
        logits = jax.random.normal(jax.random.key(0), (1, _TREE_WIDTH, target.vocab_size))
        self._idle, self._pick = functools.partial(_idle, logits), functools.partial(_pick, logits)
        jax.block_until_ready((self._idle(), self._pick()))

    def __call__(self) -> float:
        seconds_of(self._idle)
        idle, pick = seconds_of(self._idle), seconds_of(self._pick)
        return max(pick - idle, 0.1 * pick) / _TREE_WIDTH


class _DrafterCalls:
    """A drafter's own work, in a tree whose calls feed `width` nodes a row. One program is run to two depths."""

    def __init__(self, target: Model, drafter: TreeDrafter, batch: int, width: int) -> None:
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
        """Returns the seconds of a round, less those of its levels."""
        return max(self._seconds(1) - self.level(), 0.0)

    def _seconds(self, depth: int) -> float:
        with self._placement.auto_context():
            return seconds_of(functools.partial(self._run, depth))


def few_layers(model: Model) -> tuple[Model, float]:
    """Returns a model to time in place of `model`, and its share of the layers' weights.

    It has the first layers, so that their inputs and their routing are real, and if possible a layer of each kind.
    """
    if not isinstance(model, Transformer):
        return model, 1.0
    layers, sizes = model.architecture.layers, [bytes_of(each) for each in model.blocks]
    kinds = [(layer.mixer.memory(model.architecture, lean=True), layer.feed_forward) for layer in layers[:_MOST_LAYERS]]
    enough = max(_BYTES_TIMED * model.placement.model_ways // sizes[0], 2, 1 + max(map(kinds.index, kinds)))
    count = min(enough, len(kinds))
    architecture = dataclasses.replace(model.architecture, layers=layers[:count])
    return Transformer(architecture, model.weights, model.source, model.placement), sum(sizes[:count]) / sum(sizes)


@functools.partial(jax.jit, static_argnums=(0, 2))
def _cache(structure: PyTreeDef, leaves: list[Array], batch: int) -> PyTree:
    return _used_cache(jax.tree.unflatten(structure, leaves), batch)


def _used_cache(model: Model, batch: int) -> PyTree:
    return with_lengths(model.init_cache(batch, 2 * _CONTEXT), jnp.full(batch, _CONTEXT, jnp.int32))


@functools.partial(jax.jit, static_argnums=0)
def _body(
    structure: PyTreeDef, leaves: list[Array], tokens: Int[Array, "batch width"], live: Array, cache: PyTree
) -> Array:
    offsets, mask = causal(*tokens.shape)
    return feed(jax.tree.unflatten(structure, leaves), tokens, _CONTEXT + offsets, mask, cache, live=live).hidden


@functools.partial(jax.jit, static_argnums=0)
def _output(structure: PyTreeDef, leaves: list[Array], hidden: Float[Array, "batch width hidden"]) -> Array:
    return jax.tree.unflatten(structure, leaves).logits(hidden)


@jax.jit
def _pick(logits: Float[Array, "1 nodes vocab"]) -> Int[Array, "1 nodes"]:
    places, ids = jnp.arange(logits.shape[1])[None], jnp.arange(logits.shape[2])
    times = waiting_times(jax.random.split(jax.random.key(0), 1), jnp.ones(1, bool), places, ids)
    return first_greatest(jax.nn.softmax(logits) / times)


@functools.partial(jax.jit, static_argnums=(0, 2))
def _drafter_state(structure: PyTreeDef, leaves: list[Array], batch: int) -> PyTree:
    """Returns the target's cache, if the drafter reads it, and the drafter's own state."""
    target, expander = jax.tree.unflatten(structure, leaves)
    state = with_lengths(expander.init(batch, 2 * _CONTEXT), jnp.full(batch, _CONTEXT - 1 - _LEVELS_TIMED, jnp.int32))
    return _used_cache(target, batch) if expander.reads_cache else None, state


@functools.partial(jax.jit, static_argnums=(0, 1))
def _drafter_round(
    structure: PyTreeDef, shape: DynamicShape, leaves: list[Array], state: PyTree, tokens: Array, depth: int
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
