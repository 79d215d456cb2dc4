"""The host's driver: requests arrive and leave at any time, and each gets a slot as soon as one is free.

Which request gets which slot follows from the calls and the tokens, and never from a clock. So several hosts that
make the same calls stay in step. A single host also times its steps, to choose their length and their plan.
"""

import dataclasses
import heapq
import itertools
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, Protocol

import jax
import numpy as np

from mcsd_jax.decode.plan import COUPLED, Plan
from mcsd_jax.decode.result import FinishReason
from mcsd_jax.decode.slots import without_speculation
from mcsd_jax.draft.forced import ForcedDrafter
from mcsd_jax.draft.plain import NoDrafter
from mcsd_jax.engine import memory
from mcsd_jax.engine.admission import Admission
from mcsd_jax.engine.answer import Answer
from mcsd_jax.engine.batch import Batch
from mcsd_jax.engine.demand import Demand
from mcsd_jax.engine.generation import Generation, Update
from mcsd_jax.engine.prefiller import Prefiller
from mcsd_jax.engine.prefix_cache import PrefixCache
from mcsd_jax.engine.request import Request
from mcsd_jax.engine.resolver import Resolver, Task
from mcsd_jax.engine.shapes import LEAST_CAPACITY, Shapes, Widths, capacity_for, processors_key
from mcsd_jax.engine.sharing import Sharing, SharingRules
from mcsd_jax.models.prefill import Caches
from mcsd_jax.planning.planner import Planner
from mcsd_jax.planning.steering import Load, Phase, Tally
from mcsd_jax.system.timing import Stopwatch
from mcsd_jax.text.transcript import Spelling

