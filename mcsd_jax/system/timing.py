"""The clock behind every measurement, and the one runner that times several systems in turns.

A machine's speed drifts, so timing all of A and then all of B can favour either. Running A, B, A, B and so on
exposes both to the same noise.
"""

import functools
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Int, PyTree

Name = TypeVar("Name")
Case = TypeVar("Case")
Result = TypeVar("Result")
Passes = Int[ArrayLike, ""]


class Stopwatch:
    """A clock that starts when it is made."""

    def __init__(self) -> None:
        self._began = time.perf_counter()

    def seconds(self, *awaited: object) -> float:
        """Waits for the device to finish the `awaited` arrays, and returns the seconds since the start."""
        jax.block_until_ready(awaited)
        return time.perf_counter() - self._began


def seconds_of(function: Callable[[], object]) -> float:
    """Calls `function`, and returns the seconds until the arrays that it returned are computed."""
    return Stopwatch().seconds(function())


def looped(function: Callable[..., PyTree]) -> Callable[..., PyTree]:
    """Returns `lambda passes, first, *others`, which computes `function(first, *others)` that many times in one loop.

    It is for `seconds_per_pass`. `first` must be an array of numbers, on which all of the work depends.
    """

    def loop(passes: Passes, first: Array, *others: PyTree) -> PyTree:
        # The function is traced only once, though its shapes are needed first.
        call = jax.jit(lambda first: function(first, *others), inline=True)
        blank = jax.tree.map(jnp.zeros_like, call.eval_shape(first))
        return jax.lax.fori_loop(
            0, passes, lambda index, _: call(in_pass(first, index, passes)), blank
        )

    return loop


def in_pass(array: Array, index: Int[Array, ""], passes: Passes) -> Array:
    """Returns `array` plus a zero that the compiler cannot foresee, so that it moves no work out of a timed loop."""
    return array + (index >= passes).astype(array.dtype)


def seconds_per_pass(loop: Callable[[int], object], passes: int) -> float:
    """Times `loop(passes)`, and returns the seconds of one pass. The time of an empty loop is left out.

    The host can take longer to launch a small program than a GPU takes to run it. A round pays nothing of that, so it
    must not count.
    """
    seconds_of(lambda: loop(0))  # This wakes the device.
    empty = seconds_of(lambda: loop(0))
    full = seconds_of(lambda: loop(passes))
    # Noise must not make a time zero or negative.
    return max(full - empty, 0.1 * full) / passes


def take_turns(
    systems: Mapping[Name, Callable[[Case], Result]],
    cases: Sequence[Case],
    *,
    rotate_every: int | None = None,
    skip: int = 0,
) -> Iterator[tuple[Name, Case, Result]]:
    """Runs every system on the first case, then every system on the second, and so on.

    A system is a function that takes a case, such as a prompt, and returns what it measured. After each call, this
    yields the system's name, the case and that result.

    Args:
        rotate_every: after this many cases, the first system moves to the end of the order, so that no system
            always runs first. By default the order is fixed.
        skip: how many calls to leave out at the start, because an interrupted run has already made them.
    """
    names = list(systems)
    for turn in range(skip, len(cases) * len(names)):
        case_index, position = divmod(turn, len(names))
        rotation = 0 if rotate_every is None else case_index // rotate_every
        name = names[(position + rotation) % len(names)]
        case = cases[case_index]
        yield name, case, systems[name](case)


def in_turns(
    measures: Mapping[Name, Callable[[], float]], repeats: int, *, warm_ups: int = 0
) -> dict[Name, list[float]]:
    """Calls each of the `measures` `repeats` times, in turns, and returns the seconds that each call reported.

    The order is always A, B, A, B. If one function ran twice in a row, it would find its model's weights still in the
    processor's cache, and seem too fast.

    Args:
        warm_ups: how many turns go first and are left out, so that programs can compile.
    """

    def measure(name: Name, _repeat: int) -> float:
        return measures[name]()

    systems = {name: functools.partial(measure, name) for name in measures}
    seconds: dict[Name, list[float]] = {name: [] for name in measures}
    for name, _, result in take_turns(systems, range(warm_ups + repeats)):
        seconds[name].append(result)
    return {name: own[warm_ups:] for name, own in seconds.items()}


def time_calls(calls: Mapping[Name, Callable[[], object]], repeats: int) -> dict[Name, list[float]]:
    """Returns the seconds of `repeats` calls of each function, in turns. An untimed first call compiles each."""
    measures = {name: functools.partial(seconds_of, call) for name, call in calls.items()}
    return in_turns(measures, repeats, warm_ups=1)
