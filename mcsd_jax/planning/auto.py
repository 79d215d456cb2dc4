"""From a measurement to the plan that is expected to be fastest."""

import heapq
import math
from typing import NamedTuple

from mcsd_jax.core.tree import DynamicTree
from mcsd_jax.decode.plan import Plan
from mcsd_jax.planning.measure import Measurement, beam_for

# The chance of each child once the earlier ones have failed, over the first's. From SmolLM2 135M drafting for 1.7B.
_SIBLING_ODDS = (1.0, 0.45, 0.27, 0.22)
_DEEPEST = 8
_LEAST_SPEED_UP = 1.15  # the estimate is rough, and the draft has to read the prompt too
_MOST_INT8_COST = 0.85  # of the draft's own, since it loses a little acceptance


class Option(NamedTuple):
    speed_up: float
    plan: Plan
    costs: str  # in words


def choose(measured: Measurement, *, use_head: bool) -> tuple[Plan, str]:
    """The plan, and one line that says why."""
    speed_up, plan, costs = best_tree(measured, use_head=use_head)
    why = f"at batch {measured.batch}, about {measured.acceptance:.0%} of first candidates are accepted, {costs}"
    if speed_up < _LEAST_SPEED_UP:
        return Plan(), f"picked plain decoding, since the best tree would give about {speed_up:.1f}x: {why}"
    return plan, f"picked {plan}, for about {speed_up:.1f}x: {why}"


def best_tree(measured: Measurement, *, use_head: bool) -> Option:
    # A batch lasts as long as its hardest row.
    acceptance = measured.acceptance ** (1 + math.log2(measured.batch) / 4)
    options = [
        _option(measured, acceptance, size, depth, use_head)
        for size in measured.target.keys() - {1}
        for depth in range(1, min(size, (measured.most_depth or _DEEPEST) + 1))
    ]
    return max(options, key=lambda option: option.speed_up)


def expected_tokens(acceptance: float, size: int, depth: int) -> float:
    """Tokens per call from the best fixed tree of this size and depth (Sequoia, arXiv 2402.12374).

    A node is worth the chance that it is accepted. None is worth more than its parent or its elder sibling, so
    taking the best node on offer each time is optimal.
    """
    chances, left = [], 1.0
    for odds in _SIBLING_ODDS:
        chances.append(left * odds * acceptance)
        left -= chances[-1]
    total, on_offer = 0.0, [(-1.0, 0)]
    for _ in range(size):
        if not on_offer:
            break
        cost, level = heapq.heappop(on_offer)
        total -= cost
        for chance in chances if level < depth else ():
            heapq.heappush(on_offer, (cost * chance, level + 1))
    return total


def _option(measured: Measurement, acceptance: float, size: int, depth: int, use_head: bool) -> Option:
    # A tree that was timed as cheaper than one token shows that the one token's time is noise.
    beam, plain = beam_for(size), min(measured.target.values())
    int8 = measured.int8_draft.get(beam, math.inf) < _MOST_INT8_COST * measured.draft[beam]
    scoring, level = measured.target[size] / plain, (measured.int8_draft if int8 else measured.draft)[beam] / plain
    tokens = expected_tokens(acceptance, size, depth)
    # A lone row stops after about as many levels as it gains tokens. A batch waits for its boldest row.
    speed_up = tokens / (
        scoring + measured.draft_round / plain + level * (min(depth, tokens) if measured.batch == 1 else depth)
    )
    # One more level pays while the tokens that it may add are worth more than its time.
    threshold = min(max(1 - level * speed_up / max(acceptance, 0.1), 0.3), 0.95)
    depth = min(size if measured.batch == 1 and size <= _DEEPEST else depth, measured.most_depth or size)
    plan = Plan(
        tree=str(DynamicTree(size=size, depth=depth, beam=beam)),
        verifier="traversal",
        stop_threshold=round(20 * threshold) / 20,
        min_depth=1,
        use_head=use_head,
        int8_draft=int8,
    )
    return Option(speed_up, plan, f"{size} nodes cost {scoring:.2f} plain steps, and a draft call {level:.2f}")
