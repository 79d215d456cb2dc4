"""Converting between our weights and arrays under `transformers`' names."""

import operator
import re
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import traverse_util
from jax.sharding import Mesh
from jaxtyping import PyTree

from mcsd_jax.core.arrays import is_concrete
from mcsd_jax.core.sharding import Axes, Placement
from mcsd_jax.kernels.quantized import Quantized
from mcsd_jax.kernels.rounding import BITS, rounded
from mcsd_jax.models.architecture import Architecture
from mcsd_jax.models.families import FAMILIES, describe
from mcsd_jax.models.families.wrappers import text_config
from mcsd_jax.models.layers.lora import Lora
from mcsd_jax.models.layout import Layout, Piece, Weight, layout
from mcsd_jax.models.lora import merge_lora
from mcsd_jax.models.source import Source
from mcsd_jax.models.stored_names import OUTPUT_LAYER, of_text_model, with_fused_experts
from mcsd_jax.models.transformer import Transformer, require_transformer
from mcsd_jax.system.errors import InputError, InputTypeError
from mcsd_jax.system.hosts import to_host

DTYPES = ("float32", "bfloat16", "float16")

# Constants that older checkpoints store beside the weights.
_BUFFERS = re.compile(r".*\.(rotary_emb\.inv_freq|attn\.bias|attn\.masked_bias)")


def from_params(
    config: object,
    params: Mapping[str, Any],
    *,
    dtype: str | None = None,
    mesh: Mesh | None = None,
    axes: Axes | None = None,
    replicate: bool = False,
) -> Transformer:
    """Builds a model from arrays under `transformers`' names. It works inside `jit`, and gradients flow through it.

    Args:
        config: a model's `source.config`, the contents of a `config.json`, or a `transformers` config.
        params: a flat or nested mapping, such as `{"model.embed_tokens.weight": ...}`. The model holds a copy. An
            `lm_head.weight` is the output layer even if the config ties it, so leave it out to train tied weights.
        dtype: what to cast the weights to; by default they stay as they are.
        mesh, axes, replicate: as for `load_model`.
    """
    config = config_dict(config)
    architecture = describe(config)
    placement = Placement.on(mesh, axes, replicate=replicate).dividing(architecture.divisible_axes)
    flat = of_text_model(traverse_util.flatten_dict(dict(params), sep="."))
    flat = with_fused_experts(
        flat, lambda experts: jnp.stack([jnp.concatenate(each) for each in experts])
    )
    names = match_names(
        architecture, {name: tuple(jnp.shape(array)) for name, array in flat.items()}, "params"
    )
    embedding = flat[names[layout(architecture)["embedding.weight"].pieces[0].name]]
    if architecture.tied_embeddings and _may_differ(embedding, flat.get(OUTPUT_LAYER, embedding)):
        # As in `load_model`, an output layer of its own outweighs the config.
        untied = {**config, "tie_word_embeddings": False}
        return from_params(untied, params, dtype=dtype, mesh=mesh, axes=axes, replicate=replicate)
    cast = None if dtype is None else checked_dtype(dtype)

    def read(name: str, index: tuple[slice, ...]) -> jax.Array:
        if not jnp.issubdtype((array := jnp.asarray(flat[names[name]])).dtype, jnp.floating):
            raise InputError(
                f"params: {name!r} holds {array.dtype}, which needs its scales; give unquantised weights"
            )
        return array[index]

    def build(weight: Weight) -> jax.Array:
        whole = tuple(slice(0, size) for size in weight.shape)
        array = jnp.asarray(
            assemble(weight, whole, read, jnp.stack),
            None if cast is None else weight.dtype_in(cast),
        )
        is_stacked = len(weight.pieces) > 1
        return placement.put(array if is_stacked else _unshared(array), *weight.axes_on(placement))

    weights = {path: build(weight) for path, weight in layout(architecture).items()}
    return Transformer(architecture, weights, Source.of(config, None), placement)


def to_params(model: Transformer) -> dict[str, jax.Array]:
    """Returns a copy of the model's weights under `transformers`' names, with any adapter merged into them.

    This is the inverse of `from_params`.
    """

    def joined(arrays: list[jax.Array], axis: int) -> jax.Array:
        return _unshared(arrays[0]) if len(arrays) == 1 else jnp.concatenate(arrays, axis)

    arrays = whole_weights(model)
    return named_tensors(layout(model.architecture), arrays, joined)


