"""Splits a user's function into static code and traced numbers, so that changing a number does not recompile."""

import dataclasses
from collections.abc import Callable
from typing import Generic, TypeVar

import jax
import numpy as np

from mcsd_jax.core.arrays import AnyArray
from mcsd_jax.system.structures import Structure

Returned = TypeVar("Returned")

_STATIC = {"static": True}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Function(Generic[Returned]):
    """A user's callable as a pytree whose only leaves are numbers, so that `jit` traces those and the rest is static.

    For example, `Partial(my_rule, lenience=0.5)` has the one leaf 0.5, and changing that value does not recompile.

    Attributes:
        numbers: the floats and arrays among the leaves of the user's callable.
        constants: its other leaves, with None in the place of each number. A plain function is its own only leaf.
            Python's integers and booleans are constants, since they may be shapes or choose a branch.
    """

    numbers: tuple[AnyArray, ...]
    constants: tuple[object, ...] = dataclasses.field(metadata=_STATIC)
    structure: Structure = dataclasses.field(metadata=_STATIC)

    @classmethod
    def of(cls, given: Callable[..., Returned]) -> "Function[Returned]":
        if isinstance(given, Function):
            return given
        leaves, structure = jax.tree.flatten(given)
        numbers = tuple(_as_array(leaf) for leaf in leaves if _is_number(leaf))
        constants = tuple(None if _is_number(leaf) else leaf for leaf in leaves)
        return cls(numbers, constants, Structure(structure))

    def assembled(self) -> Callable[..., Returned]:
        """Rebuilds the user's callable from its `numbers` and its `constants`."""
        numbers = iter(self.numbers)
        leaves = [next(numbers) if constant is None else constant for constant in self.constants]
        return jax.tree.unflatten(self.structure.treedef, leaves)

    def __call__(self, *arguments: object) -> Returned:
        return self.assembled()(*arguments)


def _is_number(leaf: object) -> bool:
    return isinstance(leaf, float | np.ndarray | np.generic | jax.Array)


def _as_array(number: float | AnyArray) -> AnyArray:
    """Converts Python floats and `np.float64` to float32, so that either kind reuses the same compiled program."""
    if isinstance(number, jax.Array):
        return number
    return np.asarray(number, np.float32 if isinstance(number, float) else None)
