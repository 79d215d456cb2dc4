"""The rows that are being decoded, as one state on the device. The host gets only what is new in it."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int, PyTree

from mcsd_jax.core.arrays import take_by_row
from mcsd_jax.decode import slots
from mcsd_jax.decode.decoder import Decoder
from mcsd_jax.decode.result import FinishReason, Result, Stats
from mcsd_jax.decode.state import Rows, State
from mcsd_jax.draft.suffix import SuffixDrafter
from mcsd_jax.engine.programs import Caller, program
from mcsd_jax.models.cache import groups
from mcsd_jax.models.prefill import Caches
from mcsd_jax.models.protocol import placement_of
from mcsd_jax.system.hosts import to_host


class Batch:
    """A fixed number of slots, whose caches have a fixed capacity."""

    def __init__(self, decoder: Decoder, capacity: int, first_state: Callable[[Caller], State]) -> None:
        self.decoder, self.capacity, self._call = decoder, capacity, Caller(decoder, placement_of(decoder.target))
        state = first_state(self._call)
        self._placed = self._call.placing_like(lambda: state)
        self._state, self.has_run = self._placed(state), False
        self._learned: SuffixDrafter | None = None

    @classmethod
    def empty(cls, decoder: Decoder, like: Rows, count: int) -> "Batch":
        """Returns `count` idle slots for rows with the shapes of `like`, whose width is the capacity."""
        return cls(decoder, like.prompts.shape[1], lambda call: call(_empty, like, count=count))

    @classmethod
    def for_timing(cls, decoder: Decoder, rows: Rows) -> "Batch":
        """Returns running rows whose caches hold zeros in place of their prompts, which saves compiling a prefill."""
        return cls(decoder, decoder.capacity(rows), lambda call: call(_not_prefilled, rows))

    def __len__(self) -> int:
        return len(self._state.lengths)

    def admit(self, slot: int, row: Rows, length: int, stats: Stats, caches: Caches) -> None:
        """Puts a row in `slot`. Its text has `length` tokens so far, which took the rounds that `stats` counts."""
        progress = jax.tree.map(lambda count: np.array([count], np.int32), (length, stats))
        self._state = self._placed(self._call(_admit, self._state, np.int32(slot), row, *progress, caches))

    def draft_from(self, learned: SuffixDrafter | None) -> None:
        """Gives the next rounds the arrays of a drafter that has learned more. They have the same shapes as before."""
        if learned is not self._learned and jax.tree.leaves(self.decoder.drafter):
            drafter = jax.tree.unflatten(jax.tree.structure(self.decoder.drafter), jax.tree.leaves(learned))
            decoder, self._learned = dataclasses.replace(self.decoder, drafter=drafter), learned
            self._call = Caller(decoder, placement_of(decoder.target))

    def run(self, owned: Bool[np.ndarray, "slots"], rounds: int, thresholds: tuple[float, float]) -> Result:
        """Runs up to `rounds` rounds on the `owned` slots. It stops early when one ends or runs out of room.

        Args:
            thresholds: the `stop_threshold` and the `node_threshold` of every row.

        Returns:
            The result without `sequences`. Its `lengths` and its arrays of tokens cover only what is new.
        """
        state, new = self._call(_run, *self._run_arguments(owned, rounds, thresholds))
        self._state, self.has_run = self._placed(state), True
        return to_host(new)

    def caches(self, slot: int, capacity: int) -> Caches:
        """Returns a copy of one slot's caches, with room for `capacity` tokens."""
        return self._call(_caches, self._state.caches, np.int32(slot), capacity=capacity)

    def working_bytes(self) -> int:
        return self._call.working_bytes(_run, *self._run_arguments(np.zeros(len(self), bool), 0, (0, 0)))

    def _run_arguments(self, owned: np.ndarray, rounds: int, thresholds: tuple[float, float]) -> tuple[PyTree, ...]:
        return self._state, owned, np.int32(rounds), np.int32(self.capacity), np.array(thresholds, np.float32)


@program("count")
def _empty(decoder: Decoder, like: Rows, *, count: int) -> State:
    return slots.empty(decoder, like, count, like.prompts.shape[1])


@program()
def _not_prefilled(decoder: Decoder, rows: Rows) -> State:
    state = decoder.before_prefill(decoder.padded(rows))
    cache, draft = Caches.blank(decoder.target, decoder.drafter, len(state.lengths), decoder.capacity(rows))
    return state.with_caches(
        Caches(groups.with_lengths(cache, state.lengths - 1), groups.with_lengths(draft, (state.lengths - 2).clip(0)))
    )


@program(donates=True)
def _admit(
    decoder: Decoder, state: State, slot: Array, row: Rows, length: Int[Array, "1"], stats: Stats, caches: Caches
) -> State:
    capacity, owner = row.prompts.shape[1], decoder.drafter.state_owner
    start = decoder.before_prefill(dataclasses.replace(row, lengths=length))
    if state.draft is None:  # The row may come from a batch that had a draft model, or from one that had none.
        caches = caches._replace(draft=None)
    elif caches.draft is None:
        caches = slots.catch_up(owner, caches, row.prompts, length, capacity)
    return slots.admit(decoder, state, slot, dataclasses.replace(start, rows=row, stats=stats), caches, capacity)


@program(donates=True, doing="the decoding loop")
def _run(
    decoder: Decoder, start: State, owned: Array, rounds: Array, capacity: Array, thresholds: Array
) -> tuple[State, Result]:
    longest_path, ring = decoder.drafter.depth + 1, decoder.max_new_tokens

    def goes_on(state: State) -> Bool[Array, ""]:
        has_room = (state.lengths + longest_path <= capacity) & (state.lengths - start.lengths + longest_path <= ring)
        is_ready = state.active & has_room & (state.stats.rounds - start.stats.rounds < rounds)
        return (is_ready == owned).all() & owned.any()

    reasons = jnp.where(owned, start.finish_reason, int(FinishReason.STOP))
    stop, node = (jnp.full(len(owned), each) for each in thresholds)
    rows = dataclasses.replace(start.rows, stop_threshold=stop, node_threshold=node)
    state, _ = decoder.run_while(goes_on, dataclasses.replace(start, rows=rows, finish_reason=reasons), in_stages=False)

    result = dataclasses.replace(decoder.result(state, len(owned)), sequences=None, answer_mask=None)  # type: ignore[arg-type]
    places = (start.emitted[:, None] + jnp.arange(ring)) % ring
    result = jax.tree.map(lambda array: take_by_row(array, places) if array.ndim > 1 else array, result)
    tokens = take_by_row(state.tokens, start.lengths[:, None] + jnp.arange(ring))
    result = dataclasses.replace(result, tokens=tokens, lengths=state.lengths - start.lengths)
    return state, placement_of(decoder.target).constrain(result)  # Every host gets all of it.


@program("capacity")
def _caches(decoder: Decoder, caches: Caches, slot: Array, *, capacity: int) -> Caches:
    return groups.take(caches, slot[None]).resized(decoder.target, decoder.drafter, capacity)
