"""The fastest plan for a user's own prompts."""

import dataclasses
import os
from collections.abc import Callable, Sequence
from typing import Any

from tqdm.auto import tqdm

from mcsd_jax.core.prompts import Prompt
from mcsd_jax.core.tree import MAX_NODES, DynamicTree, parse_tree
from mcsd_jax.decode.plan import Plan, best_verifier, shapes_itself
from mcsd_jax.draft.sources.network import Network
from mcsd_jax.lab.corpus.answering import answers_to, work_folder
from mcsd_jax.lab.tune.estimate import Estimator, speed_ratio
from mcsd_jax.models.transformer import Transformer
from mcsd_jax.pipeline.pipeline import Pipeline
from mcsd_jax.planning import auto
from mcsd_jax.planning.measure import beam_for, measurement
from mcsd_jax.system.errors import InputError
from mcsd_jax.system.hosts import agreed

_LEAST_GAIN = 1.01  # under this, a change is as likely to be noise


@dataclasses.dataclass(frozen=True)
class Tuned:
    """The best plan, and each tried plan's tokens per call and estimated speed-up over plain decoding."""

    plan: Plan
    trials: list[dict[str, Any]]


def tune_plan(
    pipeline: Pipeline,
    prompts: Sequence[Prompt],
    *,
    batch_size: int = 1,
    work: str | os.PathLike[str] | None = None,
    seed: int = 0,
    progress: bool = True,
    **settings: Any,
) -> Tuned:
    """Start from the best automatic tree, and change one setting at a time. The target answers only once.

    Args:
        batch_size: the batch size to tune for.
        work: where to keep the answers, for a run that is stopped or repeated.
        settings: those of `Pipeline.generate` that are not part of a plan.
    """
    if pipeline.draft is None or shapes_itself(pipeline.draft):
        raise InputError("tuning needs a draft model, or a drafter that takes any tree; give the pipeline one")
    job = pipeline.prepare(prompts, plan=Plan(), batch_size=batch_size, seed=seed, **settings)
    if len(job.prompts) < batch_size:
        raise InputError(f"tuning for a batch of {batch_size} needs at least as many prompts, got {len(job.prompts)}")
    measured = measurement(pipeline.target, pipeline.draft, pipeline.tokenizer, batch_size, refresh=True)  # type: ignore[arg-type]
    start = auto.best_tree(measured, use_head=pipeline.head is not None).plan
    # Plans are ranked under the paper's rule, which can be replayed. The stronger rule helps them all alike.
    best = dataclasses.replace(start, verifier="without_replacement", drafter=pipeline.planner.drafter_name)
    with answers_to(pipeline, job, None if work is None else work_folder(work, work), progress=progress) as corpus:
        estimator = Estimator(pipeline, corpus, job, batch_size)
        counts = {plan: estimator.count(plan) for plan in (Plan(), best)}
        for vary in tqdm(_variations(pipeline), "tuning", disable=not progress):
            others = [plan for plan in vary(best) if plan != best]
            counts |= {plan: estimator.count(plan) for plan in others if plan not in counts}
            costs = estimator.time([best, *others], repeats=9)
            gains = [_LEAST_GAIN, *(speed_ratio(counts[plan], counts[best], costs)["ratio"] for plan in others)]
            best = [best, *others][agreed(gains.index(max(gains)))]
        costs = estimator.time(list(counts))
    trials = [
        {
            "plan": plan.to_dict(),
            "tokens_per_call": sum(run["tokens"] for run in runs) / sum(run["rounds"] for run in runs),
            "speed_up": speed_ratio(runs, counts[Plan()], costs),
        }
        for plan, runs in counts.items()
    ]
    return Tuned(dataclasses.replace(best, verifier=best_verifier(best.tree)), trials)


def _variations(pipeline: Pipeline) -> list[Callable[[Plan], list[Plan]]]:
    def sizes(plan: Plan) -> list[Plan]:
        tree = parse_tree(plan.tree or "dynamic")
        shapes = {tree.size // 2: tree.depth, 2 * tree.size: tree.depth + 2}
        return [
            dataclasses.replace(plan, tree=str(DynamicTree(size=size, depth=depth, beam=beam_for(size))))
            for size, depth in shapes.items()
            if 2 <= size <= MAX_NODES
        ]

    def thresholds(plan: Plan) -> list[Plan]:
        values = (round((plan.stop_threshold or 0) + step, 2) for step in (-0.15, 0.15))
        return [dataclasses.replace(plan, stop_threshold=min(value, 1.0)) for value in values]

    def switching(name: str) -> Callable[[Plan], list[Plan]]:
        return lambda plan: [dataclasses.replace(plan, **{name: not getattr(plan, name)})]  # type: ignore[arg-type]

    variations = [sizes, thresholds, *[switching("use_head")] * (pipeline.head is not None)]
    if isinstance(getattr(pipeline.draft, "expander", pipeline.draft), Transformer | Network):
        variations.append(switching("int8_draft"))
    return [*variations, lambda _: [Plan(), Plan(lookup=True)]]
