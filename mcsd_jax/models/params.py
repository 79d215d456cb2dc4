"""Converting between our weights and arrays under `transformers`' names."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import traverse_util
from jax.sharding import Mesh

from mcsd_jax.core.arrays import is_concrete
from mcsd_jax.core.sharding import Axes, Placement
from mcsd_jax.kernels.quantized import Quantized
from mcsd_jax.models.checkpoint_tensors import assemble, match_names, named_tensors
from mcsd_jax.models.families import describe
from mcsd_jax.models.families.wrappers import text_config
from mcsd_jax.models.layout import Weight, layout
from mcsd_jax.models.lora import merge_lora
from mcsd_jax.models.source import Source
from mcsd_jax.models.stored_names import OUTPUT_LAYER, of_text_model, with_fused_experts
from mcsd_jax.models.transformer import Transformer, require_transformer
from mcsd_jax.system.errors import InputError, InputTypeError

DTYPES = ("float32", "bfloat16", "float16")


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
        # The output layer differs from the embedding, so we untie them despite the config, as `load_model` does.
        untied = {**config, "tie_word_embeddings": False}
        return from_params(untied, params, dtype=dtype, mesh=mesh, axes=axes, replicate=replicate)
    cast = None if dtype is None else checked_dtype(dtype)

    def read(name: str, index: tuple[slice, ...]) -> jax.Array:
        array = jnp.asarray(flat[names[name]])
        if not jnp.issubdtype(array.dtype, jnp.floating):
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
    """Copies an array, so that a training step which donates the original does not also delete our copy."""
    return array if isinstance(array, jax.core.Tracer) else jnp.copy(array)


def whole_weights(model: Transformer) -> dict[str, jax.Array]:
    """Returns the model's weights as floats, with any adapter merged in, for saving or training.

    Raises if the weights no longer match the model's config, as after quantisation, since they would not load again.
    """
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
        # We compare a string only with the name, since comparing it with a dtype would also accept aliases such as
        # "f4".
        spellings = [name] if isinstance(dtype, str) else [jnp.dtype(name), getattr(jnp, name)]
        if dtype in spellings:
            return jnp.dtype(name)
    raise InputError(f"dtype must be one of auto, {', '.join(DTYPES)}; got {dtype!r}")


def _may_differ(first: jax.Array, second: jax.Array) -> bool:
    """Returns false only if two arrays are known to be equal.

    This decides whether to untie the output layer from the embedding. Traced arrays cannot be compared, so they count
    as different, which is safe: untying equal matrices leaves the logits the same.
    """
    if first is second:
        return False
    return not (is_concrete(first) and is_concrete(second) and np.array_equal(first, second))
