"""Loops in which attention's cost follows the length in use, while every layer has static shapes."""

import functools
from collections.abc import Callable
from typing import TypeVar

import jax
from jaxtyping import Array, Bool, Int

from mcsd_jax.kernels.platforms import by_platform
from mcsd_jax.models.cache.groups import map_groups

PyTree = TypeVar("PyTree")


def loop_in_stages(
    goes_on: Callable[[PyTree], Bool[Array, ""]],
    step: Callable[[PyTree], PyTree],
    state: PyTree,
    *,
    needed: Callable[[PyTree], Int[Array, ""]],
    most: int,
    capacity: int,
) -> PyTree:
    """Runs a `while_loop`. On an accelerator it uses small copies of the caches in `state` while those suffice.

    Args:
        needed: gives the positions of the cache that the next step reads or writes.
        most, capacity: the most positions that any step needs, and how many the caches hold.
    """

    def stage(state: PyTree, size: int) -> PyTree:
        if size == capacity:
            return jax.lax.while_loop(goes_on, step, state)
        small = map_groups(lambda group: group.first(size), state)
        small = jax.lax.while_loop(
            lambda small: goes_on(small) & (needed(small) <= size), step, small
        )
        return map_groups(lambda group, larger: group.over(larger), small, state)

    return by_platform(
        lambda platform: platform.stages(most, capacity),
        lambda stages: functools.reduce(stage, stages, state),
    )
