"""Small programs that stand for the parts of a round, and the timers that measure them for the cost model."""

import dataclasses
import functools
import os
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import PyTreeDef
from jaxtyping import Array, Float, Int, PyTree

from mcsd_jax.core.noise import waiting_times
from mcsd_jax.core.processors import Prefix
from mcsd_jax.core.proposal import Drawing
from mcsd_jax.core.tree import DynamicTree
from mcsd_jax.draft.growing import TreeDrafter
from mcsd_jax.draft.shapes.dynamic import DynamicShape
from mcsd_jax.draft.sources.base import Expander
from mcsd_jax.kernels.argmax import first_argmax
from mcsd_jax.kernels.graphs import compile_with_loops
from mcsd_jax.kernels.options import compiler_options
from mcsd_jax.kernels.platforms import Platform
from mcsd_jax.models.cache.groups import with_lengths
from mcsd_jax.models.prefill import Seen
from mcsd_jax.models.protocol import Model, causal, devices_of, feed, placement_of
from mcsd_jax.models.scoring import hidden_width
from mcsd_jax.planning.agreement import trial_context
from mcsd_jax.planning.costs import SHORT_CONTEXT, TIMED_WIDTH, usual_seconds
from mcsd_jax.system.timing import Passes, in_pass, looped, seconds_per_pass

# A timer takes one measurement, and returns its seconds.
Timer = Callable[[], float]

# Before a timed round drafts, the drafter is fed this many accepted tokens, as it would be after a typical round.
_TOKENS_OBSERVED = 4


class Programs:
    """Compiles functions of some models, with the compiler options that the decoding loop gets.

    The models' pytrees are flattened once here. Otherwise `jit` would flatten them in each call, and that would be
    timed.
    """

    def __init__(self, models: PyTree, placed_like: Model, platform: Platform) -> None:
        self._placement = placement_of(placed_like)
        self._devices = devices_of(placed_like)
        self._passes = platform.timed_passes
        self._leaves, self._structure = jax.tree.flatten(self._placement.with_auto_axes(models))
        self._options = tuple(compiler_options(models).items())
        # Compiling is most of a measurement's time. Several hosts have to compile in one order.
        self._compiler = ThreadPoolExecutor(os.cpu_count() if jax.process_count() == 1 else 1)
        self._loops: dict[object, Future[jax.stages.Compiled]] = {}

    def run(self, function: Callable[..., PyTree], *static: object) -> PyTree:
        """Returns `function(models, *static)`, which is jitted."""
        with self._placement.auto_context():
            return _jitted(function, self._options)(self._structure, static, self._leaves)

    def timer(
        self, loop: Callable[..., PyTree], static: tuple[object, ...], *arguments: PyTree
    ) -> Timer:
        """Returns a timer of one pass of `loop(models, *static, passes, *arguments)`, and begins to compile that."""
        key = loop, static, tuple(map(np.shape, jax.tree.leaves(arguments)))
        if key not in self._loops:
            with self._placement.auto_context():
                lowered = _jitted(loop, self._options).lower(
                    self._structure, static, self._leaves, 1, *arguments
                )
            self._loops[key] = self._compiler.submit(compile_with_loops, lowered, self._devices)

        def seconds() -> float:
            program = functools.partial(self._loops[key].result(), self._leaves)
            with self._placement.auto_context():
                return seconds_per_pass(lambda passes: program(passes, *arguments), self._passes)

        return seconds


@functools.cache
def _jitted(
    function: Callable[..., Any], options: tuple[tuple[str, object], ...]
) -> jax.stages.Wrapped:
    def program(
        structure: PyTreeDef, static: tuple[object, ...], leaves: list[Array], *arguments: PyTree
    ) -> PyTree:
        return function(jax.tree.unflatten(structure, leaves), *static, *arguments)

    program.__name__ = function.__name__
    return jax.jit(program, static_argnums=(0, 1), compiler_options=dict(options))


class ModelCalls:
    """Builds timers of a model's forward passes, on the token ids in `text`. Passes of one shape share a KV cache."""

    def __init__(self, model: Model, platform: Platform, text: Sequence[int]) -> None:
        self._programs = Programs(model, model, platform)
        self._text = np.array(text, np.int32)
        self._width = hidden_width(model)
        self._cache = functools.cache(functools.partial(self._programs.run, _cache))

    def body(
        self, batch: int, width: int, live: int, capacity: int, length: int = SHORT_CONTEXT
    ) -> Timer:
        """Returns a timer of the model's layers, but not its output layer, on `[batch, width]` tokens.

        The first `live` tokens are real, and the rest are padding.
        """
        tokens = np.resize(self._text, (batch, width))
        is_live = np.arange(batch * width).reshape(batch, width) < live
        cache = self._cache(batch, capacity)
        return self._programs.timer(_body, (), tokens, is_live, cache, np.int32(length))

    def output(self, batch: int, width: int) -> Timer:
        """Returns a timer of the model's output layer."""
        hidden = np.random.default_rng(0).standard_normal((batch, width, self._width), np.float32)
        return self._programs.timer(_output, (), hidden)


class ModelTimer:
    """Times a call of a model's layers, and of its output layer.

    Args:
        share: the part of the whole model's layers that `body` runs.
    """

    def __init__(self, body: Timer, output: Timer, share: float) -> None:
        self._body = body
        self._output = output
        self._share = share
        self._body_seconds: list[float] = []

    def __call__(self) -> float:
        self._body_seconds.append(self._body())
        return self._body_seconds[-1] / self._share + self._output()

    def baseline(self) -> float:
        """Returns the typical seconds of the layers so far, for `attention_timer` to subtract."""
        if not self._body_seconds:
            self()
        return float(usual_seconds(self._body_seconds))


