"""Cache entries: what a model call returns for each token, such as keys and values, before the cache stores any."""

import dataclasses
from collections.abc import Sequence
from typing import Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int, PyTree


class Entries:
    """The base class for what a model call gives the cache to store for each token, such as keys and values.

    Every field is an array `[layers, batch, heads, tokens, dim]`, and `dim` may differ between fields.
    """

    @classmethod
    def stack(cls, layers: Sequence[Sequence[Array]]) -> Self:
        """Stacks each layer's arrays, which are `[batch, heads, tokens, dim]`."""
        return cls(*map(jnp.stack, zip(*layers, strict=True)))

    def take(self, indices: Int[Array, "batch kept"]) -> Self:
        """Returns the entries of each row's tokens at `indices`, such as the accepted path through a draft tree."""
        pick = jax.vmap(
            lambda row, kept: jnp.take(row, kept, axis=2, mode="clip"), in_axes=(1, 0), out_axes=1
        )
        return jax.tree.map(lambda array: pick(array, indices), self)

    def written(self, new: Self, start: Int[Array, ""]) -> Self:
        """Returns a copy in which `new` overwrites the tokens from index `start` on."""
        return jax.tree.map(
            lambda old, new: jax.lax.dynamic_update_slice_in_dim(old, new, start, 3), self, new
        )

    def padded(self, tokens: int | None) -> Self:
        """Pads the entries with zeros, up to that many tokens."""

        def pad(array: Array) -> Array:
            missing = tokens - array.shape[3] if tokens else 0
            return jnp.pad(array, [(0, 0), (0, 0), (0, 0), (0, missing), (0, 0)])

        return jax.tree.map(pad, self)

    def joined_rows(self, count: int) -> Self:
        """Merges each `count` consecutive batch rows into one row, by concatenating their tokens."""

        def join(array: Array) -> Array:
            layers, rows, heads, _, dim = array.shape
            by_row = array.reshape(layers, rows // count, count, heads, -1, dim).swapaxes(2, 3)
            return by_row.reshape(layers, rows // count, heads, -1, dim)

        return jax.tree.map(join, self)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Pending:
    """Draft tokens from a tree's earlier levels. Later levels attend to them, but they are not in the cache yet.

    Attributes:
        entries: their keys and values, as the cache stores them.
        positions: their positions.
        visible: which of them each token of the next call may see.
    """

    entries: PyTree
    positions: Int[Array, "batch pending"]
    visible: Bool[Array, "batch tokens pending"]
