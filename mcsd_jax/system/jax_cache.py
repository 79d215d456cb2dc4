"""Setting up JAX's own persistent compilation cache, for the programs that `kernels.cached_jit` cannot store."""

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
    """Turns on JAX's persistent cache, with a size limit, unless the user has set it up or there is no cache folder."""
    if jax.config.values["jax_compilation_cache_dir"] is not None:
        return
    if folder := cache_folder("compiled"):
        with contextlib.suppress(OSError):
            remove_damaged(folder)
        if jax.config.values["jax_compilation_cache_max_size"] == _UNBOUNDED:
            jax.config.update("jax_compilation_cache_max_size", MAX_BYTES)
        compilation_cache.set_cache_dir(str(folder))
        compilation_cache.reset_cache()  # JAX looks for a folder only at its first compilation.


def remove_damaged(folder: Path) -> None:
    """Deletes cache entries that a killed process or a full disk truncated, since JAX never replaces them.

    Only the entries that were written since the last call are checked.
    """
    checked = folder / ".checked"
    checking = folder / ".checking"
    since = checked.stat().st_mtime if checked.exists() else 0
    checking.touch()
    for entry in folder.glob("*-cache"):
        last_use = entry.with_name(entry.name.removesuffix("cache") + "atime")
        # With a size limit, JAX stops writing to its cache if any entry lacks its access-time file.
        if not last_use.exists():
            last_use.write_bytes(entry.stat().st_mtime_ns.to_bytes(8, "little"))
        if entry.stat().st_ctime >= since:
            try:
                data = entry.read_bytes()
                compressor = _ZSTD if data.startswith(_ZSTD_MAGIC) else "zlib"
                importlib.import_module(compressor).decompress(data)
            except Exception:  # Each compressor has errors of its own.
                entry.unlink()
                last_use.unlink()
    checking.replace(checked)
