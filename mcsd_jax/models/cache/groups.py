"""A model's cache is a pytree of groups, one for each kind of layer. Most models have a single group, a `Cache`."""

import abc
import dataclasses
from collections.abc import Callable
from typing import Self, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int, PyTree

from mcsd_jax.core.shared_arrays import Shared

Tree = TypeVar("Tree")


class Group(abc.ABC):
    """The cached state of all the layers of one kind, such as full attention, sliding attention or recurrent layers.

    A model call does not write to the cache. It returns `entries` for its tokens, which `append` or `commit` then
    store.

    Attributes:
        lengths: how many tokens of each row the group holds.
        rewinds: whether a row can be cut back to an earlier length. A ring buffer or a recurrent state cannot be.
    """

    lengths: Int[Array, "batch"]
    rewinds = False

    @abc.abstractmethod
    def encode(self, entries: PyTree, tokens: int | None = None) -> PyTree:
        """Converts `entries`, such as new keys and values, to the cache's dtype, padded to that many `tokens`."""

    @abc.abstractmethod
    def append(self, entries: PyTree, counts: Int[Array, "batch"]) -> Self:
        """Stores the first `counts` tokens of each row of `entries`, after the tokens that the row has already."""

    @abc.abstractmethod
    def commit(
        self, entries: PyTree, path: Int[Array, "batch depth"], counts: Int[Array, "batch"]
    ) -> Self:
        """Stores a draft tree's accepted tokens: for each row, the entries of the first `counts` nodes on `path`."""

    @abc.abstractmethod
    def take(self, rows: Int[Array, "taken"]) -> Self:
        """Returns a copy of these rows."""

    @abc.abstractmethod
    def with_rows(self, first: Int[Array, ""] | int, rows: Self) -> Self:
        """Copies `rows` into the batch from row `first` on. If the capacities differ, only the shared positions are
        copied.
        """

    @abc.abstractmethod
    def repeated(self, copies: int) -> Self:
        """Repeats each batch row that many times: with 2 copies, the rows `[a, b]` become `[a, a, b, b]`."""

    @abc.abstractmethod
    def bytes_per_row(self, tokens: int) -> int:
        """Returns the bytes that a row of that many tokens would take."""

    def for_layer(self, layer: int) -> Self:
        """Returns the part of this cache that one layer reads.

        The result has the same pytree structure for every layer, so that `jit` traces those layers only once.
        """
        return self

    # The defaults below suit a cache whose size does not grow with the text, such as a recurrent state.

    @property
    def capacity(self) -> int:
        return 0

    def first(self, capacity: int) -> Self:
        return self

    def over(self, larger: Self) -> Self:
        return self

    def rewound(self, length: Int[Array, ""]) -> Self:
        """Returns this cache as it was after `length` tokens. If `rewinds` is false, no row may be longer than that."""
        return self


def groups(tree: PyTree) -> list[Group]:
    return [leaf for leaf in jax.tree.leaves(tree, is_leaf=_is_group) if _is_group(leaf)]


def map_groups(function: Callable[..., PyTree], tree: Tree, *others: PyTree) -> Tree:
    """Like `jax.tree.map`, but applies `function` to each cache (`Group`) as a whole, and skips other leaves."""
    return jax.tree.map(
        lambda part, *rest: function(part, *rest) if _is_group(part) else part,
        tree,
        *others,
        is_leaf=_is_group,
    )


def lengths_of(cache: PyTree) -> Int[Array, "batch"]:
    return groups(cache)[0].lengths


def capacity_of(cache: PyTree) -> int:
    return max(group.capacity for group in groups(cache))


def encode(cache: PyTree, entries: PyTree, tokens: int | None = None) -> PyTree:
    return map_groups(lambda group, new: group.encode(new, tokens), cache, entries)


def append(cache: Tree, entries: PyTree, counts: Int[Array, "batch"]) -> Tree:
    return map_groups(lambda group, new: group.append(new, counts), cache, entries)


def commit(
    cache: Tree, entries: PyTree, path: Int[Array, "batch depth"], counts: Int[Array, "batch"]
) -> Tree:
    return map_groups(lambda group, new: group.commit(new, path, counts), cache, entries)


def with_lengths(cache: Tree, lengths: Int[Array, "batch"]) -> Tree:
    return map_groups(lambda group: dataclasses.replace(group, lengths=lengths), cache)


def with_pending(
    cache: Tree,
    entries: PyTree,
    positions: Int[Array, "batch pending"],
    visible: Bool[Array, "batch tokens pending"],
) -> Tree:
    return map_groups(
        lambda group, held: group.with_pending(held, positions, visible), cache, entries
    )


def take(tree: Tree, rows: Int[Array, "taken"]) -> Tree:
    """Selects batch rows from every cache group and every array in a pytree."""
    return _by_row(lambda group: group.take(rows), lambda array: array[rows], tree)


def repeated(tree: Tree, copies: int) -> Tree:
    return _by_row(
        lambda group: group.repeated(copies), lambda array: jnp.repeat(array, copies, axis=0), tree
    )


def with_rows(tree: Tree, first: Int[Array, ""] | int, rows: Tree) -> Tree:
    """Copies the caches and arrays in `rows` over the batch rows of `tree`, from row `first` on.

    If `rows` has a smaller capacity, the later positions are not overwritten, and so must be 0 in `tree` already.
    """

    def place(array: Array, new: Array) -> Array:
        return jax.lax.dynamic_update_slice_in_dim(
            array, new[tuple(map(slice, array.shape))], first, 0
        )

    return _by_row(lambda group, new: group.with_rows(first, new), place, tree, rows)


def _by_row(
    of_group: Callable[..., PyTree], of_array: Callable[..., PyTree], tree: Tree, *others: Tree
) -> Tree:
    """Applies `of_group` to each cache (`Group`) in a pytree, and `of_array` to every other batched array."""

    def change(part: PyTree, *rest: PyTree) -> PyTree:
        if isinstance(part, Shared):
            return part
        if _is_group(part):
            return of_group(part, *rest)
        return of_array(part, *rest)

    return jax.tree.map(
        change, tree, *others, is_leaf=lambda part: isinstance(part, Group | Shared)
    )


def _is_group(part: PyTree) -> bool:
    return isinstance(part, Group)
