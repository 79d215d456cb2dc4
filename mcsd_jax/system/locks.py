"""File locks, so that two runs never write to the same file or folder at once."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import filelock
import jax

from mcsd_jax.system.errors import InputError
from mcsd_jax.system.hosts import on_first_process


def locked_file(path: Path | None) -> contextlib.AbstractContextManager[None]:
    """Locks a file against other runs. Every host must call this. The operating system frees the lock if the run is
    killed.
    """
    if path is None:
        return contextlib.nullcontext()
    return _locked(path, path.resolve().with_name(f".{path.resolve().name}.lock"))


def locked_folder(path: Path | None) -> contextlib.AbstractContextManager[None]:
    """Keeps other runs from writing in the folder. The lock file is inside it, since its parent may be read-only."""
    return (
        contextlib.nullcontext() if path is None else _locked(path, path.resolve() / ".mcsd.lock")
    )


@contextlib.contextmanager
def _locked(path: Path, lock_file: Path) -> Iterator[None]:
    # `is_singleton` makes the lock re-entrant, so a run may lock a path that it has locked already.
    lock = filelock.FileLock(lock_file, timeout=0, is_singleton=True)

    def acquire() -> None:
        try:
            lock.acquire()
        except filelock.Timeout:
            raise InputError(
                f"another run is writing to {path}; wait for it to end, or write elsewhere"
            ) from None

    on_first_process(acquire)
    try:
        yield
    finally:
        if jax.process_index() == 0:
            lock.release()
