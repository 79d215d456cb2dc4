"""Converts a work folder of format version 1, in place, when it is first read. Each step may be killed and run again.

Version 1 kept the answers in one file for each batch. A drafter's texts and states lay in a folder beside those, named
for the corpus and the layers, such as `answers-2-1-0`. The name of a stage's folder did not depend on the corpus.
"""

import hashlib
import json
import re
import shutil
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from mcsd_jax.lab.corpus import files
from mcsd_jax.loading.identity import weights_digest
from mcsd_jax.models.protocol import Model
from mcsd_jax.system.hosts import on_first_process

Record = Mapping[str, Any]


def current_record(path: Path, stored: Record | None, new: Record) -> Record:
    """Returns the corpus's record in the current format. Settings that version 1 lacks are taken from `new`."""
    if stored is None:  # A corpus of given answers had no record.
        return (
            {**new, "migrated": True}
            if path.name.startswith("given-") and _drafter_folders(path)
            else new
        )
    if stored.get("version") != 1:
        return stored
    settings = {name: stored.get(name, value) for name, value in new["settings"].items()}
    # A head's examples were written batch by batch, so the old batches stay as the groups.
    return {**new, "settings": settings, "group_size": stored.get("batch_size"), "migrated": True}


def convert_files(path: Path, record: Record) -> None:
    if not record.get("migrated"):
        return
    for batch in path.glob("[0-9]*.npz"):
        arrays = files.read_arrays(batch, "indices", "sequences", "starts", "lengths", "hidden")
        for index, tokens, start, length, hidden in zip(*arrays, strict=True):
            own = {"tokens": tokens[: start + length], "start": start}
            files.write_arrays(files.file_of(path, files.TEXTS, index), own)
            files.write_arrays(
                files.file_of(path, files.HIDDEN, index), {"hidden": hidden[:length]}
            )
        batch.unlink()
    for folder in _drafter_folders(path):
        part = "states" + folder.name.removeprefix(path.name)
        for old in folder.glob("*/*.npz"):
            index = 1000 * int(old.parent.name) + int(old.stem)
            tokens, start = files.read_arrays(old, "tokens", "start")
            text = files.file_of(path, files.TEXTS, index)
            new = files.file_of(path, part, index)
            if path.name.startswith("given-"):
                files.write_arrays(text, {"tokens": tokens, "start": start})
            # The folder outlived answers that were deleted, so it may hold the states of other texts.
            is_same = text.exists() and np.array_equal(tokens, files.read_arrays(text, "tokens")[0])
            with zipfile.ZipFile(old) as archive:
                has_states = "states.npy" in archive.namelist()
            if is_same and has_states:
                new.parent.mkdir(parents=True, exist_ok=True)
                old.replace(new)
        shutil.rmtree(folder)


def adopt_stage(
    path: Path,
    record: Record,
    stage: str,
    settings: Mapping[str, Any],
    draft: Model | None,
    folder: Path,
) -> None:
    """Renames the stage's folder of version 1, if it has one, to `folder`."""
    if not record.get("migrated"):
        return
    if draft is None:
        key = {**settings, "texts": "-".join(map(str, (path.name, *settings["layers"])))}
    else:
        key = {**settings, "draft": weights_digest(draft)}
    old = path.with_name(
        f"{stage}-{hashlib.sha256(json.dumps(key, sort_keys=True).encode()).hexdigest()[:10]}"
    )

    def rename() -> None:
        if old.exists() and not folder.exists():
            old.rename(folder)

    on_first_process(rename)


def _drafter_folders(path: Path) -> list[Path]:
    pattern = re.compile(rf"{re.escape(path.name)}(-[0-9]+)+")
    return [each for each in path.parent.glob(f"{path.name}-*") if pattern.fullmatch(each.name)]
