"""OLMo 2, which normalises each branch's output and not its input."""

from typing import Any

from mcsd_jax.models.architecture import Architecture
from mcsd_jax.models.families.base import (
    LLAMA_NAMES,
    Config,
    Family,
    rotary_attention,
    rotary_model,
)

NAMES = LLAMA_NAMES | {
    "attention_output_norm": "layers.{}.post_attention_layernorm",
    "ff_output_norm": "layers.{}.post_feedforward_layernorm",
}


def with_attention(config: Config, **differences: Any) -> Architecture:
    bias = config.attention_bias
    mixers = rotary_attention(
        config, qkv_bias=bias, out_bias=bias, norm_projections=True, **differences
    )
    return rotary_model(config, mixers, norm_inputs=False, norm_outputs=True)


def describe(config: Config) -> Architecture:
    return with_attention(config, window=None)


FAMILY = Family(describe, NAMES)
