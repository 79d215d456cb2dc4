"""A decoding loop that runs on successively larger KV caches, so that attention's cost follows the text's length."""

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
    """Runs `lax.while_loop(goes_on, step, state)`.

    On an accelerator, attention reads the whole cache, however little is in use. So there the loop first runs on a
    small copy of the caches in `state`, and moves to a larger one each time that fills up.

    Args:
        needed: returns how many positions of the cache the next step reads or writes.
        most: the max of `needed` over all steps.
        capacity: the number of positions that the caches in `state` hold.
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
