"""The host's driver: requests arrive and leave at any time, and each gets a slot as soon as one is free.

Which request gets which slot follows from the calls and the tokens, and never from a clock. So several hosts that
make the same calls stay in step. A single host also times its steps, to choose their length and their plan.
"""

import dataclasses
import functools
import heapq
import itertools
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, Protocol

import jax
import numpy as np

from mcsd_jax.decode.plan import COUPLED, Plan
from mcsd_jax.decode.result import FinishReason, Stats
from mcsd_jax.decode.slots import without_speculation
from mcsd_jax.decode.state import Rows
from mcsd_jax.draft.chain import GUESSES
from mcsd_jax.draft.plain import NoDrafter
from mcsd_jax.engine import memory
from mcsd_jax.engine.admission import Admission
from mcsd_jax.engine.answer import Answer
from mcsd_jax.engine.batch import Batch
from mcsd_jax.engine.demand import Demand
from mcsd_jax.engine.flight import Flight
from mcsd_jax.engine.footprint import Counter
from mcsd_jax.engine.generation import Generation, Update
from mcsd_jax.engine.keeper import Keeper
from mcsd_jax.engine.prefiller import Prefiller
from mcsd_jax.engine.prefix_cache import PrefixCache
from mcsd_jax.engine.repertoire import BatchKind, Rehearsal, Repertoire, Stage, growing
from mcsd_jax.engine.request import Request
from mcsd_jax.engine.resolver import Resolver, Task
from mcsd_jax.engine.shapes import (
    LEAST_CAPACITY,
    Shapes,
    Widths,
    capacity_for,
    capacity_ladder,
    processors_key,
)
from mcsd_jax.engine.sharing import Sharing, SharingRules
from mcsd_jax.kernels.cached_jit import with_progress
from mcsd_jax.models.prefill import Caches
from mcsd_jax.models.protocol import placement_of, platform_of
from mcsd_jax.planning.costs import CacheUse
from mcsd_jax.planning.planner import Planner
from mcsd_jax.planning.steering import CostEstimate, Load, Phase
from mcsd_jax.system.timing import Stopwatch
from mcsd_jax.text.transcript import Spelling

# The device's state holds this many new tokens of each row between two steps.
_TOKENS_PER_STEP = 128
# Caches are sized for this many tokens more than a text has, unless its limit comes sooner.
_HEADROOM = 128
# Another capacity may have to be compiled, so caches shrink only when they are this much too large.
_SHRINK_RATIO = 4
_MOST_ROUNDS = 16
_STEP_SECONDS = 0.25
_LEAST_CACHED_TEXTS = 16


class Models(Protocol):
    """What an engine needs of a `Pipeline`."""

    planner: Planner
    resolver: Resolver
    prefix_cache: PrefixCache