_TOKENS_PER_STEP = 128  # The device's state holds this many new tokens of each row between two steps.
_HEADROOM = 128  # Caches are sized for this many tokens more than a text has, unless its limit comes sooner.
_SHRINK_RATIO = 4  # Another capacity may have to be compiled, so caches shrink only when they are this much too large.
_MOST_ROUNDS, _STEP_SECONDS = 16, 0.25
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
        tally: where an adaptive plan keeps the cost model's account of the work, if not in a new `Tally`.
    """

    def __init__(
        self,
        pipe: Models,
        *,
        slots: int | None = None,
        plan: Plan | Mapping[str, Any] | None = None,
        prefix_cache: bool = True,
        tally: Tally | None = None,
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
        self._sharing: dict[int, Sharing] = {}  # These are the terms for each unfinished request's prompt.
        self._updates: list[Update] = []
        is_single_host = jax.process_count() == 1
        self._rounds_per_step = 1 if is_single_host else _MOST_ROUNDS
        self._checked_capacity = 0
        self.tally = tally or Tally()
        self._restart()

    @property
    def busy(self) -> bool:
        """Whether `step` has anything left to do or to report."""
        return bool(self._unfinished or self._updates)

    @property
    def waiting(self) -> int:
        """How many requests have no slot yet."""
        return len(self._unfinished) - len(self._running)

    def add(self, request: Request) -> int:
        """Queues a request, and returns the id of its updates. A bad request raises here, and harms no other."""
        task = self._pipe.resolver.task(request)
        capacity = self._capacity(len(task.tokens) + task.settings.max_new_tokens)
        if capacity > self._checked_capacity:
            memory.check_fits(self._decoder, self.slots, capacity)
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
        return self._sharing_rules.for_prompt(task, owner, needs_forks=not self._admission.prefiller.rewinds)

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
            is_full = self._admission.advance(self.slots - len(self._running))
            if self._running or self._admission.ready:
                self._fill_slots()
            if self._running and (is_full or not for_throughput):
                self._decode(self._rounds_per_step if for_throughput else 1)
        except BaseException:
            self._restart()
            raise
        updates, self._updates = self._updates, []
        return updates

    def warm_up(self, tasks: Sequence[Task], new_tokens: int, *, measure: bool = False) -> int:
        """Compiles and runs once every program that these tasks can need for their first `new_tokens` tokens.

        Returns:
            With `measure`, the most bytes that one of the programs needs on a device, besides the weights.
        """
        prefiller, lengths = self._admission.prefiller, {len(task.tokens) for task in tasks}
        side_by_side = (1, 2) if len({tuple(task.tokens) for task in tasks[: 4 * self.slots]}) > 1 else (1,)
        layouts = {prefiller.layout([length] * count) for length in lengths for count in side_by_side}
        limit = min(new_tokens, max(each.settings.max_new_tokens for each in tasks))
        span = range(min(lengths) + min(limit, _HEADROOM), max(lengths) + limit + 1)
        capacities = {self._capacity(length) for length in span}
        prefilled, task = prefiller.warm_up(layouts, capacities), tasks[0]._replace(tokens=[0, 0])
        needs = [prefiller.working_bytes(layout) for layout in sorted(layouts)] if measure else [0]
        phases = sorted(self._steering.phases, key=lambda phase: (not phase.speculates, phase))
        drops_draft = isinstance(self._decoders[phases[-1].speculates].drafter.state_owner, NoDrafter)
        widths = {Widths.of(each.settings, self._planner.target.vocab_size) for each in tasks}
        for capacity, phase in itertools.product(sorted(capacities), phases):
            shapes = Shapes.of(widths, phase.slots, capacity, processors_key(task.settings))
            batch, generation = self._new_batch(phase, shapes, task), Generation(0, task, self.plan, self._spelling)
            for caches in prefilled:
                self._admit(batch, shapes, 0, generation, caches)
            batch.run(np.arange(len(batch)) == 0, 1, self._steering.thresholds)
            jax.block_until_ready([batch.caches(0, other) for other in sorted(capacities)])
            # A row that moves here from plain decoding has no state of a draft model.
            if phase.speculates:
                moved = batch.caches(0, capacity)
            for caches in [moved, moved._replace(draft=None)] if drops_draft else [moved]:
                self._admit(batch, shapes, 0, generation, caches)
            needs += [batch.working_bytes()] if measure else []
        return max(needs)

    def _restart(self) -> None:
        """Drops all that is on the device, and queues every unfinished request with its text so far."""
        self._planner = planner = self._pipe.planner
        self._decoder = planner.decoder(self.plan, _TOKENS_PER_STEP)
        self._longest_path = ForcedDrafter(self._decoder.drafter).depth + 1
        self._steering = planner.steering(self.plan, self.slots, self.tally)
        self._decoders = {True: self._decoder, False: without_speculation(self._decoder)}
        # While a full batch is decoded plainly, a draft model is left out of the prefill, and catches up if needed.
        prefiller = Prefiller(
            planner.target, self._decoders[self._steering.first.speculates].drafter.state_owner, self.slots
        )
        prefix_cache = self._pipe.prefix_cache if self._shares else None
        self._admission = Admission(prefiller, prefix_cache, max(_LEAST_CACHED_TEXTS, 2 * self.slots))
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
        return self._sharing_rules.with_answer(sharing, generation.text, len(generation.task.tokens))

    def _fill_slots(self) -> None:
        """Gives the batch the shapes that its requests need, and admits those that are prefilled."""
        ready = self._admission.ready
        demand = self._demand
        for id in itertools.islice(ready, self.slots - len(self._running)):  # These may have overtaken older ones.
            demand.count(self._unfinished[id])
        demand.look_ahead(len(self._running) + 2 * self.slots)
        capacity = demand.capacity
        if self._shapes is not None and capacity <= self._shapes.capacity < _SHRINK_RATIO * capacity:
            capacity = self._shapes.capacity
        phase = self._steering.choose(Load(len(self._unfinished), demand.tokens_ahead, demand.tokens_held))
        first = next(iter(self._running.values())) if self._running else self._unfinished[next(iter(ready))]
        shapes = Shapes.of(demand.widths, phase.slots, capacity, processors_key(first.task.settings))
        if (phase, shapes) != (self._phase, self._shapes):
            self._move_to(self._new_batch(phase, shapes, first.task), phase, shapes)
        assert self._batch is not None

        while ready and self._free_slots:
            generation = self._unfinished[next(iter(ready))]
            # A request with other processors waits until the running ones have ended.
            if processors_key(generation.task.settings) != shapes.processors:
                break
            caches, cached = ready.pop(generation.id)
            slot = heapq.heappop(self._free_slots)
            self._running[slot] = generation
            self._slot_of[generation.id] = slot
            if not generation.tokens:
                generation.cached_tokens = cached
            self._admit(self._batch, shapes, slot, generation, caches)
            self._steering.observe_prefill(generation.length - 1 - cached)

    def _move_to(self, batch: Batch, phase: Phase, shapes: Shapes) -> None:
        """Puts the running requests in the first slots of a new batch."""
        for new_slot, (slot, generation) in enumerate(self._running.items()):
            assert self._batch is not None
            self._admit(batch, shapes, new_slot, generation, self._batch.caches(slot, shapes.capacity))
        self._batch = batch
        self._phase = phase
        self._shapes = shapes
        self._running = dict(enumerate(self._running.values()))
        self._slot_of = {generation.id: slot for slot, generation in self._running.items()}
        self._free_slots = list(range(len(self._running), shapes.slots))

    def _decode(self, rounds: int) -> None:
        assert self._batch is not None
        running, slots = dict(self._running), list(self._running)
        if any(generation.task.settings.stop or generation.ticket for generation in running.values()):
            rounds = 1  # Only the host can see a stop string, or move a grammar on.
        # A batch's first step may compile, and the clocks of several hosts would disagree.
        watch = Stopwatch() if self._batch.has_run and jax.process_count() == 1 else None
        owned = np.isin(np.arange(len(self._batch)), slots)
        self._batch.draft_from(self._planner.learned)
        new = self._batch.run(owned, min(rounds, self._steering.rounds_left), self._steering.thresholds)
        seconds = None if watch is None else watch.seconds()
        before = (generation.stats for generation in running.values())
        added = jax.tree.map(lambda now, *earlier: now[slots] - np.array(earlier), new.stats, *before)
        self._steering.observe(added, np.asarray(new.lengths)[slots], seconds)
        if seconds is not None:
            self._rounds_per_step = int(np.clip(added.rounds.max() * _STEP_SECONDS / seconds, 1, _MOST_ROUNDS))
        for slot, generation in running.items():
            generation.extend(new, slot)
            if generation.length + self._longest_path > generation.capacity:
                self._reserve(generation)
            self._demand.count(generation)
            self._report(generation)

    def _report(self, generation: Generation) -> None:
        """Notes a request's update for the step to return. If the request has ended, its slot is freed."""
        self._updates.append(generation.update())
        if generation.finish_reason is None:
            return
        del self._unfinished[generation.id]
        self._demand.remove(generation.id)
        if (slot := self._slot_of.pop(generation.id, None)) is not None:
            del self._running[slot]
            heapq.heappush(self._free_slots, slot)
        with self._admission.keeping():
            self._keep(generation, slot)
        del self._sharing[generation.id]
        self._planner.drafter_warnings.after_answering(generation.stats)

    def _keep(self, generation: Generation, slot: int | None) -> None:
        """Keeps an ended request's text for a drafter that learns, and its caches for a chat's next turn."""
        sharing = self._sharing[generation.id]
        # Every request is drafted from all that was learned, and would see what that is by its speed.
        if self.plan.tree is not None and sharing.owner is None and sharing.key is None:
            self._planner.learn(generation.task.tokens, generation.tokens)
        if slot is None or not self._shares or generation.finish_reason is FinishReason.NONFINITE:
            return
        assert self._batch is not None
        observer = self._admission.prefiller.models.observer
        needs_draft = not isinstance(observer, NoDrafter)
        if needs_draft and self._batch.decoder.drafter.state_owner is not observer:
            return  # These caches lack a draft model's, which the prefill has.
        # Without waiting, a copy that fails on the device would fail the next request that uses it.
        caches = jax.block_until_ready(self._batch.caches(slot, self._capacity(generation.length)))
        caches = caches if needs_draft else caches._replace(draft=None)
        self._admission.keep(generation.text, caches, self._sharing_so_far(generation))

    def _new_batch(self, phase: Phase, shapes: Shapes, like: Task) -> Batch:
        decoder = dataclasses.replace(self._decoders[phase.speculates], top_logprobs=shapes.top_logprobs)
        if shapes.is_constrained and self.plan.draft_forced and self.plan.verifier == COUPLED:
            decoder = dataclasses.replace(decoder, drafter=ForcedDrafter(decoder.drafter), separate_leaves=None)
        return Batch.empty(decoder, shapes.row(like, like.tokens), shapes.slots)

    def _admit(self, batch: Batch, shapes: Shapes, slot: int, generation: Generation, caches: Caches) -> None:
        row = shapes.row(generation.task, generation.text, generation.ticket)
        batch.admit(slot, row, generation.length, generation.stats, caches)

    def _reserve(self, generation: Generation) -> None:
        left = generation.task.settings.max_new_tokens - len(generation.tokens)
        generation.capacity = self._capacity(generation.length + min(left, _HEADROOM))

    def _capacity(self, length: int) -> int:
        context_length = self._planner.target.context_length
        return capacity_for(min(length, context_length), self._longest_path, context_length)
