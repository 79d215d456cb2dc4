"""Hashes of models and settings, by which a resumed run checks that stored results come from the same setup."""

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
from mcsd_jax.kernels.weight_layout import plain_first_rows
from mcsd_jax.loading.checksums import checksum
from mcsd_jax.models.source import Source
from mcsd_jax.models.transformer import Transformer
from mcsd_jax.system import lazy
from mcsd_jax.system.errors import InputError
from mcsd_jax.system.hosts import agreed_json

# These settings hold models' names, which we do not compare when a run resumes: one model can have several paths, and
# one path can hold different models over time. We compare the hashes of the weights instead.
_NAMES = ("target", "draft")
# We leave these keys of a generation config out of the hash. The end tokens are hashed separately, and the rest change
# no answer.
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
    """Returns everything besides the weights that affects a model's output, such as its architecture and end tokens."""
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
    # An older checkpoint has no `generation_config.json`, and keeps these defaults in `config.json`.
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
    # We keep 7 digits, since different processors compute the last digits of a rotary frequency differently.
    if isinstance(value, float):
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
    # Fields at their defaults are left out, so that adding a field to a class changes no hash that is already stored.
    # For the same reason, a field that has been renamed gives its first name as the metadata `stored_name`.
    if dataclasses.is_dataclass(value):
        fields = [field for field in dataclasses.fields(value) if field.compare]
        described = {
            field.metadata.get("stored_name", field.name): (
                part(getattr(value, field.name)),
                part(field.default),
            )
            for field in fields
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
    """Returns a quick hash of the first few numbers of each array, rounded to bfloat16. All hosts must call this.

    Stored files hold this hash, so it must never change. For a hash of every weight, use `model_identity`.
    """
    held = jax.tree.leaves(model, is_leaf=lambda leaf: isinstance(leaf, Quantized))
    corners = [corner for each in held for corner in _corners(each)]
    return agreed_json(digest([corner.astype(jnp.bfloat16).tobytes().hex() for corner in corners]))


def _corners(held: ArrayLike | Quantized) -> list[np.ndarray]:
    """Returns the first 8 entries along every axis of each of a weight's arrays, whatever its layout on the device."""
    if isinstance(held, Quantized):
        arrays = jax.tree.leaves(plain_first_rows(held, 8, _corner))
        return [_corner(array, (8,) * array.ndim) for array in arrays]
    held = held if isinstance(held, jax.Array) else np.asarray(held)
    return [_corner(held, (8,) * held.ndim)] if jnp.issubdtype(held.dtype, jnp.number) else []


def _corner(array: jax.Array | np.ndarray, sizes: tuple[int | None, ...]) -> np.ndarray:
    if isinstance(array, jax.Array):
        array = array.addressable_data(0)
        # On a CPU, NumPy can view the array without a copy. Slicing it with JAX would compile a program for each shape.
        array = np.asarray(array) if next(iter(array.devices())).platform == "cpu" else array
    return np.asarray(array[tuple(map(slice, sizes))])


def require_same_run(
    earlier: Mapping[str, Any], now: Mapping[str, Any], *, place: object, remedy: str
) -> None:
    """Checks that a run may resume: raises, naming the setting, if those of `now` differ from the `earlier` ones that
    were stored at `place`.
    """
    for difference in _differences("", earlier, json.loads(json.dumps(now))):
        raise InputError(f"{place} is from a run that differs in {difference}; {remedy}")


def _differences(name: str, earlier: object, now: object) -> Iterator[str]:
    # We compare the JSON too, since a setting that is NaN in both runs would otherwise count as different.
    if earlier == now or name in _NAMES or json.dumps(earlier) == json.dumps(now):
        return
    if isinstance(earlier, dict) and isinstance(now, dict):
        for key in now | earlier:
            # Files from older releases lack the hashes whose keys end in `_identity_sha256`, so a missing one is not a
            # difference.
            if key in earlier or not key.endswith("_identity_sha256"):
                yield from _differences(key, earlier.get(key), now.get(key))
    elif isinstance(earlier, list) and isinstance(now, list) and len(earlier) == len(now):
        for pair in zip(earlier, now, strict=True):
            yield from _differences(name, *pair)
    elif name.endswith("_sha256"):
        yield name.removesuffix("_sha256").replace("_", " ")
    else:
        yield f"{name} ({earlier!r:.60} then, {now!r:.60} now)"
