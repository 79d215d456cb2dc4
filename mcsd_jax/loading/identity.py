"""Digests of models and settings, which tell whether a stored run is the one that is being resumed."""

import dataclasses
import enum
import hashlib
import json
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, Sharding
from jaxtyping import ArrayLike, PyTree

from mcsd_jax.core.sharding import Placement
from mcsd_jax.kernels.quantized import Quantized
from mcsd_jax.loading.checksums import checksum
from mcsd_jax.models.source import Source
from mcsd_jax.models.transformer import Transformer
from mcsd_jax.system import lazy
from mcsd_jax.system.errors import InputError
from mcsd_jax.system.hosts import agreed_json

# One model can go by several paths, and one path can hold several models in turn, so weights count and names do not.
_NAMES = ("target", "draft")
# These are in a generation config, but change no answer. The end tokens are taken from the model itself.
_NOT_DEFAULTS = (
    "transformers_version",
    "use_cache",
    "bos_token_id",
    "pad_token_id",
    "eos_token_id",
)


def digest(value: object) -> str:
    """Returns a short hash of anything that JSON can hold."""
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]


def model_identity(model: PyTree) -> str:
    """Returns a hash of a model's architecture, end tokens, generation defaults and all of its weights.

    The model may be any pytree, such as a drafter or a head. Its name, its path and its mesh do not count. Weights
    count by their values, so a bfloat16 checkpoint keeps its identity when it is loaded as float32. All hosts call
    this, and it reads every weight, so keep the result.
    """
    leaves = jax.tree.leaves(model, is_leaf=lambda leaf: isinstance(leaf, Quantized))
    weights = [
        checksum(leaf) if isinstance(leaf, jax.Array | np.ndarray | Quantized) else _as_json(leaf)
        for leaf in leaves
    ]
    return agreed_json(digest([_settings(model), weights]))


def _settings(model: PyTree) -> list[object]:
    """Returns all that shapes a model's output besides its weights."""
    source = getattr(model, "source", None)
    defaults = _generation_defaults(source) if isinstance(source, Source) else {}
    ends = sorted(set(map(int, getattr(model, "eos_ids", ()))))
    if isinstance(model, Transformer):
        adapters = [
            [path, _as_json(lora.alpha), lora.pieces] for path, lora in model.adapters.items()
        ]
        return [_as_json(model.architecture), ends, defaults, *adapters]
    parts, structure = jax.tree.flatten(
        model, is_leaf=lambda part: isinstance(part, Transformer | Quantized)
    )
    return [
        _as_json(structure),
        ends,
        defaults,
        [_settings(part) for part in parts if isinstance(part, Transformer)],
    ]


def _generation_defaults(source: Source) -> object:
    given = source.generation_config
    # An older checkpoint has them among the other settings of its config.
    if not given and source.config:
        given = {
            name: source.config.get(name) for name in vars(lazy.transformers().GenerationConfig())
        }
    named = (name for name in given if given[name] is not None and not name.startswith("_"))
    return _as_json({name: given[name] for name in named if name not in _NOT_DEFAULTS})


def _as_json(value: Any, parents: tuple[int, ...] = ()) -> object:
    """Describes a static value in a way that is the same in every process. `parents` guards against cycles."""

    def part(inner: object) -> object:
        return _as_json(inner, (*parents, id(value)))

    if value is None or isinstance(value, Placement | Mesh | Sharding) or id(value) in parents:
        return None
    if isinstance(value, float):  # Processors differ in the last digits of a rotary frequency.
        return f"{value:.7g}"
    if isinstance(value, int | str | bytes | enum.Enum | np.generic | np.dtype):
        return str(value)
    if isinstance(value, jax.tree_util.PyTreeDef):
        return [part((value.node_data() or [None])[1:]), *map(part, value.children())]
    if isinstance(value, tuple | list):
        return [*map(part, value)]
    if isinstance(value, Mapping | set | frozenset):
        return sorted(
            map(part, value.items() if isinstance(value, Mapping) else value), key=json.dumps
        )
    if hasattr(value, "__qualname__"):
        return value.__qualname__
    # Defaults are left out, so that adding a field changes no stored identity.
    if dataclasses.is_dataclass(value):
        fields = [field for field in dataclasses.fields(value) if field.compare]
        described = {
            field.name: (part(getattr(value, field.name)), part(field.default)) for field in fields
        }
        return {name: own for name, (own, default) in described.items() if own != default}
    return part(
        {
            name: inner
            for name, inner in getattr(value, "__dict__", {}).items()
            if not name.startswith("_")
        }
    )


def weights_digest(model: PyTree) -> str:
    """Returns a quick hash of a corner of each array, rounded so that float32 and bfloat16 agree. All hosts call this.

    Stored files hold this hash, so it must never change. `model_identity` is the thorough one.
    """
    held = jax.tree.leaves(model, is_leaf=lambda leaf: isinstance(leaf, Quantized))
    return agreed_json(
        digest(
            [
                corner.astype(jnp.bfloat16).tobytes().hex()
                for each in held
                for corner in _corners(each)
            ]
        )
    )


def _corners(held: ArrayLike | Quantized) -> list[np.ndarray]:
    """Returns the corner of each array of a weight. A quantised weight's corners do not depend on its panels."""
    if isinstance(held, Quantized):
        tops = jax.tree.map(lambda array: _corner(array, (*[8] * (array.ndim - 1), None)), held)
        tops = dataclasses.replace(tops, padding=held.padding * (held.codes.shape[-2] <= 8))
        arrays = jax.tree.leaves(tops.arranged(1).as_nibbles())
        return [_corner(array, (8,) * array.ndim) for array in arrays]
    held = held if isinstance(held, jax.Array) else np.asarray(held)
    return [_corner(held, (8,) * held.ndim)] if jnp.issubdtype(held.dtype, jnp.number) else []


def _corner(array: jax.Array | np.ndarray, sizes: tuple[int | None, ...]) -> np.ndarray:
    if isinstance(array, jax.Array):
        array = array.addressable_data(0)
        # NumPy sees a CPU's array in place. A slice by JAX would compile a program for each shape.
        array = np.asarray(array) if next(iter(array.devices())).platform == "cpu" else array
    return np.asarray(array[tuple(map(slice, sizes))])


def require_same_run(
    earlier: Mapping[str, Any], now: Mapping[str, Any], *, place: object, remedy: str
) -> None:
    """Raises an error that names the first setting that differs from those stored at `place`."""
    for difference in _differences("", earlier, json.loads(json.dumps(now))):
        raise InputError(f"{place} is from a run that differs in {difference}; {remedy}")


def _differences(name: str, earlier: object, now: object) -> Iterator[str]:
    # A NaN is not equal to itself.
    if earlier == now or name in _NAMES or json.dumps(earlier) == json.dumps(now):
        return
    if isinstance(earlier, dict) and isinstance(now, dict):
        for key in now | earlier:
            # Older files record no identity.
            if key in earlier or not key.endswith("_identity_sha256"):
                yield from _differences(key, earlier.get(key), now.get(key))
    elif isinstance(earlier, list) and isinstance(now, list) and len(earlier) == len(now):
        for pair in zip(earlier, now, strict=True):
            yield from _differences(name, *pair)
    elif name.endswith("_sha256"):
        yield name.removesuffix("_sha256").replace("_", " ")
    else:
        yield f"{name} ({earlier!r:.60} then, {now!r:.60} now)"
