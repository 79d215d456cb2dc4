"""Times single steps on this device, such as a plain decoding step or a whole round.

These costs do not depend on the text, so random weights serve.
"""

import dataclasses
import functools
import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from mcsd_jax.core.tree import TreeLike, parse_tree
from mcsd_jax.decode.arguments import make_decoder, make_rows
from mcsd_jax.decode.plan import Plan
from mcsd_jax.draft.base import Drafter
from mcsd_jax.draft.convert import as_drafter
from mcsd_jax.draft.growing import TreeDrafter
from mcsd_jax.draft.sources.network import Network
from mcsd_jax.draft.sources.token_model import TokenModel
from mcsd_jax.engine.batch import Batch
from mcsd_jax.kernels import hardware
from mcsd_jax.kernels.graphs import compile_with_loops
from mcsd_jax.kernels.options import compiler_options
from mcsd_jax.kernels.platforms import Platform
from mcsd_jax.kernels.quantized import bytes_of
from mcsd_jax.lab.bench.reports import environment
from mcsd_jax.lab.bench.summary import format_estimate, format_table
from mcsd_jax.models.cache.full import Cache, KeyValues
from mcsd_jax.models.cache.groups import lengths_of, with_lengths
from mcsd_jax.models.prefill import prefill
from mcsd_jax.models.protocol import Model, causal, devices_of, feed, platform_of
from mcsd_jax.models.shrink import is_int8
from mcsd_jax.models.transformer import Transformer
from mcsd_jax.system.errors import InputError
from mcsd_jax.system.timing import Stopwatch, in_turns, looped, seconds_per_pass

VERSION = 1
NODES = (8, 16, 32, 64, 128)
_OVERHEAD = "round without its models"

# A step is timed in a loop of at most this many passes. More would need a larger cache, which changes the step.
_MAX_PASSES = 4

# A step is called with the number of times to run it.
Step = Callable[[int], object]


def step_costs(
    target: Transformer,
    draft: Transformer | TreeDrafter | None,
    *,
    tree: TreeLike = "4x2x2",
    draft_bits: int | None = None,
    batch: int = 1,
    context: int = 128,
    nodes: Sequence[int] = NODES,
    verifier: str = "without_replacement",
    repeats: int = 7,
    peak_bandwidth: float | None = None,
) -> dict[str, Any]:
    """Times a plain decoding step, the target's pass over trees of each size in `nodes`, and a whole draft-and-verify
    round with the full tree. The timings are interleaved.

    Prefill is timed once.

    Args:
        context: tokens in the cache.
        peak_bandwidth: each device's memory bandwidth, in bytes per second. By default it is measured by reading a
            large array with XLA, and a decoding step may turn out to read faster than that.
    """
    tree = parse_tree(tree)
    drafter = draft and as_drafter(draft).cheaper(draft_bits, None)
    longest = context + room_for_timing(target, tree.depth, repeats)
    if longest >= min(
        model.context_length for model in (target, draft) if isinstance(model, Transformer)
    ):
        raise InputError(
            f"the timed rounds need a context of over {longest} tokens, which these models lack"
        )
    tokens = np.random.default_rng(0).integers(
        target.vocab_size, size=(batch, context), dtype=np.int32
    )
    prompts = target, tokens, np.full(batch, context, np.int32)
    jitted = jax.jit(prefill, static_argnums=3, compiler_options=compiler_options(target))
    read_prompts = jitted.lower(*prompts, longest).compile()
    watch = Stopwatch()
    jax.block_until_ready(read_prompts(*prompts))
    prefill_seconds = watch.seconds()

    round_of = functools.partial(Rounds, tokens, longest - context, tree, verifier)
    steps: dict[str, Step] = {"plain step": round_of(target, None)}
    steps |= {f"score {count} nodes": Scoring(target, tokens.shape, count) for count in nodes}
    if draft is not None:
        free = _FreeModel(
            jax.random.normal(jax.random.key(0), (target.vocab_size,)), target.context_length
        )
        steps |= {"whole round": round_of(target, drafter), _OVERHEAD: round_of(free, free)}
    seconds = time_steps(target, steps, repeats) | {"prefill": [prefill_seconds]}

    peak_memory = hardware.peak_memory(devices_of(target))
    target_bytes = bytes_read(target)
    bandwidth = peak_bandwidth or measured_bandwidth()
    read = dict.fromkeys(steps, target_bytes) | {
        _OVERHEAD: 0,
        "prefill": target_bytes,
        "whole round": target_bytes + drafting_bytes(drafter, tree.depth, target),
    }
    settings = {
        "target": target.source.name,
        "draft": draft and draft.source.name,
        "dtype": target.dtype.name,
        "tree": str(tree),
        "verifier": verifier,
        "int8_draft": draft_bits == 8,
        "int4_draft": draft_bits == 4,
        "int8_target": is_int8(target),
        "batch": batch,
        "context": context,
        "model_ways": target.placement.model_ways,
    }
    return {
        "format": "step costs",
        "version": VERSION,
        "settings": environment(target) | settings,
        "bandwidth": {
            "bytes_per_second": bandwidth,
            "from": "given" if peak_bandwidth else "measured",
        },
        "peak_memory_bytes": peak_memory,
        "steps": [
            {
                "step": name,
                "seconds": statistics.median(times),
                "seconds_range": [min(times), max(times)],
                "plain_steps": statistics.median(times) / statistics.median(seconds["plain step"]),
                "bandwidth_share": read[name] / statistics.median(times) / bandwidth,
            }
            for name, times in seconds.items()
        ],
    }


