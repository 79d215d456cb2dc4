"""The compiled programs with which the host reads prompts and runs a state's slots.

Each takes its models flattened once, since walking them would add to every call.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from mcsd_jax.decode import slots
from mcsd_jax.decode.decoder import Decoder
from mcsd_jax.decode.result import FinishReason, Result
from mcsd_jax.decode.state import Rows, State
from mcsd_jax.kernels.kept import Kept, Signature
from mcsd_jax.kernels.platforms import aligned
from mcsd_jax.models.cache import groups
from mcsd_jax.models.prefill import Caches, Observer, read_on
from mcsd_jax.models.protocol import Model, placement_of, platform_of
from mcsd_jax.system.hosts import to_host

PyTree = TypeVar("PyTree")

_NO_LIMIT = np.iinfo(np.int32).max


class _Models(NamedTuple):
    target: Model
    state_owner: Observer


class _Caller:
    """Calls programs whose first argument is `held`."""

    def __init__(self, held: _Models | Decoder) -> None:
        self._placement = placement_of(held.target)
        self._leaves, structure = jax.tree.flatten(self._placement.with_auto_axes(held))
        self._signature = Signature.of(self._leaves, structure)
        self._home = next((leaf.sharding for leaf in self._leaves if getattr(leaf, "committed", False)), None)

    def __call__(self, program: Any, *arguments: Any, **static: Any) -> Any:
        with self._placement.auto_context():
            return program(self._signature, self._leaves, *arguments, **static)

    def working_bytes(self, program: Any, *arguments: Any, **static: Any) -> int:
        need = self(program.compiled, *arguments, **static).memory_analysis()
        return need.temp_size_in_bytes + need.output_size_in_bytes if need else 0

    def home_of(self, arrays: PyTree) -> Callable[[PyTree], PyTree]:
        """Puts others where these lie. Left where each program puts them, they would compile the next one again."""
        if self._placement.mesh is None:
            return lambda others: others if self._home is None else jax.device_put(others, self._home)
        shardings = jax.tree.map(lambda array: array.sharding, arrays)
        return lambda others: jax.device_put(others, shardings)


class Reader:
    """Reads up to `lanes` prompts side by side, each from where an earlier reading leaves off."""

    def __init__(self, decoder: Decoder, lanes: int, width: int, capacity: int) -> None:
        self.models, self.lanes, self._width = _Models(decoder.target, decoder.drafter.state_owner), lanes, width
        ways = placement_of(decoder.target).data_ways
        self.chunk = min(platform_of(decoder.target).prefill_chunk(lanes if lanes % ways else lanes // ways), width)
        self._call, self._capacity = _Caller(self.models), aligned(max(capacity, width + self.chunk))
        self._spare = [blank := self._call(_blank, capacity=self._capacity)]
        self._at_home = self._call.home_of(blank)
        draft_rewinds = self.models.state_owner.rewinds or not jax.tree.leaves(blank.draft)
        self.rewinds = draft_rewinds and all(group.rewinds for group in groups.groups(blank))

    def resumed(self, earlier: Caches | None, kept: int) -> Caches:
        """A copy of the first `kept` tokens of an earlier reading, or a blank one."""
        if earlier is not None:
            return self._at_home(self._call(_resumed, earlier, np.int32(kept), capacity=self._capacity))
        return self._at_home(self._spare.pop() if self._spare else self._call(_blank, capacity=self._capacity))

    def read(self, starts: Sequence[Caches], texts: Sequence[np.ndarray]) -> list[Caches]:
        """All but the last token of each text. It uses up the `starts`."""
        readings = self._call(_read, *self._arguments(starts, texts), chunk=self.chunk)
        return [self._at_home(reading) for reading in readings[: len(texts)]]

    def working_bytes(self) -> int:
        return self._call.working_bytes(_read, *self._arguments([], []), chunk=self.chunk)

    def _arguments(self, starts: Sequence[Caches], texts: Sequence[np.ndarray]) -> tuple[Any, ...]:
        tokens, counts = np.full((self.lanes, self._width), -1, np.int32), np.zeros(self.lanes, np.int32)
        for lane, text in enumerate(texts):
            tokens[lane, : len(text)], counts[lane] = text, len(text) - 1
        return [*starts, *(self.resumed(None, 0) for _ in range(self.lanes - len(starts)))], tokens, counts


class Slots:
    """A state on the device. The host gets only what is new in it."""

    def __init__(self, decoder: Decoder, capacity: int, program: Any, *arguments: Any, **static: Any) -> None:
        self.decoder, self._call, self._capacity = decoder, _Caller(decoder), aligned(capacity)
        state = self._call(program, *arguments, capacity=self._capacity, **static)
        self._at_home = self._call.home_of(state)
        self._state: State = self._at_home(state)

    @classmethod
    def empty(cls, decoder: Decoder, like: Rows, count: int, capacity: int) -> "Slots":
        return cls(decoder, capacity, _empty, like, count=count)

    @classmethod
    def unread(cls, decoder: Decoder, rows: Rows) -> "Slots":
        """For timing: the caches are as long as the prompts, and hold zeros. That saves compiling a prefill."""
        return cls(decoder, decoder.capacity(rows.prompts.shape[1], decoder.max_new_tokens), _unread, rows)

    def __len__(self) -> int:
        return len(self._state.lengths)

    def tail(self, decoder: Decoder, chosen: Sequence[int]) -> "Slots":
        """These slots, for `decoder` to go on with."""
        return Slots(decoder, self._capacity, _tail, self._state, np.array(chosen, np.int32))

    def admit(self, slot: int, row: Rows, reading: Caches) -> None:
        state = self._call(_admit, self._state, np.int32(slot), row, reading, capacity=self._capacity)
        self._state = self._at_home(state)

    def grow(self, capacity: int) -> None:
        self._capacity = aligned(capacity)
        self._state = self._at_home(self._call(_grown, self._state, capacity=self._capacity))

    def run(self, owned: Bool[np.ndarray, "slots"], room: int, *, one_round: bool) -> Result:
        """Until an `owned` row ends or has over `room` new tokens. The result has only the first round's tokens."""
        arguments, in_stages = self._run_arguments(owned, room, one_round)
        state, news = self._call(_run, *arguments, in_stages=in_stages)
        self._state = self._at_home(state)
        return to_host(news)

    def answer(self, slot: int) -> Result:
        """One row's, with no batch axis."""
        return to_host(self._call(_answer, self._state, np.int32(slot)))

    def reading(self, slot: int) -> Caches:
        return self._call(_reading, self._state.reading, np.int32(slot))

    def working_bytes(self, *, one_round: bool) -> int:
        arguments, in_stages = self._run_arguments(np.zeros(len(self), bool), 0, one_round)
        return self._call.working_bytes(_run, *arguments, in_stages=in_stages)

    def _run_arguments(self, owned: np.ndarray, room: int, one_round: bool) -> tuple[tuple[Any, ...], bool]:
        in_stages = not one_round and not platform_of(self.decoder.target).cheap_loops
        return (self._state, owned, np.int32(room), np.int32(1 if one_round else _NO_LIMIT)), in_stages


