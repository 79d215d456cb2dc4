"""Keeping compiled programs between processes."""

import jax
from jax.experimental.compilation_cache import compilation_cache

from mcsd_jax.folders import cache_folder


def keep_compiled_programs() -> None:
    """Turn on JAX's persistent cache, unless the user has set it up or the folder cannot be written."""
    if jax.config.values["jax_compilation_cache_dir"] is None and (folder := cache_folder("compiled")):
        compilation_cache.set_cache_dir(str(folder))
        compilation_cache.reset_cache()  # JAX looks for a folder only at its first compilation
