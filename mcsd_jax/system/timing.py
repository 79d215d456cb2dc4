"""The one clock behind every figure."""

import time
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import jax

Name = TypeVar("Name")


class Stopwatch:
    """Runs from the moment that it is made."""

    def __init__(self) -> None:
        self._began = time.perf_counter()

    def seconds(self, *awaited: Any) -> float:
        """So far, once the device has finished the `awaited` arrays."""
        jax.block_until_ready(awaited)
        return time.perf_counter() - self._began


def seconds_of(function: Callable[[], Any]) -> float:
    return Stopwatch().seconds(function())


def in_turns(measures: Mapping[Name, Callable[[], float]], repeats: int) -> dict[Name, list[float]]:
    """Taking turns treats them alike on a noisy machine, and keeps each one's weights out of its caches."""
    turns = [[measure() for measure in measures.values()] for _ in range(repeats)]
    return {name: list(seconds) for name, seconds in zip(measures, zip(*turns, strict=True), strict=True)}
