"""JAX's own cache of compiled programs, for those that `kernels.cached_jit` cannot keep."""

import contextlib
import importlib
import sys
from pathlib import Path

import jax
from jax.experimental.compilation_cache import compilation_cache

from mcsd_jax.system.folders import MAX_BYTES, cache_folder

# JAX compresses with Zstandard where that is installed, and otherwise with zlib.
_ZSTD = "compression.zstd" if sys.version_info >= (3, 14) else "zstandard"
_ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"
_UNBOUNDED = -1


def keep_compiled_programs() -> None:
    """Turns on JAX's persistent cache with a bound, unless the user has set it up or the folder cannot be written."""
    if jax.config.values["jax_compilation_cache_dir"] is None and (
        folder := cache_folder("compiled")
    ):
        with contextlib.suppress(OSError):
            remove_damaged(folder)
        if jax.config.values["jax_compilation_cache_max_size"] == _UNBOUNDED:
            jax.config.update("jax_compilation_cache_max_size", MAX_BYTES)
        compilation_cache.set_cache_dir(str(folder))
        compilation_cache.reset_cache()  # JAX looks for a folder only at its first compilation.


def remove_damaged(folder: Path) -> None:
    """Deletes entries that a kill or a full disk cut short, since JAX never replaces them. Each is checked once."""
    checked = folder / ".checked"
    checking = folder / ".checking"
    since = checked.stat().st_mtime if checked.exists() else 0
    checking.touch()
    for entry in folder.glob("*-cache"):
        last_use = entry.with_name(entry.name.removesuffix("cache") + "atime")
        if not last_use.exists():  # A bounded cache stops writing if any entry lacks this file.
            last_use.write_bytes(entry.stat().st_mtime_ns.to_bytes(8, "little"))
        if entry.stat().st_ctime >= since:
            try:
                data = entry.read_bytes()
                importlib.import_module(
                    _ZSTD if data.startswith(_ZSTD_MAGIC) else "zlib"
                ).decompress(data)
            except Exception:  # Each compressor has errors of its own.
                entry.unlink()
                last_use.unlink()
    checking.replace(checked)
