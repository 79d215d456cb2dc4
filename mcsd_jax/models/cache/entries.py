"""What a call offers to add to a group of the cache, a token at a time."""

import dataclasses
from collections.abc import Sequence
from typing import Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int, PyTree


class Entries:
    """A dataclass whose arrays are all `[layers, batch, heads, tokens, dim]`, each with its own `dim`."""

    @classmethod
    def stack(cls, layers: Sequence[Sequence[Array]]) -> Self:
        """Stacks each layer's arrays, which are `[batch, heads, tokens, dim]`."""
        return cls(*map(jnp.stack, zip(*layers, strict=True)))

    def take(self, indices: Int[Array, "batch kept"]) -> Self:
        """Returns some tokens of each row, such as an accepted path."""
        pick = jax.vmap(
            lambda row, kept: jnp.take(row, kept, axis=2, mode="clip"), in_axes=(1, 0), out_axes=1
        )
        return jax.tree.map(lambda array: pick(array, indices), self)

    def written(self, new: Self, start: Int[Array, ""]) -> Self:
        """Returns the entries with `new` in the place of the tokens from `start` on."""
        return jax.tree.map(
            lambda old, new: jax.lax.dynamic_update_slice_in_dim(old, new, start, 3), self, new
        )

    def padded(self, tokens: int | None) -> Self:
        """Pads the entries with zeros, up to that many tokens."""

        def pad(array: Array) -> Array:
            return jnp.pad(
                array, [(0, 0)] * 3 + [(0, tokens - array.shape[3] if tokens else 0), (0, 0)]
            )

        return jax.tree.map(pad, self)

    def joined_rows(self, count: int) -> Self:
        """Joins the tokens of every `count` rows into one row."""

        def join(array: Array) -> Array:
            layers, rows, heads, _, dim = array.shape
            by_row = array.reshape(layers, rows // count, count, heads, -1, dim).swapaxes(2, 3)
            return by_row.reshape(layers, rows // count, heads, -1, dim)

        return jax.tree.map(join, self)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Pending:
    """Tokens that were fed but may yet be dropped: the earlier levels of a draft.

    Attributes:
        entries: their keys and values, as the cache stores them.
        positions: their positions.
        visible: which of them each token of the next call may see.
    """

    entries: PyTree
    positions: Int[Array, "batch pending"]
    visible: Bool[Array, "batch tokens pending"]
