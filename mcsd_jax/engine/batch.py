"""The rows that are being decoded, as one state on the device. The host gets only what is new in it."""

import collections
import concurrent.futures
import dataclasses
import functools
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int, PyTree

from mcsd_jax.core.constraints import Constraint, Lookahead
from mcsd_jax.decode import constrained, slots
from mcsd_jax.decode.decoder import Decoder
from mcsd_jax.decode.result import FinishReason, Stats
from mcsd_jax.decode.state import Rows, State
from mcsd_jax.draft.suffix import SuffixDrafter
from mcsd_jax.engine.new_tokens import NewTokens, Packed, Pending, packed
from mcsd_jax.engine.programs import Caller, program
from mcsd_jax.engine.shapes import MIN_CAPACITY, Shapes
from mcsd_jax.engine.task import Task
from mcsd_jax.models.cache import groups
from mcsd_jax.models.prefill import Caches
from mcsd_jax.models.protocol import placement_of
from mcsd_jax.system.hosts import to_host

# This mask is true for the slots that hold a request, as far as the host knows.
Owned = Bool[np.ndarray, "slots"]
# These are a plan's `stop_threshold` and `node_threshold`, which limit a draft tree's growth. All rows use the same.
Thresholds = tuple[float, float]


class Batch:
    """The decoding state on the device: a fixed number of slots, whose KV caches have a fixed capacity.

    Args:
        is_dry: whether it holds only shapes, and compiles its programs without running them.
    """

    def __init__(
        self,
        decoder: Decoder,
        capacity: int,
        first_state: Callable[[Caller], State],
        *,
        is_dry: bool = False,
    ) -> None:
        self.decoder = decoder
        self.capacity = capacity
        self.has_run = False
        self._placement = placement_of(decoder.target)
        self._call = Caller(decoder, self._placement, is_dry=is_dry)
        state = first_state(self._call)
        self._placed = self._call.placing_like(lambda: state)
        self._placed_row = self._call.placing_like(lambda: self._call(_blank_row))
        self._state = self._placed(state)
        self._slots = len(state.lengths)
        self._has_draft = state.draft is not None
        self._learned: SuffixDrafter | None = None
        self._loop: jax.stages.Compiled | None = None
        self._launcher = concurrent.futures.ThreadPoolExecutor(1, "mcsd-launcher")
        self._recent_controls: collections.deque[PyTree] = collections.deque(maxlen=3)
        self._last_launch: concurrent.futures.Future[Packed] | None = None

    @classmethod
    def empty(cls, decoder: Decoder, like: Rows, count: int, *, is_dry: bool = False) -> "Batch":
        """Returns a batch of `count` idle slots, for rows shaped like `like`.

        The padded length of `like.prompts` sets the KV caches' capacity.
        """
        return cls(
            decoder,
            like.prompts.shape[1],
            lambda call: call(_empty, like, count=count),
            is_dry=is_dry,
        )

    @classmethod
    def for_shapes(
        cls, decoder: Decoder, shapes: Shapes, like: Task, *, is_dry: bool = False
    ) -> "Batch":
        """Returns an empty batch with these shapes. `like` is any task that fits them, and serves as a template row."""
        decoder = dataclasses.replace(decoder, top_logprobs=shapes.top_logprobs)
        return cls.empty(decoder, shapes.row(like, like.tokens), shapes.slots, is_dry=is_dry)

    @classmethod
    def for_timing(cls, decoder: Decoder, rows: Rows) -> "Batch":
        """Returns a batch for timing rounds, with `rows` already running.

        Their KV caches hold zeros in place of the prompts, which saves compiling a prefill.
        """
        return cls(decoder, decoder.capacity(rows), lambda call: call(_not_prefilled, rows))

    def __len__(self) -> int:
        return self._slots

    def admit(
        self, slot: int, row: Rows, length: int, stats: Stats, caches: Caches, capacity: int
    ) -> None:
        """Puts a row in `slot`, with `caches` that have room for `capacity` tokens.

        The row's prompt and answer so far have `length` tokens. `stats` holds that answer's counts, such as its rounds.
        """
        self.wait_for_launches()
        progress = jax.tree.map(lambda count: np.array([count], np.int32), (length, stats))
        # The row may come from a batch that differs in whether it runs the draft model. So the draft's KV cache may
        # have to be dropped, or prefilled.
        if not self._has_draft:
            caches = caches._replace(draft=None)
        elif caches.draft is None:
            text = np.resize(row.prompts, (1, capacity))
            caches = caches._replace(draft=self._call(_caught_up, text, progress[0]))
        state = self._call(
            _admit, self._state, np.int32(slot), row, *progress, self._placed_row(caches)
        )
        self._state = self._placed(state)

    def draft_from(self, learned: SuffixDrafter | None) -> None:
        """Makes later rounds draft from `learned`, the suffix drafter with the latest answers in its index.

        Its arrays keep their shapes, so nothing is compiled again.
        """
        if learned is not self._learned and jax.tree.leaves(self.decoder.drafter):
            drafter = jax.tree.unflatten(
                jax.tree.structure(self.decoder.drafter), jax.tree.leaves(learned)
            )
            self._learned = learned
            self._call = Caller(dataclasses.replace(self.decoder, drafter=drafter), self._placement)

    def run(self, owned: Owned, rounds: int, thresholds: Thresholds) -> NewTokens:
        """Runs rounds as `launch` does, and waits for them."""
        return self.launch(owned, rounds, thresholds).fetch(with_top_logprobs=True)

    def launch(self, owned: Owned, rounds: int, thresholds: Thresholds) -> Pending:
        """Starts up to `rounds` rounds on the slots that hold a request, which `owned` marks.

        The rounds stop early when a row ends or its KV cache is full.
        """
        self.wait_for_launches()
        return Pending.of(
            self._take(*self._call(_run, self._state, *self._controls(owned, rounds, thresholds)))
        )

    def launch_on_thread(self, owned: Owned, rounds: int, thresholds: Thresholds) -> Pending:
        """Like `launch`, but from a background thread, so that it returns at once on every platform.

        On a GPU, a loop that is in no CUDA graph (see `kernels/graphs.py`) makes `launch` block until its last round.
        """
        controls = self._controls(owned, rounds, thresholds)
        # The program is looked up on the calling thread, since JAX's settings may differ between threads.
        if self._loop is None:
            self._loop = self.compiled_loop()
        # Copying or freeing an array releases the GIL. If the background thread did either between two launches, it
        # would wait for this thread's work on the tokens, and the device would idle. So the arguments are copied here,
        # and kept alive for a few launches.
        if self._placement.mesh is None:
            controls = jax.device_put(controls)
        self._recent_controls.append(controls)
        loop = functools.partial(self._loop, self._call.leaves)
        self._last_launch = self._launcher.submit(lambda: self._take(*loop(self._state, *controls)))
        return Pending(self._last_launch)

    def wait_for_launches(self) -> None:
        """Returns once the device has been given every round that was launched. It may still be running them."""
        if self._last_launch is not None:
            self._last_launch.result()

    def launch_constrained(
        self,
        owned: Owned,
        thresholds: Thresholds,
        constraints: Mapping[int, Constraint],
        *,
        forces: bool,
    ) -> Pending:
        """Starts one round, in which each slot in `constraints` obeys its grammar.

        With `forces`, tokens that a grammar leaves no choice about are added to the draft.
        """
        self.wait_for_launches()
        decoder = self.decoder
        controls = owned, np.array(thresholds, np.float32)
        lookahead = Lookahead.of(
            constraints, len(self), decoder.drafter.depth, decoder.target.vocab_size
        )
        drafted, nodes = self._call(_draft, self._state, *controls, lookahead)
        # A warm-up has no constraints and may have only shapes, so zeros replace the drafted nodes.
        nodes = to_host(nodes) if constraints else np.zeros(nodes.shape, np.int32)
        masks = constrained.find_masks(decoder, constraints, nodes, forces=forces)
        return Pending.of(self._take(*self._call(_verify, self._state, *controls, drafted, masks)))

    def caches(self, slot: int, capacity: int) -> Caches:
        """Returns a copy of one slot's caches, with room for `capacity` tokens."""
        self.wait_for_launches()
        return self._placed_row(
            self._call(_caches, self._state.caches, np.int32(slot), capacity=capacity)
        )

    def compiled_loop(self) -> jax.stages.Compiled:
        """Returns the program that `run` calls."""
        return self._call(
            _run.compiled, self._state, *self._controls(np.zeros(len(self), bool), 0, (0, 0))
        )

    def working_bytes(self) -> int:
        return self._call.working_bytes(
            _run, self._state, *self._controls(np.zeros(len(self), bool), 0, (0, 0))
        )

    def _controls(self, owned: Owned, rounds: int, thresholds: Thresholds) -> tuple[PyTree, ...]:
        return owned, np.int32(rounds), np.int32(self.capacity), np.array(thresholds, np.float32)

    def _take(self, state: State, new: Packed) -> Packed:
        """Stores the state that some rounds returned. On a mesh it is first moved back to the usual sharding."""
        self._state = state if self._placement.mesh is None else self._placed(state)
        self.has_run = True
        return new


