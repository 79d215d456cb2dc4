"""Telling whether a stored run is the one that is being resumed."""

import dataclasses
import hashlib
import json
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from mcsd_jax.kernels.quantized import Quantized
from mcsd_jax.system.errors import InputError
from mcsd_jax.system.hosts import agreed_json

# One model can go by several paths, and one path can hold several models in turn, so weights count and names do not.
_NAMES = ("target", "draft")


def digest(value: Any) -> str:
    """Identifies anything that JSON can hold."""
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]


def weights_digest(model: PyTree) -> str:
    """Identifies weights by a corner of each array, rounded so that float32 and bfloat16 agree. All hosts call this."""
    held = jax.tree.leaves(model, is_leaf=lambda leaf: isinstance(leaf, Quantized))
    return agreed_json(
        digest([corner.astype(jnp.bfloat16).tobytes().hex() for each in held for corner in _corners(each)])
    )


def _corners(held: Any) -> list[np.ndarray]:
    """Those of a quantised weight are the same however its rows are arranged."""
    if isinstance(held, Quantized):
        tops = jax.tree.map(lambda array: _corner(array, (*[8] * (array.ndim - 1), None)), held)
        arrays = jax.tree.leaves(
            dataclasses.replace(tops, padding=held.padding * (held.codes.shape[-2] <= 8)).arranged(1)
        )
        return [_corner(array, (8,) * array.ndim) for array in arrays]
    held = held if isinstance(held, jax.Array) else np.asarray(held)
    return [_corner(held, (8,) * held.ndim)] if jnp.issubdtype(held.dtype, jnp.number) else []


def _corner(array: Any, sizes: tuple[int | None, ...]) -> np.ndarray:
    if isinstance(array, jax.Array):
        array = array.addressable_data(0)
        # NumPy sees a CPU's array in place. A slice by JAX would compile a program for each shape.
        array = np.asarray(array) if array.device.platform == "cpu" else array
    return np.asarray(array[tuple(map(slice, sizes))])


def require_same_run(earlier: Mapping[str, Any], now: Mapping[str, Any], *, place: object, remedy: str) -> None:
    """Raise with the first setting that differs from those stored at `place`."""
    for difference in _differences("", earlier, json.loads(json.dumps(now))):
        raise InputError(f"{place} is from a run that differs in {difference}; {remedy}")


def _differences(name: str, earlier: Any, now: Any) -> Iterator[str]:
    if earlier == now or name in _NAMES or json.dumps(earlier) == json.dumps(now):  # a NaN is not equal to itself
        return
    if isinstance(earlier, dict) and isinstance(now, dict):
        for key in now | earlier:
            yield from _differences(key, earlier.get(key), now.get(key))
    elif isinstance(earlier, list) and isinstance(now, list) and len(earlier) == len(now):
        for pair in zip(earlier, now, strict=True):
            yield from _differences(name, *pair)
    elif name.endswith("_sha256"):
        yield name.removesuffix("_sha256").replace("_", " ")
    else:
        yield f"{name} ({earlier!r:.60} then, {now!r:.60} now)"
