"""Phi-3, Phi-3.5 and Phi-4."""

import dataclasses
import math

from mcsd_jax.models.architecture import Architecture
from mcsd_jax.models.families.base import (
    LLAMA_NAMES,
    Config,
    Family,
    partial_rotary,
    rotary_attention,
    rotary_model,
)
from mcsd_jax.models.layers.rotary import Rotary

NAMES = LLAMA_NAMES | {
    **dict.fromkeys(("query", "key", "value"), "layers.{}.self_attn.qkv_proj"),
    **dict.fromkeys(("gate", "up"), "layers.{}.mlp.gate_up_proj"),
}


def describe(config: Config) -> Architecture:
    rotary, context = _rotary_and_context(config)
    architecture = rotary_model(
        config, rotary_attention(config, rotary, window=config.sliding_window)
    )
    return dataclasses.replace(architecture, context_length=context)


def _rotary_and_context(config: Config) -> tuple[Rotary, int]:
    """Returns Phi-3's rotary embedding, and the longest context that we can serve with it.

    LongRoPE switches to other frequencies once a text passes the original length, which would make every cached key
    wrong. So we end the context there, unless both sets of frequencies are equal.
    """
    rope = config.rope_parameters
    context = config.max_position_embeddings
    if rope["rope_type"] != "longrope":
        return partial_rotary(config), context
    original = rope["original_max_position_embeddings"]
    stretch = max(rope.get("factor") or context / original, 1)
    usual_gain = rope.get("attention_factor") or math.sqrt(
        1 + math.log(stretch) / math.log(original)
    )
    gain = rope.get("short_mscale") or usual_gain
    rotary = partial_rotary(
        config, long_factor=rope["short_factor"], factor=1, attention_factor=gain
    )
    stays = (
        rope["long_factor"] == rope["short_factor"]
        and (rope.get("long_mscale") or usual_gain) == gain
    )
    return rotary, context if stays else min(context, original)


FAMILY = Family(describe, NAMES, adopted_code=("Phi3Config", "Phi3ForCausalLM"))