def time_steps(target: Model, steps: Mapping[str, Step], repeats: int) -> dict[str, list[float]]:
    """Returns `repeats` timings of each step, in turns, after an untimed one.

    They leave out the host's time to launch a program, which a loop of many rounds pays only once.
    """
    return _time_loops(steps, _passes(target), repeats)


def room_for_timing(target: Model, depth: int, repeats: int) -> int:
    """Returns the most tokens that `time_steps` can add to a row, with a tree of this depth."""
    return (repeats + 1) * _passes(target) * (depth + 1)


def _passes(target: Model) -> int:
    return min(platform_of(target).timed_passes, _MAX_PASSES)


def _time_loops(loops: Mapping[str, Step], passes: int, repeats: int) -> dict[str, list[float]]:
    timers = {
        name: functools.partial(seconds_per_pass, loop, passes) for name, loop in loops.items()
    }
    return in_turns(timers, repeats, warm_ups=1)


def format_step_costs(report: Mapping[str, Any]) -> str:
    rows = [
        [
            step["step"],
            format_estimate(
                1e3 * step["seconds"], [1e3 * seconds for seconds in step["seconds_range"]]
            ),
            f"{step['plain_steps']:.2f}",
            f"{step['bandwidth_share']:.0%}",
        ]
        for step in report["steps"]
    ]
    notes = [
        format_bandwidth(report),
        f"peak memory {report['peak_memory_bytes'] / 1e9:.2f} GB, with a cache for each kind of step",
        ", ".join(f"{name} {value}" for name, value in report["settings"].items()),
    ]
    return format_table(["step", "ms (range)", "plain steps", "memory bandwidth"], rows, notes)


def format_bandwidth(report: Mapping[str, Any]) -> str:
    bandwidth = report["bandwidth"]
    return f"weights read, as a share of the {bandwidth['from']} {bandwidth['bytes_per_second'] / 1e9:.0f} GB/s"


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _FreeModel:
    """A model that costs next to nothing to call.

    A round with this model as target and draft times only sampling, verification and bookkeeping.
    """

    scores: jax.Array
    context_length: int = dataclasses.field(metadata={"static": True})
    eos_ids = ()

    @property
    def vocab_size(self) -> int:
        return len(self.scores)

    def __call__(self, tokens: jax.Array, *_: object, **__: object) -> tuple[jax.Array, KeyValues]:
        return 1.0 + tokens[..., None] % 2, KeyValues.nothing(*tokens.shape)

    def logits(self, hidden: jax.Array) -> jax.Array:
        return hidden * self.scores

    def init_cache(self, batch: int, capacity: int) -> Cache:
        return Cache.empty(layers=1, batch=batch, heads=1, capacity=capacity, head_dim=1)


class Rounds:
    """A `Step` that runs further rounds of decoding on a batch of prompts, with the tree at its full depth."""

    def __init__(
        self,
        tokens: np.ndarray,
        max_new_tokens: int,
        tree: TreeLike,
        verifier: str,
        target: Model,
        draft: Model | Drafter | None,
    ) -> None:
        depth = max(parse_tree(tree).depth, 1)
        plan = Plan(tree=str(tree), verifier=verifier, min_depth=depth)
        decoder = make_decoder(target, draft, plan, max_new_tokens=max_new_tokens)
        self._batch = Batch.for_timing(
            decoder, make_rows(decoder, tokens, key=jax.random.key(0), eos_ids=())
        )
        self._owned = np.arange(len(self._batch)) < len(tokens)

    def __call__(self, rounds: int = 1) -> object:
        return self._batch.run(self._owned, rounds, (1.0, 0.0))

    def compiled(self) -> jax.stages.Compiled:
        return self._batch.compiled_loop()


