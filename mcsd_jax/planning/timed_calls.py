"""Small programs that stand for the parts of a round, and the timers that measure them for the cost model."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import PyTreeDef
from jaxtyping import Array, Float, Int, PyTree

from mcsd_jax.core.noise import waiting_times
from mcsd_jax.core.processors import Prefix
from mcsd_jax.core.proposal import Drawing
from mcsd_jax.core.sharding import Placement
from mcsd_jax.core.tree import DynamicTree
from mcsd_jax.draft.growing import TreeDrafter
from mcsd_jax.draft.shapes.dynamic import DynamicShape
from mcsd_jax.draft.sources.base import Expander
from mcsd_jax.kernels.argmax import first_argmax
from mcsd_jax.kernels.options import compiler_options
from mcsd_jax.models.cache.groups import with_lengths
from mcsd_jax.models.prefill import Seen
from mcsd_jax.models.protocol import Model, causal, feed, placement_of
from mcsd_jax.models.scoring import hidden_width
from mcsd_jax.planning.agreement import trial_context
from mcsd_jax.planning.costs import SHORT_CONTEXT, TIMED_WIDTH, usual_seconds
from mcsd_jax.system.timing import seconds_of

# Before a timed round drafts, the drafter is fed this many accepted tokens, as it would be after a typical round.
_TOKENS_OBSERVED = 4


class Programs:
    """Compiles functions of some models, with the compiler options that the decoding loop gets.

    The models' pytrees are flattened once here. Otherwise `jit` would flatten them in each call, and that would be
    timed.
    """

    def __init__(self, models: PyTree, placement: Placement) -> None:
        self.placement = placement
        self._leaves, self._structure = jax.tree.flatten(placement.with_auto_axes(models))
        self._options = tuple(compiler_options(models).items())

    def bind(
        self, function: Callable[..., Any], *static: object, donates: bool = False
    ) -> Callable[..., Any]:
        """Returns a jitted `lambda *args: function(models, *static, *args)`. `donates` donates the first of `args`."""
        return functools.partial(
            _jitted(function, self._options, donates), self._structure, static, self._leaves
        )


@functools.cache
def _jitted(
    function: Callable[..., Any], options: tuple[tuple[str, bool | int], ...], donates: bool
) -> Callable[..., Any]:
    def program(
        structure: PyTreeDef, static: tuple[object, ...], leaves: list[Array], *arguments: PyTree
    ) -> PyTree:
        return function(jax.tree.unflatten(structure, leaves), *static, *arguments)

    program.__name__ = function.__name__
    donated = (3,) if donates else ()
    return jax.jit(
        program, static_argnums=(0, 1), donate_argnums=donated, compiler_options=dict(options)
    )


class ModelCalls:
    """Builds forward passes of a model for timing, on the token ids in `text`. Passes of one shape share a KV cache."""

    def __init__(self, model: Model, text: Sequence[int]) -> None:
        self.programs = Programs(model, placement_of(model))
        self._text = np.array(text, np.int32)
        self._caches: dict[tuple[int, int], PyTree] = {}

    def body(
        self, batch: int, width: int, live: int, capacity: int, length: int = SHORT_CONTEXT
    ) -> Callable[[], Array]:
        """Returns a function that runs the model's layers, but not its output layer, on `[batch, width]` tokens.

        The first `live` tokens are real, and the rest are padding.
        """
        if (batch, capacity) not in self._caches:
            with self.programs.placement.auto_context():
                self._caches[batch, capacity] = self.programs.bind(_cache, batch, capacity)()
        tokens = np.resize(self._text, (batch, width))
        is_live = np.arange(batch * width).reshape(batch, width) < live
        cache = self._caches[batch, capacity]
        return functools.partial(
            self.programs.bind(_body), tokens, is_live, cache, np.int32(length)
        )


class ModelTimer:
    """Times a call of a model's layers, and of its output layer.

    Args:
        share: the part of the whole model's layers that `body` runs.
    """

    def __init__(self, programs: Programs, body: Callable[[], Array], share: float) -> None:
        self._placement = programs.placement
        self._body = body
        self._share = share
        self._body_seconds: list[float] = []
        with self._placement.auto_context():
            hidden = body()
            self._idle = functools.partial(_idle, hidden)
            self._output = functools.partial(programs.bind(_output), hidden)
            jax.block_until_ready((self._idle(), self._output()))

    def __call__(self) -> float:
        """Times one call, in seconds. It subtracts the cost of dispatch, which the compiled loop does not pay."""
        with self._placement.auto_context():
            seconds_of(self._idle)  # This wakes the device.
            idle = seconds_of(self._idle)
            body = seconds_of(self._body)
            output = seconds_of(self._output)
        self._body_seconds.append(body)
        return max(body - idle, 0.1 * body) / self._share + max(output - idle, 0)

    def baseline(self) -> float:
        """Returns the typical seconds of the layers so far, dispatch included, for `AttentionTimer` to subtract."""
        if not self._body_seconds:
            self()
        return float(usual_seconds(self._body_seconds))


class AttentionTimer:
    """Times a call with a large KV cache, and returns the seconds that each further byte of cache added to it.

    Args:
        prepare: returns that call. It runs at the first measurement, so a timer that is never used compiles nothing.
        baseline: returns the seconds of the same call with a short context.
    """

    def __init__(
        self,
        placement: Placement,
        prepare: Callable[[], Callable[[], object]],
        baseline: Callable[[], float],
        further_bytes: float,
    ) -> None:
        self._placement = placement
        self._prepare = prepare
        self._baseline = baseline
        self._further_bytes = further_bytes
        self._call: Callable[[], object] | None = None

    def __call__(self) -> float:
        if not self._further_bytes:
            return 0.0
        baseline = self._baseline()
        with self._placement.auto_context():
            if self._call is None:
                self._call = self._prepare()
                jax.block_until_ready(self._call())
            return max(seconds_of(self._call) - baseline, 0.0) / self._further_bytes


class SamplingTimer:
    """Times sampling at one tree node: the passes over the vocabulary from its logits to the target's token."""

    def __init__(self, target: Model) -> None:
        logits = jax.random.normal(jax.random.key(0), (1, TIMED_WIDTH, target.vocab_size))
        self._idle = functools.partial(_idle, logits)
        self._pick = functools.partial(_pick, logits)
        jax.block_until_ready((self._idle(), self._pick()))

    def __call__(self) -> float:
        seconds_of(self._idle)
        idle = seconds_of(self._idle)
        pick = seconds_of(self._pick)
        return max(pick - idle, 0.1 * pick) / TIMED_WIDTH


