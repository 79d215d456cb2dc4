"""The engine: continuous batching, driven from the host. Each request gets a slot as soon as one is free.

Which request gets which slot follows from the calls and the tokens, and never from a clock. So several hosts that
make the same calls stay in step. A single host also times its steps, to choose their length and their plan.
"""

import functools
import itertools
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, Protocol

import jax

from mcsd_jax.decode.plan import Plan
from mcsd_jax.decode.result import FinishReason
from mcsd_jax.decode.slots import without_speculation
from mcsd_jax.draft.chain import GUESSES
from mcsd_jax.draft.plain import NoDrafter
from mcsd_jax.engine import memory
from mcsd_jax.engine.admission import Admission
from mcsd_jax.engine.answer import Answer
from mcsd_jax.engine.batch import Batch
from mcsd_jax.engine.demand import Demand
from mcsd_jax.engine.ended_rows import EndedRows
from mcsd_jax.engine.footprint import Counter
from mcsd_jax.engine.generation import Generation, Update
from mcsd_jax.engine.precompile import (
    Precompiler,
    ProgramSet,
    Stage,
    in_compile_order,
    programs_for_tasks,
)
from mcsd_jax.engine.prefiller import Prefiller
from mcsd_jax.engine.prefix_cache import PrefixCache
from mcsd_jax.engine.resolver import Resolver
from mcsd_jax.engine.rounds import LaunchedRounds, RoundRunner
from mcsd_jax.engine.shapes import (
    HEADROOM,
    MIN_CAPACITY,
    Shapes,
    Widths,
    capacity_for,
    capacity_ladder,
    processors_key,
)
from mcsd_jax.engine.sharing import Sharing, SharingRules
from mcsd_jax.engine.slot_table import SlotTable
from mcsd_jax.engine.task import Task
from mcsd_jax.kernels.compile_progress import with_progress
from mcsd_jax.models.prefill import Caches
from mcsd_jax.models.protocol import placement_of, platform_of
from mcsd_jax.planning.costs import CacheUse
from mcsd_jax.planning.planner import Planner
from mcsd_jax.planning.steering import CostEstimate, Load, Phase
from mcsd_jax.text.request import Request
from mcsd_jax.text.transcript import Spelling

