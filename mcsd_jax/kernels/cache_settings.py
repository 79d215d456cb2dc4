"""How JAX's options, and JAX's own compilation cache, affect the storing of programs on disk by `CachedJit`."""

import contextlib
import os
import threading

import jax
from jax.experimental.compilation_cache import compilation_cache

from mcsd_jax.system.folders import cache_folder


def trace_settings() -> str | None:
    """Returns the JAX options that could change a trace, as text, for the cache key of a compiled program.

    Returns None if programs must not be stored on disk, as when the user has turned JAX's compilation cache off.
    """
    return _SETTINGS.current()


def compiling_to_keep(platform: str) -> contextlib.AbstractContextManager[None]:
    """Returns the context in which to compile a program that we will then serialise ourselves.

    On a CPU this turns JAX's cache off, since an executable that was loaded from that cache cannot be serialised again.
    On an accelerator JAX's cache stays on, since XLA stores its autotuning results only while the cache is on.
    """
    return _JAX_CACHE_PAUSED if platform == "cpu" else contextlib.nullcontext()


class _Settings:
    """Remembers the text of `trace_settings`, and rebuilds it only after an option has changed."""

    def __init__(self) -> None:
        # The options and their text are one tuple, so that no thread sees one updated without the other.
        self._last: tuple[object, str | None] = None, None

    def current(self) -> str | None:
        last_state, text = self._last
        values = dict(jax.config.values)
        state = values, os.environ.get("MCSD_CACHE_DIR")
        if state == last_state:
            return text
        text = None
        if _may_store_programs():
            text = repr([(name, value) for name, value in values.items() if "cache" not in name])
        self._last = state, text
        return text


def _may_store_programs() -> bool:
    """Returns whether `CachedJit` may read and write compiled programs on disk.

    The answer is no if the user has turned JAX's cache off, or has pointed that cache at a folder of their own, which
    several machines may share. It is also no under `jax_disable_jit`, and in a run on several hosts.
    """
    settings = jax.config.values
    folder = cache_folder("compiled")
    is_ours = folder is not None and settings["jax_compilation_cache_dir"] in (None, str(folder))
    is_usual = not settings["jax_disable_jit"] and jax.process_count() == 1
    return is_ours and is_usual and _JAX_CACHE_PAUSED.is_on_otherwise()


class _Pause:
    """A context manager that turns JAX's persistent cache off while any thread is inside it."""

    def __init__(self) -> None:
        self.threads = 0
        self._lock = threading.Lock()

    def __enter__(self) -> None:
        self._count(1)

    def __exit__(self, *_: object) -> None:
        self._count(-1)

    def is_on_otherwise(self) -> bool:
        """Returns whether JAX's cache is on, or is off only because of this pause and not by the user's choice."""
        with self._lock:
            return self.threads > 0 or jax.config.values["jax_enable_compilation_cache"]

    def _count(self, change: int) -> None:
        with self._lock:
            self.threads += change
            jax.config.update("jax_enable_compilation_cache", not self.threads)
            compilation_cache.reset_cache()


_JAX_CACHE_PAUSED = _Pause()
_SETTINGS = _Settings()
