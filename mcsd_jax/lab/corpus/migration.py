"""Converts a work folder from format version 1, in place, when it is first read.

If the process is killed, the next run finishes the conversion.

Version 1 stored one file of answers for each batch. The texts and hidden states for a drafter lay in a separate
folder, named after the corpus and the layers, such as `answers-2-1-0`. The folder of a later stage, such as
training, had a name that did not depend on the corpus.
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
    """Returns the contents of the corpus's `answers.json`, in the current format.

    `stored` is what the file holds, if it exists, and `new` is what this run would write. Settings that version 1 lacks
    are taken from `new`.
    """
    if stored is None:
        # Format version 1 wrote no `answers.json` if the user supplied the answers, so we recognise such a corpus by
        # its folders of hidden states.
        is_old = path.name.startswith("given-") and _drafter_folders(path)
        return {**new, "migrated": True} if is_old else new
    if stored.get("version") != 1:
        return stored
    settings = {name: stored.get(name, value) for name, value in new["settings"].items()}
    # Format version 1 wrote one file of an acceptance head's training examples for each batch. Using its batch size as
    # `group_size` keeps those files valid.
    return {**new, "settings": settings, "group_size": stored.get("batch_size"), "migrated": True}


def convert_files(path: Path, record: Record) -> None:
    """Rewrites any files of version 1 in the corpus at `path` as one file per text, and deletes the old ones."""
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
            # The user may have deleted the answers and generated new ones while this folder stayed. Its states are
            # kept only if they belong to the same tokens.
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
    """If format version 1 left a folder for this `stage` of work, such as a half-finished training, renames it to
    `folder`, its name in the current format, so that the work resumes.
    """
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
    """Returns the folders in which version 1 kept hidden states for the corpus at `path`, such as `answers-2-1-0`."""
    pattern = re.compile(rf"{re.escape(path.name)}(-[0-9]+)+")
    return [each for each in path.parent.glob(f"{path.name}-*") if pattern.fullmatch(each.name)]
