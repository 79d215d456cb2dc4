"""Cheaper drafts. The output stays exact with any of them, since the verifier uses the copy's own `q`."""

import dataclasses

import jax
import numpy as np

from mcsd_jax.core.arrays import standard_promotion, whole_number
from mcsd_jax.core.errors import InputError, InputTypeError
from mcsd_jax.kernels import products
from mcsd_jax.models.families import describe, with_layers
from mcsd_jax.models.transformer import Transformer

_quantize = jax.jit(products.quantize)


def quantize(draft: Transformer) -> Transformer:
    """A copy with int8 matrices, for drafting."""
    weights = quantized_weights(_untied_weights(draft))
    return Transformer(draft.architecture, weights, draft.source, draft.placement)


@standard_promotion()
def quantized_weights(weights: dict[str, jax.Array]) -> dict[str, jax.Array]:
    """Each matrix as int8 with a scale. Tables that are only looked up stay as they are."""
    weights = dict(weights)
    for path, array in list(weights.items()):
        module, _, parameter = path.rpartition(".")
        if parameter == "weight" and array.ndim > 1 and "embedding" not in module and f"{module}.scale" not in weights:
            weights[path], weights[f"{module}.scale"] = _quantize(array)
    return weights


def keep_tokens(draft: Transformer, count: int) -> Transformer:
    """A copy that proposes only the first `count` ids, which in a BPE vocabulary are the commonest tokens."""
    weights, placement = _untied_weights(draft), draft.placement
    if whole_number(count, "draft_vocabulary", least=1) % placement.model_ways:
        raise InputError(f"draft_vocabulary must be a multiple of the mesh's model axis, {placement.model_ways}")
    for path in weights.keys() & {"output.weight", "output.scale"}:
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
    return Transformer(describe(source.config), weights, source, model.placement)


def _untied_weights(draft: Transformer) -> dict[str, jax.Array]:
    """With an output matrix of its own, so that look-ups keep the original table."""
    if not isinstance(draft, Transformer):
        raise InputTypeError(f"draft must come from load_model or from_params, got a {type(draft).__name__}")
    weights = draft.weights
    return {"output.weight": weights["embedding.weight"], **weights}
