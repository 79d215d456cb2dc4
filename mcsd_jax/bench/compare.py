"""Timing several systems on the same prompts, taking turns so that a noisy machine treats them alike."""

import contextlib
import dataclasses
import hashlib
import importlib.metadata
import json
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
from tqdm.auto import tqdm

from mcsd_jax import __version__, hardware
from mcsd_jax.bench.peers import Peers
from mcsd_jax.bench.summary import PLAIN, summarise
from mcsd_jax.checkpoints.files import read_json
from mcsd_jax.pipeline.job import Job
from mcsd_jax.pipeline.pipeline import Pipeline
from mcsd_jax.pipeline.prompts import PromptRow
from mcsd_jax.sharding import on_first_process
from mcsd_jax.textfiles import write_json

VERSION = 1

Counts = dict[str, Any]
System = Callable[[Job, Sequence[int]], Counts]


def compare(
    pipeline: Pipeline,
    rows: Sequence[PromptRow],
    systems: Mapping[str, Mapping[str, Any]],
    *,
    temperatures: Sequence[float | None] = (None,),
    peers: bool = False,
    out: Path | None = None,
    progress: bool = True,
    **settings: Any,
) -> dict[str, Any]:
    """Time each system on each prompt, prefill included and compilation left out, and return the report.

    Args:
        systems: by name, the settings of `Pipeline.generate` that are each one's own. `PLAIN` names the baseline.
        temperatures: each is a comparison of its own; None is the checkpoint's.
        peers: also time `transformers`.
        out: the report is kept here after every measurement, and a run that finds one goes on from it.
        settings: those of `Pipeline.generate` that all systems share.
    """
    prompts, settings = [row.prompt for row in rows], {"seed": 0, "batch_size": 1, **settings}
    cases = [
        {
            name: pipeline.prepare(prompts, temperature=temperature, **{**settings, **own})
            for name, own in systems.items()
        }
        for temperature in temperatures
    ]
    first = next(iter(cases[0].values()))
    if peers and first.batch_size > 1:
        raise ValueError("transformers' assisted generation takes one prompt at a time; use a batch size of 1")
    report = _open_report(out, _resolved(pipeline, cases, peers))

    for name, job in cases[0].items():
        report["compile_seconds"].setdefault(name, job.compile())
        job.warm_up()
    held = {id(leaf): leaf for job in cases[0].values() for leaf in jax.tree.leaves((pipeline.draft, job.decoder))}
    report["weight_bytes"] = sum(
        leaf.addressable_shards[0].data.nbytes for leaf in held.values() if isinstance(leaf, jax.Array)
    )

    with contextlib.ExitStack() as stack:
        runners: dict[str, System] = dict.fromkeys(systems, _time_ours)
        if peers:
            runners |= _start_peers(stack, pipeline, first, report)
        names = list(runners)
        turns = [
            (case, indices, names[(turn + number) % len(names)])  # no system always follows the same one
            for number, indices in enumerate(first.batches())
            for case in cases
            for turn in range(len(names))
        ]
        done = len(report["runs"])
        for case, indices, name in tqdm(turns[done:], "timing", total=len(turns), initial=done, disable=not progress):
            job = case.get(name) or next(iter(case.values()))
            place = {
                "system": name,
                "temperature": job.settings()["temperature"],
                "prompt": indices[0],
                "group": rows[indices[0]].group,
            }
            report["runs"].append(place | runners[name](job, indices))
            report["peak_memory_bytes"] = max(report["peak_memory_bytes"], hardware.peak_memory())
            _save(out, report)
    report["summary"] = summarise(report["runs"], baseline=PLAIN)
    _save(out, report)
    return report


def environment() -> dict[str, str]:
    """What a figure was measured on."""
    versions = {name: importlib.metadata.version(name) for name in ("jax", "transformers")}
    return {"hardware": hardware.description(), "mcsd_jax": __version__, **versions}


def _time_ours(job: Job, indices: Sequence[int]) -> Counts:
    began = time.perf_counter()
    answers = job.run(indices)
    seconds = time.perf_counter() - began
    stats = jax.tree.map(lambda *counts: sum(counts), *(answer.stats for answer in answers))
    return {"seconds": seconds, "tokens": sum(len(answer.tokens) for answer in answers), **dataclasses.asdict(stats)}


def _start_peers(
    stack: contextlib.ExitStack, pipeline: Pipeline, job: Job, report: dict[str, Any]
) -> dict[str, System]:
    models = pipeline.describe()
    peers = stack.enter_context(Peers.start(models["target"], models["draft"]))
    if "peer_trials" not in report:
        report["peer_trials"] = peers.time_dtypes(sorted(job.tokens, key=len)[len(job.tokens) // 2], job.settings())
    peers.dtypes = {name: min(trials, key=trials.get) for name, trials in report["peer_trials"].items()}
    report["peer_dtypes"] = peers.dtypes

    def system(name: str) -> System:
        return lambda job, indices: peers.run(
            name, job.tokens[indices[0]], job.settings(), job.decoder.eos_ids.tolist(), job.seed + indices[0]
        )

    return {name: system(name) for name in peers.dtypes}


def _resolved(pipeline: Pipeline, cases: Sequence[Mapping[str, Job]], peers: bool) -> dict[str, Any]:
    jobs = [next(iter(case.values())) for case in cases]
    return {
        **environment(),
        **pipeline.describe(),
        "plans": {name: job.plan.to_dict() for name, job in cases[0].items()},
        "sampling": [job.settings() for job in jobs],
        "prompts": len(jobs[0].prompts),
        "prompts_sha256": hashlib.sha256(json.dumps(jobs[0].tokens).encode()).hexdigest(),
        "seed": jobs[0].seed,
        "batch_size": jobs[0].batch_size,
        "peers": peers,
    }


def _open_report(path: Path | None, settings: Mapping[str, Any]) -> dict[str, Any]:
    report: dict[str, Any] = {"format": "bench", "version": VERSION, "settings": settings}
    report |= {"compile_seconds": {}, "peak_memory_bytes": 0, "runs": []}
    if path is None or not path.exists():
        _save(path, report)  # a place that cannot be written fails now, not after the work
        return report
    earlier = read_json(path)
    if (
        any(not isinstance(earlier.get(name), type(value)) for name, value in report.items())
        or earlier["format"] != "bench"
    ):
        raise ValueError(f"{path} is not a report of mcsd bench on prompts; write to another file")
    if earlier["version"] != VERSION:
        raise ValueError(f"{path} has format version {earlier['version']}; upgrade mcsd-jax, or write to another file")
    if changed := [name for name, value in settings.items() if earlier["settings"].get(name) != value]:
        raise ValueError(f"{path} is from a run that differs in {', '.join(changed)}; write to another file")
    return earlier


def _save(path: Path | None, report: Mapping[str, Any]) -> None:
    if path is not None:
        on_first_process(write_json, path, report)
