"""Mixtral: Mistral with experts."""

from mcsd_jax.models.architecture import Architecture
from mcsd_jax.models.families.base import (
    LLAMA_NAMES,
    Config,
    Family,
    rotary_attention,
    rotary_model,
)
from mcsd_jax.models.layers.experts import Experts


def describe(config: Config) -> Architecture:
    experts = Experts(
        count=config.num_local_experts,
        chosen=config.num_experts_per_tok,
        width=config.intermediate_size,
        activation=config.hidden_act,
    )
    return rotary_model(config, rotary_attention(config, window=config.sliding_window), experts)


FAMILY = Family(describe, LLAMA_NAMES)
