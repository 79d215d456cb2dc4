"""Lets a running engine switch between a plan's compiled programs, such as plain decoding and a tree.

Under the rule `coupled`, no such switch changes a token.
"""

import dataclasses
from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from mcsd_jax.decode.arguments import DEFAULT_STOP_THRESHOLD
from mcsd_jax.decode.plan import Plan
from mcsd_jax.decode.result import Stats
from mcsd_jax.planning import auto
from mcsd_jax.planning.costs import TARGET, CacheUse, Rounds
from mcsd_jax.planning.forecast import ACCEPTANCES, Thresholds, acceptance_behind
from mcsd_jax.planning.measure import Measurement

_ROUNDS_PER_CHOICE = 16
# The engine switches to another compiled program only if that is faster by this factor, since moving the rows to it
# takes time too.
_SWITCH_GAIN = 1.06
# The estimate of acceptance is a moving average over about this many rounds. A round of n rows counts as n.
_AVERAGED_ROUNDS = 48
# The estimate of acceptance starts at the value measured on a built-in sample text. That says little of real requests,
# so it weighs only as much as this many rounds.
_PRIOR_ROUNDS = 12.0
# Plain decoding shows nothing of the drafter's acceptance. So over about this many plain tokens, the estimate drifts
# back to the value measured at the start, and the engine tries speculation again.
_FADING_TOKENS = 512


class Phase(NamedTuple):
    """One of an engine's compiled programs: its batch size, and whether it speculates or decodes plainly."""

    slots: int
    speculates: bool


class Load(NamedTuple):
    """The work that an engine holds.

    Attributes:
        requests: how many are running or waiting.
        tokens_ahead: how many more tokens the running requests and the next few are expected to get.
        tokens_held: the length of their texts. A draft model has to prefill them before it can take over.
        cache: how long the running rows are, and the capacity of their batch. Attention costs more as these grow.
    """

    requests: int
    tokens_ahead: int
    tokens_held: int
    cache: CacheUse = CacheUse()


@dataclasses.dataclass
class CostEstimate:
    """Running totals for estimating the speed-up: the modelled seconds of the work, with and without speculation."""

    seconds: float = 0.0
    plain_seconds: float = 0.0

    @property
    def speed_up(self) -> float | None:
        return self.plain_seconds / self.seconds if self.seconds else None


class Steering:
    """Tells an engine which compiled program (a `Phase`) to run next, following a plan without adapting it.

    The drafting thresholds never change. A plan with `tail_rows` decodes plainly until only that many rows are left.

    Attributes:
        first: the phase of a full batch, before anything is known of the work.
        phases: every phase that it may choose.
        rounds_left: how many rounds may run before `choose` has to be called again.
    """

    def __init__(self, plan: Plan, slots: int, *, can_draft: bool) -> None:
        has_tail = can_draft and (plan.tail_rows or slots) < slots
        self.first = Phase(slots, speculates=not has_tail)
        self.phase = self.first
        self.phases = {self.first}
        if has_tail:
            self.phases.add(Phase(plan.tail_rows or slots, speculates=True))
        stop = DEFAULT_STOP_THRESHOLD if plan.stop_threshold is None else plan.stop_threshold
        self.thresholds = Thresholds(stop, plan.node_threshold or 0.0)
        self.rounds_left = np.iinfo(np.int32).max

    def choose(self, load: Load, usable: Collection[Phase] | None = None) -> Phase:
        """Returns the batch size for the next step, and whether to speculate, as a `Phase`.

        `usable` limits the choice to the programs that are compiled, and must include one of the full batch size.
        """
        rows = min(load.requests, self.first.slots)
        self.phase = min(phase for phase in usable or self.phases if phase.slots >= rows)
        return self.phase

    def observe(self, added: Stats, tokens: np.ndarray, seconds: float | None) -> None:
        """Records one step of the engine.

        Args:
            added: by how much the step raised each running row's `Stats`, such as its rounds and drafted tokens.
            tokens: how many new tokens each of those rows got.
            seconds: how long the step took, or None if it could not be timed.
        """

    def observe_prefill(self, tokens: int) -> None:
        """Records that a request joined the batch, after this many of its `tokens` were prefilled."""


