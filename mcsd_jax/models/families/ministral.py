"""Mistral with a kind for each layer. `transformers` also reads a `mistral` config that has `layer_types` as this."""

from mcsd_jax.models.architecture import Architecture
from mcsd_jax.models.families.base import (
    LLAMA_NAMES,
    Config,
    Family,
    rotary_attention,
    rotary_model,
)


def describe(config: Config) -> Architecture:
    return rotary_model(config, rotary_attention(config))


FAMILY = Family(describe, LLAMA_NAMES)
