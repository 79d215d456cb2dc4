"""Reports on disk: saved after every measurement, so that a run which finds one goes on from it."""

import importlib.metadata
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from mcsd_jax import __version__
from mcsd_jax.kernels import hardware
from mcsd_jax.loading.files import CheckpointError, read_json
from mcsd_jax.loading.identity import digest, require_same_run
from mcsd_jax.models.protocol import Model, devices_of
from mcsd_jax.pipeline.job import Job
from mcsd_jax.pipeline.pipeline import Pipeline
from mcsd_jax.system.errors import InputError
from mcsd_jax.system.files import write_json
from mcsd_jax.system.hosts import on_first_process

VERSION = 1

Report = dict[str, Any]


def environment(target: Model) -> dict[str, str]:
    """What a figure was measured on."""
    versions = {name: importlib.metadata.version(name) for name in ("jax", "transformers")}
    devices = devices_of(target)
    kernels = "native" if hardware.native_build(devices) else "XLA"
    return {"hardware": hardware.description(devices), "kernels": kernels, "mcsd_jax": __version__, **versions}


def settings_of(pipeline: Pipeline, jobs: Sequence[Job]) -> dict[str, Any]:
    """What a resumed run must share with the first. There is a job for each temperature."""
    return {
        **environment(pipeline.target),
        **pipeline.describe(),
        "sampling": [job.settings() for job in jobs],
        "prompts": len(jobs[0].prompts),
        "prompts_sha256": digest(jobs[0].tokens),
        "seed": jobs[0].seed,
        "batch_size": jobs[0].batch_size,
    }


def open_report(path: Path | None, kind: str, settings: Mapping[str, Any], **empty: Any) -> Report:
    """The report in `path` if it is of this run, or else a new one with the `empty` fields."""
    report = {"format": kind, "version": VERSION, "settings": dict(settings), **empty}
    if path is None or not path.exists():
        save(path, report)  # a place that cannot be written fails now, not after the work
        return report
    earlier = _read(path)
    if earlier.get("format") == kind and earlier.get("version") != VERSION:
        raise InputError(f"{path} has format version {earlier.get('version')}; upgrade mcsd-jax, or use another file")
    if earlier.get("format") != kind or any(not isinstance(earlier.get(k), type(v)) for k, v in report.items()):
        raise InputError(f"{path} is not a report of this kind of benchmark; write to another file")
    if "kernels" not in earlier["settings"]:  # the first release had only XLA's, and did not say so
        settings = dict(settings)
        if settings.pop("kernels") != "XLA":
            warnings.warn(
                f"{path} was begun without the native kernels; MCSD_NATIVE=0 times the rest alike", stacklevel=2
            )
    require_same_run(earlier["settings"], settings, place=path, remedy="write to another file")
    return earlier


def stored_settings(path: Path | None) -> dict[str, Any]:
    """Those of an earlier report, if there is one."""
    settings = _read(path).get("settings") if path is not None and path.exists() else None
    return settings if isinstance(settings, dict) else {}


def stored_plans(path: Path | None) -> dict[str, Any]:
    """Each system's plan in an earlier report."""
    plans = stored_settings(path).get("plans")
    return plans if isinstance(plans, dict) else {}


def save(path: Path | None, report: Report) -> None:
    if path is not None:
        on_first_process(write_json, path, report)


def _read(path: Path) -> Report:
    try:
        return read_json(path)
    except CheckpointError:
        raise InputError(f"{path} is not a report of mcsd bench, or is damaged; write to another file") from None
