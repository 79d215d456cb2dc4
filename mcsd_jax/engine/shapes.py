"""The few array shapes that every request is padded to, so that a few compiled programs serve them all."""

import dataclasses
import math
from collections.abc import Collection, Hashable, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Key

from mcsd_jax.core.arrays import power_of_two
from mcsd_jax.core.processors import Bias, Processors
from mcsd_jax.core.sampling import Sampling
from mcsd_jax.decode.state import Rows
from mcsd_jax.engine.resolver import Settings, Task
from mcsd_jax.kernels.cached_jit import CachedJit
from mcsd_jax.kernels.platforms import ALIGNMENT, aligned

LEAST_CAPACITY = 512
_LAST_DOUBLED = 8192  # Past this capacity, unused room costs more than a further program does.
_STEPS_PER_DOUBLING = 4
_LADDER_RATIO = 3
# These cover all that OpenAI's interface allows. A request with more widens the batch, which compiles it again.
_LEAST_BIASES = 512
_LEAST_ENDS = 16
_LEAST_TOP_LOGPROBS = 20


def capacity_for(length: int, margin: int, context_length: int) -> int:
    """Returns the capacity of the caches for a text of `length` tokens, when a call writes `margin` positions past it.

    Capacities double at first, and then grow by a quarter or less, up to one that holds the whole context. Each is
    compiled, so none lies close under that last one.
    """
    largest = aligned(context_length + max(margin, ALIGNMENT))
    capacity = power_of_two(length + margin, LEAST_CAPACITY)
    if capacity <= _LAST_DOUBLED:
        return capacity if 3 * capacity <= 2 * largest else largest
    step = capacity // (2 * _STEPS_PER_DOUBLING)
    capacity = math.ceil((length + margin) / step) * step
    return capacity if capacity + step <= largest else largest


def capacity_ladder(longest: int, margin: int, context_length: int) -> list[int]:
    """Returns the few capacities, in rising order, that a server compiles for texts of up to `longest` tokens."""
    largest = aligned(longest + margin)
    if largest <= LEAST_CAPACITY:
        return [capacity_for(longest, margin, context_length)]
    count = 1 + math.ceil(math.log(largest / LEAST_CAPACITY, _LADDER_RATIO))
    return [aligned(round(each)) for each in np.geomspace(LEAST_CAPACITY, largest, count)]


class Widths(NamedTuple):
    """What one request's settings need of a batch. They are rounded up, so most requests have equal widths."""

    biases: int
    ends: int
    top_logprobs: int
    is_constrained: bool

    @classmethod
    def of(cls, settings: Settings, vocab_size: int) -> "Widths":
        biases = max(
            _bias_width(sampling, settings)
            for sampling in (settings.sampling, settings.draft_sampling)
        )
        return cls(
            biases=power_of_two(biases, _LEAST_BIASES),
            ends=power_of_two(len(settings.eos_ids), _LEAST_ENDS),
            top_logprobs=min(power_of_two(settings.top_logprobs, _LEAST_TOP_LOGPROBS), vocab_size),
            is_constrained=bool(settings.grammar),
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
        """Returns the least shapes that hold rows with any of these `widths`."""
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
        settings = task.settings
        ends = np.array(task.settings.eos_ids, np.int32)

        def padded(sampling: Sampling) -> Sampling:
            bias = sampling.holding_back(ends).logit_bias or Bias.of({}, 1, "logit_bias")
            bias = jax.tree.map(
                lambda array: np.pad(array, [(0, 0), (0, self.biases - array.shape[1])]), bias
            )
            return dataclasses.replace(
                sampling, logit_bias=bias, min_new_tokens=None, processor=_processors(sampling)
            )

        arrays = {
            "prompts": np.pad(np.array([text], np.int32), [(0, 0), (0, self.capacity - len(text))]),
            "lengths": np.array([len(task.tokens)], np.int32),
            "budgets": np.array([settings.max_new_tokens], np.int32),
            "stop_threshold": np.zeros(1, np.float32),  # Each step sets both thresholds anew.
            "node_threshold": np.zeros(1, np.float32),
            "eos_ids": np.pad(ends, (0, self.ends - len(ends)), constant_values=-1)[None],
            "wants_top_logprobs": np.array([settings.top_logprobs > 0]),
        }
        return Rows(
            keys=prompt_keys([task.seed], [task.key_number]),
            sampling=padded(settings.sampling),
            draft_sampling=padded(settings.draft_sampling),
            **arrays,  # type: ignore[arg-type]
        )


def processors_key(settings: Settings) -> Hashable:
    """A processor's function is compiled into the program, so only requests with equal keys can share a batch."""
    return tuple(
        each and each.key()
        for each in map(_processors, (settings.sampling, settings.draft_sampling))
    )


def prompt_keys(seeds: Sequence[int], numbers: Sequence[int]) -> Key[Array, "rows"]:
    """Returns each prompt's random key: that of its seed, folded with its number."""
    return _fold(
        np.array([divmod(seed % 2**64, 2**32) for seed in seeds], np.uint32),
        np.array(numbers, np.uint32),
    )


@CachedJit
def _fold(words: Array, numbers: Array) -> Key[Array, "rows"]:
    return jax.vmap(jax.random.fold_in)(
        jax.random.wrap_key_data(words, impl="threefry2x32"), numbers
    )


def _bias_width(sampling: Sampling, settings: Settings) -> int:
    """`min_new_tokens` takes one entry of the bias for each end token."""
    own = sampling.logit_bias.ids.shape[1] if isinstance(sampling.logit_bias, Bias) else 0
    return own + len(settings.eos_ids) * (sampling.min_new_tokens is not None)


def _processors(sampling: Sampling) -> Processors | None:
    return None if sampling.processor is None else Processors.of(sampling.processor).for_slot()
