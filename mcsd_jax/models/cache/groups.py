"""A cache is a pytree of groups, one for each kind of layer. A lone `Cache` is the simplest."""

import abc
import dataclasses
from collections.abc import Callable
from typing import Any, Self, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from mcsd_jax.core.processors import Shared

PyTree = TypeVar("PyTree")


class Group(abc.ABC):
    """What the layers of one kind remember of each row. `entries` are what a call of the model offers to add.

    Attributes:
        lengths: the tokens that each row has read.
        rewinds: whether it can forget its latest tokens.
    """

    lengths: Int[Array, "batch"]
    rewinds = False

    @abc.abstractmethod
    def encode(self, entries: Any, tokens: int | None = None) -> Any:
        """`entries` as they are stored, padded to that many `tokens`."""

    @abc.abstractmethod
    def append(self, entries: Any, counts: Int[Array, "batch"]) -> Self:
        """Keep each row's first `counts` of `entries`."""

    @abc.abstractmethod
    def commit(self, entries: Any, path: Int[Array, "batch depth"], counts: Int[Array, "batch"]) -> Self:
        """Keep each row's first `counts` of the nodes on `path`."""

    @abc.abstractmethod
    def take(self, rows: Int[Array, "taken"]) -> Self:
        """A copy of these rows."""

    @abc.abstractmethod
    def with_rows(self, first: Int[Array, ""] | int, rows: Self) -> Self:
        """With `rows` in the place of those from `first` on. Slots that only one of the two has are left alone."""

    @abc.abstractmethod
    def repeated(self, copies: int) -> Self:
        """With that many copies of each row, side by side."""

    @abc.abstractmethod
    def bytes_per_row(self, tokens: int) -> int:
        """What a row of that many tokens would take."""

    # A group whose size does not follow the length needs none of the rest.

    @property
    def capacity(self) -> int:
        return 0

    def first(self, capacity: int) -> Self:
        return self

    def over(self, larger: Self) -> Self:
        return self

    def rewound(self, length: Int[Array, ""]) -> Self:
        """As it was after at most that many tokens. Unless it `rewinds`, it has read no more than those."""
        return self


def groups(tree: Any) -> list[Group]:
    return [leaf for leaf in jax.tree.leaves(tree, is_leaf=_is_group) if _is_group(leaf)]


def map_groups(function: Callable[..., Any], tree: PyTree, *others: Any) -> PyTree:
    """`tree` with each group replaced by `function` of it, and of its counterparts in `others`."""
    return jax.tree.map(
        lambda part, *rest: function(part, *rest) if _is_group(part) else part, tree, *others, is_leaf=_is_group
    )


def lengths_of(cache: Any) -> Int[Array, "batch"]:
    return groups(cache)[0].lengths


def capacity_of(cache: Any) -> int:
    return max(group.capacity for group in groups(cache))


def encode(cache: Any, entries: Any, tokens: int | None = None) -> Any:
    return map_groups(lambda group, new: group.encode(new, tokens), cache, entries)


def append(cache: PyTree, entries: Any, counts: Int[Array, "batch"]) -> PyTree:
    return map_groups(lambda group, new: group.append(new, counts), cache, entries)


def commit(cache: PyTree, entries: Any, path: Int[Array, "batch depth"], counts: Int[Array, "batch"]) -> PyTree:
    return map_groups(lambda group, new: group.commit(new, path, counts), cache, entries)


def with_lengths(cache: PyTree, lengths: Int[Array, "batch"]) -> PyTree:
    return map_groups(lambda group: dataclasses.replace(group, lengths=lengths), cache)


def with_pending(
    cache: PyTree, entries: Any, positions: Int[Array, "batch pending"], visible: Bool[Array, "batch tokens pending"]
) -> PyTree:
    return map_groups(lambda group, held: group.with_pending(held, positions, visible), cache, entries)


def take(tree: PyTree, rows: Int[Array, "taken"]) -> PyTree:
    return _by_row(lambda group: group.take(rows), lambda array: array[rows], tree)


def repeated(tree: PyTree, copies: int) -> PyTree:
    return _by_row(lambda group: group.repeated(copies), lambda array: jnp.repeat(array, copies, axis=0), tree)


def with_rows(tree: PyTree, first: Int[Array, ""] | int, rows: PyTree) -> PyTree:
    """`tree` with `rows` in the place of those from `first` on. They may have been made for another capacity."""

    def place(array: Array, new: Array) -> Array:
        return jax.lax.dynamic_update_slice_in_dim(array, new[tuple(map(slice, array.shape))], first, 0)

    return _by_row(lambda group, new: group.with_rows(first, new), place, tree, rows)


def _by_row(of_group: Callable[..., Any], of_array: Callable[..., Any], tree: PyTree, *others: PyTree) -> PyTree:
    """For a pytree of groups, and of arrays whose first axis is the batch."""

    def change(part: Any, *rest: Any) -> Any:
        return part if isinstance(part, Shared) else (of_group if _is_group(part) else of_array)(part, *rest)

    return jax.tree.map(change, tree, *others, is_leaf=lambda part: isinstance(part, Group | Shared))


def _is_group(part: Any) -> bool:
    return isinstance(part, Group)
