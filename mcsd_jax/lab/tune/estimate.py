"""Estimates a plan's speed: a replay on stored answers counts the plan's model calls, and the cost model prices
them.
"""

import collections
import dataclasses
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from mcsd_jax.core.proposal import Drawing
from mcsd_jax.decode.plan import Plan
from mcsd_jax.decode.result import Stats
from mcsd_jax.decode.score import call_widths
from mcsd_jax.draft.growing import TreeDrafter
from mcsd_jax.draft.lookup import LookupDrafter
from mcsd_jax.kernels.billing import Billing
from mcsd_jax.kernels.platforms import Platform
from mcsd_jax.lab.corpus.intervals import bootstrap
from mcsd_jax.lab.corpus.stored import Corpus
from mcsd_jax.lab.replay import replay
from mcsd_jax.models.prefill import prefill_chunk
from mcsd_jax.models.protocol import backbone, placement_of, platform_of
from mcsd_jax.pipeline.job import Job
from mcsd_jax.pipeline.pipeline import Pipeline
from mcsd_jax.planning import timers
from mcsd_jax.planning.agreement import sample_text
from mcsd_jax.planning.costs import (
    DRAFT,
    TARGET,
    CacheUse,
    Call,
    Costs,
    Rounds,
    attention_roles,
    usual_seconds,
)
from mcsd_jax.system.errors import InputError
from mcsd_jax.text.transcript import Spelling, Transcript
from mcsd_jax.verify import INVARIANT_RULE, find_verifier

# A run is a dict of one batch's statistics. Its `calls` counts the model calls by name, such as "target, 8" for a call
# of the target on 8 tokens per row.
Run = dict[str, Any]
# This maps the name of a model call, such as "target, 8", to its seconds in each repeat of the timing.
CallSeconds = Mapping[str, Sequence[float]]

PREFILL = "prefill"
_ATTENTION_ROLES = (*attention_roles(TARGET), *attention_roles(DRAFT))


