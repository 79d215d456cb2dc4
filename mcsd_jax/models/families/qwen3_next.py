"""Qwen3-Next: the layers of Qwen3.5, but with each delta-net's projections fused in one tensor, interleaved by key
head.
"""

from mcsd_jax.models.architecture import Architecture, FeedForward, Layer
from mcsd_jax.models.families import qwen3_5
from mcsd_jax.models.families.base import Config, Family, layered_model
from mcsd_jax.models.families.qwen3_moe import experts_of, is_dense
from mcsd_jax.models.layers.dense import Dense
from mcsd_jax.models.layers.experts import WithShared

_PROJECTIONS = ("delta_query", "delta_key", "delta_value", "delta_gate")
_RATES = ("delta_strength", "delta_decay")
NAMES = qwen3_5.NAMES | {
    **dict.fromkeys(_PROJECTIONS, "layers.{}.linear_attn.in_proj_qkvz"),
    **dict.fromkeys(_RATES, "layers.{}.linear_attn.in_proj_ba"),
    "shared_gate": "layers.{}.mlp.shared_expert.gate_proj",
    "shared_up": "layers.{}.mlp.shared_expert.up_proj",
    "shared_down": "layers.{}.mlp.shared_expert.down_proj",
    "shared_router": "layers.{}.mlp.shared_expert_gate",
}


def describe(config: Config) -> Architecture:
    def feed_forward(layer: int) -> FeedForward:
        if is_dense(config, layer):
            return Dense(config.hidden_act)
        shared = Dense(
            config.hidden_act, width=config.shared_expert_intermediate_size, prefix="shared_"
        )
        return WithShared(experts_of(config, normalised=config.norm_topk_prob), shared)

    layers = [
        Layer(mixer, feed_forward(number)) for number, mixer in enumerate(qwen3_5.mixers_of(config))
    ]
    return layered_model(config, layers, norm_offset=1.0)


FAMILY = Family(describe, NAMES, interleaved=_PROJECTIONS + _RATES, multi_token_head=True)