def _unshared(array: jax.Array) -> jax.Array:
    """Copies an array, so that a training step which donates the one does not delete the other."""
    return array if isinstance(array, jax.core.Tracer) else jnp.copy(array)


def named_tensors(
    weights: Layout, arrays: Mapping[str, Any], concatenate: Callable[..., Any]
) -> dict[str, Any]:
    """Joins and names some of our weights as the tensors of a checkpoint."""
    parts: dict[str, list[tuple[Piece, Any]]] = {}
    for path, weight in weights.items():
        for index, piece in enumerate(weight.pieces):
            array = arrays[path][index] if len(weight.pieces) > 1 else arrays[path]
            parts.setdefault(piece.name, []).append(
                (piece, array.swapaxes(-1, -2) if piece.transposed else array)
            )

    def joined(found: list[tuple[Piece, Any]]) -> Any:
        found = sorted(found, key=lambda each: each[0].start)
        shape = found[0][0].stored_shape
        axis = found[0][0].axis
        if not found[0][0].run:
            return concatenate([array for _, array in found], axis)
        runs = [
            array.reshape(*shape[:axis], -1, piece.run, *shape[axis + 1 :])
            for piece, array in found
        ]
        return concatenate(runs, axis + 1).reshape(shape)

    return {name: joined(found) for name, found in parts.items()}


def with_weights_of(old: PyTree, new: PyTree, name: str) -> PyTree:
    """Returns `old` with a copy of the values of `new`. Its dtypes and shardings stay, so nothing compiles again."""
    if isinstance(new, Mapping) and isinstance(old, Transformer):
        new = from_params(old.source.config, new)
    if (
        isinstance(old, Transformer)
        and isinstance(new, Transformer)
        and new.architecture == old.architecture
    ):
        if new.adapters and not old.adapters:
            new = merge_lora(new)
        theirs = old.weights
        weights = {
            path: _held_like(theirs.get(path), each, name) for path, each in new.weights.items()
        }
        new = Transformer(new.architecture, weights, new.source, new.placement)
    paths, structure = jax.tree.flatten_with_path(old)
    given = jax.tree.flatten_with_path(new)[0]
    shapes = (
        {jax.tree_util.keystr(path): np.shape(leaf) for path, leaf in each}
        for each in (paths, given)
    )
    if differing := sorted(operator.xor(*(each.items() for each in shapes))):
        raise InputError(
            f"the new {name} differs from the old in its weight {differing[0][0]}; make a new pipeline"
        )
    if getattr(new, "architecture", None) != getattr(old, "architecture", None):
        raise InputError(
            f"the new {name} has another architecture than the old; make a new pipeline"
        )

    def like(old: object, new: jax.Array) -> jax.Array:
        if not isinstance(old, jax.Array):
            return new
        if old.committed:  # We copy, since a training step may donate the caller's array.
            return jax.device_put(new.astype(old.dtype), old.sharding, may_alias=False)
        return jnp.array(to_host(new) if getattr(new, "committed", False) else new, old.dtype)

    return jax.tree.unflatten(
        structure, [like(held, leaf) for (_, held), (_, leaf) in zip(paths, given, strict=True)]
    )


def _held_like(old: Any, new: Any, name: str) -> Any:
    """Rounds `new` as `old` was rounded. If `new` is quantised already, it must be of the same kind as `old`."""
    if isinstance(old, Lora) and (old.alpha, old.pieces) != (new.alpha, new.pieces):
        raise InputError(
            f"the new {name}'s adapter has another alpha or other modules; make a new pipeline"
        )
    if isinstance(old, tuple) and isinstance(new, tuple):
        return tuple(_held_like(*pair, name) for pair in zip(old, new, strict=True))
    if not isinstance(old, Quantized) or isinstance(new, tuple):
        return new
    if not isinstance(new, Quantized) and old.coding.bits in BITS:
        new = rounded(new.astype(old.dtype), bits=old.coding.bits)
    if not isinstance(new, Quantized) or new.kind != old.kind:
        raise InputError(f"the new {name} is not quantised as the old one is; make a new pipeline")
    return new.held_like(old)