@program("count")
def _empty(decoder: Decoder, like: Rows, *, count: int) -> State:
    return slots.empty(decoder, like, count, like.prompts.shape[1])


@program()
def _blank_row(decoder: Decoder) -> Caches:
    return Caches.blank(decoder.target, decoder.drafter, 1, MIN_CAPACITY)


@program()
def _not_prefilled(decoder: Decoder, rows: Rows) -> State:
    state = decoder.before_prefill(decoder.padded(rows))
    cache, draft = Caches.blank(
        decoder.target, decoder.drafter, len(state.lengths), decoder.capacity(rows)
    )
    return state.with_caches(
        Caches(
            groups.with_lengths(cache, state.lengths - 1),
            groups.with_lengths(draft, (state.lengths - 2).clip(0)),
        )
    )


@program(doing="the draft's prefill")
def _caught_up(decoder: Decoder, text: Int[Array, "1 capacity"], length: Int[Array, "1"]) -> PyTree:
    """Prefills the draft model on a row's text, for a row that was decoded without it until now."""
    models = decoder.target, decoder.drafter.state_owner
    capacity = text.shape[1]
    caches = slots.catch_up(models[1], Caches.blank(*models, 1, capacity), text, length, capacity)
    return caches.resized(*models, capacity).draft


@program(donates=True)
def _admit(
    decoder: Decoder,
    state: State,
    slot: Array,
    row: Rows,
    length: Int[Array, "1"],
    stats: Stats,
    caches: Caches,
) -> State:
    start = decoder.before_prefill(dataclasses.replace(row, lengths=length))
    start = dataclasses.replace(start, rows=row, stats=stats)
    return slots.admit(decoder, state, slot, start, caches, row.prompts.shape[1])