@dataclasses.dataclass(frozen=True)
class Estimator:
    """Counts and times the model calls of plans, as if the answers in `corpus` were decoded with the settings of `job`,
    in batches of `batch` rows.
    """

    pipeline: Pipeline
    corpus: Corpus
    job: Job
    batch: int

    def __post_init__(self) -> None:
        drafter = self.pipeline.planner.drafter
        if drafter and drafter.shapes_itself:
            raise InputError(
                "a drafter that shapes its own tree cannot be replayed; time it with mcsd.compare"
            )

    def count(self, plan: Plan) -> list[Run]:
        """Returns the model calls that each batch would have made if it had been decoded with `plan`."""
        settings = self.job.shared_settings()
        if plan.is_drafter_invariant and plan.tree and not self.can_couple:
            raise InputError(
                f"{self.corpus.path} was not sampled under coupled; use a new folder, or another verifier"
            )
        shapes = self._rounds(plan)
        size = self.corpus.size
        # All answers are padded to one width and replayed in groups of one size, so the replay compiles once.
        width = self.corpus.longest()
        runs = []
        at_once = self._rows_per_replay()
        for first in range(0, size, at_once):
            rows = range(first, min(first + at_once, size))
            padding = at_once - len(rows)
            indices = [*rows, *[first] * padding]
            lengths = np.array([*map(self._length, rows), *[0] * padding], np.int32)
            answers = self.corpus.answers(indices, width)._replace(lengths=lengths)  # type: ignore[arg-type]
            decoder = self.pipeline.planner.decoder(plan, answers.hidden.shape[1])
            sampling = settings.sampling.as_scalars()
            draft_sampling = settings.draft_sampling.as_scalars()
            reads_states = shapes.draft_round is not None
            states = (
                self.corpus.states(indices, answers.sequences.shape[1]) if reads_states else None
            )
            rounds = replay(
                decoder,
                answers,
                sampling,
                plan,
                self.job.seed,
                draft_sampling,
                states,
                settings.eos_ids,
            )
            for start in range(0, len(rows), self.batch):
                own = slice(start, min(start + self.batch, len(rows)))
                theirs = jax.tree.map(lambda counts, own=own: counts[own], rounds)
                totals = {name: int(counts.sum()) for name, counts in vars(theirs).items()}
                place = {
                    "prompt": int(answers.indices[start]),
                    "tokens": int(answers.lengths[own].sum()),
                }
                prompts = np.asarray(answers.starts[own])
                cache = CacheUse.while_answering(prompts, lengths[own])
                calls = self._calls(
                    dataclasses.replace(shapes, cache=cache), theirs, int(prompts.sum())
                )
                runs.append(place | totals | {"context": cache.length, "calls": calls})
        return runs

    @property
    def can_couple(self) -> bool:
        """Whether the stored answers can be replayed under the `coupled` rule, in which the draft shares the target's
        random noise.

        They can if they are greedy, or were sampled under that rule.
        """
        return self.corpus.verifier == INVARIANT_RULE or bool(
            self.job.shared_settings().sampling.greedy.all()
        )

    def time(
        self, plans: Sequence[Plan], runs: Iterable[Run], repeats: int = 25
    ) -> dict[str, list[float]]:
        """Times the models that these plans use, and returns the seconds of each call that the `runs` name, once for
        each repeat.

        The time of a prefill is given per token.
        """
        target = self.pipeline.target
        drafter = self.pipeline.planner.drafter
        text = sample_text(self.pipeline.tokenizer)
        drafting = [plan for plan in plans if plan.tree]
        # Drafting can be cheaper under `coupled`, where the nodes of a level may share their random draws. The other
        # rules all cost about the same, so we time `without_replacement` for all of them.
        is_coupled = all(find_verifier(plan.verifier).drawing.shares_noise for plan in drafting)
        drawing = Drawing.COUPLED if is_coupled else Drawing.WITHOUT_REPLACEMENT
        roles = timers.of_target(target, text)
        for bits, vocabulary in dict.fromkeys(
            (plan.draft_bits, plan.draft_vocabulary) for plan in drafting
        ):
            assert isinstance(drafter, TreeDrafter)
            roles |= timers.of_drafter(
                target, drafter, text, bits=bits, vocabulary=vocabulary, drawing=drawing
            )
        timings = timers.run(roles, repeats)
        by_repeat = [
            Costs(
                {
                    role: {size: each[repeat] for size, each in curve.items()}
                    for role, curve in timings.items()
                }
            )
            for repeat in range(repeats)
        ]

        def seconds(name: str, costs: Costs) -> float:
            role, _, size = name.rpartition(", ")
            if size == PREFILL:
                return costs.prefill_seconds(role, 1, prefill_chunk(target, self._platform))
            return float(costs.seconds([Call(role, float(size) * self._rows_in(role))]))

        names = dict.fromkeys(name for run in runs for name in run["calls"])
        return {name: [seconds(name, costs) for costs in by_repeat] for name in names}

    @property
    def _platform(self) -> Platform:
        return platform_of(self.pipeline.target)

    @property
    def _rows(self) -> int:
        """The rows of a batch that each device holds."""
        return math.ceil(self.batch / placement_of(self.pipeline.target).data_ways)

    def _rows_per_replay(self) -> int:
        """Returns how many answers to replay together: whole batches that also divide among the mesh's data axis."""
        size = self.corpus.size
        unit = math.lcm(self.batch, placement_of(self.pipeline.target).data_ways)
        replays = math.ceil(size / (2 * self._platform.default_batch))
        return unit * math.ceil(size / replays / unit)

    def _rows_in(self, role: str) -> int:
        """Returns the number of rows by which to multiply the size in a model call's name, such as the 8 of "target,
        8", to get the total tokens that the cost model counts.

        Most names give tokens per row. Those of attention give the total already, so their factor is 1.
        """
        return 1 if role in _ATTENTION_ROLES else self._rows

    def _length(self, index: int) -> int:
        """Returns the length of an answer, up to the first of the job's stop strings."""
        tokens, start = self.corpus.text(index)
        stop = self.job.shared_settings().stop
        transcript = Transcript(Spelling(self.pipeline.tokenizer), tokens[:start].tolist(), stop)
        for token in tokens[start:].tolist() if stop else ():
            transcript.add(token)
        return transcript.tokens if transcript.stopped else len(tokens) - start

    def _rounds(self, plan: Plan) -> Rounds:
        """Returns the cost model's description of a round under `plan`: which models it calls, and at which widths."""
        target = self.pipeline.target
        drafter = self.pipeline.planner.decoder(plan, 1).drafter
        widths = call_widths(target, drafter, self._platform)
        grower = drafter.other if isinstance(drafter, LookupDrafter) else drafter
        rounds = Rounds(
            slots=self._rows,
            widths=tuple(widths),
            billing=Billing.of(backbone(target), self._platform),
            cache_sizes=timers.cache_sizes(
                target, grower.expander if isinstance(grower, TreeDrafter) else None
            ),
        )
        if not isinstance(grower, TreeDrafter):
            return rounds
        draft, draft_round = timers.draft_roles(
            bool(grower.expander.models), plan.draft_bits, plan.draft_vocabulary
        )
        return dataclasses.replace(
            rounds,
            draft=draft,
            draft_round=draft_round,
            one_pass=grower.expander.one_pass,
            fed=grower.shape.fed,
        )

    def _calls(self, rounds: Rounds, counts: Stats, prompt_tokens: int) -> dict[str, float]:
        """Returns how often one batch makes each model call, by the call's name.

        `counts` has the statistics of each row in each round.
        """
        is_run = counts.rounds.any(0)
        nodes = (counts.drafted + counts.rounds).T[is_run]
        levels = (counts.levels if rounds.draft_round else counts.draft_calls).T[is_run]
        calls: dict[str, float] = collections.defaultdict(
            float, {f"{TARGET}, {PREFILL}": prompt_tokens}
        )
        # A draft model's prefill is counted. That of a drafter such as EAGLE-3 is too cheap to matter.
        if rounds.draft is not None and rounds.draft_round is None:
            calls[f"{rounds.draft}, {PREFILL}"] = prompt_tokens
        for role, *numbers in rounds.calls(np.asarray(nodes), np.asarray(levels)):
            for tokens, count, _ in np.broadcast(*numbers, nodes[:, 0]):
                calls[f"{role}, {np.round(tokens) / self._rows_in(role):g}"] += float(count)
        return dict(calls)


