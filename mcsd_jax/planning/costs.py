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

TARGET = "target"
SAMPLING = "sampling"
SHORT_CONTEXT = 128  # Calls are timed with this many tokens in the cache. Attention to any more has a role of its own.

Timings = Mapping[str, Mapping[int, Sequence[float]]]  # By role and by tokens in the call, each repeat's seconds.


def attention_of(role: str) -> str:
    """Returns the role that prices a longer context: the seconds for each further position that one row reads."""
    return f"{role}'s attention"


class CacheUse(NamedTuple):
    """The tokens in a running row's KV cache, on average, and the positions that the cache has for each row."""

    length: float = 0
    capacity: int = 0

    def rounded(self) -> "CacheUse":
        """Rounds the length to one of two steps in each doubling, so that a plan is seldom worked out again."""
        steps = round(2 * math.log2(max(self.length, SHORT_CONTEXT)))
        return self._replace(length=2 ** (steps / 2))


class Call(NamedTuple):
    """Calls of one role. Both numbers may be arrays, with a value per round.

    Attributes:
        tokens: those of all rows on one device, or for attention those of one row.
        times: how often the call is made, or for attention how many positions are read in all.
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
        fed: the nodes per row in each draft call.
        positions: by role, how many positions each row reads in a call, beyond those that the call was timed with.
    """

    slots: int
    widths: tuple[int, ...] = (1,)
    skips_padding: bool = False
    draft: str | None = None
    draft_round: str | None = None
    fed: int = 0
    positions: Mapping[str, float] = dataclasses.field(default_factory=dict)

    def calls(self, nodes: Float[np.ndarray, "*rounds rows"], levels: Float[np.ndarray, "*rounds rows"]) -> list[Call]:
        """Returns the calls of rounds in which each row had so many live nodes and draft levels; an idle row has 0."""
        width = np.array(self.widths)[np.searchsorted(self.widths[:-1], nodes.max(-1))]
        depth = levels.max(-1)
        if self.skips_padding:
            rows = (nodes > 0).sum(-1)
            tokens = nodes.sum(-1)
            drafting_rows = levels.sum(-1) / np.maximum(depth, 1)
            passes = nodes.max(-1)
        else:
            rows = drafting_rows = self.slots
            tokens = self.slots * width
            passes = self.widths[-1]
        calls = self._with_attention(TARGET, tokens, rows)
        if self.draft is not None:
            calls += self._with_attention(self.draft, self.fed * drafting_rows, drafting_rows, depth)
        if self.draft_round is not None:
            calls += self._with_attention(self.draft_round, self.fed * self.slots, self.slots)
        elif self.draft is not None:
            # Each node takes a pass over the vocabulary, and each draft level about two. A drafter's timing has them.
            passes = passes + 2 * self.fed * depth
        return [*calls, Call(SAMPLING, 1, self.slots * passes)]

    def _with_attention(self, role: str, tokens: ArrayLike, rows: ArrayLike, times: ArrayLike = 1) -> list[Call]:
        """Returns a call of `tokens` in so many `rows`, and what a long context adds to it."""
        call = Call(role, tokens, times)
        if not self.positions.get(role):
            return [call]
        row_tokens = np.divide(tokens, np.maximum(rows, 1))
        return [call, Call(attention_of(role), row_tokens, self.positions[role] * np.multiply(rows, times))]


def seconds_of_call(curve: Mapping[int, float], tokens: ArrayLike) -> Float[np.ndarray, "*shape"]:
    """Interpolates between the sizes that were timed. Past the largest, the cost grows in proportion."""
    sizes = sorted(curve)
    # A larger call that was timed as cheaper shows that the smaller one's time is noise.
    seconds = np.minimum.accumulate([curve[size] for size in reversed(sizes)])[::-1]
    return np.interp(tokens, sizes, seconds) * np.maximum(np.divide(tokens, sizes[-1]), 1)  # type: ignore[arg-type]


@dataclasses.dataclass(frozen=True)
class Costs:
    """The seconds that a call takes, by its role and by its tokens."""

    curves: Mapping[str, Mapping[int, float]]

    @classmethod
    def of(cls, timings: Timings) -> "Costs":
        """Takes the lower quartile of each call's repeats, since other work on the machine only ever adds time."""
        usual = ({size: float(np.percentile(each, 25)) for size, each in curve.items()} for curve in timings.values())
        return cls(dict(zip(timings, usual, strict=True)))

    def seconds(self, calls: Sequence[Call]) -> Float[np.ndarray, "*rounds"]:
        return np.asarray(sum(seconds_of_call(self.curves[role], tokens) * times for role, tokens, times in calls))