@program(donates=True, doing="the decoding loop", graphs_loops=True)
def _run(
    decoder: Decoder, start: State, owned: Array, rounds: Array, capacity: Array, thresholds: Array
) -> tuple[State, Packed]:
    """Runs rounds until `rounds` are done, or a row ends or runs out of room. Returns the state and the new tokens."""
    start = _controlled(start, owned, thresholds)
    longest_path = decoder.drafter.depth + 1
    ring = decoder.max_new_tokens
    # A row may have ended since the host last read the results. Then only one round runs, so that the host can soon
    # refill that slot.
    rounds = jnp.where((start.active == owned).all(), rounds, rounds.clip(max=1))

    def goes_on(state: State) -> Bool[Array, ""]:
        # A row that has ended needs room too: a write past the end of its KV cache would corrupt that cache, which the
        # prefix cache is about to copy.
        has_room = (state.lengths + longest_path <= capacity) & (
            state.lengths - start.lengths + longest_path <= ring
        )
        is_due = state.active & (state.stats.rounds - start.stats.rounds < rounds)
        return (is_due == start.active).all() & (has_room | ~owned).all() & start.active.any()

    state, _ = decoder.run_while(goes_on, start, in_stages=False)
    return state, packed(decoder, start, state)


@program(doing="drafting under constraints")
def _draft(
    decoder: Decoder, state: State, owned: Array, thresholds: Array, lookahead: Lookahead
) -> tuple[constrained.Drafted, Array]:
    drafted, nodes = constrained.draft(decoder, _controlled(state, owned, thresholds), lookahead)
    return drafted, placement_of(decoder.target).constrain(nodes)  # Every host can read these.


@program(donates=True, doing="verifying under constraints")
def _verify(
    decoder: Decoder,
    start: State,
    owned: Array,
    thresholds: Array,
    drafted: constrained.Drafted,
    masks: PyTree,
) -> tuple[State, Packed]:
    start = _controlled(start, owned, thresholds)
    state = constrained.verify(decoder, start, drafted, masks)
    return state, packed(decoder, start, state)


@program("capacity")
def _caches(decoder: Decoder, caches: Caches, slot: Array, *, capacity: int) -> Caches:
    return groups.take(caches, slot[None]).resized(decoder.target, decoder.drafter, capacity)


def _controlled(state: State, owned: Array, thresholds: Array) -> State:
    """Stops the rows whose slots hold no request (`owned` is false), and sets every row's drafting thresholds."""
    reasons = jnp.where(owned, state.finish_reason, int(FinishReason.STOP))
    stop, node = (jnp.full(len(owned), each) for each in thresholds)
    rows = dataclasses.replace(state.rows, stop_threshold=stop, node_threshold=node)
    return dataclasses.replace(state, rows=rows, finish_reason=reasons)
