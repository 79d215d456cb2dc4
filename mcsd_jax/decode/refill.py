"""`generate(slots=)`: continuous batching inside one compiled program, in which a waiting row takes each freed slot."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from mcsd_jax.decode import slots
from mcsd_jax.decode.decoder import Decoder
from mcsd_jax.decode.result import Result
from mcsd_jax.decode.state import Rows, State
from mcsd_jax.kernels import platforms
from mcsd_jax.models.cache import groups
from mcsd_jax.models.prefill import Caches, prefill, prefill_capacity
from mcsd_jax.models.protocol import placement_of


class _Queue(NamedTuple):
    """What the continuous-batching loop carries. A slot is a place in the running batch, which rows take in turn.

    Attributes:
        owners: for each slot, the index of the input row that it is decoding. A free slot holds the number of rows,
            which is out of range.
        admitted: how many rows have been given a slot.
        prefilled: the caches of the next few prompts, which were prefilled as one batch.
        results: each row's answer so far.
    """

    state: State
    owners: Int[Array, "slots"]
    admitted: Int[Array, ""]
    prefilled: Caches
    results: Result


def decode_in_slots(decoder: Decoder, rows: Rows, samples: int, count: int) -> Result:
    """Decodes by continuous batching: `count` rows run at a time, and the next row replaces each that ends.

    Each group of `samples` rows has one prompt, which is prefilled once.
    """
    batch, width = rows.prompts.shape
    placement = placement_of(decoder.target)
    rows = decoder.padded(rows, samples)
    ways = placement.data_ways
    tail_rows = decoder.tail_rows if decoder.tail_rows and decoder.tail_rows < count else 0
    main_decoder = slots.without_speculation(decoder) if tail_rows else decoder
    start = main_decoder.before_prefill(rows)
    prompts, counts = start.to_prefill(samples)
    max_per_device = max(each.prefill_rows for each in platforms.every())
    useful_per_device = -(-min(count, batch // samples) // ways)
    prefill_batch = ways * min(max_per_device, useful_per_device)
    capacity = prefill_capacity(decoder.target, prefill_batch, width, decoder.capacity(rows))
    state = slots.empty(main_decoder, rows, count, capacity)
    free = len(rows.prompts)

    def prefill_ahead(prompt: Array) -> Caches:
        numbers = prompt + jnp.arange(prefill_batch)
        given = (
            prompts[numbers.clip(max=len(prompts) - 1)],
            counts.at[numbers].get(mode="fill", fill_value=0),
        )
        return prefill(
            decoder.target, *placement.constrain(given, "batch"), capacity, main_decoder.drafter
        )

    def has_room(queue: _Queue) -> Bool[Array, ""]:
        return (queue.admitted < batch) & (queue.owners[:count] == free).any()

    def admit_next(queue: _Queue) -> _Queue:
        row = queue.admitted
        slot = (queue.owners == free).argmax()
        prefilled = platforms.update_if(
            row % (samples * prefill_batch) == 0,
            lambda _: prefill_ahead(row // samples),
            queue.prefilled,
        )
        request = groups.take(rows, row[None])
        caches = groups.take(prefilled, (row // samples % prefill_batch)[None])
        state = slots.admit(
            main_decoder, queue.state, slot, main_decoder.before_prefill(request), caches, capacity
        )
        return _Queue(state, queue.owners.at[slot].set(row), row + 1, prefilled, queue.results)

    def is_busy(queue: _Queue, state: State) -> Bool[Array, ""]:
        none_ended = (state.active == (queue.owners != free)).all()
        return jnp.where(queue.admitted < batch, none_ended, state.active.sum() > tail_rows)

    def refill_and_run(queue: _Queue) -> _Queue:
        queue = jax.lax.while_loop(has_room, admit_next, queue)
        state, _ = main_decoder.run_while(functools.partial(is_busy, queue), queue.state)
        results = _with_results(queue.results, main_decoder, state, queue.owners)
        return queue._replace(
            state=state, owners=jnp.where(state.active, queue.owners, free), results=results
        )

    queue = _Queue(
        state=state,
        owners=jnp.full(len(state.active), free, jnp.int32),
        admitted=jnp.int32(0),
        prefilled=Caches.blank(decoder.target, main_decoder.drafter, prefill_batch, capacity),
        results=main_decoder.result(start, batch),
    )
    queue = jax.lax.while_loop(lambda queue: queue.admitted < batch, refill_and_run, queue)
    if not tail_rows:
        return queue.results
    # The large batch was decoded without speculation. Its last `tail_rows` running rows move to a smaller batch, where
    # they speculate.
    last = jnp.argsort(~queue.state.active)[: tail_rows + -tail_rows % ways]
    tail = groups.take(queue.state, last)
    owner = decoder.drafter.state_owner
    caches = slots.catch_up(
        owner, tail.caches, tail.tokens, jnp.where(tail.active, tail.lengths, 0), capacity
    )
    tail = tail.with_caches(caches.resized(decoder.target, owner, capacity))
    state, _ = decoder.run_while(lambda state: state.active.any(), tail)
    return _with_results(queue.results, decoder, state, queue.owners[last])


def _with_results(
    results: Result, decoder: Decoder, state: State, owners: Int[Array, "slots"]
) -> Result:
    """Copies each running answer into `results`. `owners[i]` is the row of `results` for row `i` of `state`."""
    latest = decoder.result(state, len(owners))
    return jax.tree.map(
        lambda every, some: every.at[owners].set(some, mode="drop"), results, latest
    )
