"""A plan's speed, from the calls that it would make on stored answers, priced by the cost model."""

import collections
import dataclasses
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from mcsd_jax.decode.plan import COUPLED, Plan
from mcsd_jax.decode.result import Stats
from mcsd_jax.decode.score import call_widths, skips_padding
from mcsd_jax.draft.growing import TreeDrafter
from mcsd_jax.draft.lookup import LookupDrafter
from mcsd_jax.kernels.platforms import Platform
from mcsd_jax.lab.corpus.intervals import bootstrap
from mcsd_jax.lab.corpus.stored import Corpus
from mcsd_jax.lab.replay import replay
from mcsd_jax.models.protocol import placement_of, platform_of
from mcsd_jax.pipeline.job import Job
from mcsd_jax.pipeline.pipeline import Pipeline
from mcsd_jax.planning import timers
from mcsd_jax.planning.agreement import sample_text
from mcsd_jax.planning.costs import TARGET, Rounds, seconds_of_call
from mcsd_jax.system.errors import InputError
from mcsd_jax.text.transcript import Spelling, Transcript

Run = dict[str, Any]  # One batch's totals, with its `calls`: how many it made, by "role, tokens per row".
Costs = Mapping[str, Sequence[float]]  # By the same names, the seconds of each repeat of a call.

PREFILL = "prefill"


