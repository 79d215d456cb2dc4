"""SmolLM3, in which some layers have no rotary embedding."""

import dataclasses

from mcsd_jax.models.architecture import Architecture
from mcsd_jax.models.families.base import (
    LLAMA_NAMES,
    Config,
    Family,
    rotary_attention,
    rotary_model,
)
from mcsd_jax.models.layers.dense import Dense


def describe(config: Config) -> Architecture:
    mixers = rotary_attention(
        config, qkv_bias=config.attention_bias, out_bias=config.attention_bias
    )
    # Despite its name, `no_rope_layers` has a 1 for each layer that does use the rotary embedding.
    mixers = [
        mixer if config.no_rope_layers[number] else dataclasses.replace(mixer, rotary=None)
        for number, mixer in enumerate(mixers)
    ]
    return rotary_model(config, mixers, Dense(config.hidden_act, bias=config.mlp_bias))


FAMILY = Family(describe, LLAMA_NAMES)
