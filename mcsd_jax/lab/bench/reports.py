"""Reports on disk. A report is saved after every measurement, and a run that finds one resumes it."""

import importlib.metadata
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from mcsd_jax import __version__
from mcsd_jax.draft.base import Drafter
from mcsd_jax.kernels import hardware
from mcsd_jax.lab.corpus.identity import model_code_identity, sampling_identity
from mcsd_jax.loading.files import CheckpointError, read_json
from mcsd_jax.loading.identity import digest, require_same_run
from mcsd_jax.models.protocol import Model, devices_of
from mcsd_jax.pipeline.job import Job
from mcsd_jax.pipeline.pipeline import Pipeline
from mcsd_jax.system.errors import InputError
from mcsd_jax.system.files import write_json
from mcsd_jax.system.hosts import on_first_process

VERSION = 1
_ENVIRONMENT = ("hardware", "kernels", "mcsd_jax", "jax", "transformers")

Report = dict[str, Any]


def environment(target: Model) -> dict[str, str]:
    """Returns the hardware and the software that a figure is measured on."""
    versions = {name: importlib.metadata.version(name) for name in ("jax", "transformers")}
    devices = devices_of(target)
    kernels = "native" if hardware.native_build(devices) else "XLA"
    return {
        "hardware": hardware.description(devices),
        "kernels": kernels,
        "mcsd_jax": __version__,
        **versions,
    }


def settings_of(pipeline: Pipeline, jobs: Sequence[Job]) -> dict[str, Any]:
    """Returns the settings to store in a report.

    A later run may resume that report only if it has the same settings. `jobs` has one job for each temperature.
    """
    # Only a draft model's code is hashed here. A `Drafter`'s code is hashed with each plan, by `plan_code_identity`.
    draft = None if isinstance(pipeline.draft, Drafter) else pipeline.draft
    return {
        **environment(pipeline.target),
        **pipeline.describe(),
        "sampling": [job.settings() for job in jobs],
        "prompts": len(jobs[0]),
        "prompts_sha256": digest([task.tokens for task in jobs[0].tasks]),
        "seed": jobs[0].seed,
        "batch_size": jobs[0].batch_size,
        "end_tokens_identity_sha256": digest(sorted(pipeline.eos_ids)),
        "processor_or_sampling_identity_sha256": sampling_identity(jobs[0]),
        "target_code_identity_sha256": model_code_identity(pipeline.target),
        "draft_code_identity_sha256": draft and model_code_identity(draft),
    }


def open_report(
    path: Path | None,
    kind: str,
    settings: Mapping[str, Any],
    *,
    adds_timings: Callable[[Report], bool] = lambda _: False,
    **empty: object,
) -> Report:
    """Returns the report that is stored in `path`, or starts a new one with the fields in `empty`, such as `runs=[]`.

    Raises if the stored report was made with other settings.

    Args:
        adds_timings: whether the caller will add timings to those in this report. Only then must the environment
            be the same, so a finished report opens on any machine and with any release.
    """
    report = {"format": kind, "version": VERSION, "settings": dict(settings), **empty}
    if path is None or not path.exists():
        # Saving at once makes an unwritable path fail before the work is done.
        save(path, report)
        return report
    earlier = _read(path)
    if earlier.get("format") == kind and earlier.get("version") != VERSION:
        raise InputError(
            f"{path} has format version {earlier.get('version')}; upgrade mcsd-jax, or use another file"
        )
    if earlier.get("format") != kind or any(
        not isinstance(earlier.get(k), type(v)) for k, v in report.items()
    ):
        raise InputError(f"{path} is not a report of this kind of benchmark; write to another file")
    # Older reports lack some settings, so those are filled in. Release 0.1 did not record each system's settings,
    # and the first release, which had only XLA's kernels, did not record `kernels`.
    defaults: dict[str, Any] = {"kernels": "XLA"}
    if "systems" in settings:
        defaults["systems"] = settings["systems"]
    stored = defaults | earlier["settings"]
    earlier["settings"] = stored
    ignored = {} if adds_timings(earlier) else {name: stored.get(name) for name in _ENVIRONMENT}
    require_same_run(stored, {**settings, **ignored}, place=path, remedy="write to another file")
    return earlier


def stored_settings(path: Path | None) -> dict[str, Any]:
    """Returns the settings of an earlier report, if there is one."""
    settings = _read(path).get("settings") if path is not None and path.exists() else None
    return settings if isinstance(settings, dict) else {}


def stored_plans(path: Path | None) -> dict[str, Any]:
    """Returns each system's plan in an earlier report."""
    plans = stored_settings(path).get("plans")
    return plans if isinstance(plans, dict) else {}


def save(path: Path | None, report: Report) -> None:
    if path is not None:
        on_first_process(write_json, path, report)


def _read(path: Path) -> Report:
    try:
        return read_json(path)
    except CheckpointError:
        raise InputError(
            f"{path} is not a report of mcsd bench, or is damaged; write to another file"
        ) from None
