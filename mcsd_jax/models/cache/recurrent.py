"""The cache of gated delta-net layers: a recurrent state, whose size does not depend on the text's length."""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from mcsd_jax.core.arrays import standard_promotion
from mcsd_jax.kernels import delta_rule
from mcsd_jax.models.cache.entries import Entries, Pending
from mcsd_jax.models.cache.groups import Group


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Updates(Entries):
    """A gated delta-net's record of each token: its update to the recurrent state, and its convolution `inputs`."""

    keys: Float[Array, "layers batch heads tokens key_dim"]
    deltas: Float[Array, "layers batch heads tokens group*value_dim"]
    decays: Float[Array, "layers batch heads tokens group"]
    inputs: Float[Array, "layers batch heads tokens channels"]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Recurrent(Group):
    """The cache of gated delta-net layers: one float32 recurrent state for each layer and row.

    No state is kept for a draft tree's nodes. Instead, `commit` applies the updates of the accepted ones.

    Attributes:
        history: the convolution's latest inputs.
        group: the value heads that share each key head.
    """

    states: Float[Array, "layers batch heads key_dim group*value_dim"]
    history: Float[Array, "layers batch heads taps-1 channels"]
    lengths: Int[Array, "batch"]
    pending: Pending | None
    group: int = dataclasses.field(metadata={"static": True})

    def blank(self, tokens: int) -> Updates:
        """Returns zero updates for that many tokens, as a buffer for draft tokens that are not in the state yet."""
        dims = *self.states.shape[3:], self.group, self.history.shape[4]
        return Updates(
            *(jnp.zeros((*self.states.shape[:3], tokens, dim), jnp.float32) for dim in dims)
        )

    def encode(self, entries: Updates, tokens: int | None = None) -> Updates:
        return entries.padded(tokens)

    def with_pending(self, entries: Updates, positions: Array, visible: Array) -> "Recurrent":
        return dataclasses.replace(self, pending=Pending(entries, positions, visible))

    @standard_promotion()
    def append(self, entries: Updates, counts: Int[Array, "batch"]) -> "Recurrent":
        kept = (jnp.arange(entries.keys.shape[3]) < counts[:, None])[:, None, :, None]
        writes = delta_rule.Writes(
            *(jnp.where(kept, each, 0) for each in (entries.keys, entries.deltas, entries.decays))
        )
        latest = (counts[:, None] + jnp.arange(self.history.shape[3]))[None, :, None, :, None]
        history = jnp.take_along_axis(
            jnp.concatenate([self.history, entries.inputs], 3), latest, 3, mode="clip"
        )
        states = delta_rule.advanced(self.states, writes)
        return dataclasses.replace(
            self, states=states, history=history, lengths=self.lengths + counts
        )

    def commit(
        self, entries: Updates, path: Int[Array, "batch depth"], counts: Int[Array, "batch"]
    ) -> "Recurrent":
        return self.append(entries.take(path), counts)

    def take(self, rows: Int[Array, "taken"]) -> "Recurrent":
        return Recurrent(
            self.states[:, rows], self.history[:, rows], self.lengths[rows], None, self.group
        )

    def with_rows(self, first: Int[Array, ""] | int, rows: "Recurrent") -> "Recurrent":
        place = functools.partial(jax.lax.dynamic_update_slice_in_dim, start_index=first)
        states = place(self.states, rows.states, axis=1)
        history = place(self.history, rows.history, axis=1)
        return Recurrent(
            states, history, place(self.lengths, rows.lengths, axis=0), None, self.group
        )

    def repeated(self, copies: int) -> "Recurrent":
        states, history = (
            jnp.repeat(array, copies, axis=1) for array in (self.states, self.history)
        )
        return Recurrent(states, history, jnp.repeat(self.lengths, copies), None, self.group)

    def bytes_per_row(self, tokens: int) -> int:
        return sum(
            4 * math.prod(array.shape) // array.shape[1] for array in (self.states, self.history)
        )
