"""A state that outlives its rows: each slot of its batch takes one request after another.

The host's scheduler and `generate(slots=)` are both made of these steps.
"""

import dataclasses

import jax.numpy as jnp
from jaxtyping import Array, Int

from mcsd_jax.decode.decoder import Decoder
from mcsd_jax.decode.state import Rows, State
from mcsd_jax.draft.plain import NoDrafter, Resting
from mcsd_jax.draft.sources.token_model import TokenModel
from mcsd_jax.models.cache import groups
from mcsd_jax.models.prefill import Caches, prefill
from mcsd_jax.models.protocol import placement_of


def empty(decoder: Decoder, like: Rows, slots: int, capacity: int) -> State:
    """Idle slots, for requests with the shapes of `like`. The data axis may add a few."""
    rows = groups.take(like, jnp.zeros(slots, jnp.int32))
    rows = decoder.placed(dataclasses.replace(rows, budgets=0 * rows.budgets))
    state = placement_of(decoder.target).constrain(dataclasses.replace(decoder.unread(rows), rows=None), "batch")  # type: ignore[arg-type]
    reading = Caches.blank(decoder.target, decoder.drafter, len(rows.prompts), capacity)
    return dataclasses.replace(state, rows=rows).having(reading)


def admit(decoder: Decoder, state: State, slot: Int[Array, ""], row: Rows, reading: Caches, capacity: int) -> State:
    """With one request in `slot`, of whose earlier row nothing is left."""
    reading = reading.resized(decoder.target, decoder.drafter, capacity)
    return groups.with_rows(state, slot, decoder.unread(row).having(reading))


def before_the_tail(decoder: Decoder) -> Decoder:
    """Plain decoding. A draft model can catch up from the text alone; any other drafter has to follow along."""
    state_owner = decoder.drafter.state_owner
    drafter = NoDrafter() if isinstance(state_owner, TokenModel) else Resting(state_owner)
    return dataclasses.replace(decoder, drafter=drafter, separate_leaves=None, tail_rows=None)


def tail(decoder: Decoder, state: State, slots: Int[Array, "tail"], capacity: int) -> State:
    """Some slots of a state of `before_the_tail`, as a smaller state of `decoder`'s own."""
    state, state_owner = groups.take(state, slots), decoder.drafter.state_owner
    if isinstance(state_owner, TokenModel):
        counts = jnp.where(state.active, state.lengths - 2, 0).clip(0, state_owner.context_length)
        state = dataclasses.replace(state, draft=prefill(state_owner.model, state.tokens, counts, capacity).cache)
    return state.having(state.reading.resized(decoder.target, state_owner, capacity))
