"""Cheaper copies of a model, for use as drafts.

Generated text still follows the target's distribution exactly, since verification uses the copy's own probabilities.
"""

import dataclasses
import math
import re

import jax
import numpy as np

from mcsd_jax.core.arrays import standard_promotion, whole_number
from mcsd_jax.core.sharding import Placement
from mcsd_jax.kernels.quantized import Quantized
from mcsd_jax.kernels.rounding import BITS
from mcsd_jax.kernels.weight_layout import rounded_for, with_code_type_for
from mcsd_jax.models.families import describe, with_layers
from mcsd_jax.models.layers.lora import Lora
from mcsd_jax.models.layers.modules import Held, Weights, pieces_of, shape_of
from mcsd_jax.models.layout import Layout, Weight, layout
from mcsd_jax.models.transformer import Transformer, require_transformer
from mcsd_jax.system.errors import InputError

# These weights stay as floats: embedding tables, which are only looked up, and small matrices such as routers, whose
# rounding would change a decision. `takes_rounding` makes one exception, for token embeddings at 4 bits.
_KEPT_AS_FLOATS = re.compile("embedding|router|delta_rates")


def quantize(draft: Transformer, *, bits: int = 8) -> Transformer:
    """Returns a copy whose matrices are rounded to 8 or 4 bits, for drafting. Any that are quantised already stay so.

    An adapter stays as floats.

    Raises:
        ValueError: if most of the model is quantised already, to more bits than that.
    """
    require_transformer(draft, "draft")
    untied = layout(dataclasses.replace(draft.architecture, tied_embeddings=False))
    weights = quantized_weights(
        _untied_weights(draft) if bits == 8 else draft.weights, untied, draft.placement, bits
    )
    return Transformer(draft.architecture, weights, draft.source, draft.placement)


def quantized_weights(weights: Weights, needed: Layout, placement: Placement, bits: int) -> Weights:
    if bits not in BITS:
        raise InputError(f"bits must be 4 or 8, got {bits!r}")
    held_bits = bits_of(weights)
    if bits < held_bits <= max(BITS):
        raise InputError(
            f"the model is quantised to {held_bits} bits already, and is never rounded again; "
            f"quantise its original, or load a checkpoint of {bits} bits"
        )
    return {
        path: held
        if isinstance(held, Lora)
        else with_bits(path, held, needed[path], placement, bits)
        for path, held in weights.items()
    }


def takes_rounding(path: str, ndim: int, bits: int = 8) -> bool:
    """Returns whether the weight at `path` is to be quantised.

    At 4 bits the token embeddings are quantised too, since as floats they would be a fifth of the model.
    """
    is_matrix = path.endswith(".weight") and ndim > 1
    return is_matrix and (
        not _KEPT_AS_FLOATS.search(path) or (bits == 4 and path == "embedding.weight")
    )


@standard_promotion()
def with_bits(path: str, held: Held, weight: Weight, placement: Placement, bits: int) -> Held:
    """Quantises one weight to `bits` bits, unless it is quantised already or `takes_rounding` excludes it."""
    if isinstance(held, Quantized | tuple) or not takes_rounding(path, held.ndim, bits):
        return held
    quantized = rounded_for(held, bits, placement.devices[0], on_mesh=placement.mesh is not None)
    return placed(quantized, weight.axes_on(placement), placement)


def placed(weight: Quantized, axes: tuple[str | None, ...], placement: Placement) -> Quantized:
    """Puts each array of `weight` on its devices, split as a plain array with these logical axes would be."""
    if placement.mesh is not None:
        weight = weight.divisible(placement.ways(axes[-1]))
        weight = jax.tree.map(
            lambda array: placement.put(array, *placement.fitting(axes, array.shape)), weight
        )
    return with_code_type_for(weight, placement.devices[0])


def bits_of(weights: Weights) -> int:
    """Returns the bit width that most of the model's parameters are stored in, not counting embeddings and adapters."""
    counts: dict[int, int] = {}
    for path, held in weights.items():
        if "embedding" in path or isinstance(held, Lora):
            continue
        for piece in pieces_of(held):
            bits = piece.coding.bits if isinstance(piece, Quantized) else 8 * piece.dtype.itemsize
            counts[bits] = counts.get(bits, 0) + math.prod(piece.shape)
    return max(counts, key=counts.__getitem__)


def is_int8(model: object) -> bool:
    """Returns whether we quantised the model to 8 bits, as by `int8=True`. A checkpoint that came quantised does not
    count.
    """
    held = model.base_weights.values() if isinstance(model, Transformer) else ()
    return any(
        isinstance(each, Quantized) and each.rounded_here and each.coding.bits == 8 for each in held
    )


def keep_tokens(draft: Transformer, count: int) -> Transformer:
    """Returns a copy that proposes only the first `count` ids, which in a BPE vocabulary are the commonest tokens."""
    require_transformer(draft, "draft")
    weights = _untied_weights(draft)
    placement = draft.placement
    if whole_number(count, "draft_vocabulary", least=1) % placement.model_ways:
        raise InputError(
            f"draft_vocabulary must be a multiple of the mesh's model axis, {placement.model_ways}"
        )
    output = weights["output.weight"]
    if isinstance(output, Quantized):
        weights["output.weight"] = placed(output.first_rows(count), ("vocab", None), placement)
    else:
        weights["output.weight"] = jax.jit(
            lambda rows: rows[:count], out_shardings=placement.sharding("vocab")
        )(output)
    return Transformer(draft.architecture, weights, draft.source, placement)


def keep_layers(model: Transformer, count: int) -> Transformer:
    """Returns a shallower model, with `count` of the layers, evenly spread."""
    total = len(model.architecture.layers)
    if count > total:
        raise InputError(f"layers must be at most the draft's {total}, got {count}")
    kept = np.linspace(0, total - 1, count).round().astype(int).tolist()
    source = dataclasses.replace(model.source, config=with_layers(model.source.config, kept))
    old = model.weights
    weights = {path: array for path, array in old.items() if not path.startswith("blocks.")}
    for new, layer in enumerate(kept):
        prefix = f"blocks.{layer}."
        weights |= {
            f"blocks.{new}.{path.removeprefix(prefix)}": a
            for path, a in old.items()
            if path.startswith(prefix)
        }
    architecture = describe(source.config)
    if any(
        path not in weights or shape_of(weights[path]) != each.shape
        for path, each in layout(architecture).items()
    ):
        raise InputError(
            f"the layers of this {architecture.family} model depend on their places, so none can be left out"
        )
    return Transformer(architecture, weights, source, model.placement)


def _untied_weights(draft: Transformer) -> dict[str, Held]:
    """Returns the weights with a separate output matrix, so that changing it leaves the embeddings as they are."""
    weights = draft.weights
    return {"output.weight": weights["embedding.weight"], **weights}