class DrafterRound:
    """Runs only the drafter's part of a round of `tree`, for timing.

    The depth and the context length are traced arguments, so one compiled program serves every value of them.
    """

    def __init__(
        self,
        target: Model,
        expander: Expander,
        tree: DynamicTree,
        drawing: Drawing,
        batch: int,
        capacity: int,
    ) -> None:
        self.placement = placement_of(target)
        programs = Programs((target, expander), self.placement)
        self._round = programs.bind(_drafter_round, tree, drawing, donates=True)
        with self.placement.auto_context():
            self._cache, self._state, self._tokens = programs.bind(
                _drafter_state, batch, capacity
            )()
            jax.block_until_ready(self(1))

    def __call__(self, depth: int, length: int = SHORT_CONTEXT) -> Array:
        # The state is donated and replaced, as in the decoding loop. Otherwise a copy of its cache would be timed too.
        self._state, tokens = self._round(
            self._state, self._cache, self._tokens, np.int32(depth), np.int32(length)
        )
        return tokens


class DrafterTimer:
    """Splits a drafter's time into a cost per level and a fixed cost per round, by drafting to two depths.

    The depth `shallow` is either 1 or equal to `deep`. If the two are equal, the whole time counts as the fixed cost.
    """

    def __init__(self, round_: DrafterRound, shallow: int, deep: int) -> None:
        self._round = round_
        self._shallow = shallow
        self._deep = deep
        self._shallow_seconds: list[float] = []
        self._level_seconds = 0.0

    def level(self) -> float:
        first = self._seconds(self._shallow)
        self._shallow_seconds.append(first)
        if self._deep > self._shallow:
            further_seconds = max(self._seconds(self._deep) - first, 0.1 * first)
            self._level_seconds = further_seconds / (self._deep - self._shallow)
        return self._level_seconds

    def round(self) -> float:
        """Returns the drafter's seconds per round besides its cost per tree level, as `level` last measured them."""
        if not self._shallow_seconds:
            self.level()
        return max(self._shallow_seconds[-1] - self._level_seconds, 0.0)

    def baseline(self) -> float:
        """Returns the typical seconds so far of drafting to the depth `shallow`, for `AttentionTimer` to subtract."""
        if not self._shallow_seconds:
            self.level()
        return float(usual_seconds(self._shallow_seconds))

    def _seconds(self, depth: int) -> float:
        with self._round.placement.auto_context():
            return seconds_of(functools.partial(self._round, depth))