@dataclasses.dataclass(frozen=True)
class Estimator:
    """Judges plans on `corpus`, as if its answers were decoded with the settings of `job`, `batch` at a time."""

    pipeline: Pipeline
    corpus: Corpus
    job: Job
    batch: int

    def __post_init__(self) -> None:
        if (drafter := self.pipeline.planner.drafter) and drafter.shapes_itself:
            raise InputError("a drafter that shapes its own tree cannot be replayed; time it with mcsd.compare")

    def count(self, plan: Plan) -> list[Run]:
        """Returns the calls that each batch would have made under `plan`."""
        settings = self.job.shared_settings()
        if plan.verifier == COUPLED and plan.tree and not self.can_couple:
            raise InputError(f"{self.corpus.path} was not sampled under coupled; use a new folder, or another verifier")
        # With one width for all answers, the replay compiles once.
        size, width, runs = self.corpus.size, self.corpus.longest(), []
        unit = math.lcm(self.batch, placement_of(self.pipeline.target).data_ways)
        parts = math.ceil(size / (2 * self._platform.default_batch))
        at_once = unit * math.ceil(size / parts / unit)
        for first in range(0, size, at_once):
            rows = range(first, min(first + at_once, size))
            padding = at_once - len(rows)
            indices = [*rows, *[first] * padding]
            lengths = np.array([*map(self._length, rows), *[0] * padding], np.int32)
            answers = self.corpus.answers(indices, width)._replace(lengths=lengths)  # type: ignore[arg-type]
            decoder = self.pipeline.planner.decoder(plan, answers.hidden.shape[1])
            sampling, draft_sampling = settings.sampling.as_scalars(), settings.draft_sampling.as_scalars()
            reads_states = self._rounds(plan).draft_round is not None
            states = self.corpus.states(indices, answers.sequences.shape[1]) if reads_states else None
            rounds = replay(decoder, answers, sampling, plan, self.job.seed, draft_sampling, states, settings.eos_ids)
            for start in range(0, len(rows), self.batch):
                own = slice(start, min(start + self.batch, len(rows)))
                theirs = jax.tree.map(lambda counts, own=own: counts[own], rounds)
                totals = {name: int(counts.sum()) for name, counts in vars(theirs).items()}
                place = {"prompt": int(answers.indices[start]), "tokens": int(answers.lengths[own].sum())}
                runs.append(place | totals | {"calls": self._calls(plan, theirs, int(answers.starts[own].sum()))})
        return runs

    @property
    def can_couple(self) -> bool:
        """Whether the answers can be replayed under `coupled`."""
        return self.corpus.verifier == COUPLED or bool(self.job.shared_settings().sampling.greedy.all())

    def time(self, plans: Sequence[Plan], runs: Iterable[Run], repeats: int = 25) -> dict[str, list[float]]:
        """Times the models of these plans, and prices every call that the `runs` name, a prefill by the token."""
        target, drafter, text = (
            self.pipeline.target,
            self.pipeline.planner.drafter,
            sample_text(self.pipeline.tokenizer),
        )
        roles = timers.of_target(target, text)
        for bits, vocabulary in dict.fromkeys((plan.draft_bits, plan.draft_vocabulary) for plan in plans if plan.tree):
            roles |= timers.of_drafter(target, drafter, text, bits=bits, vocabulary=vocabulary)  # type: ignore[arg-type]
        timings, chunk = timers.run(roles, repeats), self._platform.prefill_chunk(1)

        def seconds(name: str, repeat: int) -> float:
            role, _, size = name.rpartition(", ")
            curve = {tokens: each[repeat] for tokens, each in timings[role].items()}
            if size == PREFILL:
                return float(seconds_of_call(curve, chunk)) / chunk
            return float(seconds_of_call(curve, float(size) * self._rows))

        names = dict.fromkeys(name for run in runs for name in run["calls"])
        return {name: [seconds(name, repeat) for repeat in range(repeats)] for name in names}

    @property
    def _platform(self) -> Platform:
        return platform_of(self.pipeline.target)

    @property
    def _rows(self) -> int:
        """The rows of a batch that each device holds."""
        return math.ceil(self.batch / placement_of(self.pipeline.target).data_ways)

    def _length(self, index: int) -> int:
        """Returns the length of an answer, up to the first of the job's stop strings."""
        (tokens, start), stop = self.corpus.text(index), self.job.shared_settings().stop
        transcript = Transcript(Spelling(self.pipeline.tokenizer), tokens[:start].tolist(), stop)
        for token in tokens[start:].tolist() if stop else ():
            transcript.add(token)
        return transcript.tokens if transcript.stopped else len(tokens) - start

    def _rounds(self, plan: Plan) -> Rounds:
        target, drafter = self.pipeline.target, self.pipeline.planner.decoder(plan, 1).drafter
        widths = call_widths(target, drafter.size, self._platform) if drafter.adaptive else [drafter.size]
        rounds = Rounds(slots=self._rows, widths=tuple(widths), skips_padding=skips_padding(target, self._platform))
        if not isinstance(grower := drafter.other if isinstance(drafter, LookupDrafter) else drafter, TreeDrafter):
            return rounds
        draft, draft_round = timers.draft_roles(bool(grower.expander.models), plan.draft_bits, plan.draft_vocabulary)
        return dataclasses.replace(rounds, draft=draft, draft_round=draft_round, fed=grower.shape.fed)

    def _calls(self, plan: Plan, counts: Stats, prompt_tokens: int) -> dict[str, float]:
        """Counts a batch's calls by name, from the `counts` of each row in each round."""
        rounds, is_run = self._rounds(plan), counts.rounds.any(0)
        nodes = (counts.drafted + counts.rounds).T[is_run]
        levels = (counts.levels if rounds.draft_round else counts.draft_calls).T[is_run]
        calls: dict[str, float] = collections.defaultdict(float, {f"{TARGET}, {PREFILL}": prompt_tokens})
        # Only a draft model's prefill costs enough to count.
        if rounds.draft is not None and rounds.draft_round is None:
            calls[f"{rounds.draft}, {PREFILL}"] = prompt_tokens
        for role, *numbers in rounds.calls(np.asarray(nodes), np.asarray(levels)):
            for tokens, count, _ in np.broadcast(*numbers, nodes[:, 0]):
                calls[f"{role}, {np.round(tokens) / self._rows:g}"] += float(count)
        return dict(calls)


def seconds_of(run: Run, costs: Costs) -> float:
    return sum(count * float(np.median(costs[name])) for name, count in run["calls"].items())


def speed_ratio(ours: Sequence[Run], theirs: Sequence[Run], costs: Costs, *, prefill: bool = True) -> dict[str, Any]:
    """Returns the ratio of speeds on the same answers, with a 95% interval from resampling answers and timings."""
    names = [name for name in costs if prefill or not name.endswith(PREFILL)]
    counts = np.array([[[run["calls"].get(name, 0) for name in names] for run in runs] for runs in (ours, theirs)])
    timings = np.array([costs[name] for name in names]).T

    def ratio(answers: np.ndarray, repeats: np.ndarray) -> np.ndarray:
        seconds = (counts[:, answers].sum(-2) * np.median(timings[repeats], axis=-2)).sum(-1)
        return seconds[1] / seconds[0]

    return dict(zip(("ratio", "interval"), bootstrap(ratio, len(ours), len(timings)), strict=True))