def attention_timer(long: Timer, baseline: Timer, further_bytes: float) -> Timer:
    """Returns a timer of the seconds that each further byte of KV cache adds to a call.

    `long` times that call with a large cache, and `baseline` with a small one.
    """
    return lambda: max(long() - baseline(), 0.0) / further_bytes


def sampling_timer(target: Model, platform: Platform) -> Timer:
    """Returns a timer of sampling at one tree node: the passes over the vocabulary from its logits to a token."""
    logits = np.random.default_rng(0).standard_normal(
        (1, TIMED_WIDTH, target.vocab_size), np.float32
    )
    timer = Programs(target, target, platform).timer(_picks, (), logits)
    return lambda: timer() / TIMED_WIDTH


class DrafterRounds:
    """Builds timers of only the drafter's part of a round. Rounds of one shape share a state and a program."""

    def __init__(
        self, target: Model, expander: Expander, platform: Platform, drawing: Drawing
    ) -> None:
        self._programs = Programs((target, expander), target, platform)
        self._drawing = drawing
        self._state = functools.cache(functools.partial(self._programs.run, _drafter_state))

    def timer(
        self, tree: DynamicTree, batch: int, capacity: int, depth: int, length: int = SHORT_CONTEXT
    ) -> Timer:
        """Returns a timer of drafting `depth` levels of `tree`, after `length` tokens of context."""
        return self._programs.timer(
            _drafter_rounds,
            (tree, self._drawing),
            *self._state(batch, capacity),
            np.int32(depth),
            np.int32(length),
        )


class DrafterTimer:
    """Splits a drafter's time into a cost per level and a fixed cost per round, by drafting to two depths.

    Args:
        to_depth: returns a timer of drafting that many levels.
        shallow: either 1 or equal to `deep`. If the two are equal, the whole time counts as the fixed cost.
    """

    def __init__(self, to_depth: Callable[[int], Timer], shallow: int, deep: int) -> None:
        self._shallow = to_depth(shallow)
        self._deep = to_depth(deep)
        self._further_levels = deep - shallow
        self._shallow_seconds: list[float] = []
        self._level_seconds = 0.0

    def level(self) -> float:
        first = self._shallow()
        self._shallow_seconds.append(first)
        if self._further_levels:
            self._level_seconds = max(self._deep() - first, 0.1 * first) / self._further_levels
        return self._level_seconds

    def round(self) -> float:
        """Returns the drafter's seconds per round besides its cost per tree level, as `level` last measured them."""
        if not self._shallow_seconds:
            self.level()
        return max(self._shallow_seconds[-1] - self._level_seconds, 0.0)

    def baseline(self) -> float:
        """Returns the typical seconds so far of drafting to the depth `shallow`, for `attention_timer` to subtract."""
        if not self._shallow_seconds:
            self.level()
        return float(usual_seconds(self._shallow_seconds))


def _cache(model: Model, batch: int, capacity: int) -> PyTree:
    return model.init_cache(batch, capacity)


def _body(
    model: Model,
    passes: Passes,
    tokens: Int[Array, "batch width"],
    live: Array,
    cache: PyTree,
    length: Int[Array, ""],
) -> Array:
    offsets, mask = causal(*tokens.shape)
    cache = with_lengths(cache, jnp.full(len(tokens), length))

    def hidden(tokens: Array) -> Array:
        return feed(model, tokens, length + offsets, mask, cache, live=live).hidden

    return looped(hidden)(passes, tokens)


def _output(model: Model, passes: Passes, hidden: Float[Array, "batch width hidden"]) -> Array:
    return looped(model.logits)(passes, hidden)


def _picks(
    _: Model, passes: Passes, logits: Float[Array, "1 nodes vocab"]
) -> Int[Array, "1 nodes"]:
    keys = jax.random.split(jax.random.key(0), 1)
    ids = jnp.arange(logits.shape[2])

    def pick(places: Int[Array, "1 nodes"]) -> Array:
        times = waiting_times(keys, jnp.ones(1, bool), places, ids)
        return first_argmax(jax.nn.softmax(logits * places[..., None]) / times)

    return looped(pick)(passes, jnp.arange(logits.shape[1])[None])


def _drafter_state(
    models: tuple[Model, Expander], batch: int, capacity: int
) -> tuple[PyTree, PyTree, Array]:
    """Returns blank inputs for timing a drafter: the target's KV cache if it reads that, its state, and tokens."""
    target, expander = models
    cache = target.init_cache(batch, capacity) if expander.reads_cache else None
    return cache, expander.init(batch, capacity), jnp.zeros((batch, capacity), jnp.int32)


def _drafter_rounds(
    models: tuple[Model, Expander],
    tree: DynamicTree,
    drawing: Drawing,
    passes: Passes,
    cache: PyTree,
    first_state: PyTree,
    blank_tokens: Int[Array, "batch capacity"],
    depth: Int[Array, ""],
    length: Int[Array, ""],
) -> Int[Array, "batch nodes"]:
    target, expander = models
    lengths = jnp.full(len(blank_tokens), length)

    # The state is carried, as in the decoding loop. Otherwise each pass would copy its cache.
    def one_round(index: Array, carried: tuple[PyTree, Array]) -> tuple[PyTree, Array]:
        state, _ = carried
        tokens = in_pass(blank_tokens, index, passes)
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

    drafted = jnp.zeros((len(blank_tokens), tree.size), jnp.int32)
    return jax.lax.fori_loop(0, passes, one_round, (first_state, drafted))[1]
