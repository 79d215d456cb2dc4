"""Qwen2 and Qwen2.5."""

from mcsd_jax.models.architecture import Architecture
from mcsd_jax.models.families.base import (
    LLAMA_NAMES,
    Config,
    Family,
    rotary_attention,
    rotary_model,
)


def describe(config: Config) -> Architecture:
    return rotary_model(config, rotary_attention(config, qkv_bias=True))


FAMILY = Family(describe, LLAMA_NAMES)