def _program(*static: str, donates: bool = False, doing: str = "") -> Callable[[Callable[..., Any]], Kept]:
    """Compiles a function of some models, which it is given as their signature and leaves."""

    def compiled(function: Callable[..., Any]) -> Kept:
        def flat(signature: Signature, leaves: list[Array], *arguments: Any, **options: Any) -> Any:
            return function(jax.tree.unflatten(signature.structure, leaves), *arguments, **options)

        flat.__name__ = function.__name__
        return Kept(flat, static, doing=doing, flat=True, donate_argnums=(2,) * donates)

    return compiled


@_program("capacity")
def _blank(models: _Models, *, capacity: int) -> Caches:
    return Caches.blank(*models, 1, capacity)


@_program("capacity")
def _resumed(models: _Models, earlier: Caches, kept: Int[Array, ""], *, capacity: int) -> Caches:
    return groups.map_groups(lambda group: group.rewound(kept), earlier.resized(*models, capacity))


@_program("chunk", donates=True, doing="the prefill")
def _read(models: _Models, starts: list[Caches], tokens: Array, counts: Array, *, chunk: int) -> list[Caches]:
    lanes, known = len(starts), starts[0]
    if lanes > 1:
        known = groups.repeated(known, lanes)
        for lane in range(1, lanes):
            known = groups.with_rows(known, lane, starts[lane])
    given = placement_of(models.target).constrain((tokens, counts), "batch")
    known = read_on(*models, known, *given, chunk=chunk, most=tokens.shape[1] + chunk)
    return [groups.take(known, jnp.array([lane])) for lane in range(lanes)] if lanes > 1 else [known]


