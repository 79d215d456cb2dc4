"""The cache folder, which keeps kernels, compiled programs and measurements between processes."""

import os
from pathlib import Path

import platformdirs


def cache_folder(name: str) -> Path | None:
    """Makes and returns a subfolder of the cache. Returns None if `MCSD_CACHE_DIR` is empty, or if that fails."""
    try:
        if (root := os.environ.get("MCSD_CACHE_DIR")) is None:
            root = platformdirs.user_cache_dir("mcsd_jax")
        if not root:
            return None
        (folder := Path(root, name).expanduser().absolute()).mkdir(parents=True, exist_ok=True)
    except (OSError, RuntimeError):  # A RuntimeError means that there is no home folder.
        return None
    return folder
