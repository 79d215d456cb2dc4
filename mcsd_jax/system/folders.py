"""Where things are kept between processes."""

import os
from pathlib import Path


def cache_folder(name: str) -> Path | None:
    """A folder in `MCSD_CACHE_DIR`. There is none if that is set to nothing, or if the folder cannot be made."""
    try:
        if (root := os.environ.get("MCSD_CACHE_DIR")) is None:
            root = str(Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "mcsd_jax"))
        if not root:
            return None
        (folder := Path(root, name).absolute()).mkdir(parents=True, exist_ok=True)
    except (OSError, RuntimeError):  # the second means that there is no home folder
        return None
    return folder
