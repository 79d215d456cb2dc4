"""From a measurement to the plan that is expected to be fastest: plain decoding, a chain or a dynamic tree."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from mcsd_jax.core.tree import DynamicTree, Tree
from mcsd_jax.decode.plan import Plan
from mcsd_jax.planning.costs import CacheUse, Costs, Rounds
from mcsd_jax.planning.forecast import SAMPLES, Thresholds, forecast
from mcsd_jax.planning.measure import Measurement
from mcsd_jax.verify import INVARIANT_RULE

# Speculation is chosen only if it promises this speed-up, since the forecast is rough and the drafter has to prefill
# the prompt too.
LEAST_SPEED_UP = 1.08
_SLOTS_PER_TAIL_ROW = 4
# Of the trees that reach this share of the best forecast speed, the smallest is chosen. The cost model ignores the
# small cost of padding, and so flatters larger trees.
_NEARLY_AS_FAST = 0.98
_SIZES = (2, 3, 4, 6, 8, 12, 16, 32, 64, 128, 256)
# The planner simulates every tree up to this size and depth. It skips a larger one if even perfect acceptance could not
# make that tree the fastest.
_USUAL_SIZE = 64
_USUAL_DEPTH = 8
# An int8 draft model is accepted a little less often, so it is used only if its forward pass takes under this share of
# the unquantised model's time.
_MAX_INT8_COST = 0.85
_STOP_THRESHOLDS = (0.15, 0.3, 0.45, 0.6, 0.75, 0.9, 1.0)
_NODE_THRESHOLDS = (0.0, 0.1, 0.2, 0.3, 0.45, 0.6, 0.8)
_USUAL_NODE_THRESHOLD = 0.2


class Option(NamedTuple):
    """A draft tree with its thresholds, and the tokens per second that the cost model expects of them."""

    speed: float
    tree: Tree | DynamicTree
    thresholds: Thresholds


def tail_rows(slots: int) -> int:
    """Returns the size of a batch's tail: once only this many rows are running, they move to a smaller batch."""
    return max(slots // _SLOTS_PER_TAIL_ROW, 1)


def dynamic_tree(size: int, depth: int) -> DynamicTree:
    """Returns a dynamic tree of `size` nodes, with a beam wide enough to draft more candidates than the tree keeps."""
    if size <= 16:
        return DynamicTree(size=size, depth=depth, beam=2, children=4)
    if size <= 64:
        return DynamicTree(size=size, depth=depth, beam=8, children=4)
    return DynamicTree(size=size, depth=depth, beam=16, children=8)


def depths(measured: Measurement) -> tuple[int, int]:
    """Returns two depths for an automatic tree: the usual one, and the max that this drafter and device allow."""
    return min(measured.most_depth, _USUAL_DEPTH), measured.most_depth


def plain_speed(costs: Costs, rounds: Rounds, rows: int) -> float:
    """Returns the tokens per second of plain decoding, when `rows` of each device's slots are running."""
    return rows / float(costs.seconds(rounds.calls(np.ones(rows), np.zeros(rows))))


def best_thresholds(
    costs: Costs, rounds: Rounds, rows: int, tree: Tree | DynamicTree, acceptance: float
) -> Option:
    """Returns the stop and node thresholds under which `tree` is forecast to be fastest, with that speed.

    A fixed chain has no thresholds, so only its speed is worked out.
    """

    def option(thresholds: Thresholds) -> Option:
        samples = forecast(tree, thresholds, round(acceptance, 2))
        tokens, nodes, levels = (
            np.resize(each, (max(SAMPLES // rows, 1), rows)) for each in samples
        )
        return Option(
            tokens.sum() / costs.seconds(rounds.calls(nodes, levels)).sum(), tree, thresholds
        )

    def fastest(every: Iterable[Thresholds]) -> Option:
        return max(map(option, every), key=lambda each: each.speed)

    if not isinstance(tree, DynamicTree):
        return option(Thresholds())
    if not rounds.billing.rewards_pruning:
        return fastest(Thresholds(stop) for stop in _STOP_THRESHOLDS)
    # A running engine calls this between rounds, so it has to be quick. The two thresholds hardly affect each other, so
    # each is searched once, and not every pair.
    stop = fastest(
        Thresholds(stop, _USUAL_NODE_THRESHOLD) for stop in _STOP_THRESHOLDS
    ).thresholds.stop
    return fastest(Thresholds(stop, node) for node in _NODE_THRESHOLDS)


def best_tree(
    measured: Measurement, slots: int, cache: CacheUse | None = None
) -> tuple[Plan, float]:
    """Returns the fastest plan that drafts, when all slots are running, and its speed-up over plain decoding."""
    rows = measured.rows_per_device(slots)
    bits = 8 if _int8_pays(measured) else None
    options: list[Option] = []
    for tree in _trees(measured):
        rounds = measured.rounds(slots, tree, bits, cache)
        is_usual = tree.size <= _USUAL_SIZE and tree.depth <= _USUAL_DEPTH
        best_so_far = max((each.speed for each in options), default=0.0)
        if is_usual or _speed_limit(measured.costs, rounds, rows, tree) > best_so_far:
            options.append(best_thresholds(measured.costs, rounds, rows, tree, measured.acceptance))
    min_speed = _NEARLY_AS_FAST * max(each.speed for each in options)
    close = [each for each in options if each.speed >= min_speed]
    speed, tree, thresholds = min(
        close, key=lambda each: (each.tree.size, each.tree.depth > _USUAL_DEPTH, -each.speed)
    )
    plan = Plan(
        tree=str(tree),
        verifier=INVARIANT_RULE,
        stop_threshold=thresholds.stop if isinstance(tree, DynamicTree) else None,
        node_threshold=thresholds.node or None,
        min_depth=1,
        int8_draft=bits == 8,
    )
    return plan, speed / plain_speed(measured.costs, measured.rounds(slots, cache=cache), rows)


def choose(
    measured: Measurement,
    slots: int,
    cache: CacheUse | None = None,
    *,
    allows_tail: bool = True,
    lookup: bool = False,
) -> tuple[Plan, str]:
    """Returns the fastest plan for a batch, and one line that says why.

    With `lookup`, a plan that speculates also drafts by prompt look-up, from the request's own text.
    """
    plan, speed_up = best_tree(measured, slots, cache)
    plan = Plan.of(plan, lookup=lookup)
    context = f" with about {cache.length:.0f} tokens of context" if cache else ""
    accepted = f"where {measured.acceptance:.0%} of first candidates are accepted"
    why = f"on a sample text at batch {slots}{context}, {accepted}"
    if speed_up >= LEAST_SPEED_UP:
        return plan, f"picked {plan}, for about {speed_up:.1f}x {why}"
    reason = f"picked plain decoding, since the best tree would give about {speed_up:.1f}x {why}"
    rows = tail_rows(slots)
    plan, speed_up = best_tree(measured, rows, cache)
    if not allows_tail or rows == slots or speed_up < LEAST_SPEED_UP:
        return Plan(verifier=INVARIANT_RULE), reason
    plan = Plan.of(plan, lookup=lookup)
    reason += f"; its last {rows} rows get {plan}, for about {speed_up:.1f}x"
    return Plan.of(plan, tail_rows=rows), reason


def _int8_pays(measured: Measurement) -> bool:
    """Returns whether the draft's smallest timed call is clearly faster with int8 weights."""
    as_loaded = measured.costs.curves.get(measured.roles(None)[0])
    int8 = measured.costs.curves.get(measured.roles(8)[0])
    if not as_loaded or not int8:
        return False
    return int8[min(int8)] < _MAX_INT8_COST * as_loaded[min(as_loaded)]


def _trees(measured: Measurement) -> list[Tree | DynamicTree]:
    """Returns the trees that `tree="auto"` chooses from, those of the usual depth first."""
    trees: list[Tree | DynamicTree] = []
    for deepest in depths(measured):
        trees += [Tree.chain(depth) for depth in range(1, deepest + 1)]
        trees += [dynamic_tree(size, deepest) for size in _SIZES]
    return list(dict.fromkeys(trees))


def _speed_limit(costs: Costs, rounds: Rounds, rows: int, tree: Tree | DynamicTree) -> float:
    """Returns an upper bound on a tree's tokens per second: its speed if every round accepted a full-depth path."""
    calls = rounds.calls(np.full(rows, tree.size), np.full(rows, tree.depth))
    return rows * (tree.depth + 1) / float(costs.seconds(calls))