# The device buffers this many new tokens for each row, which bounds what one engine step can add to an answer.
_TOKENS_PER_STEP = 128
# A new capacity may have to be compiled, so the caches shrink only when they are this many times too large.
_SHRINK_RATIO = 4
_MIN_CACHED_TEXTS = 16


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
        cost_estimate: where an adaptive plan sums its predicted times, to estimate the speed-up. The default is a new
            one.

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
        self.slots = memory.slots_for(pipe.planner, slots, MIN_CAPACITY)
        self.plan = pipe.planner.resolve(plan, self.slots, settings, seeded=True)
        if prefix_cache and pipe.prefix_cache.most_bytes is None:
            pipe.prefix_cache.most_bytes = memory.prefix_bytes(pipe.planner.target)
        self._spelling = Spelling(pipe.planner.tokenizer)
        self._sharing_rules = SharingRules(pipe.resolver, self._spelling)
        self._ids = itertools.count()
        self._unfinished: dict[int, Generation] = {}
        # This says, for each unfinished request, which other requests may reuse its prompt's KV cache.
        self._sharing: dict[int, Sharing] = {}
        # These requests have new tokens, or have ended. They are collected because a step may read results from the
        # device twice, yet gives each request only one update.
        self._changed: dict[int, Generation] = {}
        self._updates: list[Update] = []
        self._rounds = RoundRunner()
        self.runs_ahead = not platform_of(pipe.planner.target).cheap_loops
        self._may_shrink = slots is None
        self._forces = self.plan.draft_forced and self.plan.is_drafter_invariant
        self._checked_capacity = 0  # The slots are known to fit the memory up to this capacity.
        # The memory check for prefill has passed for KV caches of up to this capacity, so only a larger one repeats it.
        self._prefill_checked_capacity = 0
        self._max_prefill_rows = self.slots
        self._compiled: ProgramSet | None = None  # If this is set, no other program is used.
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
        """Like `add`, for a request that is already checked and tokenised, and known to fit the memory.

        Args:
            owner: whose request it is, if the requests come from people who must not learn each other's texts.
                Different owners share a cached prefix only up to a point such as the end of a message or a sentence
                (see `engine/sharing.py`), and no drafter learns from their answers.
        """
        sharing = self.sharing(task, owner)
        if self._ended_rows.could_serve(task.tokens, sharing):
            self._ended_rows.keep_all()
        self._fit_prefill_rows(self._whole_capacity(task))
        generation = Generation(next(self._ids), task, self.plan, self._spelling)
        self._reserve(generation)
        self._unfinished[generation.id] = generation
        self._sharing[generation.id] = sharing
        self._queue(generation)
        return generation.id

    def sharing(self, task: Task, owner: Hashable) -> Sharing:
        """Returns which other texts may reuse the KV cache of this task's prompt, here or in a `Scorer`."""
        if not self._shares:
            return Sharing(task.request.prompt_cache_key, owner)
        return self._sharing_rules.for_prompt(
            task, owner, needs_forks=not self._admission.prefiller.rewinds
        )

    def cancel(self, id: int) -> None:
        """Ends a request, unless it has ended. The next step reports its answer so far, with the reason `STOP`."""
        generation = self._unfinished.get(id)
        if generation is not None:
            generation.end(FinishReason.STOP)
            self._admission.remove(id)
            self._report(generation)

    def answer_so_far(self, id: int) -> Answer:
        """Returns an unfinished request's answer so far, without ending the request."""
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
            if self._ended_rows.copy_all():
                self._rounds.note_other_work()
            is_full = self._take_prompts()
            if self._running and (is_full or not for_throughput):
                self._decode(self._rounds.rounds_per_step if for_throughput else 1)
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
        self._fit_prefill_rows(max(map(self._whole_capacity, tasks)))
        programs = programs_for_tasks(
            tasks,
            new_tokens,
            self._admission.prefiller,
            self._steering.phases,
            self.slots,
            self._capacity,
        )
        widths = {Widths.of(task, self._planner.target.vocab_size) for task in tasks}
        precompiler = self._precompiler(tasks[0], widths, is_dry=False)
        steps = precompiler.steps(programs, ProgramSet(), measure=measure)
        needs = []
        for number, step in enumerate(steps, 1):
            with with_progress(f"step {number} of {len(steps)}"):
                needs.append(step())
        return max(needs)

    def capacities(self, longest: int) -> list[int]:
        """Returns the few KV cache capacities that a server compiles for texts of up to `longest` tokens, ascending."""
        margin = max(self._longest_path, self._admission.prefiller.chunk(1))
        return capacity_ladder(longest, margin, self._planner.target.context_length)

    def stages(self, like: Task, longest: int) -> list[Stage]:
        """Returns the steps in which a server compiles its programs, for texts of up to `longest` tokens.

        `like` is a task with typical settings.

        After the first stage the engine can answer any request without a constraint, and after the second any request.
        The engine uses only the programs of finished stages, so another thread may compile the rest while it runs.
        """
        capacities = self.capacities(longest)
        memory.check_fits(self._decoder, self.slots, capacities[-1])
        self._fit_prefill_rows(capacities[-1])
        self._usual_widths = {Widths.of(like, self._planner.target.vocab_size)}
        phases = sorted(
            self._steering.phases,
            key=lambda phase: (phase.slots != self.slots, not phase.speculates),
        )

        def compile(programs: ProgramSet) -> None:
            precompiler = self._precompiler(like, self._usual_widths, is_dry=True)
            for step in precompiler.steps(programs, self._compiled or ProgramSet()):
                step()
            self._compiled = programs

        program_sets = in_compile_order(self._admission.prefiller, capacities, phases)
        return [
            Stage(purpose, functools.partial(compile, programs))
            for purpose, programs in program_sets
        ]

    def _precompiler(self, like: Task, widths: set[Widths], *, is_dry: bool) -> Precompiler:
        prefiller = self._admission.prefiller
        decoders = {phase: self._decoders[phase.speculates] for phase in self._steering.phases}
        return Precompiler(
            prefiller=prefiller.dry() if is_dry else prefiller,
            decoders=decoders,
            task=like._replace(tokens=[0]),
            widths=widths,
            forces=self._forces,
            is_dry=is_dry,
        )

    def _fit_slots(self, capacity: int) -> None:
        """Raises unless a batch of this capacity fits in memory.

        If the user did not choose the number of slots, the engine first tries fewer.
        """
        slots = self.slots
        if self._may_shrink and not memory.fits(self._decoder, slots, capacity):
            slots = min(slots, memory.slots_for(self._planner, None, capacity))
            while slots > 1 and not memory.fits(self._decoder, slots, capacity):
                slots //= 2
        memory.check_fits(self._decoder, slots, capacity)
        if slots < self.slots:
            self.slots = slots
            self._restart()

    def _fit_prefill_rows(self, capacity: int) -> None:
        """Lowers how many prompts are prefilled together, until they fit in memory beside a batch of this capacity."""
        prefiller = self._admission.prefiller
        if (
            capacity > self._prefill_checked_capacity
            and prefiller.prefill_rows > 1
            and self._compiled is None
        ):
            prefiller.prefill_rows = memory.prefill_rows_for(
                self._decoder, self.slots, capacity, prefiller.prefill_rows
            )
            self._max_prefill_rows = prefiller.prefill_rows
            self._prefill_checked_capacity = capacity

    def _restart(self) -> None:
        """Drops all that is on the device, and queues every unfinished request with its text so far."""
        planner = self._pipe.planner
        self._planner = planner
        self._decoder = planner.decoder(self.plan, _TOKENS_PER_STEP)
        # This is the most tokens that one round can add: the deepest node may be followed by tokens that a grammar
        # forces.
        self._longest_path = self._decoder.drafter.depth + GUESSES + 1
        self._counter = Counter.of(self._decoder, platform_of(planner.target))
        self._steering = planner.steering(self.plan, self.slots, self.cost_estimate)
        self._decoders = {True: self._decoder, False: without_speculation(self._decoder)}
        # If the plan decodes a full batch without speculation, prompts are not prefilled into the draft model. That
        # model prefills a row's text later, if the row starts to speculate.
        observer = self._decoders[self._steering.first.speculates].drafter.state_owner
        prefiller = Prefiller(planner.target, observer, min(self._max_prefill_rows, self.slots))
        prefix_cache = self._pipe.prefix_cache if self._shares else None
        self._admission = Admission(prefiller, prefix_cache, max(_MIN_CACHED_TEXTS, 2 * self.slots))
        self._ended_rows = EndedRows(self._admission, self._sharing_rules)
        self._rounds.reset()
        self._slot_table = SlotTable(0)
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
        """Prefills a few chunks of the waiting prompts, and admits those that are finished.

        Returns false if a slot is still free and a prompt for it needs more prefill.
        """
        admission = self._admission
        # A server's compiling thread may replace `_compiled` at any time, so it is read only once.
        compiled = self._compiled
        admission.prefiller.compiled = None if compiled is None else compiled.layouts
        chunks = admission.prefiller.chunks_per_step
        while True:
            if len(self._running) < self.slots and admission.has_prompts:
                chunks -= admission.advance(chunks)
                self._rounds.note_other_work()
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
            # Rounds that are still in flight must be read before the batch is rebuilt, since the rows take those tokens
            # with them, and some rows may have ended.
            if self._rounds.ahead is not None:
                self._collect(self._rounds.take_ahead())
                if self._running or ready:
                    self._fill_slots()
                return
            self._move_to(phase, shapes)

        while ready and self._slot_table.has_free_slot:
            generation = self._unfinished[next(iter(ready))]
            # Logits processors are compiled into the batch, so a request with other ones waits for the running ones to
            # end.
            if processors_key(generation.task) != shapes.processors:
                break
            caches, capacity, cached = ready.pop(generation.id)
            if not generation.tokens:
                generation.cached_tokens = cached
            self._admit(generation, caches, capacity)
            self._steering.observe_prefill(generation.length - 1 - cached)

    def _choose(self) -> tuple[Phase, Shapes]:
        """Returns the `Phase` (batch size, and whether to speculate) and the array shapes that the requests need."""
        demand = self._demand
        ready = self._admission.ready
        # `look_ahead` counts only the oldest requests. A prefilled one may be newer, yet is about to get a slot, so it
        # is counted here.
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
        compiled = self._compiled
        if compiled is not None:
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
        return phase, Shapes.of(widths, phase.slots, capacity, processors_key(self._first_task()))

    def _first_task(self) -> Task:
        """Returns the task of the oldest running request, or if none runs, of the next one to be admitted."""
        if self._running:
            return next(iter(self._running.values())).task
        return self._unfinished[next(iter(self._admission.ready))].task

    @property
    def _running(self) -> dict[int, Generation]:
        """The running requests, by slot."""
        return self._slot_table.running

    def _move_to(self, phase: Phase, shapes: Shapes) -> None:
        """Puts the running requests in a new batch. The old one is freed first, so the two are never held at once."""
        like = self._first_task()
        self._ended_rows.keep_all()
        moving = self._copy_running(shapes)
        self._batch = None
        self._slot_table = SlotTable(shapes.slots)
        self._batch = Batch.for_shapes(self._decoders[phase.speculates], shapes, like)
        self._phase = phase
        self._shapes = shapes
        while moving:
            self._admit(*moving.pop(0))

    def _copy_running(self, shapes: Shapes) -> list[tuple[Generation, Caches, int]]:
        """Copies the running rows' KV caches out of the batch, each at only the capacity that it needs.

        A row whose copy does not fit in memory is queued to be prefilled again.
        """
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
        """Runs up to that many rounds, and reads their tokens. If `runs_ahead`, it launches the next ones first."""
        assert self._batch is not None
        is_constrained = any(generation.constraint for generation in self._running.values())
        if any(generation.task.stop for generation in self._running.values()):
            # Only the host can see a stop string, so it checks after every round. Otherwise rounds after the stop would
            # count in the answer's statistics.
            rounds = 1
        is_launched = self._rounds.ahead is not None
        launched = self._rounds.take_ahead() if is_launched else self._launch(rounds)
        # A grammar's next token masks depend on this round's tokens, so with one the next round cannot be launched
        # early.
        if self.runs_ahead and not is_constrained:
            self._rounds.ahead = self._launch(rounds)
            launched.precede(self._rounds.ahead)
        try:
            self._collect(launched)
        finally:
            # Programs that two threads launch on a mesh could reach its devices in different orders, and deadlock.
            if placement_of(self._planner.target).mesh is not None:
                self._batch.wait_for_launches()

    def _launch(self, rounds: int) -> LaunchedRounds:
        assert self._batch is not None
        return self._rounds.launch(
            self._batch,
            self._running,
            self._phase,
            self._steering,
            rounds,
            learned=self._planner.learned,
            runs_ahead=self.runs_ahead,
            forces=self._forces,
        )

    def _collect(self, launched: LaunchedRounds) -> None:
        """Waits for launched rounds, and gives their tokens to the requests that have not ended since the launch."""
        new = self._rounds.fetch(launched, self._steering, runs_ahead=self.runs_ahead)
        self._ended_rows.keep_all()
        for slot, generation in launched.rows.items():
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
        slot = self._slot_table.release(generation.id)
        with self._admission.keeping():
            self._keep(generation, slot)
        if not self._running:
            self._rounds.ahead = None  # No request is left that those rounds are for.
        if self._rounds.ahead is None:
            self._ended_rows.keep_all()
        del self._sharing[generation.id]
        self._planner.drafter_warnings.after_answering(generation.stats)

    def _keep(self, generation: Generation, slot: int | None) -> None:
        """Gives a finished request's text to a suffix drafter that learns, and its KV caches to the prefix cache."""
        sharing = self._sharing[generation.id]
        # Every request drafts from the learned texts, so a client could infer those texts from its own speed. Texts
        # with an owner or a `prompt_cache_key` are private, and are not learned.
        if self.plan.tree is not None and sharing.owner is None and sharing.key is None:
            self._planner.learn(generation.task.tokens, generation.tokens)
        # After NONFINITE the caches hold NaNs, and after INVALID they hold tokens that the answer does not have.
        is_spoilt = generation.finish_reason in (FinishReason.NONFINITE, FinishReason.INVALID)
        if slot is None or not self._shares or is_spoilt:
            return
        batch = self._batch
        assert batch is not None
        observer = self._admission.prefiller.models.observer
        needs_draft = not isinstance(observer, NoDrafter)
        if needs_draft and batch.decoder.drafter.state_owner is not observer:
            # This batch ran without the draft model. A cached prefix needs that model's KV cache too, so this text is
            # not kept.
            return
        ahead = self._rounds.ahead
        if ahead is not None and ahead.rows.get(slot) is not generation:
            ahead = None
        length = generation.length
        # The device does not know of a stop string or a cancellation, so rounds already in flight add tokens to this
        # row. The copy of its KV cache needs room for them.
        if ahead is not None and generation.finish_reason is FinishReason.STOP:
            length += _TOKENS_PER_STEP
        capacity = min(self._capacity(length), batch.capacity)

        def copy() -> Caches:
            caches = batch.caches(slot, capacity)
            return caches if needs_draft else caches._replace(draft=None)

        self._ended_rows.add(generation, self._sharing_so_far(generation), slot, ahead, copy)

    def _admit(self, generation: Generation, caches: Caches, capacity: int) -> None:
        assert self._batch is not None and self._shapes is not None
        slot = self._slot_table.take(generation)
        row = self._shapes.row(generation.task, generation.text)
        self._batch.admit(slot, row, generation.length, generation.stats, caches, capacity)
        self._rounds.note_other_work()

    def _reserve(self, generation: Generation) -> None:
        """Sets the capacity that a request's caches need for its next `HEADROOM` tokens."""
        left = generation.task.max_new_tokens - len(generation.tokens)
        generation.capacity = self._capacity(generation.length + min(left, HEADROOM))

    def _whole_capacity(self, task: Task) -> int:
        """Returns the capacity that a task needs if its answer reaches `max_new_tokens`."""
        return self._capacity(len(task.tokens) + task.max_new_tokens)

    def _capacity(self, length: int) -> int:
        """Returns the KV cache capacity for a text of this length. A server chooses among its compiled capacities."""
        context_length = self._planner.target.context_length
        length = min(length, context_length)
        compiled = self._compiled
        if compiled is None:
            return capacity_for(length, self._longest_path, context_length)
        needed = min(length + self._longest_path, max(compiled.capacities))
        return min(capacity for capacity in compiled.capacities if capacity >= needed)
