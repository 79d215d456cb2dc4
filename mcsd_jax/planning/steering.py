"""Chooses among an engine's few compiled plans as it runs. Under `coupled`, no choice changes a token."""

import dataclasses
from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from mcsd_jax.core.tree import parse_tree
from mcsd_jax.decode.arguments import DEFAULT_STOP_THRESHOLD
from mcsd_jax.decode.plan import Plan
from mcsd_jax.decode.result import Stats
from mcsd_jax.planning import auto
from mcsd_jax.planning.costs import TARGET, CacheUse, Rounds
from mcsd_jax.planning.forecast import ACCEPTANCES, Thresholds, acceptance_behind
from mcsd_jax.planning.measure import Measurement

_ROUNDS_PER_CHOICE = 16
# Another program has to be this much faster, since moving the rows to it takes time too.
_SWITCH_GAIN = 1.06
# The estimate of acceptance weighs about this many of the latest rounds of single rows.
_MEMORY = 48
# The built-in text says little of the real work, so it weighs only this many rounds.
_FIRST_MEMORY = 12.0
# Plain decoding shows nothing of the drafter, so over this many tokens the estimate fades.
_FORGETTING = 512


class Phase(NamedTuple):
    """One of an engine's compiled programs."""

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
    """The cost model's seconds for the work that some engines did, and for plain decoding of the same tokens."""

    seconds: float = 0.0
    plain_seconds: float = 0.0

    @property
    def speed_up(self) -> float | None:
        return self.plain_seconds / self.seconds if self.seconds else None


class Steering:
    """Follows a plan as it is written: plain decoding before its tail, if it has one, and fixed thresholds.

    Attributes:
        first: the phase of a full batch, before anything is known of the work.
        phases: every phase that it may choose.
        rounds_left: how many rounds may run before `choose` has to be called again.
    """

    def __init__(self, plan: Plan, slots: int, *, can_draft: bool) -> None:
        has_tail = can_draft and (plan.tail_rows or slots) < slots
        self.first = self.phase = Phase(slots, not has_tail)
        self.phases = {self.first, Phase(plan.tail_rows or slots, True) if has_tail else self.first}
        stop = DEFAULT_STOP_THRESHOLD if plan.stop_threshold is None else plan.stop_threshold
        self.thresholds = Thresholds(stop, plan.node_threshold or 0.0)
        self.rounds_left = np.iinfo(np.int32).max

    def choose(self, load: Load, usable: Collection[Phase] | None = None) -> Phase:
        """Returns the phase for the next step. If only some are `usable`, one of those must have all the slots."""
        rows = min(load.requests, self.first.slots)
        self.phase = min(phase for phase in usable or self.phases if phase.slots >= rows)
        return self.phase

    def observe(self, added: Stats, tokens: np.ndarray, seconds: float | None) -> None:
        """Takes note of a step: each running row's counts and new tokens, and its time if that is known."""

    def observe_prefill(self, tokens: int) -> None:
        """Takes note that a request got a slot, after that many of its tokens were prefilled."""


