"""Gemma 2."""

from typing import Any

from mcsd_jax.models.architecture import Architecture
from mcsd_jax.models.families.base import (
    LLAMA_NAMES,
    Config,
    Family,
    rotary_attention,
    rotary_model,
)
from mcsd_jax.models.layers.dense import Dense

NAMES = LLAMA_NAMES | {
    "attention_output_norm": "layers.{}.post_attention_layernorm",
    "ff_norm": "layers.{}.pre_feedforward_layernorm",
    "ff_output_norm": "layers.{}.post_feedforward_layernorm",
}


def describe(config: Config, **attention: Any) -> Architecture:
    own = {"scale": config.query_pre_attn_scalar**-0.5, "softcap": config.attn_logit_softcapping}
    return rotary_model(
        config,
        rotary_attention(
            config,
            qkv_bias=config.attention_bias,
            out_bias=config.attention_bias,
            **own | attention,
        ),
        Dense(config.hidden_activation),
        norm_offset=1.0,
        norm_outputs=True,
        embedding_scale=config.hidden_size**0.5,
        logit_softcap=config.final_logit_softcapping,
    )


FAMILY = Family(describe, NAMES, overflows_float16=True)
