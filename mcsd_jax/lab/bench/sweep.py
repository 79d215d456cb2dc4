"""Compares many plans cheaply, as SpecDec++ does.

The target answers each prompt once, each plan is replayed on those answers to count its model calls, and the calls are
priced by their measured times.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tqdm.auto import tqdm

from mcsd_jax.core.tree import DynamicTree
from mcsd_jax.decode.plan import Plan
from mcsd_jax.lab.bench import reports
from mcsd_jax.lab.bench.summary import (
    figures,
    format_by_set,
    format_ratio,
    format_setting,
    format_table,
    grouped,
    named_plans,
)
from mcsd_jax.lab.corpus.answering import answers_to, work_folder
from mcsd_jax.lab.corpus.identity import plan_code_identity
from mcsd_jax.lab.replay import check_replayable
from mcsd_jax.lab.tune.estimate import (
    CallSeconds,
    Estimator,
    Run,
    comparable,
    seconds_of,
    speed_ratio,
)
from mcsd_jax.loading.identity import digest
from mcsd_jax.pipeline.pipeline import Pipeline
from mcsd_jax.system.errors import InputError
from mcsd_jax.text.prompt_files import PromptRow

FIXED_CHAIN = "chain, fixed"


def sweep(
    pipeline: Pipeline,
    rows: Sequence[PromptRow],
    plans: Sequence[Plan],
    *,
    temperatures: Sequence[float | None] = (None,),
    out: Path | None = None,
    work: Path | None = None,
    progress: bool = True,
    **settings: Any,
) -> reports.Report:
    """Estimates the speed of many plans without decoding with each, and returns the report.

    The target answers each prompt once. Each plan is replayed on those answers to count its model calls, and each kind
    of model call is timed on its own.

    The arguments are those of `time_systems`. The answers are kept in `work`, by default beside `out`.
    """
    for plan in plans:
        if not plan.tree_attention or plan.tail_rows or plan.adaptive:
            raise InputError(
                "a replay cannot show what tree_attention, tail_rows or adaptive changes, "
                f"so time the plan {plan} instead"
            )
    named = named_plans([Plan(), *plans])
    settings = {"seed": 0, "batch_size": 1, **settings, "plan": Plan()}
    jobs = [
        pipeline.prepare([row.prompt for row in rows], temperature=each, **settings)
        for each in temperatures
    ]
    for job in jobs:
        for plan in plans:
            check_replayable(pipeline.planner.decoder(plan, 1), job.shared_settings().sampling)
    report = reports.open_report(out, "sweep", reports.settings_of(pipeline, jobs), runs=[])
    # A resumed run may add plans, so each plan is checked against the stored report by its own hash. Older reports have
    # no such hashes, and pass the check.
    identities = {
        name: digest([plan.to_dict(), plan_code_identity(pipeline.planner, plan)])
        for name, plan in named.items()
    }
    earlier = report.get("plan_identities", {})
    for name, identity in identities.items():
        if earlier.get(name, identity) != identity:
            raise InputError(
                f"{out} has other settings or code for the plan {name}; write to another file"
            )
    if "summary" in report and report.get("plans", {}).keys() == named.keys():
        return report
    report["plan_identities"] = earlier | identities
    for job in jobs:
        temperature = job.settings()["temperature"]
        done = {run["system"] for run in report["runs"] if run["temperature"] == temperature}
        with answers_to(
            pipeline, job, work or (out and work_folder(out, None)), progress=progress
        ) as corpus:
            estimator = Estimator(pipeline, corpus, job, job.batch_size)
            for name in tqdm(
                [name for name in named if name not in done], "replaying", disable=not progress
            ):
                for run in estimator.count(named[name]):
                    place = {
                        "system": name,
                        "temperature": temperature,
                        "group": rows[run["prompt"]].group,
                    }
                    report["runs"].append(place | run)
                reports.save(out, report)
    report["plans"] = {name: plan.to_dict() for name, plan in named.items()}
    # A resumed report's counts of model calls may come from another machine. The calls are timed on the current one, so
    # the report records the current environment.
    report["settings"] |= reports.environment(pipeline.target)
    runs = comparable([run for run in report["runs"] if run["system"] in named])
    report["call_seconds"] = estimator.time(list(named.values()), runs)
    report["summary"] = summarise(runs, named, report["call_seconds"])
    reports.save(out, report)
    return report


def kind_of(plan: Plan) -> str:
    """Names a plan's shape and what stops its drafting, such as "chain, fixed" or "dynamic tree, head"."""
    tree = plan.parsed_tree
    if tree is None:
        return str(plan)
    if isinstance(tree, DynamicTree):
        shape = "dynamic tree"
    elif tree.is_chain:
        shape = "chain"
    else:
        shape = "tree"
    if plan.use_head:
        return f"{shape}, head"
    if plan.stop_threshold is not None or isinstance(tree, DynamicTree):
        return f"{shape}, confidence"
    return f"{shape}, fixed"


def summarise(
    runs: Sequence[Run], plans: Mapping[str, Plan], costs: CallSeconds
) -> list[dict[str, Any]]:
    """Returns a summary row for each temperature and plan. A row's `against` field has its speed relative to the
    fastest plan of each kind, such as "chain, fixed".
    """
    summary = []
    timed = [run | {"seconds": seconds_of(run, costs)} for run in runs]
    for temperature, at_temperature in grouped(timed, "temperature").items():
        systems = grouped(at_temperature, "system")
        by_speed = sorted(systems, key=lambda name: figures(systems[name])["tokens_per_second"])
        best = {kind_of(plans[name]): systems[name] for name in by_speed}
        for name, own in systems.items():
            row = {
                "temperature": temperature,
                "system": name,
                "kind": kind_of(plans[name]),
                **figures(own),
            }
            row["best_of_kind"] = best[row["kind"]] is own
            row["against"] = {
                kind: speed_ratio(own, theirs, costs) for kind, theirs in best.items()
            }
            row["against_without_prefill"] = {
                kind: speed_ratio(own, theirs, costs, prefill=False)
                for kind, theirs in best.items()
            }
            row["baseline"] = str(Plan())
            plain = grouped(systems[str(Plan())], "group")
            row["groups"] = {
                group: figures(part) | {"speed_up": speed_ratio(part, plain[group], costs)}
                for group, part in grouped(own, "group").items()
            }
            summary.append(row)
    return summary


def format_sweep(report: reports.Report) -> str:
    rows = [
        [
            f"{row['temperature']:g}",
            f"{row['system']} *" if row["best_of_kind"] else row["system"],
            *(
                f"{row[name]:.3f}"
                for name in ("tokens_per_call", "discard_rate", "verification_rate")
            ),
            format_ratio(row["against"][str(Plan())]),
            *(
                format_ratio(row[name].get(FIXED_CHAIN), digits=3)
                for name in ("against", "against_without_prefill")
            ),
        ]
        for row in report["summary"]
    ]
    header = [
        "temperature",
        "plan",
        "tokens/call",
        "discard rate",
        "verification rate",
        "speed-up (95%)",
    ]
    notes = [
        "speeds follow from call counts and the measured cost of a call; * marks the fastest plan of each kind",
        format_setting(report),
    ]
    by_set = format_by_set(report["summary"])
    return by_set + format_table(
        [*header, "over the best fixed chain", "without prefill"], rows, notes
    )
