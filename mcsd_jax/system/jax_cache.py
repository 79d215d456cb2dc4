"""JAX's own cache of compiled programs, for those that `kernels.kept` cannot keep."""

import contextlib
from pathlib import Path

import jax
from jax._src.compilation_cache import decompress_executable
from jax.experimental.compilation_cache import compilation_cache

from mcsd_jax.system.folders import cache_folder


def keep_compiled_programs() -> None:
    """Turn on JAX's persistent cache, unless the user has set it up or the folder cannot be written."""
    if jax.config.values["jax_compilation_cache_dir"] is None and (folder := cache_folder("compiled")):
        with contextlib.suppress(OSError):
            remove_damaged(folder)
        compilation_cache.set_cache_dir(str(folder))
        compilation_cache.reset_cache()  # JAX looks for a folder only at its first compilation


def remove_damaged(folder: Path) -> None:
    """JAX never replaces an entry that it cannot read, as after a kill or on a full disk. Each is checked once."""
    checked, checking = folder / ".checked", folder / ".checking"
    since = checked.stat().st_mtime if checked.exists() else 0
    checking.touch()
    for entry in folder.glob("*-cache"):
        if entry.stat().st_ctime >= since:
            try:
                decompress_executable(entry.read_bytes())
            except Exception:  # each compressor has errors of its own
                entry.unlink()
    checking.replace(checked)
