"""Keeping compiled programs between processes."""

import os
from pathlib import Path

import jax
from jax.experimental.compilation_cache import compilation_cache


def cache_folder() -> Path | None:
    """`MCSD_CACHE_DIR`, by default under the user's cache folder. Set to nothing, it turns caching off."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "mcsd_jax")
    folder = os.environ.get("MCSD_CACHE_DIR", str(default))
    return Path(folder) if folder else None


def keep_compiled_programs() -> None:
    """Turn on JAX's persistent cache, unless the user has set it up or the folder cannot be written."""
    if jax.config.values["jax_compilation_cache_dir"] is not None or (folder := cache_folder()) is None:
        return
    try:
        (folder / "compiled").mkdir(parents=True, exist_ok=True)
    except OSError:
        return
    compilation_cache.set_cache_dir(str(folder / "compiled"))
    compilation_cache.reset_cache()  # JAX looks for a folder only at its first compilation
