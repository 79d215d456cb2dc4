"""Mistral with full or sliding attention chosen for each layer. It also serves a `mistral` config that has
`layer_types`.
"""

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
