"""Checks of the places that a long run will write to, made before the run and without creating anything."""

import os
from pathlib import Path

from mcsd_jax.system.errors import InputError


def require_writable_folder(folder: Path) -> None:
    """Raises unless files can be made in `folder`, which need not exist yet."""
    path = folder.expanduser().absolute()
    nearest = next(each for each in (path, *path.parents) if os.path.lexists(each))
    if not nearest.is_dir():
        raise InputError(
            f"cannot write in {folder}, since {nearest} is not a folder; name another place"
        )
    if not os.access(nearest, os.W_OK | os.X_OK):
        raise InputError(
            f"cannot write in {folder}, since {nearest} is read-only; name another place"
        )


def is_within(path: str | os.PathLike[str], folder: str | os.PathLike[str]) -> bool:
    """Returns whether `path` is `folder` or lies in it, however the two are spelt."""
    return Path(path).expanduser().resolve().is_relative_to(Path(folder).expanduser().resolve())
