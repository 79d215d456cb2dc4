"""Continuous batching: each slot, or row of the running batch, takes one request after another.

The engine and `generate(slots=)` are both built from these steps.
"""

import dataclasses

import chex
import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from mcsd_jax.decode.decoder import Decoder
from mcsd_jax.decode.state import Rows, State
from mcsd_jax.draft.plain import NoDrafter, ObservingDrafter
from mcsd_jax.draft.sources.token_model import TokenModel
from mcsd_jax.models.cache import groups
from mcsd_jax.models.prefill import Caches, Observer, prefill
from mcsd_jax.models.protocol import placement_of


def empty(decoder: Decoder, like: Rows, slots: int, capacity: int) -> State:
    """Returns a decoding state with `slots` idle rows, each with the array shapes of `like`.

    On a mesh, the number of rows is rounded up so that the devices share them evenly.
    """
    rows = groups.take(like, jnp.zeros(slots, jnp.int32))
    rows = decoder.padded(dataclasses.replace(rows, budgets=0 * rows.budgets))
    state = dataclasses.replace(decoder.before_prefill(rows), rows=None)  # type: ignore[arg-type]
    state = dataclasses.replace(placement_of(decoder.target).constrain(state, "batch"), rows=rows)
    return state.with_caches(
        Caches.blank(decoder.target, decoder.drafter, len(rows.prompts), capacity)
    )


def admit(
    decoder: Decoder, state: State, slot: Int[Array, ""], row: State, caches: Caches, capacity: int
) -> State:
    """Writes a new request's one-row state and prefilled `caches` into row `slot` of the running batch.

    Nothing of that row's previous request is left.
    """
    row = row.with_caches(caches.resized(decoder.target, decoder.drafter, capacity))
    # The shapes must match, since a narrower array would leave part of the slot's previous request in place.
    chex.assert_trees_all_equal_shapes(row, jax.eval_shape(groups.take, state, slot[None]))
    return groups.with_rows(state, slot, row)


def without_speculation(decoder: Decoder) -> Decoder:
    """Returns a copy of `decoder` that drafts nothing. To speculate on its rows later, call `catch_up` first."""
    owner = decoder.drafter.state_owner
    # A draft model can be left out, and prefill the text later. Any other drafter may need the target's hidden states,
    # so it must still observe every round.
    drafter = NoDrafter() if isinstance(owner, TokenModel) else ObservingDrafter(owner)
    return dataclasses.replace(decoder, drafter=drafter, separate_leaves=None, tail_rows=None)


def catch_up(
    owner: Observer,
    caches: Caches,
    tokens: Int[Array, "batch width"],
    lengths: Int[Array, "batch"],
    capacity: int,
) -> Caches:
    """Prefills the draft model's KV cache, so that rows decoded without speculation until now can speculate.

    `owner` is the part of the drafter that holds its state. Unless that is a draft model, its state was kept up to
    date, and `caches` are returned as they are.
    """
    if not isinstance(owner, TokenModel):
        return caches
    counts = (lengths - 2).clip(0, owner.context_length)
    return caches._replace(draft=prefill(owner.model, tokens, counts, capacity).cache)
