"""The one cost model: which calls a round makes, and what those cost on this device.

`tree="auto"`, the engine, `mcsd tune` and the sweeps all price a plan through it.
"""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike

from mcsd_jax.core.arrays import power_of_two

TARGET = "target"
DRAFT = "draft"
SAMPLING = "sampling"

# Calls are timed with this many tokens in a cache of this capacity. Attention to any more is priced by the byte.
SHORT_CONTEXT = 128
SHORT_CAPACITY = 256
TIMED_WIDTH = 8  # A call of more tokens than this is timed as several rows.
_USUAL_ANSWER = 256

# By role and by tokens in the call, each repeat's seconds.
Timings = Mapping[str, Mapping[int, Sequence[float]]]
# By the most positions that some layers keep, the bytes that one takes in them.
CacheSize = Mapping[int, float]


def attention_roles(owner: str) -> tuple[str, str]:
    """Returns the roles that price a byte of the target's or the draft's cache, in use and unused.

    Plain JAX on an accelerator reads a whole cache, so both cost the same there. Other kernels skip the unused part.
    """
    return f"used cache of the {owner}", f"unused cache of the {owner}"


def bytes_between(size: CacheSize, first: float, last: float) -> float:
    """Returns how much a row's cache grows from `first` to `last` positions, or 0 if it does not."""
    return sum(each * max(min(last, window) - first, 0) for window, each in size.items())


class CacheUse(NamedTuple):
    """The tokens in a running row's KV cache, on average, and the positions that the cache has for each row."""

    length: float = 0
    capacity: int = 0

    @classmethod
    def while_answering(cls, prompts: ArrayLike, answers: ArrayLike) -> "CacheUse":
        """Returns the use halfway through answers of these lengths, to prompts of these lengths."""
        halfway = np.add(prompts, np.divide(answers, 2))
        return cls(
            float(halfway.mean()), power_of_two(int(np.add(prompts, answers).max()), SHORT_CAPACITY)
        )

    @classmethod
    def expected(cls, prompts: Sequence[int], max_new_tokens: Sequence[int]) -> "CacheUse | None":
        """Returns the use to plan for, given prompts of these lengths, or None if there are none."""
        return (
            cls.while_answering(prompts, np.minimum(max_new_tokens, _USUAL_ANSWER))
            if prompts
            else None
        )

    def rounded(self) -> "CacheUse":
        """Rounds the length to one of two steps in each doubling, so that a plan is seldom worked out again."""
        steps = round(2 * math.log2(max(self.length, SHORT_CONTEXT)))
        return self._replace(length=2 ** (steps / 2))


class Call(NamedTuple):
    """Calls of one role. Both numbers may be arrays, with a value per round.

    Attributes:
        tokens: those of all rows on one device, or for a cache those of one row.
        times: how often the call is made, or for a cache how many bytes are read in all.
    """

    role: str
    tokens: ArrayLike
    times: ArrayLike = 1


