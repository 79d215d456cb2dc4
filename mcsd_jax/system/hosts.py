"""Keeping the processes of a run on several hosts in step. All of this also works with one process."""

import json
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils

from mcsd_jax.system.errors import InputError, one_line

PyTree = TypeVar("PyTree")


def to_host(arrays: PyTree) -> PyTree:
    """Returns the arrays as whole NumPy arrays, on every process."""

    def fetch(array: jax.Array) -> np.ndarray:
        if (
            not isinstance(array, jax.Array)
            or array.is_fully_addressable
            or array.is_fully_replicated
        ):
            return np.asarray(array)
        return multihost_utils.process_allgather(array, tiled=True)

    return jax.tree.map(fetch, arrays)


def on_first_process(action: Callable[..., None], *arguments: object) -> None:
    """Runs `action` on the first process, while the others wait. If it fails, all of them raise."""
    multihost_utils.sync_global_devices(f"before {action.__name__}")
    failure = "it was interrupted"
    try:
        if jax.process_index() == 0:
            action(*arguments)
        failure = ""
    except Exception as error:
        failure = one_line(error)
        raise
    finally:
        failure = agreed_json(failure)
    if failure:
        raise InputError(f"on the first host: {failure}")


def agreed(value: int) -> int:
    """Returns the first process's `value` on every process, so that all of them decide alike."""
    if jax.process_count() == 1:
        return value
    return int(multihost_utils.broadcast_one_to_all(np.int32(value)))


def agreed_json(value: object) -> Any:
    """Returns the first process's `value`, which may be anything that JSON can hold."""
    text = np.frombuffer(json.dumps(value).encode(), np.uint8)
    if jax.process_count() > 1:
        text = np.asarray(
            multihost_utils.broadcast_one_to_all(np.resize(text, agreed(len(text)))), np.uint8
        )
    return json.loads(text.tobytes())
