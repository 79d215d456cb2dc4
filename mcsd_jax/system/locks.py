"""One run at a time for each file or folder that we write."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import filelock
import jax

from mcsd_jax.system.errors import InputError
from mcsd_jax.system.hosts import on_first_process


def locked_file(path: Path | None) -> contextlib.AbstractContextManager[None]:
    """Keeps other runs from writing the file. Every host calls this. The system frees the lock of a killed run."""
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
    # As a singleton, the lock can be taken again by its holder.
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
