"""Launching a step's rounds on the device, and reading what they added."""

from collections.abc import Mapping

import jax
import numpy as np

from mcsd_jax.decode.result import Stats
from mcsd_jax.draft.suffix import SuffixDrafter
from mcsd_jax.engine.batch import Batch
from mcsd_jax.engine.generation import Generation
from mcsd_jax.engine.new_tokens import NewTokens, Pending
from mcsd_jax.planning.steering import Phase, Steering
from mcsd_jax.system.timing import Stopwatch

_MAX_ROUNDS_PER_STEP = 16
_STEP_SECONDS = 0.25


class LaunchedRounds:
    """Rounds that the device has been given, and may still be running. `rows` holds their requests, by slot.

    Args:
        watch: a clock that was started at the launch.
        is_timed: whether the clock measures these rounds alone, with no prefill or compilation in between.

    Attributes:
        seconds: the time until `fetch` returned. It is the rounds' own time if `is_timed`, and otherwise too long.
    """

    def __init__(
        self,
        pending: Pending,
        rows: dict[int, Generation],
        phase: Phase,
        watch: Stopwatch,
        *,
        is_timed: bool,
    ) -> None:
        self.rows = rows
        self.phase = phase
        self.is_timed = is_timed
        self.seconds = 0.0
        self._pending = pending
        self._watch = watch
        self._follower: LaunchedRounds | None = None
        self._new: NewTokens | None = None

    def precede(self, follower: "LaunchedRounds") -> None:
        """Records that `follower` is queued on the device behind these rounds, so its clock starts when these end."""
        self._follower = follower
        # If these rounds have ended already, nobody saw when, so the follower's start time is unknown.
        if self.has_finished():
            follower.is_timed = False

    def has_finished(self) -> bool:
        return self._pending.has_finished()

    def fetch(self) -> NewTokens:
        """Waits for the rounds, and returns what they added."""
        if self._new is None:
            wants_top_logprobs = any(row.task.top_logprobs for row in self.rows.values())
            self._new = self._pending.fetch(with_top_logprobs=wants_top_logprobs)
            self.seconds = self._watch.seconds()
            if self._follower is not None:
                self._follower._watch = Stopwatch()
        return self._new


class RoundRunner:
    """Launches an engine's rounds, and times them.

    The times tell `Steering` which program is fastest, and set how many rounds a step runs.

    Attributes:
        ahead: the rounds that an earlier step launched, and that the next step reads.
        rounds_per_step: how many rounds take about a quarter of a second.
    """

    def __init__(self) -> None:
        # Only a single host acts on timings: several hosts' clocks would disagree, and all must make the same choices.
        self._is_single_host = jax.process_count() == 1
        self.rounds_per_step = 1 if self._is_single_host else _MAX_ROUNDS_PER_STEP
        self.reset()

    def reset(self) -> None:
        """Forgets any rounds that were launched and not yet read."""
        self.ahead: LaunchedRounds | None = None
        self._has_other_work = False

    def launch(
        self,
        batch: Batch,
        running: Mapping[int, Generation],
        phase: Phase,
        steering: Steering,
        rounds: int,
        *,
        learned: SuffixDrafter | None,
        runs_ahead: bool,
        forces: bool,
    ) -> LaunchedRounds:
        """Starts up to that many rounds for the `running` requests, which are keyed by slot.

        If any of them has a constraint, only one round is started.
        """
        is_timed = batch.has_run and not self._has_other_work  # A batch's first step may compile.
        self._has_other_work = False
        watch = Stopwatch()
        owned = np.zeros(len(batch), bool)
        owned[list(running)] = True
        batch.draft_from(learned)
        constraints = {slot: each.constraint for slot, each in running.items() if each.constraint}
        if constraints:
            pending = batch.launch_constrained(
                owned, steering.thresholds, constraints, forces=forces
            )
        else:
            launch = batch.launch_on_thread if runs_ahead and self._is_single_host else batch.launch
            pending = launch(owned, min(rounds, steering.rounds_left), steering.thresholds)
        return LaunchedRounds(pending, dict(running), phase, watch, is_timed=is_timed)

    def take_ahead(self) -> LaunchedRounds:
        launched = self.ahead
        assert launched is not None
        self.ahead = None
        return launched

    def note_other_work(self) -> None:
        """Records that the device was given other work, such as a prefill, whose time must not count as a round's."""
        self._has_other_work = True
        if self.ahead is not None:
            self.ahead.is_timed = False

    def fetch(self, launched: LaunchedRounds, steering: Steering, *, runs_ahead: bool) -> NewTokens:
        """Waits for the rounds, tells `steering` their acceptance and their time, and returns what they added."""
        was_running = not launched.has_finished()
        new = launched.fetch()
        slots = list(launched.rows)
        added = Stats(*[counts[slots] for counts in vars(new.added).values()])
        # If the rounds finished before the host came to wait for them, their end time is unknown, so they are not
        # timed.
        saw_the_end = was_running or not runs_ahead
        is_timed = self._is_single_host and launched.is_timed and saw_the_end
        if launched.phase == steering.phase:
            steering.observe(added, new.lengths[slots], launched.seconds if is_timed else None)
        rounds = np.max(added.rounds)
        if self._is_single_host and rounds:
            fitting = rounds * _STEP_SECONDS / launched.seconds
            self.rounds_per_step = int(np.clip(fitting, 1, _MAX_ROUNDS_PER_STEP))
        return new
