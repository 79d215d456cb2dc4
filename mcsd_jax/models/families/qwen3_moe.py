"""Qwen3 with experts, in some of its layers or all."""

from mcsd_jax.models.architecture import Architecture, Layer
from mcsd_jax.models.families.base import (
    LLAMA_NAMES,
    Config,
    Family,
    layered_model,
    rotary_attention,
)
from mcsd_jax.models.layers.dense import Dense
from mcsd_jax.models.layers.experts import Experts


def experts_of(config: Config, *, normalised: bool) -> Experts:
    return Experts(
        count=config.num_experts,
        chosen=config.num_experts_per_tok,
        width=config.moe_intermediate_size,
        activation=config.hidden_act,
        normalised=normalised,
    )


def is_dense(config: Config, layer: int) -> bool:
    return (
        layer in config.mlp_only_layers
        or not config.num_experts
        or (layer + 1) % config.decoder_sparse_step > 0
    )


def describe(config: Config) -> Architecture:
    def feed_forward(layer: int) -> Dense | Experts:
        if is_dense(config, layer):
            return Dense(config.hidden_act)
        return experts_of(config, normalised=config.norm_topk_prob)

    bias = config.attention_bias
    mixers = rotary_attention(
        config, window=config.sliding_window, qkv_bias=bias, out_bias=bias, norm_heads=True
    )
    return layered_model(
        config, [Layer(mixer, feed_forward(number)) for number, mixer in enumerate(mixers)]
    )


FAMILY = Family(describe, LLAMA_NAMES)
