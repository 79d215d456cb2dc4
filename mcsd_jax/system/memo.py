"""Results that are costly to find, kept as JSON in the cache folder."""

import contextlib
import json
from collections.abc import Callable
from typing import Any, TypeVar

import jax

from mcsd_jax.system.folders import cache_folder, read_cached, write_cached
from mcsd_jax.system.hosts import agreed_json

Value = TypeVar("Value")


def remembered(
    kind: str,
    name: str,
    make: Callable[[], object],
    read: Callable[[Any], Value],
    *,
    refresh: bool = False,
) -> Value:
    """Returns `read(make())`, where the JSON from `make` is stored on disk and reused by later processes.

    With several hosts, all of them get the first host's result.

    Args:
        kind: the subfolder of the cache.
        name: a hash of everything that the result depends on.
        read: converts the JSON. If it raises for stored JSON, `make` is called again.
        refresh: call `make` even if a result is stored.
    """
    folder = cache_folder(kind)
    found = None
    if folder is not None and not refresh:
        with contextlib.suppress(OSError, ValueError, TypeError, KeyError, AttributeError):
            stored = json.loads(read_cached(folder / f"{name}.json"))
            read(stored)  # This raises if the file is damaged.
            found = stored
    found = agreed_json(found)
    if found is None:
        found = agreed_json(make())
        if folder is not None and jax.process_index() == 0:
            write_cached(folder / f"{name}.json", json.dumps(found, indent=1).encode())
    return read(found)
