"""The one thread that owns the engine, and the calls by which the event loop gives it work."""

import asyncio
import collections
import contextlib
import dataclasses
import functools
import itertools
import queue
import threading
from collections.abc import AsyncGenerator, Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from mcsd_jax.engine import memory
from mcsd_jax.engine.answer import Answer
from mcsd_jax.engine.engine import Engine, Models
from mcsd_jax.engine.generation import Update
from mcsd_jax.engine.scoring import Score, Scorer
from mcsd_jax.engine.shapes import capacity_ladder
from mcsd_jax.engine.task import Task
from mcsd_jax.models.prefill import prefill_chunk
from mcsd_jax.models.protocol import platform_of
from mcsd_jax.serve.bodies import MAX_TOP_LOGPROBS
from mcsd_jax.serve.compiler import Compiler
from mcsd_jax.serve.errors import ApiError, as_api_error, log_fault
from mcsd_jax.serve.metrics import Metrics
from mcsd_jax.system.notes import say
from mcsd_jax.system.timing import Stopwatch
from mcsd_jax.text.request import Request

_IDLE_SECONDS = 0.1  # An idle worker looks this often whether it should end.
# Compiling takes cores from the answers. So unless a request needs it, background compiling waits until the server has
# been idle for `_QUIET_SECONDS`, or up for `_PATIENCE_SECONDS`.
_QUIET_SECONDS = 1.0
_PATIENCE_SECONDS = 30.0
_STAGES_FOR_CONSTRAINTS = 2
_STAGES_FOR_SCORING = 3


class Token(NamedTuple):
    """A token with its log-probabilities. The first token of a prompt has none."""

    id: int
    logprob: float | None = None
    top: Mapping[int, float] | None = None


class Progress(NamedTuple):
    """An engine's `Update` for one answer, with the new tokens and their log-probabilities.

    Unless the request needs tokens as they come, all of them arrive with the last update.
    """

    update: Update
    tokens: list[Token]


@dataclasses.dataclass(eq=False)
class _Submission:
    """The tasks of one request.

    Attributes:
        held: the indices of the tasks that have not been started, in the order in which they will be.
        is_scoring: whether the tasks go to the scorer, and not to the engine.
        streams: whether it gets every update, or only the last of each answer.
        watches_tokens: whether each update comes with its tokens.
        when_answered: is called on the event loop as each answer ends, even if the client is not reading.
        owner: identifies the request in the prefix cache. It is a separate object, so that a cached text does not keep
            the submission alive.
        started: the ids of its tasks in the engine or the scorer.
        sent: how many tokens it has been sent, by the task's index.
        events: where its results arrive, each with its task's index. A failure arrives as an `ApiError`.
    """

    tasks: Sequence[Task]
    held: collections.deque[int]
    is_scoring: bool = False
    streams: bool = False
    watches_tokens: bool = False
    when_answered: Callable[[], None] = lambda: None
    owner: object = dataclasses.field(default_factory=object)
    started: set[int] = dataclasses.field(default_factory=set)
    sent: collections.Counter[int] = dataclasses.field(default_factory=collections.Counter)
    events: asyncio.Queue[Any] = dataclasses.field(default_factory=asyncio.Queue)
    loop: asyncio.AbstractEventLoop = dataclasses.field(default_factory=asyncio.get_running_loop)
    since_queued: Stopwatch | None = dataclasses.field(default_factory=Stopwatch)

    @property
    def stages_needed(self) -> int:
        """How many stages of the server's background compilation these tasks must wait for.

        The server compiles its programs in order: for ordinary answers, for constrained ones, and for scoring.
        """
        if self.is_scoring:
            return _STAGES_FOR_SCORING
        return _STAGES_FOR_CONSTRAINTS if any(task.grammar for task in self.tasks) else 0

    def send(self, event: object) -> None:
        self.call_on_loop(self.events.put_nowait, event)

    def call_on_loop(self, function: Callable[..., None], *arguments: object) -> None:
        with contextlib.suppress(RuntimeError):  # The loop has closed, after the last client left.
            self.loop.call_soon_threadsafe(function, *arguments)


