"""Qwen3."""

from mcsd_jax.models.architecture import Architecture
from mcsd_jax.models.families.base import (
    LLAMA_NAMES,
    Config,
    Family,
    rotary_attention,
    rotary_model,
)


def describe(config: Config) -> Architecture:
    bias = config.attention_bias
    return rotary_model(
        config, rotary_attention(config, qkv_bias=bias, out_bias=bias, norm_heads=True)
    )


FAMILY = Family(describe, LLAMA_NAMES)
