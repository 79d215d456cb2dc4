"""Initialises an EAGLE-3 drafter from its target's output layer and hidden states, so that training starts well."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, Key

from mcsd_jax.draft.sources.eagle3 import Eagle3
from mcsd_jax.draft.sources.network import output_layer
from mcsd_jax.models.protocol import Model, placement_of
from mcsd_jax.models.scoring import map_positions

# `output_rows` scales its input down by this factor. A soft cap on the logits, as in Gemma, is linear for so small
# an input.
_SMALL = 2.0**-10


def new_config(
    width: int, ff_width: int | None, vocab_size: int, covered: int, context_length: int
) -> dict[str, Any]:
    """Returns a drafter's config in SpecForge's layout. It is the same for every family of target."""
    head_dim = math.gcd(width, 128 if width >= 2048 else 64)
    return {
        "architectures": ["LlamaForCausalLMEagle3"],
        "model_type": "llama",
        "num_hidden_layers": 1,
        "hidden_size": width,
        "intermediate_size": ff_width or 2 * width,
        "num_attention_heads": width // head_dim,
        "num_key_value_heads": width // head_dim,
        "head_dim": head_dim,
        "hidden_act": "silu",
        "rms_norm_eps": 1e-6,
        "rope_theta": 10_000.0,
        "max_position_embeddings": context_length,
        "vocab_size": vocab_size,
        "draft_vocab_size": covered,
        "tie_word_embeddings": False,
        "fc_norm": True,
    }


@jax.jit
def output_rows(
    target: Model, ids: Int[Array, "covered"], basis: Float[Array, "1 width width"]
) -> Float[Array, "covered width"]:
    """Returns the rows of the target's output matrix for the token `ids`.

    They are computed as the logits of `basis`, an identity matrix. That works for any model, even a quantised one
    or a user's own.
    """

    def run(target: Model, ids: Array, basis: Array) -> Array:
        return map_positions(
            lambda part: output_layer(target, _SMALL * part)[..., ids] / _SMALL, basis
        )

    return placement_of(target).run(run, target, ids, basis, batch=1)[0].T


def first_weights(
    design: Eagle3,
    rows: Float[np.ndarray, "covered width"],
    states: list[Float[np.ndarray, "tokens width"]],
    key: Key[Array, ""],
) -> Eagle3:
    """Initialises a drafter from `rows` of the target's output matrix, and from `states`, a sample of the target's
    hidden states that the drafter will read.
    """
    weights: dict[str, Array | np.ndarray] = {}
    for index, (path, weight) in enumerate(design.layout().items()):
        noise = (
            jax.random.normal(jax.random.fold_in(key, index), weight.shape)
            * weight.shape[-1] ** -0.5
        )
        weights[path] = noise if len(weight.shape) > 1 else jnp.ones(weight.shape)
    for layer, sample in enumerate(states):
        # A few channels of a residual stream are far larger than the rest, and would drown them out. So the norm's
        # initial scale gives every channel the same mean square.
        shares = np.square(sample) / (np.square(sample).mean(-1, keepdims=True) + 1e-6)
        weights[f"fc_norm.{layer}.weight"] = (shares.mean(0) + 1e-3) ** -0.5
    # In EAGLE-3 a token's embedding reaches the residual stream only through attention. Equal query and key
    # matrices make each position attend mostly to itself at first, so that it sees its own token.
    weights["blocks.0.query.weight"] = weights["blocks.0.key_value.weight"][0]
    centred = rows - rows.mean(0)
    weights["output.weight"] = centred / np.sqrt(np.square(centred).sum(-1).mean())
    layout = design.layout()
    placed = {
        path: design.placement.put(
            jnp.asarray(each, jnp.float32), *layout[path].axes_on(design.placement)
        )
        for path, each in weights.items()
    }
    return dataclasses.replace(design, weights=placed)
