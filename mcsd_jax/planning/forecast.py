"""Simulates a tree's rounds without running a model, for a drafter of which only the mean acceptance is known.

Under `coupled`, and in greedy decoding, the drafter's probability for a candidate is close to the chance that it is
accepted. So drawing those probabilities at random gives a few hundred realistic rounds.
"""

import bisect
import functools
import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from mcsd_jax.core.tree import DynamicTree, Tree

SAMPLES = 512
# The simulation draws the chance that a node's first child is accepted from a beta distribution with this
# concentration. Its later siblings get these shares of the remaining probability. Both are fitted to SmolLM2 135M
# drafting for 1.7B.
_CONCENTRATION = 1.8
_SIBLING_SHARES = (0.36, 0.17, 0.09)
# Random numbers are drawn for this many tree levels at a time, so that a shallow tree and a deep one get the same draws
# for the levels that they share.
_LEVELS_AT_ONCE = 16
# A running engine rounds its estimate of acceptance to one of these, so that cached forecasts are reused.
ACCEPTANCES = np.arange(0.05, 1, 0.05).round(2)


class Thresholds(NamedTuple):
    """A plan's `stop_threshold` and `node_threshold`. The defaults draft to the full depth, and prune no node."""

    stop: float = 1.0
    node: float = 0.0


class Forecast(NamedTuple):
    """For each simulated round of one row: the expected new tokens, the tree's nodes with its root, and its depth."""

    tokens: Float[np.ndarray, "samples"]
    nodes: Float[np.ndarray, "samples"]
    levels: Float[np.ndarray, "samples"]


@functools.lru_cache(maxsize=8192)
def forecast(tree: Tree | DynamicTree, thresholds: Thresholds, acceptance: float) -> Forecast:
    """Simulates rounds of a dynamic tree or a fixed chain, without running a model.

    `acceptance` is the mean chance that a node's first child is accepted.
    """
    beam, children = (tree.beam, tree.children) if isinstance(tree, DynamicTree) else (1, 1)
    blocks = math.ceil(tree.depth / _LEVELS_AT_ONCE)
    chances = _chances_by_level(beam, children, blocks, acceptance)[:, : tree.depth]
    is_kept = chances >= thresholds.node
    is_kept[:, 0, 0] = True
    goes_on = is_kept[..., 0] & (chances[..., 0] >= 1 - thresholds.stop)
    levels = 1 + np.cumprod(goes_on[:, :-1], axis=1).sum(1)
    is_kept &= (np.arange(chances.shape[1]) < levels[:, None])[..., None]
    candidates = np.where(is_kept, chances, -1).reshape(SAMPLES, -1)
    dropped = max(candidates.shape[1] - (tree.size - 1), 0)
    best = np.partition(candidates, dropped)[:, dropped:]
    return Forecast(1 + best.clip(0).sum(1), 1.0 + (best >= 0).sum(1), levels.astype(float))


def acceptance_behind(
    tree: Tree | DynamicTree, thresholds: Thresholds, tokens_per_round: float
) -> float:
    """Inverts `forecast`: returns the acceptance at which this tree would give `tokens_per_round` on average."""

    def tokens_at(acceptance: float) -> float:
        return float(forecast(tree, thresholds, acceptance).tokens.mean())

    above = bisect.bisect(ACCEPTANCES, tokens_per_round, 1, len(ACCEPTANCES) - 1, key=tokens_at)
    nearest = ACCEPTANCES[above - 1 : above + 1]
    return float(np.interp(tokens_per_round, [tokens_at(each) for each in nearest], nearest))


@functools.lru_cache(maxsize=64)
def _chances_by_level(
    beam: int, children: int, blocks: int, acceptance: float
) -> Float[np.ndarray, "samples levels candidates"]:
    """Returns the chance that the whole path to each simulated candidate is accepted, best first in each level."""
    mean = np.clip(acceptance, 0.01, 0.99)
    # The beam is the first axis, so that every tree's leading path gets the same draws, and trees compare fairly.
    shape = (beam, _LEVELS_AT_ONCE, SAMPLES, 1)
    weights = _CONCENTRATION * mean, _CONCENTRATION * (1 - mean)
    first = np.concatenate(
        [np.random.default_rng(block).beta(*weights, shape) for block in range(blocks)], axis=1
    )
    # The draws are rescaled to have exactly the wanted mean, which removes sampling noise from the forecast.
    first = (first * mean / first.mean(2, keepdims=True)).clip(max=1)
    first = first.transpose(1, 2, 0, 3).astype(np.float32)
    later = np.minimum((1 - first) * _sibling_shares(children - 1), first)
    parents = np.eye(beam, dtype=np.float32)[[0] * SAMPLES]
    levels = []
    for own in np.concatenate([first, later], axis=-1):
        levels.append(-np.sort(-(parents[..., None] * own).reshape(SAMPLES, -1)))
        parents = levels[-1][:, :beam]
    return np.stack(levels, axis=1)


def _sibling_shares(siblings: int) -> Float[np.ndarray, "siblings"]:
    """Returns each later sibling's share of the probability that the first child leaves.

    Past the fitted values, a share is assumed to fall with the square of the sibling's rank.
    """
    fitted = len(_SIBLING_SHARES)
    further = [
        _SIBLING_SHARES[-1] * (fitted / rank) ** 2 for rank in range(fitted + 1, siblings + 1)
    ]
    return np.array([*_SIBLING_SHARES[:siblings], *further], np.float32)