@_program("count", "capacity")
def _empty(decoder: Decoder, like: Rows, *, count: int, capacity: int) -> State:
    return slots.empty(decoder, like, count, capacity)


@_program("capacity")
def _unread(decoder: Decoder, rows: Rows, *, capacity: int) -> State:
    state = decoder.unread(decoder.placed(rows))
    blank = Caches.blank(decoder.target, decoder.drafter, len(state.lengths), capacity)
    return state.having(
        groups.with_lengths(blank, (state.lengths - 2).clip(0))._replace(
            cache=groups.with_lengths(blank.cache, state.lengths - 1)
        )
    )


@_program("capacity")
def _tail(decoder: Decoder, state: State, chosen: Array, *, capacity: int) -> State:
    return slots.tail(decoder, state, chosen, capacity)


@_program("capacity", donates=True)
def _admit(decoder: Decoder, state: State, slot: Array, row: Rows, reading: Caches, *, capacity: int) -> State:
    return slots.admit(decoder, state, slot, row, reading, capacity)


@_program("capacity")
def _grown(decoder: Decoder, state: State, *, capacity: int) -> State:
    return state.having(state.reading.resized(decoder.target, decoder.drafter, capacity))


@_program("in_stages", donates=True, doing="the decoding loop")
def _run(
    decoder: Decoder, start: State, owned: Array, room: Array, rounds: Array, *, in_stages: bool
) -> tuple[State, Result]:
    def goes_on(state: State) -> Bool[Array, ""]:
        fine = state.active & (state.emitted <= room) & (state.stats.rounds - start.stats.rounds < rounds)
        return (fine == owned).all() & owned.any()

    reasons = jnp.where(owned, start.finish_reason, int(FinishReason.STOP))
    state, _ = decoder.run_while(goes_on, dataclasses.replace(start, finish_reason=reasons), in_stages=in_stages)
    return state, _news(decoder, state, start.emitted, decoder.drafter.depth + 1)


@_program()
def _answer(decoder: Decoder, state: State, slot: Array) -> Result:
    news = _news(decoder, groups.take(state, slot[None]), jnp.zeros(1, jnp.int32), decoder.max_new_tokens)
    return jax.tree.map(lambda array: array[0], news)


@_program()
def _reading(_: Decoder, reading: Caches, slot: Array) -> Caches:
    return groups.take(reading, slot[None])


def _news(decoder: Decoder, state: State, since: Int[Array, "batch"], size: int) -> Result:
    """The result with only `size` of each row's new tokens, and without its prompt. Every host holds all of it."""
    result = dataclasses.replace(decoder.result(state, len(since)), sequences=None, answer_mask=None)  # type: ignore[arg-type]
    places = since[:, None] + jnp.arange(size)
    take = jax.vmap(functools.partial(jnp.take, axis=0, mode="clip"))
    news = jax.tree.map(lambda array: take(array, places) if array.ndim > 1 else array, result)
    return placement_of(decoder.target).constrain(news)
