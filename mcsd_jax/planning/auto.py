"""From a measurement to the plan that is expected to be fastest: plain decoding, a chain or a dynamic tree."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from mcsd_jax.core.tree import DynamicTree, Tree
from mcsd_jax.decode.plan import COUPLED, Plan
from mcsd_jax.planning.costs import CacheUse, Costs, Rounds
from mcsd_jax.planning.forecast import SAMPLES, Thresholds, forecast
from mcsd_jax.planning.measure import Measurement

LEAST_SPEED_UP = 1.08  # The forecast is rough, and the drafter has to prefill the prompt too.
_TAIL_SHARE = 4
# Padding costs a little that the model leaves out, so a smaller tree that comes this close is taken.
_AS_FAST = 0.98
_SIZES = (2, 3, 4, 6, 8, 12, 16, 32, 64, 128, 256)
# Trees up to this size and depth are always weighed, and the others only if they could win.
_USUAL_SIZE = 64
_USUAL_DEPTH = 8
# It must cost under this share of the draft's own time, since it loses a little acceptance.
_MOST_INT8_COST = 0.85
_STOPS = (0.15, 0.3, 0.45, 0.6, 0.75, 0.9, 1.0)
_NODES = (0.0, 0.1, 0.2, 0.3, 0.45, 0.6, 0.8)
_USUAL_NODE = 0.2


class Option(NamedTuple):
    """A way to draft, and the tokens per second to expect of it."""

    speed: float
    tree: Tree | DynamicTree
    thresholds: Thresholds


def tail_rows(slots: int) -> int:
    """Returns the size of the smaller batch to which the last rows of a batch move."""
    return max(slots // _TAIL_SHARE, 1)


def dynamic_tree(size: int, depth: int) -> DynamicTree:
    """Returns an automatic tree, whose beam and children give it candidates enough to choose its nodes from."""
    if size <= 16:
        return DynamicTree(size=size, depth=depth, beam=2, children=4)
    if size <= 64:
        return DynamicTree(size=size, depth=depth, beam=8, children=4)
    return DynamicTree(size=size, depth=depth, beam=16, children=8)


def depths(measured: Measurement) -> tuple[int, int]:
    """Returns the usual depth of an automatic tree, and the greatest."""
    return min(measured.most_depth, _USUAL_DEPTH), measured.most_depth


def plain_speed(costs: Costs, rounds: Rounds, rows: int) -> float:
    """Returns the tokens per second of plain decoding, when `rows` of each device's slots are running."""
    return rows / float(costs.seconds(rounds.calls(np.ones(rows), np.zeros(rows))))


def best_thresholds(
    costs: Costs, rounds: Rounds, rows: int, tree: Tree | DynamicTree, acceptance: float
) -> Option:
    """Returns the fastest way to stop and prune one tree. A fixed chain has only one way."""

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
    if not rounds.skips_padding:  # A node that is left out then saves nothing.
        return fastest(Thresholds(stop) for stop in _STOPS)
    # The engine searches between rounds. The two thresholds hardly affect each other, so one pass over each will do.
    stop = fastest(Thresholds(stop, _USUAL_NODE) for stop in _STOPS).thresholds.stop
    return fastest(Thresholds(stop, node) for node in _NODES)


def best_tree(
    measured: Measurement, slots: int, cache: CacheUse | None = None
) -> tuple[Plan, float]:
    """Returns the fastest plan that drafts, when all slots are running, and its speed-up over plain decoding."""
    rows = measured.rows_per_device(slots)
    own, int8 = (measured.costs.curves.get(measured.roles(bits)[0]) for bits in (None, 8))
    bits = 8 if own and int8 and int8[min(int8)] < _MOST_INT8_COST * own[min(own)] else None
    options: list[Option] = []
    for tree in _trees(measured):
        rounds = measured.rounds(slots, tree, bits, cache)
        is_usual = tree.size <= _USUAL_SIZE and tree.depth <= _USUAL_DEPTH
        if is_usual or _speed_limit(measured.costs, rounds, rows, tree) > max(
            each.speed for each in options
        ):
            options.append(best_thresholds(measured.costs, rounds, rows, tree, measured.acceptance))
    least = _AS_FAST * max(each.speed for each in options)
    close = (each for each in options if each.speed >= least)
    speed, tree, thresholds = min(
        close, key=lambda each: (each.tree.size, each.tree.depth > _USUAL_DEPTH, -each.speed)
    )
    plan = Plan(
        tree=str(tree),
        verifier=COUPLED,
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
    """Returns the plan for a batch, and one line that says why. With `lookup`, any tree gets look-up drafts too."""
    plan, speed_up = best_tree(measured, slots, cache)
    plan = Plan.of(plan, lookup=lookup)
    context = f" with about {cache.length:.0f} tokens of context" if cache else ""
    accepted = f"where {measured.acceptance:.0%} of first candidates are accepted"
    why = f"on a sample text at batch {slots}{context}, {accepted}"
    if speed_up >= LEAST_SPEED_UP:
        return plan, f"picked {plan}, for about {speed_up:.1f}x {why}"
    reason = f"picked plain decoding, since the best tree would give about {speed_up:.1f}x {why}"
    plan, speed_up = best_tree(measured, rows := tail_rows(slots), cache)
    if not allows_tail or rows == slots or speed_up < LEAST_SPEED_UP:
        return Plan(verifier=COUPLED), reason
    plan = Plan.of(plan, lookup=lookup)
    return Plan.of(
        plan, tail_rows=rows
    ), f"{reason}; its last {rows} rows get {plan}, for about {speed_up:.1f}x"


def _trees(measured: Measurement) -> list[Tree | DynamicTree]:
    """Returns the trees to weigh, those of the usual depth first."""
    trees: list[Tree | DynamicTree] = []
    for deepest in depths(measured):
        trees += [Tree.chain(depth) for depth in range(1, deepest + 1)]
        trees += [dynamic_tree(size, deepest) for size in _SIZES]
    return list(dict.fromkeys(trees))


def _speed_limit(costs: Costs, rounds: Rounds, rows: int, tree: Tree | DynamicTree) -> float:
    """Returns the tokens per second of a full tree, if a path to its last level were accepted in every round."""
    calls = rounds.calls(np.full(rows, tree.size), np.full(rows, tree.depth))
    return rows * (tree.depth + 1) / float(costs.seconds(calls))
