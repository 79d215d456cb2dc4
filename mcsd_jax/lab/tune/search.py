"""The fastest plan for a user's own prompts."""

import dataclasses
import os
from collections.abc import Callable, Sequence
from typing import Any

from tqdm.auto import tqdm

from mcsd_jax.core.prompts import Prompt
from mcsd_jax.core.tree import MAX_NODES, DynamicTree
from mcsd_jax.decode.arguments import DEFAULT_STOP_THRESHOLD
from mcsd_jax.decode.plan import Plan
from mcsd_jax.draft.growing import TreeDrafter
from mcsd_jax.draft.sources.network import Network
from mcsd_jax.draft.translated import untranslated
from mcsd_jax.lab.corpus.answering import answers_to, work_folder
from mcsd_jax.lab.tune.estimate import CallSeconds, Estimator, speed_ratio
from mcsd_jax.models.protocol import placement_of
from mcsd_jax.models.shrink import bits_of
from mcsd_jax.models.transformer import Transformer
from mcsd_jax.pipeline.pipeline import Pipeline
from mcsd_jax.planning import auto
from mcsd_jax.planning.costs import CacheUse
from mcsd_jax.system.errors import InputError
from mcsd_jax.system.hosts import agreed
from mcsd_jax.verify import INVARIANT_RULE

# A plan must be this many times faster to replace the best so far. A smaller gain may be noise.
_MIN_GAIN = 1.01


@dataclasses.dataclass(frozen=True)
class Tuned:
    """The best plan, and each tried plan's tokens per target call and estimated speed-up over plain decoding."""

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
    """Searches for the fastest plan for these prompts.

    It starts from the tree that `tree="auto"` would choose, and changes one setting at a time.

    The target answers each prompt only once, and every plan is replayed on those answers.

    Args:
        batch_size: the batch size to tune for.
        work: where to keep the answers, for a run that is stopped or repeated.
        settings: those of `Pipeline.generate` that are not part of a plan.
    """
    if not isinstance(pipeline.planner.drafter, TreeDrafter):
        raise InputError(
            "tuning needs a draft model, or a drafter that takes any tree; give the pipeline one"
        )
    job = pipeline.prepare(prompts, plan=Plan(), batch_size=batch_size, seed=seed, **settings)
    if len(job) < batch_size:
        raise InputError(
            f"tuning for a batch of {batch_size} needs at least as many prompts, got {len(job)}"
        )
    measured = pipeline.planner.measured(refresh=True)
    limits = [task.max_new_tokens for task in job.tasks]
    start, _ = auto.best_tree(
        measured, batch_size, CacheUse.expected([len(task.tokens) for task in job.tasks], limits)
    )
    with answers_to(
        pipeline, job, None if work is None else work_folder(work, work), progress=progress
    ) as corpus:
        estimator = Estimator(pipeline, corpus, job, batch_size)
        # The `coupled` rule can replay sampled answers only if they were sampled under it. Answers that an earlier
        # release stored were not, so those are replayed under `Plan`'s default rule.
        rule = INVARIANT_RULE if estimator.can_couple else Plan.verifier
        best = Plan.of(
            start,
            verifier=rule,
            use_head=pipeline.head is not None,
            drafter=pipeline.planner.drafter_name,
        )
        plain = Plan(verifier=rule)
        counts = {plan: estimator.count(plan) for plan in (plain, best)}

        def costs_of(plans: Sequence[Plan], repeats: int) -> CallSeconds:
            return estimator.time(plans, (run for plan in plans for run in counts[plan]), repeats)

        for vary in tqdm(
            _variations(pipeline, *auto.depths(measured)), "tuning", disable=not progress
        ):
            others = [plan for plan in dict.fromkeys(vary(best)) if plan != best]
            if not others:
                continue
            counts |= {plan: estimator.count(plan) for plan in others if plan not in counts}
            costs = costs_of([best, *others], 9)
            gains = [
                _MIN_GAIN,
                *(speed_ratio(counts[plan], counts[best], costs)["ratio"] for plan in others),
            ]
            best = [best, *others][agreed(gains.index(max(gains)))]
        costs = costs_of(list(counts), 25)
    trials = [
        {
            "plan": plan.to_dict(),
            "tokens_per_call": sum(run["tokens"] for run in runs)
            / sum(run["rounds"] for run in runs),
            "speed_up": speed_ratio(runs, counts[plain], costs),
        }
        for plan, runs in counts.items()
    ]
    return Tuned(Plan.of(best, verifier=INVARIANT_RULE), trials)


def _variations(
    pipeline: Pipeline, usual_depth: int, full_depth: int
) -> list[Callable[[Plan], list[Plan]]]:
    """Returns the steps of the search, in order.

    Each is a function that takes the best plan so far, and returns variants of it to try.
    """

    def sizes(plan: Plan) -> list[Plan]:
        tree = plan.parsed_tree or DynamicTree()
        stop = plan.stop_threshold or DEFAULT_STOP_THRESHOLD
        sizes = (
            size for size in (tree.size // 2, tree.size, 2 * tree.size) if 2 <= size <= MAX_NODES
        )
        depth = full_depth if tree.depth > usual_depth else usual_depth
        return [
            Plan.of(plan, tree=str(auto.dynamic_tree(size, depth)), stop_threshold=stop)
            for size in sizes
        ]

    def depths(plan: Plan) -> list[Plan]:
        tree = plan.parsed_tree or DynamicTree()
        if not isinstance(tree, DynamicTree):
            return []
        return [
            Plan.of(plan, tree=str(auto.dynamic_tree(tree.size, depth)))
            for depth in (usual_depth, full_depth)
        ]

    def moving(name: str, step: float) -> Callable[[Plan], list[Plan]]:
        def moved(plan: Plan) -> list[Plan]:
            values = (
                round(min(max((getattr(plan, name) or 0) + each, 0.0), 1.0), 2)
                for each in (-step, step)
            )
            return [
                Plan.of(plan, **{name: value or None})
                for value in values
                if plan.stop_threshold is not None
            ]

        return moved

    def switching(name: str) -> Callable[[Plan], list[Plan]]:
        return lambda plan: [Plan.of(plan, **{name: not getattr(plan, name)})]

    def quantisations(plan: Plan) -> list[Plan]:
        return [Plan.of(plan, int8_draft=bits == 8, int4_draft=bits == 4) for bits in (None, 8, 4)]

    def shorter_vocabulary(plan: Plan) -> list[Plan]:
        ways = placement_of(pipeline.draft).model_ways
        return [
            Plan.of(plan, draft_vocabulary=max(pipeline.target.vocab_size // (2 * ways), 1) * ways)
        ]

    def chains(plan: Plan) -> list[Plan]:
        fixed = {"stop_threshold": None, "node_threshold": None, "use_head": False}
        return [Plan.of(plan, tree=f"chain:{depth}", **fixed) for depth in (2, 3)]

    def no_drafter(plan: Plan) -> list[Plan]:
        return [Plan(verifier=plan.verifier, lookup=lookup) for lookup in (False, True)]

    variations = [sizes, depths, moving("stop_threshold", 0.15), moving("node_threshold", 0.1)]
    if pipeline.head is not None:
        variations.append(switching("use_head"))
    model = untranslated(pipeline.draft)
    if isinstance(model, Transformer):
        if bits_of(model.weights) > 8:
            variations.append(quantisations)
        variations.append(shorter_vocabulary)
    elif isinstance(getattr(pipeline.draft, "expander", pipeline.draft), Transformer | Network):
        variations.append(switching("int8_draft"))
    return [*variations, chains, no_drafter]
