"""The ordinary KV cache, which keeps the keys and values of every token."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Int, Shaped

from mcsd_jax.core.arrays import standard_promotion
from mcsd_jax.kernels import kv_cache
from mcsd_jax.kernels.platforms import aligned
from mcsd_jax.models.cache.entries import Entries, Pending
from mcsd_jax.models.cache.groups import Group
from mcsd_jax.system.errors import InputError


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class KeyValues(Entries):
    """Keys and values of some tokens, in every layer."""

    keys: Shaped[Array, "layers batch heads tokens dim"]
    values: Shaped[Array, "layers batch heads tokens dim"]

    @classmethod
    def nothing(cls, batch: int, tokens: int) -> "KeyValues":
        """Returns dummy keys and values for a model with no attention, which must still return some.

        That model's cache must have one layer and one head, with `head_dim=1`.
        """
        return cls(*[jnp.zeros((1, batch, 1, tokens, 1), jnp.float32)] * 2)


class Layer(NamedTuple):
    """One layer's part of a KV cache."""

    keys: Shaped[Array, "batch heads capacity dim"]
    values: Shaped[Array, "batch heads capacity value_dim"]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Cache(Group):
    """A KV cache: the keys and values of each row's tokens, by position. Models only read it, through `attend`.

    Attributes:
        layers: each layer's arrays, whose capacity is a multiple of 128 positions. They are not stacked, since XLA for
            a GPU copies a layer that is sliced out of a stack.
        lengths: the positions in use in each row.
        pending: draft tokens that attention also reads, although they are not stored in the cache yet, or None.
        dtype: the type of the keys and values.
    """

    layers: tuple[Layer, ...]
    lengths: Int[Array, "batch"]
    pending: Pending | None
    dtype: jnp.dtype = dataclasses.field(metadata={"static": True})

    rewinds = True
    wraps = False

    @classmethod
    def empty(
        cls,
        *,
        layers: int,
        batch: int,
        heads: int,
        capacity: int,
        head_dim: int,
        value_dim: int | None = None,
        dtype: DTypeLike = jnp.float32,
    ) -> "Cache":
        """Returns a cache for `heads` key/value heads, with room for at least `capacity` tokens in each row.

        Values have `head_dim` channels, as keys do, unless `value_dim` is given.
        """

        def zeros(dim: int) -> Array:
            return jnp.zeros((batch, heads, aligned(capacity), dim), dtype)

        arrays = tuple(Layer(zeros(head_dim), zeros(value_dim or head_dim)) for _ in range(layers))
        return cls(arrays, jnp.zeros(batch, jnp.int32), None, jnp.dtype(dtype))

    @property
    def capacity(self) -> int:
        return self.layers[0].keys.shape[2]

    def for_layer(self, layer: int) -> "Cache":
        return dataclasses.replace(self, layers=(self.layers[layer],))

    def first(self, capacity: int) -> "Cache":
        """Returns a copy of the first `capacity` positions of each row."""
        return (
            self._mapped(lambda array: array[:, :, :capacity]) if capacity < self.capacity else self
        )

    def over(self, larger: "Cache") -> "Cache":
        """Writes this cache over the first positions of `larger`, and returns the result. This undoes `first`."""
        return self._mapped(
            lambda own, whole: jax.lax.dynamic_update_slice_in_dim(whole, own, 0, 2), larger
        )

    def blank(self, tokens: int) -> KeyValues:
        """Returns zero keys and values for that many tokens, as a buffer for draft tokens not yet in the cache."""
        shapes = (
            (len(self.layers), *array.shape[:2], tokens, array.shape[3]) for array in self.layers[0]
        )
        return KeyValues(*(jnp.zeros(shape, self.dtype) for shape in shapes))

    def encode(self, entries: KeyValues, tokens: int | None = None) -> KeyValues:
        """Returns `entries` in the cache's dtype, padded to that many `tokens`."""
        return jax.tree.map(lambda array: array.astype(self.dtype), entries).padded(tokens)

    def with_pending(self, entries: KeyValues, positions: Array, visible: Array) -> "Cache":
        return dataclasses.replace(self, pending=Pending(self.encode(entries), positions, visible))

    def take(self, rows: Int[Array, "taken"]) -> "Cache":
        return self._mapped(
            lambda array: kv_cache.take_rows(array, rows), lengths=self.lengths[rows]
        )

    def with_rows(self, first: Int[Array, ""] | int, rows: "Cache") -> "Cache":
        lengths = jax.lax.dynamic_update_slice_in_dim(self.lengths, rows.lengths, first, 0)
        return self._mapped(
            functools.partial(kv_cache.write_rows, first=first),
            rows.first(self.capacity),
            lengths=lengths,
        )

    def rewound(self, length: Int[Array, ""]) -> "Cache":
        is_kept = jnp.arange(self.capacity)[:, None] < length
        return self._mapped(
            lambda array: jnp.where(is_kept, array, 0), lengths=self.lengths.clip(max=length)
        )

    def repeated(self, copies: int) -> "Cache":
        """Returns a cache with that many copies of each row."""
        return self._mapped(
            lambda array: jnp.repeat(array, copies, axis=0),
            lengths=jnp.repeat(self.lengths, copies),
        )

    def bytes_per_row(self, tokens: int) -> int:
        channels = sum(array.shape[1] * array.shape[3] for layer in self.layers for array in layer)
        return channels * tokens * self.dtype.itemsize

    def commit(
        self, entries: KeyValues, path: Int[Array, "batch depth"], counts: Int[Array, "batch"]
    ) -> "Cache":
        return self.append(entries.take(path), counts)

    @standard_promotion()
    def append(self, entries: KeyValues, counts: Int[Array, "batch"]) -> "Cache":
        """Appends each row's first `counts` tokens of `entries`.

        The cache must have room for all the tokens of `entries`, since the rest are written too, as zeros.
        """
        if len(entries.keys) != len(self.layers):
            raise InputError(
                f"the model returns keys for {len(entries.keys)} layers; its cache has {len(self.layers)}"
            )
        # We write zeros for rejected tokens. Attention gives those positions the weight 0, but 0 * NaN would still be
        # NaN.
        is_kept = (jnp.arange(entries.keys.shape[3]) < counts[:, None])[None, :, None, :, None]
        new = jax.tree.map(lambda array: jnp.where(is_kept, array, 0), self.encode(entries))
        # Without the barrier, XLA for a GPU would repeat the gather of the accepted path inside each layer's write.
        new = jax.lax.optimization_barrier(new)
        layers = tuple(
            Layer(
                self._written(keys, new.keys, index, counts),
                self._written(values, new.values, index, counts),
            )
            for index, (keys, values) in enumerate(self.layers)
        )
        return dataclasses.replace(self, layers=layers, lengths=self.lengths + counts)

    def _written(
        self, stored: kv_cache.Stored, new: kv_cache.Stacked, layer: int, counts: Array
    ) -> kv_cache.Stored:
        return kv_cache.write(stored, new, np.int32(layer), self.lengths)

    def _mapped(
        self, change: Callable[..., Array], *others: "Cache", lengths: Array | None = None
    ) -> "Cache":
        """Applies `change` to each array of keys or values, and to its counterparts in `others`."""
        layers = jax.tree.map(change, self.layers, *(other.layers for other in others))
        return dataclasses.replace(
            self, layers=layers, lengths=self.lengths if lengths is None else lengths
        )
