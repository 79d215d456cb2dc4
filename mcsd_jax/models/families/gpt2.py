"""GPT-2."""

from mcsd_jax.models.architecture import Architecture
from mcsd_jax.models.families.base import Config, Family, learned_position_model

NAMES = {
    "embedding": "wte",
    "position_embedding": "wpe",
    "final_norm": "ln_f",
    "attention_norm": "h.{}.ln_1",
    **dict.fromkeys(("query", "key", "value"), "h.{}.attn.c_attn"),
    "out": "h.{}.attn.c_proj",
    "ff_norm": "h.{}.ln_2",
    "up": "h.{}.mlp.c_fc",
    "down": "h.{}.mlp.c_proj",
}


def describe(config: Config) -> Architecture:
    scale = (config.n_embd // config.n_head) ** -0.5 if config.scale_attn_weights else 1.0
    return learned_position_model(
        config,
        [
            scale / (layer + 1 if config.scale_attn_by_inverse_layer_idx else 1)
            for layer in range(config.n_layer)
        ],
        bias=True,
        ff_width=config.n_inner or 4 * config.n_embd,
        norm_epsilon=config.layer_norm_epsilon,
        position_offset=0,
    )


FAMILY = Family(describe, NAMES, prefix="transformer.", conv1d=True)
