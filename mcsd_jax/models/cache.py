"""The keys and values of the tokens that a model has seen."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int, Shaped

from mcsd_jax import hardware


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class KeyValues:
    """Keys and values of some tokens, in every layer."""

    keys: Shaped[Array, "layers batch heads tokens dim"]
    values: Shaped[Array, "layers batch heads tokens dim"]

    @classmethod
    def stack(cls, layers: Sequence[tuple[Array, Array]]) -> "KeyValues":
        """From each layer's keys and values, both `[batch, heads, tokens, dim]`."""
        return cls(jnp.stack([keys for keys, _ in layers]), jnp.stack([values for _, values in layers]))

    @classmethod
    def nothing(cls, batch: int, tokens: int) -> "KeyValues":
        """For a stand-in that attends to nothing, and whose cache has one layer and head of size 1."""
        return cls(*[jnp.zeros((1, batch, 1, tokens, 1), jnp.float32)] * 2)

    def take(self, indices: Int[Array, "batch kept"]) -> "KeyValues":
        """Some tokens of each row, such as an accepted path."""
        pick = jax.vmap(lambda row, kept: jnp.take(row, kept, axis=2, mode="clip"), in_axes=(1, 0), out_axes=1)
        return jax.tree.map(lambda array: pick(array, indices), self)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Pending:
    """Tokens that were fed but may yet be dropped: the earlier levels of a draft.

    Attributes:
        entries: their keys and values, as the cache stores them.
        positions: their positions.
        visible: which of them each token of the next call may see.
    """

    entries: KeyValues
    positions: Int[Array, "batch pending"]
    visible: Bool[Array, "batch tokens pending"]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Cache:
    """Each row's prefix, with the token at position `i` in slot `i`. Models only read it, through `attend`.

    Attributes:
        entries: the slots. 16-bit floats are stored as their bits, or a CPU converts all of them at every write.
        lengths: the slots in use in each row.
        pending: further tokens to attend to, if any.
        dtype: the type of the keys and values.
    """

    entries: KeyValues
    lengths: Int[Array, "batch"]
    pending: Pending | None
    dtype: jnp.dtype = dataclasses.field(metadata={"static": True})

    @classmethod
    def empty(
        cls, *, layers: int, batch: int, heads: int, capacity: int, head_dim: int, dtype: DTypeLike = jnp.float32
    ) -> "Cache":
        """A cache for `heads` key/value heads, with at least `capacity` slots per row."""
        dtype, shape = jnp.dtype(dtype), (layers, batch, heads, _whole_blocks(capacity), head_dim)
        stored = jnp.uint16 if dtype.itemsize == 2 else dtype
        return cls(
            KeyValues(jnp.zeros(shape, stored), jnp.zeros(shape, stored)), jnp.zeros(batch, jnp.int32), None, dtype
        )

    @property
    def capacity(self) -> int:
        return self.entries.keys.shape[3]

    def grown(self, capacity: int) -> "Cache":
        """The same contents, with at least `capacity` slots per row."""
        padding = [(0, 0)] * 3 + [(0, max(_whole_blocks(capacity) - self.capacity, 0)), (0, 0)]
        return dataclasses.replace(self, entries=jax.tree.map(lambda array: jnp.pad(array, padding), self.entries))

    def blank(self, tokens: int) -> KeyValues:
        """Room for that many tokens outside the cache, in its storage type."""
        return jax.tree.map(lambda a: jnp.zeros((*a.shape[:3], tokens, a.shape[4]), a.dtype), self.entries)

    def encode(self, entries: KeyValues) -> KeyValues:
        """`entries` in the storage type, which they may have already."""
        stored = self.entries.keys.dtype
        return jax.tree.map(lambda a: a if a.dtype == stored else a.astype(self.dtype).view(stored), entries)

    def read(
        self, entries: KeyValues, layer: Int[Array, ""] | int, start: Array | int, size: int
    ) -> tuple[Float[Array, "batch heads size dim"], Float[Array, "batch heads size dim"]]:
        """One layer's keys and values at some slots of stored `entries`."""

        def window(array: Array) -> Array:
            _, batch, heads, _, dim = array.shape
            corner = [jnp.asarray(index, jnp.int32) for index in (layer, 0, 0, start, 0)]
            return jax.lax.dynamic_slice(array, corner, (1, batch, heads, size, dim))[0].view(self.dtype)

        return window(entries.keys), window(entries.values)

    def append(self, entries: KeyValues, counts: Int[Array, "batch"]) -> "Cache":
        """Keep the first `counts` of `entries` in each row. There must be room for all of `entries`."""
        kept = (jnp.arange(entries.keys.shape[3]) < counts[:, None])[None, :, None, :, None]

        def append(slots: Array, new: Array) -> Array:
            # Unused slots stay 0: attention gives them no weight, but a NaN there would still spread.
            return _write(slots, jnp.where(kept, new, 0), self.lengths)

        stored = jax.tree.map(append, self.entries, self.encode(entries))
        return dataclasses.replace(self, entries=stored, lengths=self.lengths + counts)


def _whole_blocks(capacity: int) -> int:
    block = hardware.attention_block()
    return capacity + -capacity % block if capacity > block else capacity


def _write(slots: Array, new: Array, starts: Int[Array, "batch"]) -> Array:
    def update(slots: Array, new: Array, start: Array) -> Array:
        return jax.lax.dynamic_update_slice_in_dim(slots, new, start, slots.ndim - 2)

    def head_by_head(slots: Array, new: Array, starts: Array) -> Array:
        # A CPU's scatter transposes the whole cache, unless every axis before the slots is indexed.
        return jax.vmap(jax.vmap(jax.vmap(update)))(slots, new, jnp.broadcast_to(starts[:, None], slots.shape[:3]))

    if len(starts) == 1:
        return update(slots, new, starts[0])
    return jax.lax.platform_dependent(slots, new, starts, cpu=head_by_head, default=jax.vmap(update, (1, 1, 0), 1))
