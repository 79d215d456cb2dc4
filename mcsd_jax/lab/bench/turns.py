"""Times whole answers under several plans, and by other programs, on the same prompts.

This makes the report of `mcsd bench` and `compare`.
"""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from tqdm.auto import tqdm

from mcsd_jax.decode.plan import is_word
from mcsd_jax.draft.translated import TranslatedDraft
from mcsd_jax.kernels import hardware
from mcsd_jax.lab.bench import reports
from mcsd_jax.lab.bench.drift import drift_totals
from mcsd_jax.lab.bench.llama_cpp import time_llama_cpp
from mcsd_jax.lab.bench.peers import ASSISTED, start_peers
from mcsd_jax.lab.bench.steps import bytes_on_device
from mcsd_jax.lab.bench.summary import summarise
from mcsd_jax.lab.corpus.identity import plan_code_identity, sampling_identity
from mcsd_jax.loading.identity import digest, model_identity
from mcsd_jax.models.protocol import devices_of
from mcsd_jax.pipeline.job import Job
from mcsd_jax.pipeline.pipeline import Pipeline
from mcsd_jax.planning.planner import PLAN_SETTINGS
from mcsd_jax.system.errors import InputError
from mcsd_jax.system.timing import Stopwatch, take_turns
from mcsd_jax.text.prompt_files import PromptRow

_NOT_IN_TRANSFORMERS = ("presence_penalty", "frequency_penalty", "stop")
_OWN_MODELS = ("draft", "head")

Counts = dict[str, float]
System = Callable[[Job, Sequence[int]], Counts]


