"""A cheaper draft: int8 weights."""

import jax

from mcsd_jax.models import products
from mcsd_jax.models.transformer import Transformer

_quantize = jax.jit(products.quantize)


def quantize(draft: Transformer) -> Transformer:
    """A copy with int8 matrices, for drafting. The output stays exact: the verifier uses the copy's own `q`."""
    if not isinstance(draft, Transformer):
        raise TypeError(f"draft must come from load_model or from_params, got a {type(draft).__name__}")
    weights = draft.weights
    weights.setdefault("output.weight", weights["embedding.weight"])  # look-ups keep the original table
    for path, array in list(weights.items()):
        module, _, parameter = path.rpartition(".")
        if parameter == "weight" and array.ndim > 1 and "embedding" not in module and f"{module}.scale" not in weights:
            weights[path], weights[f"{module}.scale"] = _quantize(array)
    return Transformer(draft.architecture, weights, draft.source, draft.placement)
