"""OPT."""

from mcsd_jax.models.architecture import Architecture
from mcsd_jax.models.families.base import LLAMA_NAMES, Config, Family, learned_position_model

NAMES = LLAMA_NAMES | {
    "position_embedding": "embed_positions",
    "project_in": "project_in",
    "project_out": "project_out",
    "final_norm": "final_layer_norm",
    "attention_norm": "layers.{}.self_attn_layer_norm",
    "out": "layers.{}.self_attn.out_proj",
    "ff_norm": "layers.{}.final_layer_norm",
    "up": "layers.{}.fc1",
    "down": "layers.{}.fc2",
}


def describe(config: Config) -> Architecture:
    is_projected = config.word_embed_proj_dim != config.hidden_size
    return learned_position_model(
        config,
        [(config.hidden_size // config.num_attention_heads) ** -0.5] * config.num_hidden_layers,
        bias=config.enable_bias,
        ff_width=config.ffn_dim,
        norm_epsilon=1e-5,
        norm_weights=config.layer_norm_elementwise_affine,
        norm_inputs=config.do_layer_norm_before,
        final_norm=config.do_layer_norm_before and not config._remove_final_layer_norm,
        embedding_width=config.word_embed_proj_dim if is_projected else None,
        position_offset=2,
    )


FAMILY = Family(describe, NAMES, prefix="model.decoder.")