def time_systems(
    pipeline: Pipeline,
    rows: Sequence[PromptRow],
    systems: Mapping[str, Mapping[str, Any]],
    *,
    temperatures: Sequence[float | None] = (None,),
    peers: Sequence[str] = (),
    servers: Mapping[str, Sequence[str]] | None = None,
    out: Path | None = None,
    progress: bool = True,
    drift: bool | None = None,
    **settings: Any,
) -> dict[str, Any]:
    """Times each system (a named way to decode) on each prompt, prefill included and compilation left out, and returns
    the report.

    Args:
        systems: maps each system's name to its own settings of `Pipeline.generate`, which may include a `draft` or an
            acceptance `head`. The first system is the baseline.
        temperatures: the systems are compared at each of these. None means the checkpoint's default.
        peers: which of `transformers`' ways to generate are timed too, by their names in `peers.py`.
        servers: by name, the addresses of each `llama-server` to time too: one for all, or one per temperature.
        out: the report is kept here after every measurement, and a run that finds one resumes it.
        drift: whether to measure how far each answer is from the target's distribution; by default, only if a system
            has a custom verification rule.
        settings: those of `Pipeline.generate` that all systems share.
    """
    prompts = [row.prompt for row in rows]
    settings = {"seed": 0, "batch_size": 1, "prefix_cache": False, **settings}
    # A resumed run reuses its stored plans, since `tree="auto"` depends on timings and might now choose another tree.
    earlier = {name: {"plan": plan} for name, plan in reports.stored_plans(out).items()}
    pipelines = {name: _pipeline_of(own, pipeline) for name, own in systems.items()}
    if "samples" in settings or any("samples" in own for own in systems.values()):
        raise InputError(
            "a comparison times one answer to each prompt; repeat the prompts in place of samples"
        )
    if any(np.ndim(own.get("stop_threshold", 0)) for own in (settings, *systems.values())):
        raise InputError(
            "stop_threshold must be one number; give each threshold a system of its own"
        )
    if not rows or any("temperature" in own for own in systems.values()):
        raise InputError("a comparison needs prompts, and the same temperature for every system")

    def job_of(name: str, temperature: float | None) -> Job:
        own = {key: value for key, value in systems[name].items() if key not in _OWN_MODELS}
        job = pipelines[name].prepare(
            prompts, temperature=temperature, **{**settings, **earlier.get(name, {}), **own}
        )
        earlier.setdefault(name, {"plan": job.plan})  # A system uses one plan at all temperatures.
        return job

    cases = [{name: job_of(name, temperature) for name in systems} for temperature in temperatures]
    first = _baseline(cases[0])
    servers = servers or {}
    if any(len(urls) not in (1, len(cases)) for urls in servers.values()):
        raise InputError(
            f"give one llama.cpp server, or one for each of the {len(cases)} temperatures"
        )
    if (peers or servers) and first.batch_size > 1:
        raise InputError("peers take one prompt at a time; use a batch size of 1")
    if ASSISTED in peers and isinstance(pipeline.draft, TranslatedDraft):
        raise InputError(
            "assisted generation is timed only with one tokenizer; leave it out beside translate_draft"
        )
    drift = _measures_drift(drift, list(cases[0].values()))
    if peers:
        _require_supported("transformers", first, _NOT_IN_TRANSFORMERS)
    if servers:
        _require_supported("llama.cpp", first, ("min_new_tokens",))
    resolved = reports.settings_of(pipeline, [_baseline(case) for case in cases])
    resolved["peers"] = [*peers, *servers]
    resolved["plans"] = {name: job.plan.to_dict() for name, job in cases[0].items()}
    resolved["systems"] = {name: [case[name].settings() for case in cases] for name in systems}
    resolved["systems_identity_sha256"] = digest(
        [
            [
                sampling_identity(job),
                systems[name].get("draft") and model_identity(systems[name]["draft"]),
            ]
            for name, job in cases[0].items()
        ]
    )
    jobs = cases[0].values()
    # The digest of a user's own code serves only to check a resumed run. Computing it traces each system's
    # program, so it is skipped when no report is stored.
    if out is not None:
        resolved["own_code_identity_sha256"] = digest(
            [plan_code_identity(job.pipe.planner, job.plan) for job in jobs]
        )
    heads = {
        name: model_identity(pipelines[name].head) for name, own in systems.items() if "head" in own
    }
    if heads:
        resolved["heads_sha256"] = digest(heads)
    resolved["systems_options_identity_sha256"] = digest(
        [_options_of(job, {**settings, **systems[name]}) for name, job in cases[0].items()]
    )
    empty: reports.Report = {
        "compile_seconds": {},
        "working_bytes": {},
        "peak_memory_bytes": 0,
        "runs": [],
    }
    report = reports.open_report(
        out, "bench", resolved, adds_timings=lambda report: "summary" not in report, **empty
    )
    if "summary" in report:
        return report

    for name, job in cases[0].items():
        watch = Stopwatch()
        report["working_bytes"][name] = _warm_up(job)
        report["compile_seconds"].setdefault(name, watch.seconds())
    models = [pipeline.draft, *(job.pipe.planner.decoder(job.plan, 1) for job in cases[0].values())]
    held = {id(leaf): leaf for leaf in jax.tree.leaves(models)}
    report["weight_bytes"] = bytes_on_device(
        [leaf for leaf in held.values() if isinstance(leaf, jax.Array)]
    )

    with contextlib.ExitStack() as stack:
        runners: dict[str, System] = dict.fromkeys(systems, functools.partial(_time_ours, drift))
        if peers:
            runners |= stack.enter_context(start_peers(pipeline.describe(), peers, first, report))
        in_order = [each["temperature"] for each in resolved["sampling"]]
        runners |= {
            name: functools.partial(time_llama_cpp, urls, in_order)
            for name, urls in servers.items()
        }
        # A server's first answer may compile or load its weights, which our own times leave out too.
        for name, case in itertools.product(servers, cases):
            runners[name](_baseline(case), [0])
        for run in _remaining_runs(runners, cases, rows, len(report["runs"]), progress):
            report["runs"].append(run)
            peak = hardware.peak_memory(devices_of(pipeline.target))
            report["peak_memory_bytes"] = max(report["peak_memory_bytes"], peak)
            reports.save(out, report)
    report["summary"] = summarise(report["runs"], baseline=next(iter(systems)))
    reports.save(out, report)
    return report


