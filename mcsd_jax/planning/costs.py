"""The cost model: which calls a round makes, and how many seconds those take on this device.

`tree="auto"`, the engine, `mcsd tune` and the sweeps all price a plan through it. Each kind of call has a name, its
"role", such as "target" or "int8 draft". A few sizes of each role are timed, and other sizes are interpolated.
"""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike

from mcsd_jax.core.arrays import power_of_two
from mcsd_jax.kernels.billing import Billing

TARGET = "target"
DRAFT = "draft"
SAMPLING = "sampling"

# Calls are timed with this many tokens in a KV cache of this capacity. A longer context is priced separately, by the
# further bytes of cache that attention reads.
SHORT_CONTEXT = 128
SHORT_CAPACITY = 256
TIMED_WIDTH = 8  # A call of more tokens than this is timed as several rows.
_USUAL_ANSWER = 256

# A role is a kind of call, such as the target's or the draft's. `timings[role][tokens]` holds the seconds of each
# repeat of a call with that many tokens.
Timings = Mapping[str, Mapping[int, Sequence[float]]]
# The size of a KV cache, as a map from an attention window to the bytes that one position takes in all layers with that
# window. Full attention counts as a window that no context reaches.
CacheSize = Mapping[int, float]


def attention_roles(owner: str) -> tuple[str, str]:
    """Returns the names of two timings: attention's cost per byte of filled KV cache, and per byte of empty cache.

    `owner` is `TARGET` or `DRAFT`. Plain JAX on an accelerator reads a whole cache, so both cost the same there. Other
    kernels skip the empty part.
    """
    return f"used cache of the {owner}", f"unused cache of the {owner}"


def bytes_between(size: CacheSize, first: float, last: float) -> float:
    """Returns the bytes by which a row's KV cache grows from `first` to `last` positions, or 0 if it does not grow."""
    return sum(each * max(min(last, window) - first, 0) for window, each in size.items())


class CacheUse(NamedTuple):
    """How full a batch's KV cache is: the mean `length` of a running row, and the `capacity` that each row has."""

    length: float = 0
    capacity: int = 0

    @classmethod
    def while_answering(cls, prompts: ArrayLike, answers: ArrayLike) -> "CacheUse":
        """Returns how full the KV cache is halfway through the answers, given the prompt and answer lengths."""
        halfway = np.add(prompts, np.divide(answers, 2))
        return cls(
            float(halfway.mean()), power_of_two(int(np.add(prompts, answers).max()), SHORT_CAPACITY)
        )

    @classmethod
    def expected(cls, prompts: Sequence[int], max_new_tokens: Sequence[int]) -> "CacheUse | None":
        """Returns how full a plan should assume the KV cache to be for these prompts, or None if there are none."""
        if not prompts:
            return None
        return cls.while_answering(prompts, np.minimum(max_new_tokens, _USUAL_ANSWER))

    def rounded(self) -> "CacheUse":
        """Rounds the length to a power of the square root of 2, so that similar lengths reuse one cached plan."""
        steps = round(2 * math.log2(max(self.length, SHORT_CONTEXT)))
        return self._replace(length=2 ** (steps / 2))


class Call(NamedTuple):
    """One term of a round's cost: `times` calls of one kind (`role`), such as the target's forward pass.

    Both numbers may be arrays, with a value per round.

    Attributes:
        tokens: the tokens in the call, over all rows on one device. For attention's roles, they are those of one row.
        times: how often the call is made. Attention's roles are priced per byte, so there it is the KV bytes read.
    """

    role: str
    tokens: ArrayLike
    times: ArrayLike = 1


@dataclasses.dataclass(frozen=True, kw_only=True)
class Rounds:
    """The cost model's description of a plan's rounds: what stays the same in all of them.

    `calls` adds what varies, and lists the model calls that a round makes.

    Attributes:
        slots: the rows that each device holds, idle ones included.
        widths: the nodes per row at which the target is compiled, in rising order. The last is the tree's size.
        billing: which tokens of a call cost time on this device.
        draft: the name under which a draft call is timed (its role), or None if there is no drafter.
        draft_round: the role of the work that the drafter does once in each round, if that costs anything.
        one_pass: whether the drafter reads its cache once in a round, and not at each level.
        fed: the nodes per row in each draft call.
        cache: how much of their caches the rows use.
        cache_sizes: the sizes of the target's and the draft's KV caches. Attention to one that is missing is priced at
            0.
    """

    slots: int
    widths: tuple[int, ...] = (1,)
    billing: Billing = Billing.WHOLE_SHAPE
    draft: str | None = None
    draft_round: str | None = None
    one_pass: bool = False
    fed: int = 0
    cache: CacheUse = dataclasses.field(default_factory=CacheUse)
    cache_sizes: Mapping[str, CacheSize] = dataclasses.field(default_factory=dict)

    def calls(
        self, nodes: Float[np.ndarray, "*rounds rows"], levels: Float[np.ndarray, "*rounds rows"]
    ) -> list[Call]:
        """Returns the model calls that rounds make, for `Costs` to price.

        `nodes` is the number of tree nodes that each row really uses, and `levels` the depth that it drafts. Both are 0
        for an idle row.
        """
        depth = levels.max(-1)
        rows, tokens, drafting_rows, passes = self.billing.charge(
            self.slots, self.widths, nodes, levels
        )
        calls = [Call(TARGET, tokens), *self._attention(TARGET, tokens / rows, rows)]
        if self.draft is not None:
            calls.append(Call(self.draft, self.fed * drafting_rows, depth))
            if self.one_pass:
                calls += self._attention(DRAFT, TIMED_WIDTH, self.slots)
            else:
                calls += self._attention(DRAFT, self.fed, drafting_rows * depth)
        if self.draft_round is not None:
            # The drafter's fixed work per round grows with the number of rows, however few nodes each row drafts from.
            calls.append(Call(self.draft_round, max(self.fed, TIMED_WIDTH) * self.slots))
        elif self.draft is not None:
            # Sampling passes over the vocabulary once for each scored node, and about twice for each node fed to a
            # draft model. Other drafters have those passes in their own timing.
            passes = passes + 2 * self.fed * depth
        return [*calls, Call(SAMPLING, 1, self.slots * passes)]

    def _attention(self, owner: str, width: ArrayLike, rows: ArrayLike) -> list[Call]:
        """Returns the extra cost of attention over a larger KV cache than was timed, for `rows` of `width` tokens."""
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
    """Returns a call's typical time: the lower quartile of its repeats, since other work only ever adds time."""
    return np.percentile(np.asarray(repeats), 25, axis=axis)


@dataclasses.dataclass(frozen=True)
class Costs:
    """The seconds that calls take: `curves[role][tokens]` is the time of one call with that many tokens."""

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
        """Returns the seconds of one call, interpolated between the timed sizes and proportional past the largest."""
        curve = self.curves[role]
        sizes = sorted(curve)
        # No call is really slower than a larger one. Where the timings say so, that is noise, and the lower time
        # counts.
        seconds = np.minimum.accumulate([curve[size] for size in reversed(sizes)])[::-1]
        tokens = np.asarray(tokens, np.float64)
        return np.interp(tokens, sizes, seconds) * np.maximum(tokens / sizes[-1], 1)
