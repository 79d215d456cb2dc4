"""A plan's speed, from the calls that it would make and what those cost."""

import collections
import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from mcsd_jax.decode.plan import Plan, shapes_itself
from mcsd_jax.decode.result import Stats
from mcsd_jax.decode.score import call_widths
from mcsd_jax.draft.growing import TreeDrafter
from mcsd_jax.kernels.platforms import Platform
from mcsd_jax.lab.corpus.intervals import bootstrap
from mcsd_jax.lab.corpus.stored import Corpus
from mcsd_jax.lab.replay import replay
from mcsd_jax.models.protocol import Model, placement_of, platform_of
from mcsd_jax.pipeline.job import Job
from mcsd_jax.pipeline.pipeline import Pipeline
from mcsd_jax.planning.agreement import sample_text
from mcsd_jax.planning.costs import Call, DrafterCalls
from mcsd_jax.system.errors import InputError
from mcsd_jax.system.timing import in_turns

Run = dict[str, Any]  # one batch's totals, with its `calls` by name
Costs = Mapping[str, Sequence[float]]  # by name, the seconds of each repeat

PREFILL, _ROUND, _LEVEL = "prefill", "round", "level"


@dataclasses.dataclass(frozen=True)
class Estimator:
    """Judges plans on `corpus`, as if its answers were decoded with the settings of `job`, `batch` at a time."""

    pipeline: Pipeline
    corpus: Corpus
    job: Job
    batch: int

    def __post_init__(self) -> None:
        if shapes_itself(self.pipeline.draft):
            raise InputError("a drafter that shapes its own tree cannot be replayed; time it with mcsd.compare")

    def count(self, plan: Plan) -> list[Run]:
        """Returns the calls that each batch would have made under `plan`."""
        size, width, runs = self.corpus.size, self.corpus.longest(), []  # one width compiles once
        unit = math.lcm(self.batch, placement_of(self.pipeline.target).data_ways)
        parts = math.ceil(size / (2 * self._platform.default_batch))
        at_once = unit * math.ceil(size / parts / unit)
        for first in range(0, size, at_once):
            rows = range(first, min(first + at_once, size))
            padding = at_once - len(rows)
            indices = [*rows, *[first] * padding]
            lengths = np.array([*map(self._length, rows), *[0] * padding], np.int32)
            answers = self.corpus.answers(indices, width)._replace(lengths=lengths)  # type: ignore[arg-type]
            decoder = self.pipeline.planner.decoder(plan, answers.hidden.shape[1], self.job.decoder.eos_ids.tolist())
            sampling, draft_sampling = self.job.sampling.shared(), self.job.draft_sampling.shared()
            states = self.corpus.states(indices, answers.sequences.shape[1]) if self._drafter(plan) else None
            rounds = replay(decoder, answers, sampling, plan.stop_threshold, self.job.seed, draft_sampling, states)
            for start in range(0, len(rows), self.batch):
                own = slice(start, min(start + self.batch, len(rows)))
                theirs = jax.tree.map(lambda counts, own=own: counts[own], rounds)
                totals = {name: int(counts.sum()) for name, counts in vars(theirs).items()}
                place = {"prompt": int(answers.indices[start]), "tokens": int(answers.lengths[own].sum())}
                runs.append(place | totals | {"calls": self._calls(plan, theirs, int(answers.starts[own].sum()))})
        return runs

    def time(self, plans: Sequence[Plan], repeats: int = 25) -> dict[str, list[float]]:
        """Times every call that these plans may make. The cost of a prefill is given per token."""
        calls: dict[str, Callable[[], float]] = {}
        chunk, text = self._platform.prefill_chunk(1), sample_text(self.pipeline.tokenizer)
        for plan in plans:
            if (drafter := self._drafter(plan)) and (names := _names(plan, drafter))[_LEVEL] not in calls:
                timed = DrafterCalls(self.pipeline.target, drafter, batch=self.batch, width=drafter.shape.fed)
                calls |= {names[_ROUND]: timed.round, names[_LEVEL]: timed.level}
            for role, (model, widths) in self._models(plan).items():
                shapes = {f"{role}, {width}": (self.batch, width, True) for width in widths}
                for name, (batch, width, logits) in (shapes | {f"{role}, {PREFILL}": (1, chunk, False)}).items():
                    calls[name] = calls.get(name) or Call(model, text, batch=batch, width=width, logits=logits)
        return {
            name: [each / chunk for each in seconds] if name.endswith(PREFILL) else seconds
            for name, seconds in in_turns(calls, repeats).items()
        }

    @property
    def _platform(self) -> Platform:
        return platform_of(self.pipeline.target)

    def _drafter(self, plan: Plan) -> TreeDrafter | None:
        """Returns the plan's drafter, or None if the plan uses a draft model or no draft."""
        if not isinstance(self.pipeline.draft, TreeDrafter):
            return None
        drafter = self.pipeline.planner.decoder(dataclasses.replace(plan, lookup=False), 1).drafter
        return drafter if isinstance(drafter, TreeDrafter) else None

    def _length(self, index: int) -> int:
        """Returns the length of an answer, up to the first of the job's stop strings."""
        (tokens, start), transcript = self.corpus.text(index), self.job.transcript(index)
        for token in tokens[start:].tolist() if self.job.stop else ():
            transcript.add(token)
        return transcript.tokens if transcript.stopped else len(tokens) - start

    def _models(self, plan: Plan) -> dict[str, tuple[Model, list[int]]]:
        """Returns the target and then any draft, by name, with the widths at which each is called."""
        drafter = self.pipeline.planner.decoder(plan, 1).drafter
        widths = call_widths(drafter.size, self._platform) if drafter.adaptive else [drafter.size]
        models = {"target": (self.pipeline.target, widths)}
        for model, width in () if self._drafter(plan) else drafter.model_calls:
            vocabulary = f" of {plan.draft_vocabulary} tokens" if plan.draft_vocabulary else ""
            models[f"{_rounding(plan)}draft{vocabulary}"] = model, [width]
        return models

    def _calls(self, plan: Plan, rounds: Stats, prompt_tokens: int) -> dict[str, int]:
        """Counts a batch's calls by name. In each round it pays for its largest tree and its deepest draft."""
        models = self._models(plan)
        (_, widths), nodes = models.pop("target"), 1 + rounds.drafted.max(0)[rounds.rounds.any(0)]
        calls = collections.Counter(f"target, {widths[index]}" for index in np.searchsorted(widths, nodes))
        calls[f"target, {PREFILL}"] = prompt_tokens
        for role, (_, [width]) in models.items():
            calls[f"{role}, {width}"], calls[f"{role}, {PREFILL}"] = int(rounds.draft_calls.max(0).sum()), prompt_tokens
        if drafter := self._drafter(plan):  # a drafter's prefill costs next to nothing
            names = _names(plan, drafter)
            calls[names[_ROUND]], calls[names[_LEVEL]] = len(nodes), int(rounds.levels.max(0).sum())
        return dict(calls)


def _rounding(plan: Plan) -> str:
    return f"int{plan.draft_bits} " if plan.draft_bits else ""


def _names(plan: Plan, drafter: TreeDrafter) -> dict[str, str]:
    return {part: f"{_rounding(plan)}drafter's {part}, {drafter.shape.fed}" for part in (_ROUND, _LEVEL)}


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