def _remaining_runs(
    systems: Mapping[str, System],
    jobs_by_temperature: Sequence[Mapping[str, Job]],
    rows: Sequence[PromptRow],
    done: int,
    progress: bool,
) -> Iterator[dict[str, Any]]:
    """Lets the systems take turns on each batch of prompts at each temperature, and yields the report's runs.

    The first `done` runs are left out. A stored report records only how many it has, so their order must not change.
    """

    def run(name: str, case: tuple[Mapping[str, Job], Sequence[int]]) -> dict[str, Any]:
        jobs, indices = case
        # An outside system, such as `transformers` or llama.cpp, has no job of its own, and takes the baseline's
        # prompts and settings.
        job = jobs.get(name) or _baseline(jobs)
        labels = {
            "system": name,
            "temperature": job.settings()["temperature"],
            "prompt": indices[0],
            "group": rows[indices[0]].group,
        }
        return labels | systems[name](job, indices)

    batches = _baseline(jobs_by_temperature[0]).batches()
    cases = [(jobs, indices) for indices in batches for jobs in jobs_by_temperature]
    turns = take_turns(
        {name: functools.partial(run, name) for name in systems},
        cases,
        rotate_every=len(jobs_by_temperature),
        skip=done,
    )
    total = len(cases) * len(systems)
    for _, _, result in tqdm(turns, "timing", total=total, initial=done, disable=not progress):
        yield result


def _baseline(jobs: Mapping[str, Job]) -> Job:
    """Returns the first system's job, with which the others are compared."""
    return next(iter(jobs.values()))


def _warm_up(job: Job) -> int:
    """Compiles all of a job's programs, and returns the most bytes of working memory that one needs."""
    working_bytes = job.warm_up(range(len(job)), measure=True)
    last_batch = job.batches()[-1]
    # The last batch may have fewer rows than the others, and then needs its own compiled programs.
    if len(last_batch) < job.batch_size:
        working_bytes = max(working_bytes, job.warm_up(last_batch, measure=True))
    return working_bytes


def _require_supported(peer: str, job: Job, unsupported: Sequence[str]) -> None:
    """Raises if the job uses one of the settings that this peer cannot be given."""
    for name in unsupported:
        if job.settings().get(name):
            raise InputError(f"{peer} cannot be given the same {name}; leave out one of the two")


def _pipeline_of(system: Mapping[str, Any], shared: Pipeline) -> Pipeline:
    """Returns the shared pipeline, or one with the same target if the system has its own draft or head."""
    if not any(name in system for name in _OWN_MODELS):
        return shared
    return Pipeline(
        shared.target, system.get("draft", shared.draft), shared.tokenizer, head=system.get("head")
    )


def _measures_drift(wanted: bool | None, jobs: Sequence[Job]) -> bool:
    """Returns whether to measure how far the answers are from the target's distribution.

    If the caller has not said, that is done only for a user's own verification rule, which may be lossy.
    """
    is_constrained = any(task.grammar is not None for job in jobs for task in job.tasks)
    if wanted and is_constrained:
        raise InputError("drift cannot be measured under a constraint; leave out one of the two")
    has_own_rule = any(not isinstance(job.plan.verifier, str) for job in jobs)
    if wanted is not None:
        return wanted
    return has_own_rule and not is_constrained


def _options_of(job: Job, given: Mapping[str, Any]) -> list[object]:
    """Returns the options, other than the plan and the sampling settings, that change a system's timings.

    A resumed run must have the same ones.
    """
    # A resumed run reuses the stored plan, so comparing plans would not show that the user has dropped a setting such
    # as `tree`. So we also compare which of the plan's settings the user passed.
    named = (
        name for name, value in given.items() if value is not None and not is_word(value, "auto")
    )
    tasks = [[task.tokens, task.seed, task.key_number] for task in job.tasks]
    return [
        sorted({*PLAN_SETTINGS, "plan"}.intersection(named)),
        job.batch_size,
        bool(job.prefix_cache),
        tasks,
    ]


def _time_ours(drift: bool, job: Job, indices: Sequence[int]) -> Counts:
    """Answers the job's prompts at these `indices`, and returns the seconds and the totals of their statistics."""
    watch = Stopwatch()
    answers = job.run(indices)
    seconds = watch.seconds()
    stats = jax.tree.map(lambda *counts: sum(counts), *(answer.stats for answer in answers))
    counts = {
        "seconds": seconds,
        "tokens": sum(len(answer.tokens) for answer in answers),
        **dataclasses.asdict(stats),
    }
    if drift:
        tasks = [job.task(index) for index in indices]
        counts |= drift_totals(
            job.pipe.planner.target, tasks, [answer.tokens for answer in answers]
        )
    return counts
