"""Telling the user which program is being compiled, since that can take many seconds."""

import contextlib
import contextvars
from collections.abc import Iterator

import jax

from mcsd_jax.system.notes import say

_PROGRESS = contextvars.ContextVar("progress", default="")


@contextlib.contextmanager
def with_progress(text: str) -> Iterator[None]:
    """Adds `text`, such as "2 of 5", to the message for each program that this thread compiles inside the block."""
    token = _PROGRESS.set(f" ({text})")
    try:
        yield
    finally:
        _PROGRESS.reset(token)


def announce_compilation(purpose: str) -> None:
    """Prints that a program is being traced. `purpose` names the program in words that a user knows."""
    settings = jax.config.values
    may_be_cached = (
        settings["jax_enable_compilation_cache"] and settings["jax_compilation_cache_dir"]
    )
    if may_be_cached:
        say(f"tracing {purpose}{_PROGRESS.get()}, to find it in JAX's cache or to compile it")
    else:
        say(f"compiling {purpose}{_PROGRESS.get()}")
