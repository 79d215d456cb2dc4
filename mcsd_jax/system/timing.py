"""The one clock behind every figure."""

import time
from collections.abc import Callable, Mapping
from typing import TypeVar

import jax

Name = TypeVar("Name")


class Stopwatch:
    """A clock that starts when it is made."""

    def __init__(self) -> None:
        self._began = time.perf_counter()

    def seconds(self, *awaited: object) -> float:
        """Waits for the device to finish the `awaited` arrays, and return the seconds since the start."""
        jax.block_until_ready(awaited)
        return time.perf_counter() - self._began


def seconds_of(function: Callable[[], object]) -> float:
    return Stopwatch().seconds(function())


def in_turns(measures: Mapping[Name, Callable[[], float]], repeats: int) -> dict[Name, list[float]]:
    """Runs the measures in turns, `repeats` times, so that all meet the same noise and none has cached weights."""
    turns = [[measure() for measure in measures.values()] for _ in range(repeats)]
    return {
        name: list(seconds)
        for name, seconds in zip(measures, zip(*turns, strict=True), strict=True)
    }
