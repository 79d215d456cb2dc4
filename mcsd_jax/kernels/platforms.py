"""The shapes and loops that suit each kind of device: a CPU, or an accelerator.

Traced code chooses by the platform that it is lowered for, and other code by the model's devices. Neither looks at the
host, so a program that is exported for a TPU has a TPU's shapes wherever it was traced.
"""

import dataclasses
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array

from mcsd_jax.kernels.hardware import Device

Choice = TypeVar("Choice")
PyTree = TypeVar("PyTree")

# A KV cache's capacity is a multiple of this, which is a TPU's vector width and a whole number of a GPU's tiles.
ALIGNMENT = 128
# On an accelerator, a KV cache starts with this many positions. A smaller start would gain little: for an 8B model,
# reading this much of one row's cache takes only a fiftieth of the time of reading the weights.
_FIRST_STAGE = 2048


def aligned(positions: int) -> int:
    return max(positions + -positions % ALIGNMENT, ALIGNMENT)


def largest_divisor(size: int, unit: int, limit: int) -> int:
    """Returns the largest multiple of `unit` that divides `size` and is at most `limit`, or else `unit` itself."""
    return max(each for each in range(unit, max(limit, unit) + 1, unit) if size % each == 0)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Platform:
    """What differs between a CPU and an accelerator.

    Attributes:
        cheap_loops: whether a `while_loop` costs only its iterations. A GPU also waits for the host at each iteration.
        prefill_tokens: the tokens in one prefill call, enough to keep the device busy with little padding.
        least_prefill_chunk: a prefill call reads at least this many tokens from each prompt, however large the batch.
        joined_chunks: a prefill call is this many times longer if the kernels skip padding tokens, since a short prompt
            then pays nothing for the unused length.
        prefills_rows_alone: whether rows are prefilled one at a time. Where a batched call is no faster, that saves
            padding short rows to the longest.
        narrow_widths: smaller tree sizes, in nodes, for which the target is also compiled, so that a draft tree that
            stops early costs less.
        cheap_nodes: whether scoring a few dozen nodes usually costs little more than scoring one.
        timed_tokens, timed_draft_tokens: the sizes of the target's and the draft's calls that the cost model times.
        timed_passes: how often a timed call repeats its work. One pass would vanish in the noise of launching it on an
            accelerator, and a second would find the weights in a CPU's cache.
        timed_attention: those of `timed_tokens` that are also timed as one row with a long context.
        long_context: the tokens in that context, which are enough for attention to stand out from the noise.
        planned_depth: the max depth of an automatic tree. On a CPU even unused levels cost time, which the cost model
            ignores.
        usual_context: the tokens in a row to plan for, when the prompts are not known yet.
        threshold_bits: top-k and top-p find their cutoff by a radix search, which settles this many bits in each pass
            over the vocabulary.
        prefill_rows: how many prompts `generate(slots=)` prefills as one batch.
        default_batch: the prompts that a pipeline decodes at once on each device.
        trains_in_bfloat16: whether matmuls and their gradients are faster in bfloat16 than in float32.
        holds_int4: whether 4-bit weights are held as int4, and not packed two to a uint8.
    """

    cheap_loops: bool
    prefill_tokens: int
    least_prefill_chunk: int
    joined_chunks: int
    prefills_rows_alone: bool
    narrow_widths: tuple[int, ...]
    cheap_nodes: bool
    timed_tokens: tuple[int, ...]
    timed_draft_tokens: tuple[int, ...]
    timed_passes: int
    timed_attention: tuple[int, ...]
    long_context: int
    planned_depth: int
    usual_context: int
    threshold_bits: int
    prefill_rows: int
    default_batch: int
    trains_in_bfloat16: bool
    holds_int4: bool

    @staticmethod
    def of(device: Device) -> "Platform":
        return CPU if device.platform == "cpu" else ACCELERATOR

    def prefill_chunk(self, batch: int) -> int:
        """Returns the number of prompt tokens that one prefill call takes of each row."""
        return max(self.prefill_tokens // batch, self.least_prefill_chunk)

    def stages(self, most: int, capacity: int) -> list[int]:
        """Returns the growing capacities that a KV cache goes through, in a loop that needs up to `most` positions.

        An accelerator's attention reads the whole cache, so the cache starts small and doubles, up to `capacity`. A CPU
        needs only one stage, since its attention loops over just the positions in use.
        """
        sizes = [capacity] if self.cheap_loops else _doubling(_FIRST_STAGE, capacity)
        return sizes[: 1 + sum(size < most for size in sizes)]


def _doubling(first: int, last: int) -> list[int]:
    """Returns cache sizes that double from `first` and end with `last`.

    Each size costs a compilation, so one above two thirds of `last` is left out.
    """
    sizes = [first << doublings for doublings in range(last.bit_length())]
    return [*(size for size in sizes if 3 * size <= 2 * last), last]


CPU = Platform(
    cheap_loops=True,
    prefill_tokens=16,
    least_prefill_chunk=8,
    joined_chunks=4,
    prefills_rows_alone=True,
    narrow_widths=(3, 5, 8),
    cheap_nodes=False,
    timed_tokens=(1, 2, 3, 4, 6, 8, 16, 32),
    timed_draft_tokens=(2, 8, 16),
    timed_passes=1,
    timed_attention=(1, 8),
    long_context=2048,
    planned_depth=8,
    usual_context=128,
    threshold_bits=1,
    prefill_rows=1,
    default_batch=4,
    trains_in_bfloat16=False,
    holds_int4=False,
)
ACCELERATOR = Platform(
    cheap_loops=False,
    prefill_tokens=512,
    least_prefill_chunk=64,
    joined_chunks=1,
    prefills_rows_alone=False,
    narrow_widths=(8, 32),
    cheap_nodes=True,
    # Most GPUs use a different quantised matmul for up to 4 tokens, so the cost may jump between 4 and 5. We time both.
    timed_tokens=(1, 2, 3, 4, 5, 8, 32, 64, 128, 256),
    timed_draft_tokens=(2, 4, 5, 8, 128),
    timed_passes=16,
    timed_attention=(1, 8, 64),
    long_context=16384,
    planned_depth=64,
    usual_context=1024,
    threshold_bits=4,
    prefill_rows=8,
    default_batch=16,
    trains_in_bfloat16=True,
    holds_int4=True,
)


def every() -> tuple[Platform, Platform]:
    return CPU, ACCELERATOR


def by_platform(
    choose: Callable[[Platform], Choice], function: Callable[[Choice], PyTree]
) -> PyTree:
    """Returns `function(choose(platform))`, for the platform that the program is later lowered for.

    If the CPU and accelerators choose differently, both results are traced, and only the one that applies is compiled.
    """
    for_cpu, for_others = map(choose, every())
    if for_cpu == for_others:
        return function(for_cpu)
    return jax.lax.platform_dependent(
        cpu=lambda: function(for_cpu), default=lambda: function(for_others)
    )


def repeat(
    step: Callable[[Array, PyTree], PyTree],
    state: PyTree,
    *,
    most: int,
    needed: Array | None = None,
    unroll: int = 4,
) -> PyTree:
    """Runs `state = step(index, state)` up to `most` times, of which only the first `needed` matter.

    A CPU stops after `needed` steps. An accelerator runs all of them, so the spare steps must not change the result. It
    unrolls `unroll` steps at a time, which lets XLA fuse small steps.
    """

    def loop(cheap: bool) -> PyTree:
        if not cheap:
            return jax.lax.fori_loop(0, most, step, state, unroll=min(most, unroll))
        return jax.lax.fori_loop(0, most if needed is None else needed.clip(max=most), step, state)

    return by_platform(lambda platform: platform.cheap_loops and most > 1, loop)


def update_if(condition: Array, update: Callable[[PyTree], PyTree], state: PyTree) -> PyTree:
    """Returns `update(state)` if `condition` holds, and otherwise `state`.

    This is a loop that runs once or not at all, since `lax.cond` would copy a cache that is written inside it.
    """
    return jax.lax.while_loop(
        lambda each: each[0], lambda each: (jnp.bool(False), update(each[1])), (condition, state)
    )[1]


def map_first(function: Callable[[Array], Array], items: Array, needed: Array) -> Array:
    """Returns `function(items)`, when only the results for the first `needed` items will be read.

    `function` must treat each item on its own. A CPU computes just those results, and leaves zeros for the others.
    """

    def step(index: Array, rows: Array) -> Array:
        return rows.at[index].set(function(items[index][None])[0])

    def compute(skips: bool) -> Array:
        if not skips:
            return function(items)
        return jax.lax.fori_loop(0, needed, step, jnp.zeros_like(jax.eval_shape(function, items)))

    return by_platform(lambda platform: platform.cheap_loops and len(items) > 1, compute)