class AdaptiveSteering(Steering):
    """Follows the real acceptance, the running rows, their lengths and the clock, with the cost model.

    A tree's thresholds are data, so they change freely. Plain decoding, the tree on all slots, and the tree on a few
    are a program each.
    """

    def __init__(
        self, plan: Plan, slots: int, measured: Measurement, cost_estimate: CostEstimate
    ) -> None:
        super().__init__(plan, slots, can_draft=True)
        self._measured = measured
        self._cost_estimate = cost_estimate
        self._tree = parse_tree(plan.tree or "")
        self._bits = plan.draft_bits
        self._has_lookup = plan.lookup and measured.is_model
        tail_rows = min(plan.tail_rows or auto.tail_rows(slots), slots)
        self.phases |= {Phase(slots, False), Phase(slots, True), Phase(tail_rows, True)}
        self.acceptance = measured.acceptance
        self._memory = _FIRST_MEMORY
        # This is the real time of a phase's steps, over the model's.
        self._slowness: dict[Phase, float] = {}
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
            # Until a phase has run, the machine is taken to be as slow for it as for the present one.
            slowness = self._slowness.get(phase) or self._slowness.get(self.phase, 1.0)
            seconds = (
                self._measured.rows_per_device(load.tokens_ahead) / self._option(phase, rows)[0]
            )
            if not self.phase.speculates:
                # The draft catches up on one row at a time, so a mesh's data axis does not divide this work.
                seconds += self._draft_prefill_seconds(phase, load.tokens_held)
            return seconds * slowness * (1 if phase == self.phase else _SWITCH_GAIN)

        self.phase = min(
            sorted(phase for phase in usable if phase.slots >= rows), key=seconds_ahead
        )
        self.thresholds = self._option(self.phase, rows)[1]
        self._rows = rows
        self.rounds_left = _ROUNDS_PER_CHOICE
        return self.phase

    def observe(self, added: Stats, tokens: np.ndarray, seconds: float | None) -> None:
        if not (rounds := int(np.max(added.rounds))):
            return
        self.rounds_left -= rounds
        self._since_choice += np.sum(added.rounds), np.sum(tokens + added.surplus)
        rows = self._measured.rows_per_device(len(tokens))
        costs = self._measured.costs
        # Look-up's guesses deepen a tree, but cost a draft model no call.
        paid_levels = added.draft_calls if self._has_lookup else added.levels
        nodes, levels = (
            np.asarray(each)[:rows] / rounds for each in (added.drafted + added.rounds, paid_levels)
        )
        expected = rounds * float(costs.seconds(self._rounds(self.phase).calls(nodes, levels)))
        self._cost_estimate.seconds += expected
        self._cost_estimate.plain_seconds += (
            tokens[:rows].sum() / self._option(Phase(self.first.slots, False), len(tokens))[0]
        )
        if seconds is not None:
            earlier = self._slowness.get(self.phase, seconds / expected)
            self._slowness[self.phase] = earlier + (seconds / expected - earlier) * rounds / (
                rounds + 32
            )

    def observe_prefill(self, tokens: int) -> None:
        target = self._measured.prefill_seconds(TARGET, tokens)
        # Beside a batch that speculates, or one that began so, the draft model prefills every prompt too.
        draft = max(
            self._draft_prefill_seconds(phase, tokens) for phase in (self.first, self.phase)
        )
        self._cost_estimate.seconds += target + draft
        self._cost_estimate.plain_seconds += target

    def _draft_prefill_seconds(self, phase: Phase, tokens: int) -> float:
        """Only a draft model's prefill costs enough to count."""
        role = self._rounds(phase).draft
        return (
            self._measured.prefill_seconds(role, tokens)
            if role and self._measured.is_model
            else 0.0
        )

    def _update_acceptance(self) -> None:
        """Moves the estimate towards the acceptance whose forecast has the tokens per round that were seen."""
        rounds, tokens = self._since_choice
        self._since_choice = np.zeros(2)
        if not self.phase.speculates:
            self.acceptance += (
                (self._measured.acceptance - self.acceptance) * tokens / (tokens + _FORGETTING)
            )
        elif rounds:
            seen = acceptance_behind(self._tree, self.thresholds, tokens / rounds)
            self.acceptance += (seen - self.acceptance) * rounds / (rounds + self._memory)
            self._memory = min(self._memory + rounds, _MEMORY)

    def _option(self, phase: Phase, rows: int) -> tuple[float, Thresholds]:
        """Returns the tokens per second to expect of a phase on each device, and the thresholds that give them."""
        acceptance = float(ACCEPTANCES[np.abs(ACCEPTANCES - self.acceptance).argmin()])
        if (key := (phase, rows, acceptance, self._cache)) not in self._options:
            given = self._measured.costs, self._rounds(phase), self._measured.rows_per_device(rows)
            best = (
                auto.best_thresholds(*given, self._tree, acceptance) if phase.speculates else None
            )
            self._options[key] = (
                (best.speed, best.thresholds) if best else (auto.plain_speed(*given), Thresholds())
            )
        return self._options[key]

    def _rounds(self, phase: Phase) -> Rounds:
        return self._measured.rounds(
            phase.slots, self._tree if phase.speculates else None, self._bits, self._cache
        )
