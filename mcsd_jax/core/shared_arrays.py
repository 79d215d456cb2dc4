"""Pytrees in which most arrays have an entry for each row of the batch, and a few are shared by all rows."""

from collections.abc import Callable
from typing import NamedTuple, TypeGuard, TypeVar

import jax

from mcsd_jax.core.arrays import AnyArray

PyTree = TypeVar("PyTree")


class Shared(NamedTuple):
    """Marks an array that all rows share, in a pytree whose other arrays have an entry for each row."""

    array: AnyArray


def map_rows(function: Callable[[AnyArray], object], tree: PyTree) -> PyTree:
    """Applies `function` to the arrays that have an entry for each row, and leaves the `Shared` ones alone."""
    return jax.tree.map(
        lambda leaf: leaf if is_shared(leaf) else function(leaf), tree, is_leaf=is_shared
    )


def is_shared(node: object) -> TypeGuard[Shared]:
    return isinstance(node, Shared)
