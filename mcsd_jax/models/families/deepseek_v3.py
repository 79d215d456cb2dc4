"""DeepSeek-V3 and R1: latent attention, and experts in all but the first layers."""

import math
from collections.abc import Sequence

from mcsd_jax.models.architecture import Architecture, FeedForward, Layer, Mixer
from mcsd_jax.models.families.base import LLAMA_NAMES, Config, Family, layered_model
from mcsd_jax.models.layers.dense import Dense
from mcsd_jax.models.layers.experts import BalancedExperts, WithShared
from mcsd_jax.models.layers.latent import LatentAttention
from mcsd_jax.models.layers.rotary import Rotary
from mcsd_jax.system.errors import InputError

NAMES = LLAMA_NAMES | {
    "query_down": "layers.{}.self_attn.q_a_proj",
    "query_down_norm": "layers.{}.self_attn.q_a_layernorm.weight",
    "query_up": "layers.{}.self_attn.q_b_proj",
    "latent": "layers.{}.self_attn.kv_a_proj_with_mqa",
    "latent_norm": "layers.{}.self_attn.kv_a_layernorm.weight",
    **dict.fromkeys(("key_up", "value_up"), "layers.{}.self_attn.kv_b_proj.weight"),
    "router_offsets": "layers.{}.mlp.gate.e_score_correction_bias",
    "shared_gate": "layers.{}.mlp.shared_experts.gate_proj",
    "shared_up": "layers.{}.mlp.shared_experts.up_proj",
    "shared_down": "layers.{}.mlp.shared_experts.down_proj",
}
# DeepSeek's own code allows other values for these settings. Like transformers, we implement only the values here.
_FIXED = {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1}


def describe(config: Config) -> Architecture:
    rope = config.rope_parameters
    scale = (config.qk_nope_head_dim + config.qk_rope_head_dim) ** -0.5
    # DeepSeek puts YaRN's attention factor into the softmax scale, so that it applies to unrotated channels too.
    if rope["rope_type"] != "default" and rope.get("mscale_all_dim"):
        scale *= (1 + 0.1 * rope["mscale_all_dim"] * math.log(max(rope["factor"], 1))) ** 2
    attention = LatentAttention(
        scale=scale,
        rotary=Rotary.from_settings(rope, config.qk_rope_head_dim, config.max_position_embeddings),
        rank=config.kv_lora_rank,
        query_rank=config.q_lora_rank,
        plain_dim=config.qk_nope_head_dim,
        rotary_dim=config.qk_rope_head_dim,
        value_dim=config.v_head_dim,
        interleaved=bool(config.rope_interleave),
        bias=config.attention_bias,
    )
    return with_experts(config, [attention] * config.num_hidden_layers)


def with_experts(config: Config, mixers: Sequence[Mixer]) -> Architecture:
    """Describes a model with DeepSeek-V3's MLPs and experts. `mixers` holds each layer's attention."""
    for name, value in _FIXED.items():
        if (given := getattr(config, name, value)) != value:
            raise InputError(
                f"the config sets {name} to {given!r}, and only {value!r} is supported"
            )
    experts = BalancedExperts(
        count=config.n_routed_experts,
        chosen=config.num_experts_per_tok,
        width=config.moe_intermediate_size,
        activation=config.hidden_act,
        normalised=bool(config.norm_topk_prob),
        groups=config.n_group,
        chosen_groups=config.topk_group,
        scale=config.routed_scaling_factor,
    )
    shared = Dense(
        config.hidden_act, width=config.n_shared_experts * experts.width, prefix="shared_"
    )
    sparse: FeedForward = WithShared(experts, shared, gated=False) if shared.width else experts
    dense = Dense(config.hidden_act)
    first = config.first_k_dense_replace
    return layered_model(
        config, [Layer(mixer, dense if at < first else sparse) for at, mixer in enumerate(mixers)]
    )


FAMILY = Family(
    describe,
    NAMES,
    multi_token_head=True,
    adopted_code=("DeepseekV3Config", "DeepseekV3ForCausalLM"),
)
