"""Confidence intervals, by the percentile bootstrap."""

from collections.abc import Callable

import numpy as np
from jaxtyping import Float

_RESAMPLES = 2000

Value = float | list[float]


def bootstrap(
    statistic: Callable[..., np.ndarray], *sizes: int
) -> tuple[Value, list[Value] | None]:
    """Returns a statistic and its 95% confidence interval, as plain numbers or lists.

    With only one answer, the interval is None.

    Args:
        statistic: takes indices `[resamples, size]` into each sample, and returns `[resamples, ...]`.
        sizes: the size of each independent sample. The first is the number of answers.
    """
    value = statistic(*(np.arange(size)[None] for size in sizes))[0].tolist()
    if sizes[0] < 2:
        return value, None
    random = np.random.default_rng(0)
    resampled = statistic(*(random.integers(size, size=(_RESAMPLES, size)) for size in sizes))
    return value, np.percentile(resampled, [2.5, 97.5], axis=0).tolist()


def ratio_of_totals(
    numerators: Float[np.ndarray, "answers *shape"],
    denominators: Float[np.ndarray, "answers *#shape"],
) -> tuple[Value, list[Value] | None]:
    """Returns `sum(numerators) / sum(denominators)` over the answers, such as tokens per call, and its 95% interval."""
    return bootstrap(
        lambda rows: numerators[rows].sum(1) / denominators[rows].sum(1), len(numerators)
    )