def comparable(runs: Sequence[Run]) -> Sequence[Run]:
    """Returns the runs (each batch's statistics), changed so that they all count the same kinds of model call.

    Older releases did not count the attention to a long context. If a resumed report has any run from one of those,
    that attention is removed from all the runs.
    """
    if all("context" in run for run in runs):
        return runs

    def without_attention(calls: Mapping[str, float]) -> dict[str, float]:
        return {
            name: count for name, count in calls.items() if not name.startswith(_ATTENTION_ROLES)
        }

    return [run | {"calls": without_attention(run["calls"])} for run in runs]


def seconds_of(run: Run, costs: CallSeconds) -> float:
    """Returns a run's estimated time: the sum over its kinds of model call of their count times their usual seconds."""
    return sum(count * float(usual_seconds(costs[name])) for name, count in run["calls"].items())


def speed_ratio(
    ours: Sequence[Run], theirs: Sequence[Run], costs: CallSeconds, *, prefill: bool = True
) -> dict[str, Any]:
    """Returns how many times faster `ours` is than `theirs`, on the same answers.

    The 95% interval comes from resampling both the answers and the repeats of the timings.
    """
    names = [name for name in costs if prefill or not name.endswith(PREFILL)]
    counts = np.array(
        [[[run["calls"].get(name, 0) for name in names] for run in runs] for runs in (ours, theirs)]
    )
    timings = np.array([costs[name] for name in names]).T

    def ratio(answers: np.ndarray, repeats: np.ndarray) -> np.ndarray:
        seconds = (counts[:, answers].sum(-2) * usual_seconds(timings[repeats], axis=-2)).sum(-1)
        return seconds[1] / seconds[0]

    return dict(zip(("ratio", "interval"), bootstrap(ratio, len(ours), len(timings)), strict=True))
