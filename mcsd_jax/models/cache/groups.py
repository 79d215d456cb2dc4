"""A cache is a pytree of groups, one for each kind of layer. A lone `Cache` is the simplest."""

import abc
import dataclasses
from collections.abc import Callable
from typing import Any, Self, TypeVar

import jax
from jaxtyping import Array, Bool, Int

PyTree = TypeVar("PyTree")


class Group(abc.ABC):
    """What the layers of one kind remember of each row. `entries` are what a call of the model offers to add.

    Attributes:
        lengths: the tokens that each row has read.
    """

    lengths: Int[Array, "batch"]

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
    def with_row(self, row: Int[Array, ""], alone: Self) -> Self:
        """With the one row of `alone` in the place of `row`."""

    @abc.abstractmethod
    def bytes_per_row(self, tokens: int) -> int:
        """What a row of that many tokens would take."""

    # A group whose size does not follow the length needs none of the rest.

    @property
    def capacity(self) -> int:
        return 0

    def grown(self, capacity: int) -> Self:
        return self

    def first(self, capacity: int) -> Self:
        return self

    def over(self, larger: Self) -> Self:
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


def with_row(tree: PyTree, row: Int[Array, ""], alone: PyTree) -> PyTree:
    """For groups, and beside them any arrays whose first axis is the batch."""

    def place(part: Any, own: Any) -> Any:
        return part.with_row(row, own) if _is_group(part) else jax.lax.dynamic_update_slice_in_dim(part, own, row, 0)

    return jax.tree.map(place, tree, alone, is_leaf=_is_group)


def _is_group(part: Any) -> bool:
    return isinstance(part, Group)