class Worker:
    """Runs an `Engine` (for generation) and a `Scorer` (for prompts' log-probabilities) in turns, on one thread.

    That thread is the one that calls `run`.

    The event loop may call only `answers` and `scores`.

    Attributes:
        ready: is set once the first programs are compiled.
        compiler: compiles the rest in the background. No request starts until those that it needs are there.
    """

    def __init__(
        self,
        pipe: Models,
        context: int,
        slots: int | None,
        settings: dict[str, Any],
        *,
        trust_clients: bool,
    ) -> None:
        target = pipe.planner.target
        capacity = capacity_ladder(
            context, prefill_chunk(target, platform_of(target)), target.context_length
        )[-1]
        count = memory.slots_for(pipe.planner, slots, capacity)
        count, _ = memory.slots_and_plan(
            pipe.planner,
            count,
            capacity,
            lambda each: Engine(pipe, slots=each, **settings).plan,
            may_shrink=not slots,
        )
        self._engine = Engine(pipe, slots=count, **settings)
        top = min(MAX_TOP_LOGPROBS, target.vocab_size)
        shared_bytes = memory.prefix_bytes(target) if settings.get("prefix_cache", True) else 0
        self._scorer = Scorer(target, self._engine.slots, shared_bytes, top)
        self.slots = self._engine.slots
        self.metrics = Metrics()
        self.ready = threading.Event()
        usual = pipe.resolver.task(Request([0], temperature=0, max_new_tokens=context))
        first, constraints, *faster = self._engine.stages(usual, context)
        scoring, *faster_scoring = self._scorer.stages(self._engine.capacities(context))
        self.compiler = Compiler([first, constraints, scoring, *faster, *faster_scoring])
        self._waiting_for_programs: list[_Submission] = []
        self._trusts_clients = trust_clients
        self._score_ids = itertools.count()
        self._held_tasks = 0
        self._inbox: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._answering: dict[int, tuple[_Submission, int]] = {}
        self._scoring: dict[int, tuple[_Submission, int]] = {}

    async def answers(
        self,
        tasks: Sequence[Task],
        *,
        streams: bool,
        watches_tokens: bool,
        when_answered: Callable[[], None],
    ) -> AsyncGenerator[tuple[int, Progress]]:
        """Yields each task's progress with its index. Closing the generator frees the tasks' slots."""
        held = collections.deque(range(len(tasks)))
        submission = _Submission(
            tasks, held, streams=streams, watches_tokens=watches_tokens, when_answered=when_answered
        )
        left = len(tasks)
        with self._submitted(submission):
            while left:
                index, progress = await _next_event(submission)
                if progress.update.answer is not None:
                    left -= 1
                yield index, progress

    async def scores(self, tasks: Sequence[Task]) -> list[list[Token]]:
        """Returns the tokens of each task's prompt, with their log-probabilities."""
        # In sorted order, texts that begin alike follow each other, and share their prefill.
        held = collections.deque(sorted(range(len(tasks)), key=lambda index: tasks[index].tokens))
        submission = _Submission(tasks, held, is_scoring=True)
        with self._submitted(submission):
            scores = dict([await _next_event(submission) for _ in tasks])
        return [scores[index] for index in range(len(tasks))]

    def warm_up(self) -> None:
        """Compiles the programs that can answer any request without a constraint, though not the fastest for each."""
        self.compiler.compile_next()
        self.ready.set()

    def run(self, goes_on: Callable[[], bool]) -> None:
        since_start = Stopwatch()
        since_work = Stopwatch()
        while goes_on():
            if self._engine.busy:
                since_work = Stopwatch()
            if since_work.seconds() > _QUIET_SECONDS or since_start.seconds() > _PATIENCE_SECONDS:
                self.compiler.start()
            with contextlib.suppress(queue.Empty):
                is_idle = not self._engine.busy and not self._scoring
                command = self._inbox.get(block=is_idle, timeout=_IDLE_SECONDS)
                command()
            for _ in range(self._inbox.qsize()):
                self._inbox.get()()
            self._start_what_is_compiled()
            self._set_gauges()
            for step, owners in (self._decode, self._answering), (self._score, self._scoring):
                try:
                    step()
                # The requests that were in this step fail, and the server goes on.
                except Exception as error:
                    failure = as_api_error(error)
                    for submission in {submission for submission, _ in owners.values()}:
                        self._fail(submission, failure)

    @contextlib.contextmanager
    def _submitted(self, submission: _Submission) -> Iterator[None]:
        """Hands a request's tasks to the worker's thread, and cancels the unfinished ones when the block ends."""
        self._inbox.put(functools.partial(self._accept, submission))
        try:
            yield
        finally:
            self._inbox.put(functools.partial(self._withdraw, submission))

    @contextlib.contextmanager
    def _failing_alone(self, submission: _Submission) -> Iterator[None]:
        """A context in which an error is sent to this one request's client, so that the other requests go on."""
        try:
            yield
        except Exception as error:
            self._fail(submission, as_api_error(error))

    def _accept(self, submission: _Submission) -> None:
        self._held_tasks += len(submission.held)
        self._waiting_for_programs.append(submission)
        if self.compiler.done < submission.stages_needed and not self.compiler.has_failed:
            self.compiler.start()
            say(
                f"a request waits for step {submission.stages_needed} of compiling, "
                f"which is at {self.compiler.progress}"
            )

    def _start_what_is_compiled(self) -> None:
        submissions = self._waiting_for_programs
        self._waiting_for_programs = []
        for submission in submissions:
            if self.compiler.done >= submission.stages_needed:
                with self._failing_alone(submission):
                    self._start_tasks(submission)
            elif self.compiler.has_failed:
                self._fail(
                    submission,
                    ApiError(
                        500, "the server could not compile what this request needs; see its log"
                    ),
                )
            elif submission.held:  # Otherwise it was withdrawn.
                self._waiting_for_programs.append(submission)

    def _start_tasks(self, submission: _Submission) -> None:
        """Starts a request's tasks, until as many are under way as the engine has slots.

        The rest are held back, so that a later request does not queue behind all of them.
        """
        # At least two are started, since a recurrent model can cache a shared prefix only if it sees both prompts.
        while submission.held and len(submission.started) < max(self.slots, 2):
            index = submission.held.popleft()
            self._held_tasks -= 1
            task = submission.tasks[index]
            owner = None if self._trusts_clients else submission.owner
            if submission.is_scoring:
                id = next(self._score_ids)
                self._scorer.add(
                    id,
                    task.tokens,
                    1,
                    task.top_logprobs,
                    self._engine.sharing(task, owner),
                )
                self._scoring[id] = submission, index
            else:
                id = self._engine.add_task(task, owner=owner)
                self._answering[id] = submission, index
            submission.started.add(id)

    def _withdraw(self, submission: _Submission) -> None:
        self._held_tasks -= len(submission.held)
        submission.held.clear()
        owners = self._scoring if submission.is_scoring else self._answering
        cancel = self._scorer.cancel if submission.is_scoring else self._engine.cancel
        while submission.started:
            id = submission.started.pop()
            del owners[id]
            try:
                cancel(id)
            # No client waits for this task, so the fault is only logged.
            except Exception as error:
                log_fault(error)

    def _fail(self, submission: _Submission, error: ApiError) -> None:
        # Each request gets an exception object of its own, since raising one adds a traceback to it.
        submission.send(ApiError(error.status, error.message, error.code))
        self._withdraw(submission)

    def _decode(self) -> None:
        if not self._engine.busy:
            return
        is_watched = any(submission.streams for submission, _ in self._answering.values())
        for update in self._engine.step(for_throughput=not is_watched):
            if update.id in self._answering:  # Otherwise it was withdrawn.
                submission, index = self._answering[update.id]
                with self._failing_alone(submission):
                    self._pass_on(update, submission, index)

    def _pass_on(self, update: Update, submission: _Submission, index: int) -> None:
        if submission.since_queued is not None:
            self.metrics.first_token.observe(submission.since_queued.seconds())
            submission.since_queued = None
        if update.answer is not None:
            del self._answering[update.id]
            submission.started.remove(update.id)
            submission.call_on_loop(submission.when_answered)
            self.metrics.count(update.answer, len(submission.tasks[index].tokens))
            self._start_tasks(submission)
        elif not submission.streams:
            return
        answer = update.answer or (
            self._engine.answer_so_far(update.id) if submission.watches_tokens else None
        )
        tokens = [] if answer is None else _tokens(answer, submission.sent[index])
        submission.sent[index] += len(tokens)
        submission.send((index, Progress(update, tokens)))

    def _score(self) -> None:
        if not self._scoring:
            return
        for id, score in self._scorer.step():
            if id in self._scoring:  # Otherwise its submission has just failed.
                submission, index = self._scoring.pop(id)
                submission.started.remove(id)
                with self._failing_alone(submission):
                    submission.send(
                        (index, [Token(submission.tasks[index].tokens[0]), *_tokens(score, 0)])
                    )
                    self._start_tasks(submission)

    def _set_gauges(self) -> None:
        self.metrics.waiting.set(self._engine.waiting + len(self._scoring) + self._held_tasks)
        self.metrics.running.set(len(self._answering) - self._engine.waiting)


def _tokens(source: Answer | Score, start: int) -> list[Token]:
    tops = source.top_logprobs[start:] if source.top_logprobs else itertools.repeat(None)
    return list(map(Token, source.tokens[start:], source.logprobs[start:], tops))


async def _next_event(submission: _Submission) -> Any:
    event = await submission.events.get()
    if isinstance(event, ApiError):
        raise event
    return event