class Scoring:
    """A `Step` that runs the target on `nodes` new tokens per row.

    The KV cache before them has the shape `cached`, which is (batch, tokens).
    """

    def __init__(
        self, target: Model, cached: tuple[int, ...], nodes: int, *, with_options: bool = True
    ) -> None:
        batch, tokens = cached
        # The model is flattened once, here. Otherwise every timed call would include JAX's walk over its pytree.
        leaves, structure = jax.tree.flatten(target)

        def score(tokens: jax.Array, leaves: list[jax.Array], cache: PyTree) -> jax.Array:
            target = jax.tree.unflatten(structure, leaves)
            offsets, mask = causal(batch, nodes)
            positions = lengths_of(cache)[:, None] + offsets
            return target.logits(feed(target, tokens, positions, mask, cache).hidden)

        def filled(target: Model) -> PyTree:
            return with_lengths(
                target.init_cache(batch, tokens), jnp.full(batch, tokens, jnp.int32)
            )

        self._score = jax.jit(
            looped(score), compiler_options=compiler_options(target) if with_options else {}
        )
        ids = np.tile(np.arange(nodes, dtype=np.int32), (batch, 1))
        self._arguments = ids, leaves, jax.jit(filled)(target)
        self._devices = devices_of(target)
        self._program: jax.stages.Compiled | None = None

    def __call__(self, passes: int = 1) -> object:
        return self.compiled()(passes, *self._arguments)

    def compiled(self) -> jax.stages.Compiled:
        if self._program is None:
            lowered = self._score.lower(1, *self._arguments)
            self._program = compile_with_loops(lowered, self._devices)
        return self._program


def bytes_read(model: Transformer | Network) -> int:
    """Returns the bytes of weights that one call of the model reads on each device.

    An embedding table does not count, since only a few of its rows are read, unless it is also the output layer.
    """
    tied = isinstance(model, Transformer) and model.output is None
    read = (
        array
        for path, array in model.weights.items()
        if "embedding" not in path or (tied and path == "embedding.weight")
    )
    return sum(map(bytes_on_device, read))


def drafting_bytes(draft: Model | Drafter | None, depth: int, target: Transformer) -> int:
    """Returns the bytes of weights that drafting a tree of this `depth` reads on each device."""
    if draft is None:
        return 0
    network = as_drafter(draft).state_owner
    if isinstance(network, TokenModel):
        return depth * bytes_read(cast(Transformer, network.model))
    assert isinstance(network, Network)
    # The projection of the target's hidden states is read once a round, and the other weights in each forward pass of
    # the drafter.
    per_round = bytes_on_device(network.weights["fc.weight"])
    per_call = bytes_read(network) - per_round
    if not network.outputs:
        output_layer = target.output or target.embedding
        per_call += bytes_on_device(output_layer.weight.get_value())
    calls = 1 if network.one_pass else depth
    return per_round + calls * per_call


def bytes_on_device(weights: PyTree) -> int:
    """Returns how many bytes of these arrays one device holds. A sharded array counts as one shard."""
    return bytes_of([array.addressable_shards[0].data for array in jax.tree.leaves(weights)])


def measured_bandwidth() -> float:
    """Measures the memory bandwidth in bytes per second.

    It reads a 1 GiB array, which no processor's cache can hold, both by a sum and by a matmul, and takes the faster.
    """
    array = jnp.ones((2**14, 2**14), jnp.float32)
    reads: dict[str, Callable[[jax.Array, jax.Array], jax.Array]] = {
        "sum": lambda vector, matrix: (matrix * vector).sum(-1),
        "product": lambda vector, matrix: matrix @ vector,
    }

    def loop_of(read: Callable[[jax.Array, jax.Array], jax.Array]) -> Step:
        operands = array[0], array
        loop = compile_with_loops(jax.jit(looped(read)).lower(1, *operands), [array.device])
        return lambda passes: loop(passes, *operands)

    loops = {name: loop_of(read) for name, read in reads.items()}
    seconds = _time_loops(loops, Platform.of(array.device).timed_passes, 5)
    return array.nbytes / min(map(statistics.median, seconds.values()))
