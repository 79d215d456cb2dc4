"""Cheaper copies of a model. With one as the draft the output stays exact, since the verifier uses the copy's `q`."""

import dataclasses
import re
from typing import Any

import jax
import numpy as np

from mcsd_jax.core.arrays import standard_promotion, whole_number
from mcsd_jax.core.errors import InputError, InputTypeError
from mcsd_jax.kernels import products
from mcsd_jax.models.families import describe, with_layers
from mcsd_jax.models.layout import layout
from mcsd_jax.models.transformer import Transformer

_quantize = jax.jit(products.quantize, static_argnums=1)
# Tables that are only looked up, and small matrices whose rounding would change a decision.
_KEPT_AS_FLOATS = re.compile("embedding|router|delta_rates")


def quantize(draft: Transformer) -> Transformer:
    """A copy with int8 matrices, for drafting."""
    weights = quantized_weights(_untied_weights(draft))
    return Transformer(draft.architecture, weights, draft.source, draft.placement)


@standard_promotion()
def quantized_weights(weights: dict[str, jax.Array]) -> dict[str, jax.Array]:
    """Each matrix as int8 with a scale, which rounds its inputs too. An expert's has a gain, which does not."""
    weights = dict(weights)
    for path, array in list(weights.items()):
        if ".expert_" in path:
            weights |= as_int8(path, array, array.dtype)
        elif takes_int8(path, array.ndim) and array.dtype != np.int8:
            weights[path], weights[f"{path.removesuffix('.weight')}.scale"] = _quantize(array, np.float32)
    return weights


def takes_int8(path: str, ndim: int) -> bool:
    return path.endswith(".weight") and ndim > 1 and not _KEPT_AS_FLOATS.search(path)


@standard_promotion()
def as_int8(path: str, array: jax.Array, dtype: Any) -> dict[str, jax.Array]:
    """What stands for one weight in a model that only holds its matrices as int8, and computes in `dtype`."""
    if not takes_int8(path, array.ndim) or array.dtype == np.int8:
        return {path: array}
    return dict(zip((path, f"{path.removesuffix('.weight')}.gain"), _quantize(array.astype(dtype), dtype), strict=True))


def with_int8_weights(model: Transformer, dtype: Any) -> Transformer:
    """As `load_model(int8=True)` would give it."""
    weights = {name: new for path, old in model.weights.items() for name, new in as_int8(path, old, dtype).items()}
    return Transformer(model.architecture, weights, model.source, model.placement)


def is_int8(model: Any) -> bool:
    return isinstance(model, Transformer) and any(path.endswith(".gain") for path in model.weights)


def keep_tokens(draft: Transformer, count: int) -> Transformer:
    """A copy that proposes only the first `count` ids, which in a BPE vocabulary are the commonest tokens."""
    weights, placement = _untied_weights(draft), draft.placement
    if whole_number(count, "draft_vocabulary", least=1) % placement.model_ways:
        raise InputError(f"draft_vocabulary must be a multiple of the mesh's model axis, {placement.model_ways}")
    for path in weights.keys() & {"output.weight", "output.scale", "output.gain"}:
        weights[path] = jax.jit(lambda rows: rows[:count], out_shardings=placement.sharding("vocab"))(weights[path])
    return Transformer(draft.architecture, weights, draft.source, placement)


def keep_layers(model: Transformer, count: int) -> Transformer:
    """A shallower model, with `count` of the layers, evenly spread."""
    total = len(model.architecture.layers)
    if count > total:
        raise InputError(f"layers must be at most the draft's {total}, got {count}")
    kept = np.linspace(0, total - 1, count).round().astype(int).tolist()
    source, old = dataclasses.replace(model.source, config=with_layers(model.source.config, kept)), model.weights
    weights = {path: array for path, array in old.items() if not path.startswith("blocks.")}
    for new, layer in enumerate(kept):
        prefix = f"blocks.{layer}."
        weights |= {
            f"blocks.{new}.{path.removeprefix(prefix)}": a for path, a in old.items() if path.startswith(prefix)
        }
    architecture = describe(source.config)
    if any(path not in weights or weights[path].shape != each.shape for path, each in layout(architecture).items()):
        raise InputError(
            f"the layers of this {architecture.family} model depend on their places, so none can be left out"
        )
    return Transformer(architecture, weights, source, model.placement)


def _untied_weights(draft: Transformer) -> dict[str, jax.Array]:
    """With an output matrix of its own, so that look-ups keep the original table."""
    if not isinstance(draft, Transformer):
        raise InputTypeError(f"draft must come from load_model or from_params, got a {type(draft).__name__}")
    weights = draft.weights
    return {"output.weight": weights["embedding.weight"], **weights}