class AdaptiveSteering(Steering):
    """Chooses the program that the cost model expects to be fastest, given the acceptance, load and times seen so far.

    There are three programs: plain decoding, the tree on all slots, and the tree on a few. A tree's thresholds are
    data, so changing them compiles nothing.
    """

    def __init__(
        self, plan: Plan, slots: int, measured: Measurement, cost_estimate: CostEstimate
    ) -> None:
        super().__init__(plan, slots, can_draft=True)
        self._measured = measured
        self._cost_estimate = cost_estimate
        tree = plan.parsed_tree
        assert tree is not None, "an adaptive plan has a tree"
        self._tree = tree
        self._bits = plan.draft_bits
        self._has_lookup = plan.lookup and measured.is_model
        tail_rows = min(plan.tail_rows or auto.tail_rows(slots), slots)
        self.phases |= {Phase(slots, False), Phase(slots, True), Phase(tail_rows, True)}
        self.acceptance = measured.acceptance
        self._memory = _PRIOR_ROUNDS
        # For each compiled program, this holds the measured time of its steps divided by the cost model's prediction.
        self._time_ratios: dict[Phase, float] = {}
        self._rows = 0
        self.rounds_left = 0
        self._since_choice = np.zeros(2)
        self._cache = CacheUse().rounded()
        self._options: dict[tuple[Phase, int, float, CacheUse], tuple[float, Thresholds]] = {}

    def choose(self, load: Load, usable: Collection[Phase] | None = None) -> Phase:
        usable = usable or self.phases
        rows = min(load.requests, self.first.slots)
        has_resized = load.cache.capacity != self._cache.capacity
        self._cache = load.cache.rounded()
        if self.rounds_left > 0 and rows == self._rows and not has_resized and self.phase in usable:
            return self.phase
        self._update_acceptance()

        def seconds_ahead(phase: Phase) -> float:
            # For a program that has not run yet, we assume that the cost model is off by the same factor as for the
            # current one.
            time_ratio = self._time_ratios.get(phase) or self._time_ratios.get(self.phase, 1.0)
            seconds = (
                self._measured.rows_per_device(load.tokens_ahead) / self._option(phase, rows)[0]
            )
            if not self.phase.speculates:
                # To start speculating, the draft model first has to prefill every row's text. It takes one row at a
                # time, so a mesh's data axis does not divide this work.
                seconds += self._draft_prefill_seconds(phase, load.tokens_held)
            return seconds * time_ratio * (1 if phase == self.phase else _SWITCH_GAIN)

        self.phase = min(
            sorted(phase for phase in usable if phase.slots >= rows), key=seconds_ahead
        )
        self.thresholds = self._option(self.phase, rows)[1]
        self._rows = rows
        self.rounds_left = _ROUNDS_PER_CHOICE
        return self.phase

    def observe(self, added: Stats, tokens: np.ndarray, seconds: float | None) -> None:
        rounds = int(np.max(added.rounds))
        if not rounds:
            return
        self.rounds_left -= rounds
        self._since_choice += np.sum(added.rounds), np.sum(tokens + added.surplus)
        rows = self._measured.rows_per_device(len(tokens))
        costs = self._measured.costs
        # Prompt look-up deepens a tree without running the draft model, so with it the draft's calls are priced, and
        # not the tree's levels.
        paid_levels = added.draft_calls if self._has_lookup else added.levels
        nodes = np.asarray(added.drafted + added.rounds)[:rows] / rounds
        levels = np.asarray(paid_levels)[:rows] / rounds
        expected = rounds * float(costs.seconds(self._rounds(self.phase).calls(nodes, levels)))
        self._cost_estimate.seconds += expected
        self._cost_estimate.plain_seconds += (
            tokens[:rows].sum() / self._option(Phase(self.first.slots, False), len(tokens))[0]
        )
        if seconds is not None:
            latest = seconds / expected
            earlier = self._time_ratios.get(self.phase, latest)
            self._time_ratios[self.phase] = earlier + (latest - earlier) * rounds / (rounds + 32)

    def observe_prefill(self, tokens: int) -> None:
        target = self._measured.prefill_seconds(TARGET, tokens)
        # If the batch speculates now, or did at its start, the draft model prefills every prompt too.
        draft = max(
            self._draft_prefill_seconds(phase, tokens) for phase in (self.first, self.phase)
        )
        self._cost_estimate.seconds += target + draft
        self._cost_estimate.plain_seconds += target

    def _draft_prefill_seconds(self, phase: Phase, tokens: int) -> float:
        """Returns the seconds that a draft model takes to prefill `tokens`.

        For other drafters this is negligible: 0.
        """
        role = self._rounds(phase).draft
        if role and self._measured.is_model:
            return self._measured.prefill_seconds(role, tokens)
        return 0.0

    def _update_acceptance(self) -> None:
        """Moves the estimate of acceptance towards the value that would explain the latest rounds' tokens per round."""
        rounds, tokens = self._since_choice
        self._since_choice = np.zeros(2)
        if not self.phase.speculates:
            self.acceptance += (
                (self._measured.acceptance - self.acceptance) * tokens / (tokens + _FADING_TOKENS)
            )
        elif rounds:
            seen = acceptance_behind(self._tree, self.thresholds, tokens / rounds)
            self.acceptance += (seen - self.acceptance) * rounds / (rounds + self._memory)
            self._memory = min(self._memory + rounds, _AVERAGED_ROUNDS)

    def _option(self, phase: Phase, rows: int) -> tuple[float, Thresholds]:
        """Returns the tokens per second that one of the engine's programs should reach, and its best thresholds."""
        acceptance = float(ACCEPTANCES[np.abs(ACCEPTANCES - self.acceptance).argmin()])
        key = (phase, rows, acceptance, self._cache)
        if key not in self._options:
            costs = self._measured.costs
            rounds = self._rounds(phase)
            device_rows = self._measured.rows_per_device(rows)
            if phase.speculates:
                best = auto.best_thresholds(costs, rounds, device_rows, self._tree, acceptance)
                self._options[key] = (best.speed, best.thresholds)
            else:
                self._options[key] = (auto.plain_speed(costs, rounds, device_rows), Thresholds())
        return self._options[key]

    def _rounds(self, phase: Phase) -> Rounds:
        return self._measured.rounds(
            phase.slots, self._tree if phase.speculates else None, self._bits, self._cache
        )
