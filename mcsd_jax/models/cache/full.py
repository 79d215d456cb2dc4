"""The group for attention layers, which keeps the keys and values of every token."""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Int, Shaped

from mcsd_jax.core.arrays import standard_promotion
from mcsd_jax.kernels import slots
from mcsd_jax.kernels.platforms import aligned
from mcsd_jax.models.cache.entries import Entries, Pending
from mcsd_jax.models.cache.groups import Group


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class KeyValues(Entries):
    """Keys and values of some tokens, in every layer."""

    keys: Shaped[Array, "layers batch heads tokens dim"]
    values: Shaped[Array, "layers batch heads tokens dim"]

    @classmethod
    def nothing(cls, batch: int, tokens: int) -> "KeyValues":
        """Returns entries for a model that has no attention, and whose cache has one layer and one head of size 1."""
        return cls(*[jnp.zeros((1, batch, 1, tokens, 1), jnp.float32)] * 2)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Cache(Group):
    """A KV cache: the keys and values of each row's tokens, by position. Models only read it, through `attend`.

    Attributes:
        entries: the keys and values. Their capacity is a multiple of 128 positions.
        lengths: the positions in use in each row.
        pending: further tokens to attend to, if any.
        dtype: the type of the keys and values.
    """

    entries: KeyValues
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
        dtype, shape = jnp.dtype(dtype), (layers, batch, heads, aligned(capacity))
        entries = KeyValues(jnp.zeros((*shape, head_dim), dtype), jnp.zeros((*shape, value_dim or head_dim), dtype))
        return cls(entries, jnp.zeros(batch, jnp.int32), None, dtype)

    @property
    def capacity(self) -> int:
        return self.entries.keys.shape[3]

    def first(self, capacity: int) -> "Cache":
        """Returns a copy of the first `capacity` positions of each row."""
        return dataclasses.replace(self, entries=jax.tree.map(lambda array: array[:, :, :, :capacity], self.entries))

    def over(self, larger: "Cache") -> "Cache":
        """Returns this cache with the further positions of `larger`, which undoes `first`."""
        place = functools.partial(jax.lax.dynamic_update_slice_in_dim, start_index=0, axis=3)
        return dataclasses.replace(self, entries=jax.tree.map(place, larger.entries, self.entries))

    def blank(self, tokens: int) -> KeyValues:
        """Returns empty entries for that many tokens, to be held outside the cache."""
        return jax.tree.map(lambda a: jnp.zeros((*a.shape[:3], tokens, a.shape[4]), a.dtype), self.entries)

    def encode(self, entries: KeyValues, tokens: int | None = None) -> KeyValues:
        """Returns `entries` in the cache's dtype, padded to that many `tokens`."""
        return jax.tree.map(lambda array: array.astype(self.dtype), entries).padded(tokens)

    def with_pending(self, entries: KeyValues, positions: Array, visible: Array) -> "Cache":
        return dataclasses.replace(self, pending=Pending(self.encode(entries), positions, visible))

    def take(self, rows: Int[Array, "taken"]) -> "Cache":
        take = functools.partial(jnp.take, axis=1, mode="clip")
        entries = jax.tree.map(lambda array: slots.pick(take, array, rows), self.entries)
        return dataclasses.replace(self, entries=entries, lengths=self.lengths[rows])

    def with_rows(self, first: Int[Array, ""] | int, rows: "Cache") -> "Cache":
        place = functools.partial(slots.write_rows, first=first)
        entries = jax.tree.map(place, self.entries, rows.first(self.capacity).entries)
        lengths = jax.lax.dynamic_update_slice_in_dim(self.lengths, rows.lengths, first, 0)
        return dataclasses.replace(self, entries=entries, lengths=lengths)

    def rewound(self, length: Int[Array, ""]) -> "Cache":
        kept = jnp.arange(self.capacity)[:, None] < length
        entries = jax.tree.map(lambda array: jnp.where(kept, array, 0), self.entries)
        return dataclasses.replace(self, entries=entries, lengths=self.lengths.clip(max=length))

    def repeated(self, copies: int) -> "Cache":
        """Returns a cache with that many copies of each row."""
        entries = jax.tree.map(lambda array: jnp.repeat(array, copies, axis=1), self.entries)
        return dataclasses.replace(self, entries=entries, lengths=jnp.repeat(self.lengths, copies))

    def bytes_per_row(self, tokens: int) -> int:
        layers, _, heads, _, dim = self.entries.keys.shape
        return math.prod((layers, heads, tokens, dim + self.entries.values.shape[4], self.dtype.itemsize))

    def commit(self, entries: KeyValues, path: Int[Array, "batch depth"], counts: Int[Array, "batch"]) -> "Cache":
        return self.append(entries.take(path), counts)

    @standard_promotion()
    def append(self, entries: KeyValues, counts: Int[Array, "batch"]) -> "Cache":
        """Keeps the first `counts` of `entries` in each row. There must be room for all of `entries`."""
        kept = (jnp.arange(entries.keys.shape[3]) < counts[:, None])[None, :, None, :, None]

        def append(stored: Array, new: Array) -> Array:
            # Unused positions stay 0: attention gives them no weight, but a NaN there would still spread.
            return slots.write(stored, jnp.where(kept, new, 0), self.lengths)

        stored = jax.tree.map(append, self.entries, self.encode(entries))
        return dataclasses.replace(self, entries=stored, lengths=self.lengths + counts)