def whole_weights(model: Transformer) -> dict[str, jax.Array]:
    """Returns the model's weights with any adapter merged in. Raises unless they would load again under its config."""
    require_transformer(model, "model")
    weights = merge_lora(model).weights if model.adapters else model.weights
    needed = layout(model.architecture)
    shapes = {
        path: each.shape
        for path, each in weights.items()
        if not isinstance(each, Quantized | tuple)
    }
    if shapes != {path: weight.shape for path, weight in needed.items()}:
        raise InputError(
            "the model's weights are not the floats that its config describes, as in a quantised checkpoint or after "
            "int8=True, quantize or keep_tokens; use the original here, and make the cheaper copy after loading it"
        )
    return weights


def config_dict(config: object) -> Mapping[str, Any]:
    config = config.to_dict() if hasattr(config, "to_dict") else config
    if not isinstance(config, Mapping):
        raise InputTypeError(
            f"config must be a dict or a transformers config, got {type(config).__name__}"
        )
    return text_config(config)


def checked_dtype(dtype: object) -> jnp.dtype:
    for name in DTYPES:
        if (
            dtype == name
            if isinstance(dtype, str)
            else dtype == jnp.dtype(name) or dtype is getattr(jnp, name)
        ):
            return jnp.dtype(name)
    raise InputError(f"dtype must be one of auto, {', '.join(DTYPES)}; got {dtype!r}")


def match_names(
    architecture: Architecture, shapes: Mapping[str, tuple[int, ...]], origin: str
) -> dict[str, str]:
    """Maps each tensor that the architecture needs to its name in `shapes`. Raises on a missing or spare one."""
    family = FAMILIES[architecture.family]
    weights = layout(architecture)
    needed = {piece.name: piece for weight in weights.values() for piece in weight.pieces}
    names = {}
    for name, piece in needed.items():
        # A checkpoint of the bare network lacks the first part of the prefix.
        spellings = [name, name.removeprefix(family.prefix.partition(".")[0] + ".")]
        if name == family.output or (
            architecture.tied_embeddings and piece in weights["embedding.weight"].pieces
        ):
            spellings.append(OUTPUT_LAYER)
        found = next((spelling for spelling in spellings if spelling in shapes), None)
        if found is None:
            raise InputError(
                f"{origin} has no tensor {name!r}, which its config needs; is it complete?"
            )
        if shapes[found] != piece.stored_shape:
            raise InputError(
                f"{origin}: {found!r} has shape {shapes[found]}, but the config needs {piece.stored_shape}"
            )
        names[name] = found
    spare = sorted(
        name
        for name in set(shapes) - {*names.values(), OUTPUT_LAYER}
        if not _BUFFERS.fullmatch(name)
    )
    if spare := [name for name in spare if not re.fullmatch(family.spare, name)]:
        raise InputError(
            f"{origin} has {len(spare)} tensors that its config has no place for, such as {spare[0]!r}"
        )
    return names


def _may_differ(first: jax.Array, second: jax.Array) -> bool:
    """Traced arrays cannot be compared. Using both gives the right logits whether or not they are equal."""
    if first is second:
        return False
    return not (is_concrete(first) and is_concrete(second) and np.array_equal(first, second))


def assemble(
    weight: Weight,
    index: tuple[slice, ...],
    read: Callable[[str, tuple[slice, ...]], Any],
    stack: Callable[..., Any],
) -> Any:
    """Builds the part `index` of a weight, reading only what it needs of each piece."""
    stacked = len(weight.pieces) > 1

    def part(piece: Piece) -> Any:
        wanted = list(index[stacked:])
        if piece.transposed:
            wanted[-2:] = wanted[-1], wanted[-2]
        span = wanted[piece.axis]
        if piece.run:
            outputs = np.arange(span.start, span.stop)
            # With a matrix for each head, the spans are of heads and of rows.
            if len(wanted) > len(piece.stored_shape):
                outputs = outputs[:, None] * piece.run + np.arange(piece.run)[wanted.pop(1)]
            wanted[piece.axis], indices = piece.locate(outputs)
            array = read(piece.name, tuple(wanted)).take(indices, piece.axis)
        else:
            wanted[piece.axis] = slice(span.start + piece.start, span.stop + piece.start)
            array = read(piece.name, tuple(wanted))
        return array.swapaxes(-1, -2) if piece.transposed else array

    return (
        stack([part(piece) for piece in weight.pieces[index[0]]])
        if stacked
        else part(weight.pieces[0])
    )
