"""Answers as JSON Lines, written as they finish, so that an interrupted run goes on where it stopped."""

import dataclasses
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from mcsd_jax.engine.answer import Answer
from mcsd_jax.loading.identity import digest, require_same_run
from mcsd_jax.pipeline.job import Job
from mcsd_jax.pipeline.pipeline import Pipeline
from mcsd_jax.system.errors import InputError
from mcsd_jax.system.files import naming
from mcsd_jax.text.request import Request

VERSION = 1


@dataclasses.dataclass(frozen=True)
class Layout:
    """The optional parts of each row of a results file.

    Attributes:
        columns: for each prompt, the other columns of its row in the input.
    """

    logprobs: bool = False
    columns: Sequence[Mapping[str, Any]] | None = None


def result_row(
    pipeline: Pipeline, job: Job, index: int, answer: Answer, layout: Layout
) -> dict[str, Any]:
    place = {"index": index // job.samples, "sample": index % job.samples}
    inputs = _inputs(pipeline, job, index, layout)
    return {**answer.to_dict(logprobs=layout.logprobs), **place, **inputs, "version": VERSION}


def read_results(path: Path) -> Iterator[dict[str, Any]]:
    """Yields the complete rows of a results file. A last line that was cut off is left out."""
    if not path.exists():
        return
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            if b"\0" in line and not (line.partition(b"\0")[2] + file.read()).strip(b"\0"):
                # After a power cut, a file can end in NUL bytes where its last write never reached the disk.
                line = line.partition(b"\0")[0]
            if not line.strip():
                continue
            try:
                row = json.loads(line)
            except (ValueError, RecursionError):
                if not any(end in line for end in b"\r\n") and b'{"prompt": '.startswith(line[:11]):
                    return
                row = None
            if (
                not isinstance(row, dict)
                or not {"prompt", "plan", "seed", "settings"} <= row.keys()
            ):
                raise InputError(
                    f"{path}, line {number} is not a result of mcsd generate; write to another file"
                )
            if row.get("version") != VERSION:
                remedy = (
                    "upgrade mcsd-jax"
                    if isinstance(row.get("version"), int)
                    else "it should be a number"
                )
                raise InputError(
                    f"{path}, line {number} has format version {row.get('version')!r}; {remedy}"
                )
            yield row


def stored_settings(path: Path | None) -> dict[str, Any]:
    """Returns the settings of the first row in `path`, if it has one."""
    settings = path and next(read_results(path), {}).get("settings")
    return settings if isinstance(settings, dict) else {}


def resume(
    path: Path,
    pipeline: Pipeline,
    requests: Sequence[Request],
    settings: Mapping[str, Any],
    layout: Layout,
) -> tuple[Job, int]:
    """Prepares to resume the run whose results are in `path`.

    Returns the job, with that run's seed and plan, and how many of its answers the file already holds.
    """
    samples = settings.get("samples", 1)
    owners = (request for request in requests for _ in range(samples))
    unseeded = (
        row
        for row, request in zip(read_results(path), owners, strict=False)
        if request.seed is None
    )
    stored = {
        "plan": next(read_results(path), {}).get("plan"),
        "seed": next(unseeded, {}).get("seed"),
    }
    job = pipeline.prepare(requests, **{**stored, **settings})
    done = 0
    for index, row in enumerate(read_results(path)):
        if index == len(job):
            raise InputError(
                f"{path} has more answers than the {index} of this run; write to another file"
            )
        now: dict[str, Any] = {
            "prompt": job.task(index).prompt,
            "seed": job.task(index).seed,
            "plan": job.plan.to_dict(),
        }
        now |= {"columns": None, **_inputs(pipeline, job, index, layout)}
        earlier = {name: row.get(name) for name in now}
        require_same_run(
            earlier, now, place=f"{path}, row {index + 1}", remedy="write to another file"
        )
        done = index + 1
    return job, done


def keep_rows(path: Path, count: int) -> None:
    """Makes the file end after `count` whole rows, ready for `append_row`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch()
    with path.open("r+b") as file:
        last = b"\n"
        while count and last:
            last = file.readline()
            count -= bool(last.strip())
        file.seek(len(last.rstrip(b"\0")) - len(last), os.SEEK_CUR)
        file.truncate(file.tell())
        file.write(b"" if last.endswith(b"\n") else b"\n")


def append_row(path: Path, row: Mapping[str, Any]) -> None:
    with naming(path), path.open("ab") as file:
        file.write(json.dumps(row).encode() + b"\n")
        file.flush()
        os.fsync(file.fileno())


def _inputs(pipeline: Pipeline, job: Job, index: int, layout: Layout) -> dict[str, Any]:
    """Returns the parts of a row that say what was asked. A resumed run compares them with those in the file."""
    tokens = job.task(index).tokens
    settings = pipeline.describe() | job.settings(index)
    settings["prompt_tokens"] = len(tokens)
    settings["prompt_tokens_sha256"] = digest(tokens)
    if layout.logprobs:
        settings["logprobs"] = True
    if layout.columns is None:
        return {"settings": settings}
    return {"columns": layout.columns[index // job.samples], "settings": settings}
