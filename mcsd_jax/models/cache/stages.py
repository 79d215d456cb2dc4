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
    """`while_loop`, which on an accelerator runs on small copies of the caches in `state` for as long as they suffice.

    Args:
        needed: the slots that the next step reads or writes.
        most, capacity: the most that any step needs, and what the caches hold.
    """

    def stage(state: PyTree, slots: int) -> PyTree:
        if slots == capacity:
            return jax.lax.while_loop(goes_on, step, state)
        small = map_groups(lambda group: group.first(slots), state)
        small = jax.lax.while_loop(lambda small: goes_on(small) & (needed(small) <= slots), step, small)
        return map_groups(lambda group, larger: group.over(larger), small, state)

    return by_platform(
        lambda platform: platform.stages(most, capacity), lambda stages: functools.reduce(stage, stages, state)
    )
