"""The text model of Qwen3.5 with experts."""

from mcsd_jax.models.architecture import Architecture
from mcsd_jax.models.families import qwen3_5
from mcsd_jax.models.families.base import Config, Family
from mcsd_jax.models.families.qwen3_moe import experts_of
from mcsd_jax.models.layers.dense import Dense
from mcsd_jax.models.layers.experts import WithShared

NAMES = qwen3_5.NAMES | {
    "gate": "layers.{}.mlp.shared_expert.gate_proj",
    "up": "layers.{}.mlp.shared_expert.up_proj",
    "down": "layers.{}.mlp.shared_expert.down_proj",
    "shared_router": "layers.{}.mlp.shared_expert_gate",
}


def describe(config: Config) -> Architecture:
    normalised = getattr(config, "norm_topk_prob", True)  # vLLM and mlx-lm read this setting.
    feed_forward = WithShared(experts_of(config, normalised=normalised), Dense(config.hidden_act))
    return qwen3_5.describe(config, feed_forward, ff_width=config.shared_expert_intermediate_size)


FAMILY = Family(describe, NAMES, multi_token_head=True)
