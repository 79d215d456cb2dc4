"""gpt-oss: attention with sinks, and experts with biases."""

from mcsd_jax.models.architecture import Architecture
from mcsd_jax.models.families.base import (
    LLAMA_NAMES,
    Config,
    Family,
    rotary_attention,
    rotary_model,
)
from mcsd_jax.models.layers.experts import ClampedExperts

NAMES = LLAMA_NAMES | {"sinks": "layers.{}.self_attn.sinks", "router": "layers.{}.mlp.router"}


def describe(config: Config) -> Architecture:
    experts = ClampedExperts(
        count=config.num_local_experts,
        chosen=config.num_experts_per_tok,
        width=config.intermediate_size,
        # `transformers` ignores this family's `hidden_act`, and always uses SiLU.
        activation="silu",
        bias=True,
        limit=getattr(config, "swiglu_limit", 7.0),
        slope=getattr(config, "swiglu_alpha", 1.702),
    )
    bias = config.attention_bias
    return rotary_model(
        config, rotary_attention(config, qkv_bias=bias, out_bias=bias, sinks=True), experts
    )


FAMILY = Family(
    describe,
    NAMES,
    interleaved=("expert_gate", "expert_up"),
    transposed_experts=True,
    overflows_float16=True,
)
