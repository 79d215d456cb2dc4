"""The text model of Qwen3.5 and its successors: gated delta-nets, with attention in every few layers."""

from typing import Any

from mcsd_jax.models.architecture import Architecture, FeedForward, Mixer
from mcsd_jax.models.cache.memories import StateMemory
from mcsd_jax.models.families.base import LLAMA_NAMES, Config, Family, partial_rotary, rotary_model
from mcsd_jax.models.layers.attention import Attention
from mcsd_jax.models.layers.delta_net import DeltaNet
from mcsd_jax.system.errors import InputError

_DELTA_NAMES = {
    **dict.fromkeys(("delta_query", "delta_key", "delta_value"), "in_proj_qkv"),
    **dict.fromkeys(("query_taps", "key_taps", "value_taps"), "conv1d.weight"),
    "delta_gate": "in_proj_z",
    "delta_decay": "in_proj_a",
    "delta_strength": "in_proj_b",
    "decay_log_scale": "A_log",
    "decay_bias": "dt_bias",
    "delta_norm": "norm.weight",
    "delta_out": "out_proj",
}
NAMES = LLAMA_NAMES | {
    ours: "layers.{}.linear_attn." + theirs for ours, theirs in _DELTA_NAMES.items()
}


def mixers_of(config: Config) -> list[Mixer]:
    group, left_over = divmod(config.linear_num_value_heads, config.linear_num_key_heads)
    if left_over:
        raise InputError("linear_num_value_heads is no multiple of linear_num_key_heads")
    dims = config.linear_key_head_dim, config.linear_value_head_dim
    sizes = StateMemory(
        config.linear_num_key_heads, group, *dims, taps=config.linear_conv_kernel_dim
    )
    # This family's multimodal rotary embedding has three position axes. For text they are equal, so it is the plain
    # one.
    rotary = partial_rotary(config)
    bias = config.attention_bias
    kinds: dict[str, Mixer] = {
        "linear_attention": DeltaNet(sizes, config.hidden_act),
        "full_attention": Attention(
            scale=config.head_dim**-0.5,
            rotary=rotary,
            qkv_bias=bias,
            out_bias=bias,
            norm_heads=True,
            gated=True,
        ),
    }
    if unknown := set(config.layer_types) - kinds.keys():
        raise InputError(
            f"the config's layer_types has {sorted(unknown)}; this family has {' and '.join(kinds)}"
        )
    return [kinds[kind] for kind in config.layer_types]


def describe(
    config: Config, feed_forward: FeedForward | None = None, **differences: Any
) -> Architecture:
    return rotary_model(config, mixers_of(config), feed_forward, norm_offset=1.0, **differences)


FAMILY = Family(describe, NAMES, multi_token_head=True)
