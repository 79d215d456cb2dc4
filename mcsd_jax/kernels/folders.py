"""Where things are kept between processes."""

import os
from pathlib import Path


def cache_folder(name: str) -> Path | None:
    """A folder in `MCSD_CACHE_DIR`. There is none if that is set to nothing, or if the folder cannot be made."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "mcsd_jax")
    if not (root := os.environ.get("MCSD_CACHE_DIR", str(default))):
        return None
    try:
        (folder := Path(root, name).absolute()).mkdir(parents=True, exist_ok=True)
    except OSError:
        return None
    return folder
