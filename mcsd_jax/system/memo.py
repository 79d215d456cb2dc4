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
    """Returns `read` of the JSON that `make` gave, now or in an earlier process. Every host gets the first one's.

    Args:
        name: a digest of all that the result depends on.
        read: raises if the JSON is damaged, which is then made again.
    """
    folder = cache_folder(kind)
    found = None
    if folder is not None and not refresh:
        with contextlib.suppress(OSError, ValueError, TypeError, KeyError, AttributeError):
            read(stored := json.loads(read_cached(folder / f"{name}.json")))
            found = stored
    if (found := agreed_json(found)) is None:
        found = agreed_json(make())
        if folder is not None and jax.process_index() == 0:
            write_cached(folder / f"{name}.json", json.dumps(found, indent=1).encode())
    return read(found)
