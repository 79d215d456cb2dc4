"""Uncertainty, by resampling."""

from collections.abc import Callable
from typing import Any

import numpy as np
from jaxtyping import Float

_RESAMPLES = 2000


def bootstrap(statistic: Callable[..., np.ndarray], *sizes: int) -> tuple[Any, Any]:
    """A statistic and its 95% interval, as plain numbers or lists. A single answer gives no interval.

    Args:
        statistic: takes indices `[resamples, size]` into each sample, and returns `[resamples, ...]`.
        sizes: of the samples, the answers' first.
    """
    value = statistic(*(np.arange(size)[None] for size in sizes))[0].tolist()
    if sizes[0] < 2:
        return value, None
    random = np.random.default_rng(0)
    resampled = statistic(*(random.integers(size, size=(_RESAMPLES, size)) for size in sizes))
    return value, np.percentile(resampled, [2.5, 97.5], axis=0).tolist()


def ratio_of_totals(
    numerators: Float[np.ndarray, "answers *shape"], denominators: Float[np.ndarray, "answers *#shape"]
) -> tuple[Any, Any]:
    """`bootstrap` for a rate over all answers, such as tokens per call."""
    return bootstrap(lambda rows: numerators[rows].sum(1) / denominators[rows].sum(1), len(numerators))