class Engine:
    """Decodes requests that arrive and leave at any time. Each gets the answer that it would get alone.

        engine = mcsd.Engine(pipe, slots=8)
        engine.add(mcsd.Request("Why is the sky blue?", temperature=0.7))
        while engine.busy:
            for update in engine.step():
                print(update.text, end="")

    An engine is for one thread. On several hosts, every host has to make the same calls in the same order.

    Args:
        pipe: the `Pipeline` whose models, tokenizer and prefix cache it uses.
        slots: how many requests are decoded at once; by default as many as suit the device and its memory.
        plan, settings: how to speculate, as for `Pipeline.generate`. The default is `tree="auto"`.
        prefix_cache: false prefills every prompt whole, and keeps nothing.
        cost_estimate: where an adaptive plan adds up its predicted times. The default is a new one.

    Attributes:
        runs_ahead: whether a step launches the next round before it reads its own, so that the device never waits for
            the host. It is false on a CPU, where a round that turns out needless would take the host's own cores.
    """

    def __init__(
        self,
        pipe: Models,
        *,
        slots: int | None = None,
        plan: Plan | Mapping[str, Any] | None = None,
        prefix_cache: bool = True,
        cost_estimate: CostEstimate | None = None,
        **settings: Any,
    ) -> None:
        self._pipe = pipe
        self._shares = prefix_cache
        self.slots = memory.slots_for(pipe.planner, slots, LEAST_CAPACITY)
        self.plan = pipe.planner.resolve(plan, self.slots, settings, seeded=True)
        if prefix_cache and pipe.prefix_cache.most_bytes is None:
            pipe.prefix_cache.most_bytes = memory.prefix_bytes(pipe.planner.target)
        self._spelling = Spelling(pipe.planner.tokenizer)
        self._sharing_rules = SharingRules(pipe.resolver, self._spelling)
        self._ids = itertools.count()
        self._unfinished: dict[int, Generation] = {}
        # These are the terms for each unfinished request's prompt.
        self._sharing: dict[int, Sharing] = {}
        # A step may read two flights, yet gives each request one update.
        self._changed: dict[int, Generation] = {}
        self._updates: list[Update] = []
        is_single_host = jax.process_count() == 1
        self._rounds_per_step = 1 if is_single_host else _MOST_ROUNDS
        self.runs_ahead = not platform_of(pipe.planner.target).cheap_loops
        self._may_shrink = slots is None
        self._forces = self.plan.draft_forced and self.plan.verifier == COUPLED
        self._checked_capacity = 0  # The slots are known to fit the memory up to this capacity.
        # The prefill's lanes are known to fit beside a batch of up to this one.
        self._lanes_capacity = 0
        self._most_lanes = self.slots
        self._compiled: Repertoire | None = None  # If this is set, no other program is used.
        self._usual_widths: set[Widths] = set()
        self.cost_estimate = cost_estimate or CostEstimate()
        self._restart()

    @property
    def busy(self) -> bool:
        """Whether `step` has anything left to do or to report."""
        return bool(self._unfinished or self._changed or self._updates)

    @property
    def waiting(self) -> int:
        """How many requests have no slot yet."""
        return len(self._unfinished) - len(self._running)

    def add(self, request: Request) -> int:
        """Queues a request, and returns the id of its updates. A bad request raises here, and harms no other."""
        task = self._pipe.resolver.task(request)
        capacity = self._whole_capacity(task)
        if capacity > self._checked_capacity:
            self._fit_slots(capacity)
            self._checked_capacity = capacity
        return self.add_task(task)

    def add_task(self, task: Task, *, owner: Hashable = None) -> int:
        """Queues a request that is resolved already, and known to fit the memory.

        Args:
            owner: whose request it is, if the requests come from people who must not learn each other's texts.
                Different owners share a prefix only up to a break (see `engine/sharing.py`), and no drafter learns
                from their answers.
        """
        sharing = self.sharing(task, owner)
        if self._keeper.could_serve(task.tokens, sharing):
            self._keeper.keep_all()
        self._fit_lanes(self._whole_capacity(task))
        generation = Generation(next(self._ids), task, self.plan, self._spelling)
        self._reserve(generation)
        self._unfinished[generation.id] = generation
        self._sharing[generation.id] = sharing
        self._queue(generation)
        return generation.id

    def sharing(self, task: Task, owner: Hashable) -> Sharing:
        """Returns the terms on which a task's prompt shares its caches, here or in a `Scorer`."""
        if not self._shares:
            return Sharing(task.settings.prompt_cache_key, owner)
        return self._sharing_rules.for_prompt(
            task, owner, needs_forks=not self._admission.prefiller.rewinds
        )

    def cancel(self, id: int) -> None:
        """Ends a request, unless it has ended. The next step reports what it had, with the reason `STOP`."""
        if (generation := self._unfinished.get(id)) is not None:
            generation.end(FinishReason.STOP)
            self._admission.remove(id)
            self._report(generation)

    def answer_so_far(self, id: int) -> Answer:
        """Returns what an unfinished request has, without ending it."""
        return self._unfinished[id].answer()

    def step(self, *, for_throughput: bool = False) -> list[Update]:
        """Prefills a few chunks of the waiting prompts, runs one round, and returns what is new.

        If it is interrupted, nothing is lost: the next step prefills the unfinished texts again, and goes on.

        Args:
            for_throughput: fills the free slots before it decodes, and then runs rounds for up to a quarter of a
                second. That is faster when nobody is watching the text arrive.
        """
        try:
            if self._planner is not self._pipe.planner:  # The pipeline has new weights.
                self._restart()
            if self._keeper.copy_all():
                self._note_other_work()
            is_full = self._take_prompts()
            if self._running and (is_full or not for_throughput):
                self._decode(self._rounds_per_step if for_throughput else 1)
            for id in list(self._changed):
                self._updates.append(self._changed.pop(id).update())
        except BaseException:
            self._restart()
            raise
        updates = self._updates
        self._updates = []
        return updates

    def warm_up(self, tasks: Sequence[Task], new_tokens: int, *, measure: bool = False) -> int:
        """Compiles and runs once every program that these tasks can need for their first `new_tokens` tokens.

        Returns:
            With `measure`, the most bytes that one of the programs needs on a device, besides the weights.
        """
        self._fit_lanes(max(map(self._whole_capacity, tasks)))
        prefiller = self._admission.prefiller
        lengths = {len(task.tokens) for task in tasks}
        distinct = min(
            len({tuple(task.tokens) for task in tasks[: 4 * self.slots]}), prefiller.lanes
        )
        counts = {
            (length, prefiller.side_by_side([length] * count))
            for length in lengths
            for count in (1, distinct)
        }
        limit = min(new_tokens, max(each.settings.max_new_tokens for each in tasks))
        capacities = {
            self._capacity(length) for length in range(min(lengths), max(lengths) + limit + 1)
        }
        least = self._capacity(min(lengths) + min(limit, _HEADROOM))
        kinds = {
            BatchKind(phase, each)
            for phase in self._steering.phases
            for each in capacities
            if each >= least
        }
        widths = {Widths.of(each.settings, self._planner.target.vocab_size) for each in tasks}
        programs = Repertoire().plus(
            layouts={prefiller.layout([length] * count) for length, count in counts},
            batches=kinds if any(not each.is_constrained for each in widths) else (),
            constrained=kinds if any(each.is_constrained for each in widths) else (),
            capacities=capacities,
        )
        steps = self._rehearsal(tasks[0], widths, is_dry=False).steps(
            programs, Repertoire(), measure=measure
        )
        needs = []
        for number, step in enumerate(steps, 1):
            with with_progress(f"step {number} of {len(steps)}"):
                needs.append(step())
        return max(needs)

    def capacities(self, longest: int) -> list[int]:
        """Returns the few capacities that `stages` compiles for texts of up to `longest` tokens, in rising order."""
        margin = max(self._longest_path, self._admission.prefiller.chunk(1))
        return capacity_ladder(longest, margin, self._planner.target.context_length)

    def stages(self, like: Task, longest: int) -> list[Stage]:
        """Returns the stages in which a server compiles, for texts of up to `longest` tokens and settings `like` these.

        Once the first is done, the engine can answer any request without a constraint, and after the second any at all.
        It uses only the programs of finished stages, so the others may be compiled on another thread while it runs.
        """
        capacities = self.capacities(longest)
        memory.check_fits(self._decoder, self.slots, capacities[-1])
        self._fit_lanes(capacities[-1])
        self._usual_widths = {Widths.of(like.settings, self._planner.target.vocab_size)}
        phases = sorted(
            self._steering.phases,
            key=lambda phase: (phase.slots != self.slots, not phase.speculates),
        )

        def compile(programs: Repertoire) -> None:
            rehearsal = self._rehearsal(like, self._usual_widths, is_dry=True)
            for step in rehearsal.steps(programs, self._compiled or Repertoire()):
                step()
            self._compiled = programs

        repertoires = growing(self._admission.prefiller, capacities, phases)
        return [
            Stage(purpose, functools.partial(compile, programs))
            for purpose, programs in repertoires
        ]

    def _rehearsal(self, like: Task, widths: set[Widths], *, is_dry: bool) -> Rehearsal:
        task = like._replace(tokens=[0])

        def new_batch(kind: BatchKind) -> tuple[Batch, Rows]:
            shapes = Shapes.of(
                widths, kind.phase.slots, kind.capacity, processors_key(task.settings)
            )
            return self._new_batch(kind.phase, shapes, task, is_dry=is_dry), shapes.row(
                task, task.tokens
            )

        prefiller = self._admission.prefiller
        owners = (
            self._decoders[phase.speculates].drafter.state_owner for phase in self._steering.phases
        )
        drops_draft = any(isinstance(owner, NoDrafter) for owner in owners)
        return Rehearsal(
            prefiller.dry() if is_dry else prefiller, new_batch, drops_draft, self._forces
        )

    def _fit_slots(self, capacity: int) -> None:
        """Raises unless a batch of this capacity fits the memory. If the slots were not named, it takes fewer first."""
        slots = self.slots
        if self._may_shrink and not memory.fits(self._decoder, slots, capacity):
            slots = min(slots, memory.slots_for(self._planner, None, capacity))
            while slots > 1 and not memory.fits(self._decoder, slots, capacity):
                slots //= 2
        memory.check_fits(self._decoder, slots, capacity)
        if slots < self.slots:
            self.slots = slots
            self._restart()

    def _fit_lanes(self, capacity: int) -> None:
        prefiller = self._admission.prefiller
        if capacity > self._lanes_capacity and prefiller.lanes > 1 and self._compiled is None:
            self._most_lanes = prefiller.lanes = memory.lanes_for(
                self._decoder, self.slots, capacity, prefiller.lanes
            )
            self._lanes_capacity = capacity

    def _restart(self) -> None:
        """Drops all that is on the device, and queues every unfinished request with its text so far."""
        self._planner = planner = self._pipe.planner
        self._decoder = planner.decoder(self.plan, _TOKENS_PER_STEP)
        # Forced tokens may follow the deepest node.
        self._longest_path = self._decoder.drafter.depth + GUESSES + 1
        self._counter = Counter.of(self._decoder, platform_of(planner.target))
        self._steering = planner.steering(self.plan, self.slots, self.cost_estimate)
        self._decoders = {True: self._decoder, False: without_speculation(self._decoder)}
        # While a full batch is decoded plainly, a draft model is left out of the prefill, and catches up if needed.
        observer = self._decoders[self._steering.first.speculates].drafter.state_owner
        prefiller = Prefiller(planner.target, observer, min(self._most_lanes, self.slots))
        prefix_cache = self._pipe.prefix_cache if self._shares else None
        self._admission = Admission(
            prefiller, prefix_cache, max(_LEAST_CACHED_TEXTS, 2 * self.slots)
        )
        self._keeper = Keeper(self._admission, self._sharing_rules)
        self._ahead: Flight | None = None  # These rounds are launched, and a later step reads them.
        # Whether the device was given work other than rounds since the last launch.
        self._has_other_work = False
        self._running: dict[int, Generation] = {}  # These are by slot.
        self._slot_of: dict[int, int] = {}  # These are by id.
        self._free_slots: list[int] = []  # This is a heap, so the lowest is taken first.
        self._demand = Demand(planner.target.vocab_size)
        self._batch: Batch | None = None
        self._shapes: Shapes | None = None
        self._phase = self._steering.first
        for generation in list(self._unfinished.values()):
            if generation.finish_reason is None:
                self._queue(generation)
            else:
                self._report(generation)

    def _queue(self, generation: Generation) -> None:
        self._admission.add(generation.id, generation.text, self._sharing_so_far(generation))
        self._demand.add(generation)

    def _sharing_so_far(self, generation: Generation) -> Sharing:
        sharing = self._sharing[generation.id]
        if not generation.tokens or not self._shares:
            return sharing
        return self._sharing_rules.with_answer(
            sharing, generation.text, len(generation.task.tokens)
        )

    def _take_prompts(self) -> bool:
        """Prefills a bounded number of chunks, and admits what is ready. Returns false if a free slot needs more."""
        admission = self._admission
        compiled = self._compiled  # Another thread may add to it at any time.
        admission.prefiller.compiled = None if compiled is None else compiled.layouts
        chunks = admission.prefiller.chunks_per_step
        while True:
            if len(self._running) < self.slots and admission.has_prompts:
                chunks -= admission.advance(chunks)
                self._note_other_work()
            if self._running or admission.ready:
                self._fill_slots()
            if len(self._running) == self.slots or admission.ready or not admission.has_prompts:
                return True
            if chunks <= 0:
                return False

    def _fill_slots(self) -> None:
        """Gives the batch the shapes that its requests need, and admits those that are prefilled."""
        ready = self._admission.ready
        phase, shapes = self._choose()
        if (phase, shapes) != (self._phase, self._shapes):
            # A row moves with all that the device has made of it, and may have ended.
            if self._ahead is not None:
                self._collect(self._take_ahead())
                if self._running or ready:
                    self._fill_slots()
                return
            self._move_to(phase, shapes)

        while ready and self._free_slots:
            generation = self._unfinished[next(iter(ready))]
            # A request with other processors waits until the running ones have ended.
            if processors_key(generation.task.settings) != shapes.processors:
                break
            caches, capacity, cached = ready.pop(generation.id)
            if not generation.tokens:
                generation.cached_tokens = cached
            self._admit(generation, caches, capacity)
            self._steering.observe_prefill(generation.length - 1 - cached)

    def _choose(self) -> tuple[Phase, Shapes]:
        demand = self._demand
        ready = self._admission.ready
        # These may have overtaken older ones.
        for id in itertools.islice(ready, self.slots - len(self._running)):
            demand.count(self._unfinished[id])
        demand.look_ahead(len(self._running) + 2 * self.slots)
        capacity = demand.capacity
        if (
            self._shapes is not None
            and capacity <= self._shapes.capacity < _SHRINK_RATIO * capacity
        ):
            capacity = self._shapes.capacity
        widths = {*demand.widths, *self._usual_widths}
        usable = None
        if (compiled := self._compiled) is not None:
            kinds = (
                compiled.constrained
                if any(each.is_constrained for each in widths)
                else compiled.batches
            )
            capacity = min(kind.capacity for kind in kinds if kind.capacity >= capacity)
            usable = {kind.phase for kind in kinds if kind.capacity == capacity}
        cache = CacheUse(demand.mean_length, capacity)
        load = Load(len(self._unfinished), demand.tokens_ahead, demand.tokens_held, cache)
        phase = self._steering.choose(load, usable)
        return phase, Shapes.of(
            widths, phase.slots, capacity, processors_key(self._first_task().settings)
        )

    def _first_task(self) -> Task:
        oldest = (
            next(iter(self._running.values()), None)
            or self._unfinished[next(iter(self._admission.ready))]
        )
        return oldest.task

    def _move_to(self, phase: Phase, shapes: Shapes) -> None:
        """Puts the running requests in a new batch. The old one is freed first, so the two are never held at once."""
        like = self._first_task()
        self._keeper.keep_all()
        moving = self._copy_running(shapes)
        self._batch = None
        self._running = {}
        self._slot_of = {}
        self._free_slots = list(range(shapes.slots))
        self._batch = self._new_batch(phase, shapes, like)
        self._phase = phase
        self._shapes = shapes
        while moving:
            self._admit(*moving.pop(0))

    def _copy_running(self, shapes: Shapes) -> list[tuple[Generation, Caches, int]]:
        """Copies the running rows, each with only the capacity that it needs. Any that do not fit are queued again."""
        if self._batch is None or not self._running:
            return []
        capacities = [
            min(self._capacity(each.length), self._batch.capacity)
            for each in self._running.values()
        ]
        batch_bytes = self._counter.batch_bytes
        growth = batch_bytes(shapes.slots, shapes.capacity) - batch_bytes(
            len(self._batch), self._batch.capacity
        )
        count = memory.rows_that_can_move(self._counter, capacities, growth)
        moving: list[tuple[Generation, Caches, int]] = []
        for (slot, generation), capacity in zip(self._running.items(), capacities, strict=True):
            if len(moving) < count:
                moving.append((generation, self._batch.caches(slot, capacity), capacity))
            else:
                self._queue(generation)
        jax.block_until_ready([caches for _, caches, _ in moving])
        return moving

    def _decode(self, rounds: int) -> None:
        assert self._batch is not None
        is_constrained = any(generation.constraint for generation in self._running.values())
        if any(generation.task.settings.stop for generation in self._running.values()):
            # Only the host can see a stop string, and an answer's statistics end with that round.
            rounds = 1
        flight = self._launch(rounds, is_constrained) if self._ahead is None else self._take_ahead()
        # A constraint's next masks depend on the tokens of this round.
        if self.runs_ahead and not is_constrained:
            self._ahead = self._launch(rounds, is_constrained)
            flight.precede(self._ahead)
        try:
            self._collect(flight)
        finally:
            # Programs that two threads launch on a mesh could reach its devices in different orders, and deadlock.
            if placement_of(self._planner.target).mesh is not None:
                self._batch.wait_for_launches()

    def _launch(self, rounds: int, is_constrained: bool) -> Flight:
        batch = self._batch
        assert batch is not None
        is_timed = batch.has_run and not self._has_other_work  # A batch's first step may compile.
        self._has_other_work = False
        watch = Stopwatch()
        owned = np.zeros(len(batch), bool)
        owned[list(self._running)] = True
        thresholds = self._steering.thresholds
        batch.draft_from(self._planner.learned)
        if is_constrained:
            constraints = {
                slot: each.constraint for slot, each in self._running.items() if each.constraint
            }
            pending = batch.launch_constrained(owned, thresholds, constraints, forces=self._forces)
        else:
            launch = (
                batch.launch_on_thread
                if self.runs_ahead and jax.process_count() == 1
                else batch.launch
            )
            pending = launch(owned, min(rounds, self._steering.rounds_left), thresholds)
        return Flight(pending, dict(self._running), self._phase, watch, is_timed=is_timed)

    def _take_ahead(self) -> Flight:
        flight = self._ahead
        assert flight is not None
        self._ahead = None
        return flight

    def _note_other_work(self) -> None:
        """Takes note of work such as a prefill, so that steering is not told its time as that of a round."""
        self._has_other_work = True
        if self._ahead is not None:
            self._ahead.is_timed = False

    def _collect(self, flight: Flight) -> None:
        """Waits for some rounds, and gives their tokens to the requests that have not ended since the launch."""
        was_running = not flight.has_finished()
        new = flight.fetch()
        self._keeper.keep_all()
        slots = list(flight.rows)
        added = Stats(*[counts[slots] for counts in vars(new.added).values()])
        # The clocks of several hosts would disagree.
        has_clock = jax.process_count() == 1
        is_timed = has_clock and flight.is_timed and (was_running or not self.runs_ahead)
        if flight.phase == self._steering.phase:
            self._steering.observe(added, new.lengths[slots], flight.seconds if is_timed else None)
        if has_clock and (rounds := np.max(added.rounds)):
            self._rounds_per_step = int(
                np.clip(rounds * _STEP_SECONDS / flight.seconds, 1, _MOST_ROUNDS)
            )
        for slot, generation in flight.rows.items():
            if generation.finish_reason is None:
                generation.extend(new, slot)
                if generation.length + self._longest_path > generation.capacity:
                    self._reserve(generation)
                self._demand.count(generation)
                self._report(generation)

    def _report(self, generation: Generation) -> None:
        """Notes a request's update for the step to return. If the request has ended, its slot is freed."""
        self._changed[generation.id] = generation
        if generation.finish_reason is None:
            return
        del self._unfinished[generation.id]
        self._demand.remove(generation.id)
        if (slot := self._slot_of.pop(generation.id, None)) is not None:
            del self._running[slot]
            heapq.heappush(self._free_slots, slot)
        with self._admission.keeping():
            self._keep(generation, slot)
        if not self._running:
            self._ahead = None  # No request is left that those rounds are for.
        if self._ahead is None:
            self._keeper.keep_all()
        del self._sharing[generation.id]
        self._planner.drafter_warnings.after_answering(generation.stats)

    def _keep(self, generation: Generation, slot: int | None) -> None:
        """Keeps an ended request's text for a drafter that learns, and its caches for a chat's next turn."""
        sharing = self._sharing[generation.id]
        # Every request is drafted from all that was learned, and would see what that is by its speed.
        if self.plan.tree is not None and sharing.owner is None and sharing.key is None:
            self._planner.learn(generation.task.tokens, generation.tokens)
        # After either reason, the caches hold tokens that the text does not have, or numbers that are of no use.
        is_spoilt = generation.finish_reason in (FinishReason.NONFINITE, FinishReason.INVALID)
        if slot is None or not self._shares or is_spoilt:
            return
        batch = self._batch
        assert batch is not None
        observer = self._admission.prefiller.models.observer
        needs_draft = not isinstance(observer, NoDrafter)
        if needs_draft and batch.decoder.drafter.state_owner is not observer:
            return  # These caches lack a draft model's, which the prefill has.
        flight = self._ahead if self._ahead and self._ahead.rows.get(slot) is generation else None
        runs_on = flight is not None and generation.finish_reason is FinishReason.STOP
        capacity = min(
            self._capacity(generation.length + runs_on * _TOKENS_PER_STEP), batch.capacity
        )

        def copy() -> Caches:
            caches = batch.caches(slot, capacity)
            return caches if needs_draft else caches._replace(draft=None)

        self._keeper.add(generation, self._sharing_so_far(generation), slot, flight, copy)

    def _new_batch(
        self, phase: Phase, shapes: Shapes, like: Task, *, is_dry: bool = False
    ) -> Batch:
        decoder = dataclasses.replace(
            self._decoders[phase.speculates], top_logprobs=shapes.top_logprobs
        )
        return Batch.empty(decoder, shapes.row(like, like.tokens), shapes.slots, is_dry=is_dry)

    def _admit(self, generation: Generation, caches: Caches, capacity: int) -> None:
        assert self._batch is not None and self._shapes is not None
        slot = heapq.heappop(self._free_slots)
        self._running[slot] = generation
        self._slot_of[generation.id] = slot
        row = self._shapes.row(generation.task, generation.text)
        self._batch.admit(slot, row, generation.length, generation.stats, caches, capacity)
        self._note_other_work()

    def _reserve(self, generation: Generation) -> None:
        left = generation.task.settings.max_new_tokens - len(generation.tokens)
        generation.capacity = self._capacity(generation.length + min(left, _HEADROOM))

    def _whole_capacity(self, task: Task) -> int:
        return self._capacity(len(task.tokens) + task.settings.max_new_tokens)

    def _capacity(self, length: int) -> int:
        context_length = self._planner.target.context_length
        length = min(length, context_length)
        if (compiled := self._compiled) is None:
            return capacity_for(length, self._longest_path, context_length)
        needed = min(length + self._longest_path, max(compiled.capacities))
        return min(capacity for capacity in compiled.capacities if capacity >= needed)
