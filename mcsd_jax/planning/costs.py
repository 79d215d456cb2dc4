"""The one cost model: which calls a round makes, and what those cost on this device.

`tree="auto"`, the engine, `mcsd tune` and the sweeps all price a plan through it.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike

TARGET, SAMPLING = "target", "sampling"

Timings = Mapping[str, Mapping[int, Sequence[float]]]  # By role and by tokens in the call, each repeat's seconds.


class Call(NamedTuple):
    """Calls of one role. `tokens` counts all rows on one device. Both numbers may be arrays, with a value per round."""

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
    """

    slots: int
    widths: tuple[int, ...] = (1,)
    skips_padding: bool = False
    draft: str | None = None
    draft_round: str | None = None
    fed: int = 0

    def calls(self, nodes: Float[np.ndarray, "*rounds rows"], levels: Float[np.ndarray, "*rounds rows"]) -> list[Call]:
        """Returns the calls of rounds in which each row had so many live nodes and draft levels; an idle row has 0."""
        width = np.array(self.widths)[np.searchsorted(self.widths[:-1], nodes.max(-1))]
        calls = [Call(TARGET, nodes.sum(-1) if self.skips_padding else self.slots * width)]
        # Each node takes a pass over the vocabulary, and each draft level about two.
        depth, passes = levels.max(-1), nodes.max(-1) if self.skips_padding else self.widths[-1]
        if self.draft is not None:
            drafting = levels.sum(-1) / np.maximum(depth, 1) if self.skips_padding else self.slots
            calls.append(Call(self.draft, self.fed * drafting, depth))
            passes = passes + 2 * self.fed * depth * (self.draft_round is None)  # A drafter's timing includes them.
        if self.draft_round is not None:
            calls.append(Call(self.draft_round, self.fed * self.slots))
        return [*calls, Call(SAMPLING, 1, self.slots * passes)]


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