def _cache(model: Model, batch: int, capacity: int) -> PyTree:
    return model.init_cache(batch, capacity)


def _body(
    model: Model,
    tokens: Int[Array, "batch width"],
    live: Array,
    cache: PyTree,
    length: Int[Array, ""],
) -> Array:
    offsets, mask = causal(*tokens.shape)
    cache = with_lengths(cache, jnp.full(len(tokens), length))
    return feed(model, tokens, length + offsets, mask, cache, live=live).hidden


def _output(model: Model, hidden: Float[Array, "batch width hidden"]) -> Array:
    return model.logits(hidden)


@jax.jit
def _pick(logits: Float[Array, "1 nodes vocab"]) -> Int[Array, "1 nodes"]:
    places = jnp.arange(logits.shape[1])[None]
    ids = jnp.arange(logits.shape[2])
    times = waiting_times(jax.random.split(jax.random.key(0), 1), jnp.ones(1, bool), places, ids)
    return first_argmax(jax.nn.softmax(logits) / times)


def _drafter_state(
    models: tuple[Model, Expander], batch: int, capacity: int
) -> tuple[PyTree, PyTree, Array]:
    """Returns blank inputs for timing a drafter: the target's KV cache if it reads that, its state, and tokens."""
    target, expander = models
    cache = target.init_cache(batch, capacity) if expander.reads_cache else None
    return cache, expander.init(batch, capacity), jnp.zeros((batch, capacity), jnp.int32)


def _drafter_round(
    models: tuple[Model, Expander],
    tree: DynamicTree,
    drawing: Drawing,
    state: PyTree,
    cache: PyTree,
    tokens: Int[Array, "batch capacity"],
    depth: Int[Array, ""],
    length: Int[Array, ""],
) -> tuple[PyTree, Array]:
    target, expander = models
    lengths = jnp.full(len(tokens), length)
    text = Prefix(tokens, lengths, lengths)
    known = lengths - 1 - _TOKENS_OBSERVED
    positions = known[:, None] + jnp.arange(_TOKENS_OBSERVED, dtype=jnp.int32)
    states = jnp.cos(
        tokens[:, :_TOKENS_OBSERVED, None] + jnp.arange(hidden_width(target), dtype=jnp.float32)
    )
    counts = jnp.full_like(lengths, _TOKENS_OBSERVED)
    seen = Seen(target, text, positions, counts, states, (states,) * len(expander.layers))
    state = expander.observe(with_lengths(state, known), seen)

    context = dataclasses.replace(
        trial_context(target, text, with_lengths(cache, lengths)), drawing=drawing
    )
    drafter = TreeDrafter(expander, DynamicShape(None, depth, tree))
    proposal, _ = drafter.propose(state, context)
    return state, proposal.tokens


@jax.jit
def _idle(hidden: Array) -> Array:
    return hidden[:, 0, 0]
