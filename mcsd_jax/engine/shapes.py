"""The few array shapes that every request is padded to, so that a few compiled programs serve them all."""

import dataclasses
import math
from collections.abc import Collection, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Key

from mcsd_jax.core.arrays import power_of_two
from mcsd_jax.core.logit_bias import Bias
from mcsd_jax.core.processors import Processors
from mcsd_jax.core.sampling import Sampling
from mcsd_jax.decode.state import Rows
from mcsd_jax.engine.task import Task
from mcsd_jax.kernels.cached_jit import CachedJit
from mcsd_jax.kernels.platforms import ALIGNMENT, aligned

MIN_CAPACITY = 512
# A running row's caches are sized for this many tokens more than it has, unless `max_new_tokens` ends it sooner.
HEADROOM = 128
# KV cache capacities double up to this size, and then grow in smaller steps. Beyond it, the memory that doubling wastes
# would cost more than compiling a further size.
_LAST_DOUBLED = 8192
_STEPS_PER_DOUBLING = 4
_LADDER_RATIO = 3
# Every row's logit bias, end tokens and top log-probabilities are padded to at least these sizes, which cover all that
# OpenAI's API allows. A request with more makes the batch compile again.
_MIN_BIASES = 512
_MIN_ENDS = 16
_MIN_TOP_LOGPROBS = 20


def capacity_for(length: int, margin: int, context_length: int) -> int:
    """Returns the capacity of the caches for a text of `length` tokens, when a call writes `margin` positions past it.

    Every capacity costs a compilation, so it is rounded up to one of a few sizes: powers of two for short texts, then
    steps of a quarter or less. A size close to the model's whole context becomes the whole context.
    """
    largest = aligned(context_length + max(margin, ALIGNMENT))
    capacity = power_of_two(length + margin, MIN_CAPACITY)
    if capacity <= _LAST_DOUBLED:
        return capacity if 3 * capacity <= 2 * largest else largest
    step = capacity // (2 * _STEPS_PER_DOUBLING)
    capacity = math.ceil((length + margin) / step) * step
    return capacity if capacity + step <= largest else largest


def capacity_ladder(longest: int, margin: int, context_length: int) -> list[int]:
    """Returns the few KV cache capacities, ascending, that a server compiles for texts of up to `longest` tokens."""
    largest = aligned(longest + margin)
    if largest <= MIN_CAPACITY:
        return [capacity_for(longest, margin, context_length)]
    count = 1 + math.ceil(math.log(largest / MIN_CAPACITY, _LADDER_RATIO))
    return [aligned(round(each)) for each in np.geomspace(MIN_CAPACITY, largest, count)]


class Widths(NamedTuple):
    """The array widths that one request's logit bias, end tokens and top log-probabilities need.

    They are rounded up, so that most requests have equal widths and share one compiled program.
    """

    biases: int
    ends: int
    top_logprobs: int
    is_constrained: bool

    @classmethod
    def of(cls, task: Task, vocab_size: int) -> "Widths":
        biases = max(
            _bias_width(sampling, task) for sampling in (task.sampling, task.draft_sampling)
        )
        return cls(
            biases=power_of_two(biases, _MIN_BIASES),
            ends=power_of_two(len(task.eos_ids), _MIN_ENDS),
            top_logprobs=min(power_of_two(task.top_logprobs, _MIN_TOP_LOGPROBS), vocab_size),
            is_constrained=bool(task.grammar),
        )


class Shapes(NamedTuple):
    """All that a batch's compiled programs depend on, besides the models and the plan.

    Attributes:
        capacity: the tokens that each slot's caches hold.
        biases, ends, top_logprobs: the widths to which those settings of each row are padded.
        processors: the `processors_key` of the rows.
    """

    slots: int
    capacity: int
    biases: int
    ends: int
    top_logprobs: int
    processors: Hashable

    @classmethod
    def of(
        cls, widths: Collection[Widths], slots: int, capacity: int, processors: Hashable
    ) -> "Shapes":
        """Returns the smallest shapes that fit the settings of every request, given each request's `Widths`."""
        return cls(
            slots=slots,
            capacity=capacity,
            biases=max(each.biases for each in widths),
            ends=max(each.ends for each in widths),
            top_logprobs=max(each.top_logprobs for each in widths),
            processors=processors,
        )

    def row(self, task: Task, text: Sequence[int]) -> Rows:
        """Returns a batch of one row in these shapes. `text` is the task's prompt, and any answer so far."""
        ends = np.array(task.eos_ids, np.int32)

        def padded(sampling: Sampling) -> Sampling:
            bias = sampling.holding_back(ends).logit_bias or Bias.of({}, 1, "logit_bias")
            bias = jax.tree.map(
                lambda array: np.pad(array, [(0, 0), (0, self.biases - array.shape[1])]), bias
            )
            return dataclasses.replace(
                sampling, logit_bias=bias, min_new_tokens=None, processor=_processors(sampling)
            )

        arrays: dict[str, Any] = {
            "prompts": np.pad(np.array([text], np.int32), [(0, 0), (0, self.capacity - len(text))]),
            "lengths": np.array([len(task.tokens)], np.int32),
            "budgets": np.array([task.max_new_tokens], np.int32),
            "stop_threshold": np.zeros(1, np.float32),  # Each step sets both thresholds anew.
            "node_threshold": np.zeros(1, np.float32),
            "eos_ids": np.pad(ends, (0, self.ends - len(ends)), constant_values=-1)[None],
            "wants_top_logprobs": np.array([task.top_logprobs > 0]),
        }
        return Rows(
            keys=prompt_keys([task.seed], [task.key_number]),
            sampling=padded(task.sampling),
            draft_sampling=padded(task.draft_sampling),
            **arrays,
        )


def processors_key(task: Task) -> Hashable:
    """Returns a key for a task's logits processors.

    A processor's function is compiled into the program, so only tasks with equal keys can share a batch.
    """
    return tuple(
        each and each.key() for each in map(_processors, (task.sampling, task.draft_sampling))
    )


def prompt_keys(seeds: Sequence[int], numbers: Sequence[int]) -> Key[Array, "rows"]:
    """Returns each prompt's random key, which is `fold_in(key(seed), number)`."""
    return _fold(
        np.array([divmod(seed % 2**64, 2**32) for seed in seeds], np.uint32),
        np.array(numbers, np.uint32),
    )


@CachedJit
def _fold(words: Array, numbers: Array) -> Key[Array, "rows"]:
    return jax.vmap(jax.random.fold_in)(
        jax.random.wrap_key_data(words, impl="threefry2x32"), numbers
    )


def _bias_width(sampling: Sampling, task: Task) -> int:
    """Returns how many logit bias entries a row needs.

    `min_new_tokens` is applied by biasing against the end tokens, so it adds one entry for each of them.
    """
    own = sampling.logit_bias.ids.shape[1] if isinstance(sampling.logit_bias, Bias) else 0
    return own if sampling.min_new_tokens is None else own + len(task.eos_ids)


def _processors(sampling: Sampling) -> Processors | None:
    return None if sampling.processor is None else Processors.of(sampling.processor).for_slot()