@dataclasses.dataclass(frozen=True, kw_only=True)
class Rounds:
    """What is fixed about the rounds of one compiled plan.

    Attributes:
        slots: the rows that each device holds, idle ones included.
        widths: the nodes per row at which the target is compiled, in rising order. The last is the tree's size.
        skips_padding: whether the models' kernels leave out idle rows and void nodes, as the native CPU kernels do.
        draft: the role of a draft call, or None if there is no drafter.
        draft_round: the role of what the drafter does once in each round, if that costs anything.
        one_pass: whether the drafter reads its cache once in a round, and not at each level.
        fed: the nodes per row in each draft call.
        cache: how much of their caches the rows use.
        cache_sizes: those of the target and of the draft. Attention to a cache that is left out costs nothing.
    """

    slots: int
    widths: tuple[int, ...] = (1,)
    skips_padding: bool = False
    draft: str | None = None
    draft_round: str | None = None
    one_pass: bool = False
    fed: int = 0
    cache: CacheUse = dataclasses.field(default_factory=CacheUse)
    cache_sizes: Mapping[str, CacheSize] = dataclasses.field(default_factory=dict)

    def calls(
        self, nodes: Float[np.ndarray, "*rounds rows"], levels: Float[np.ndarray, "*rounds rows"]
    ) -> list[Call]:
        """Returns the calls of rounds in which each row had so many live nodes and draft levels; an idle row has 0."""
        depth = levels.max(-1)
        if self.skips_padding:
            rows = np.maximum((nodes > 0).sum(-1), 1)
            tokens = nodes.sum(-1)
            drafting_rows = levels.sum(-1) / np.maximum(depth, 1)
            passes = nodes.max(-1)
        else:
            rows = drafting_rows = self.slots
            tokens = (
                self.slots * np.array(self.widths)[np.searchsorted(self.widths[:-1], nodes.max(-1))]
            )
            passes = self.widths[-1]
        calls = [Call(TARGET, tokens), *self._attention(TARGET, tokens / rows, rows)]
        if self.draft is not None:
            calls.append(Call(self.draft, self.fed * drafting_rows, depth))
            if self.one_pass:
                calls += self._attention(DRAFT, TIMED_WIDTH, self.slots)
            else:
                calls += self._attention(DRAFT, self.fed, drafting_rows * depth)
        if self.draft_round is not None:
            # This work follows the rows, however few nodes each feeds.
            calls.append(Call(self.draft_round, max(self.fed, TIMED_WIDTH) * self.slots))
        elif self.draft is not None:
            # Each node takes a pass over the vocabulary, and each draft level about two. A drafter's timing has them.
            passes = passes + 2 * self.fed * depth
        return [*calls, Call(SAMPLING, 1, self.slots * passes)]

    def _attention(self, owner: str, width: ArrayLike, rows: ArrayLike) -> list[Call]:
        """Returns what a larger cache than the timed one adds to calls of so many rows, each of `width` tokens."""
        size = self.cache_sizes.get(owner, {})
        used = bytes_between(size, SHORT_CONTEXT, self.cache.length)
        unused = bytes_between(size, SHORT_CAPACITY, self.cache.capacity) - used
        by_role = zip(attention_roles(owner), (used, unused), strict=True)
        return [
            Call(role, width, np.multiply(rows, row_bytes))
            for role, row_bytes in by_role
            if row_bytes > 0
        ]


def usual_seconds(repeats: ArrayLike, axis: int = -1) -> Float[np.ndarray, "*shape"]:
    """Takes the lower quartile of a call's repeats, since other work on the machine only ever adds time."""
    return np.percentile(np.asarray(repeats), 25, axis=axis)


@dataclasses.dataclass(frozen=True)
class Costs:
    """The seconds that a call takes, by its role and by its tokens."""

    curves: Mapping[str, Mapping[int, float]]

    @classmethod
    def of(cls, timings: Timings) -> "Costs":
        usual = (
            {size: float(usual_seconds(each)) for size, each in curve.items()}
            for curve in timings.values()
        )
        return cls(dict(zip(timings, usual, strict=True)))

    def seconds(self, calls: Sequence[Call]) -> Float[np.ndarray, "*rounds"]:
        return np.asarray(sum(self._of_one(role, tokens) * times for role, tokens, times in calls))

    def prefill_seconds(self, role: str, tokens: int, chunk: int) -> float:
        """Returns the seconds of a prefill that takes `chunk` tokens in each call."""
        return float(self.seconds([Call(role, chunk, tokens / chunk)]))

    def _of_one(self, role: str, tokens: ArrayLike) -> Float[np.ndarray, "*shape"]:
        """Interpolates between the sizes that were timed. Past the largest, the cost grows in proportion."""
        curve = self.curves[role]
        sizes = sorted(curve)
        # A larger call that was timed as cheaper shows that the smaller one's time is noise.
        seconds = np.minimum.accumulate([curve[size] for size in reversed(sizes)])[::-1]
        return np.interp(tokens, sizes, seconds) * np.maximum(np.divide(tokens, sizes[-1]), 1)  # type: ignore[arg-type]
