"""Llama 1 to 3, and the models that share its layout, such as Vicuna and SmolLM2."""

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
    # As in vLLM and mlx-lm, a layer has a window if the config's layer_types gives it one.
    mixers = rotary_attention(
        config, qkv_bias=config.attention_bias, out_bias=config.attention_bias
    )
    return rotary_model(config, mixers, Dense(config.hidden_act, bias=config.mlp_bias))


FAMILY = Family(describe, LLAMA_NAMES)
