"""The cache folder, which keeps kernels, compiled programs and measurements between processes."""

import contextlib
import os
import shutil
import time
from pathlib import Path

import platformdirs

from mcsd_jax.system.files import replacing

# The size limit of each subfolder of the on-disk cache. When one is full, its least recently used files are deleted.
MAX_BYTES = 2**31
# Each cached file counts as at least this many bytes towards `MAX_BYTES`, which also limits the number of files.
_MIN_FILE_BYTES = 2**16
_ABANDONED_SECONDS = 3600


def cache_folder(name: str) -> Path | None:
    """Makes and returns a subfolder of the on-disk cache.

    Returns None if the folder cannot be made, or if `MCSD_CACHE_DIR` is set to "", which turns the cache off.
    """
    try:
        if (root := os.environ.get("MCSD_CACHE_DIR")) is None:
            root = platformdirs.user_cache_dir("mcsd_jax")
        if not root:
            return None
        folder = Path(root, name).expanduser().absolute()
        folder.mkdir(parents=True, exist_ok=True)
    except (OSError, RuntimeError):  # A RuntimeError means that there is no home folder.
        return None
    return folder


def read_cached(path: Path) -> bytes:
    """Returns the contents of a file in the cache, and marks it as recently used."""
    contents = path.read_bytes()
    # A read-only cache can still be read, although its files cannot be marked.
    with contextlib.suppress(OSError):
        os.utime(path)
    return contents


def write_cached(path: Path, contents: bytes) -> bool:
    """Adds a file to a subfolder of the cache, after making room. Returns false if the disk is full or read-only."""
    try:
        _make_room(path.parent, len(contents))
        with replacing(path) as file:
            file.write(contents)
    except OSError:
        return False
    return True


def _make_room(folder: Path, needed_bytes: int) -> None:
    """Deletes the least recently used files, and whatever a killed process left half written."""
    statuses = {}
    for path in folder.iterdir():
        with contextlib.suppress(FileNotFoundError):  # Another process may be making room too.
            statuses[path] = path.stat()
    used_bytes = needed_bytes
    for path, status in sorted(statuses.items(), key=lambda item: -item[1].st_mtime):
        used_bytes += max(status.st_size, _MIN_FILE_BYTES)
        is_scratch = path.suffix == ".partial" or path.name.startswith("tmp")
        is_abandoned = is_scratch and time.time() - status.st_mtime > _ABANDONED_SECONDS
        if is_abandoned and path.is_dir():
            shutil.rmtree(path, ignore_errors=True)
        elif is_abandoned or used_bytes > MAX_BYTES:
            with contextlib.suppress(OSError):  # Windows cannot delete a library that is in use.
                path.unlink()
