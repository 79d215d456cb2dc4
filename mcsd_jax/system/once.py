"""A thread-safe cached property, for values that are too costly to compute twice."""

import functools
import threading
from typing import Any, TypeVar

Value = TypeVar("Value")

_LOCK = threading.RLock()


class once(functools.cached_property[Value]):
    """A `cached_property` that only one thread computes. From Python 3.12 on, the usual one has no lock."""

    def __get__(self, instance: Any, owner: type | None = None) -> Value:  # type: ignore[override]
        with _LOCK:
            return super().__get__(instance, owner)
