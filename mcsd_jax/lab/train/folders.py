"""The output and work folders of a training, checked before the target answers anything."""

import os
from pathlib import Path

from mcsd_jax.lab.corpus.answering import ANSWERS, work_folder
from mcsd_jax.loading.files import is_remote
from mcsd_jax.system.destinations import is_within, require_writable_folder
from mcsd_jax.system.errors import InputError
from mcsd_jax.system.hosts import on_first_process


def checked_work_folder(out: str | os.PathLike[str], given: str | os.PathLike[str] | None) -> Path:
    """Returns the work folder, or raises if the work or the final save could not be written."""
    work = work_folder(out, given)
    on_first_process(require_writable_folder, work)
    if is_remote(out):
        return work
    on_first_process(require_writable_folder, Path(out))
    # Saving refuses an output folder that holds other files, unless they are hidden. So the work folder may lie
    # inside the output only under a name that begins with a dot.
    if is_within(work, out) and not _is_hidden_in(work, Path(out)):
        raise InputError(
            f"the work folder {work} is in the output folder {out}; put it elsewhere, or leave it out"
        )
    if is_within(out, work / ANSWERS):
        raise InputError(
            f"the target's answers are kept in {work / ANSWERS}; name another output folder"
        )
    return work


def _is_hidden_in(path: Path, folder: Path) -> bool:
    parts = path.resolve().relative_to(folder.expanduser().resolve()).parts
    return bool(parts) and parts[0].startswith(".")
