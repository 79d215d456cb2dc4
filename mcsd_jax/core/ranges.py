"""The valid range of each sampling number. This file imports no JAX, so that the commands' `--help` can read it."""

import math
from typing import Any, NamedTuple


class Range(NamedTuple):
    """The finite numbers from `min` to `max`. Both ends are included, unless `excludes_min` says otherwise."""

    min: float = -math.inf
    max: float = math.inf
    is_whole: bool = False
    excludes_min: bool = False

    def holds(self, value: Any) -> Any:
        """Returns whether a number is in the range. For an array, even a traced one, it returns an array."""
        if self.min == -math.inf and self.max == math.inf:
            return abs(value) < math.inf
        is_open_below = self.excludes_min or self.min == -math.inf
        is_above_min = value > self.min if is_open_below else value >= self.min
        if self.max < math.inf:
            return is_above_min & (value <= self.max)
        return is_above_min if self.is_whole else is_above_min & (value < math.inf)

    def __str__(self) -> str:
        """Describes the range for an error message, as in "top_p must be a number from 0 to 1"."""
        if self.min > -math.inf and self.max < math.inf:
            noun = "a whole number" if self.is_whole else "a number"
            if self.excludes_min:
                return f"{noun} over {self.min}, up to {self.max}"
            return f"{noun} from {self.min} to {self.max}"
        noun = "a whole number" if self.is_whole else "a finite number"
        if self.max < math.inf:
            return f"{noun}, at most {self.max}"
        if self.min == -math.inf:
            return noun
        return f"{noun} over {self.min}" if self.excludes_min else f"{noun}, at least {self.min}"


# `Sampling` and `Request` both read this table, so a number has the same range wherever it is given.
SAMPLING_RANGES = {
    "temperature": Range(0),
    "top_k": Range(0, is_whole=True),
    "top_p": Range(0, 1),
    "min_p": Range(0, 1),
    "repetition_penalty": Range(0, excludes_min=True),
    "presence_penalty": Range(),
    "frequency_penalty": Range(),
    "min_new_tokens": Range(0, is_whole=True),
}
