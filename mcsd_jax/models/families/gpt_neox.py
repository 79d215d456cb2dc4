"""GPT-NeoX and Pythia."""

from mcsd_jax.models.architecture import Architecture, Layer
from mcsd_jax.models.families.base import (
    LLAMA_NAMES,
    Config,
    Family,
    layered_model,
    partial_rotary,
    rotary_attention,
)
from mcsd_jax.models.layers.dense import Dense

_PROJECTIONS = ("query", "key", "value")
NAMES = LLAMA_NAMES | {
    "embedding": "embed_in",
    "final_norm": "final_layer_norm",
    **dict.fromkeys(_PROJECTIONS, "layers.{}.attention.query_key_value"),
    "out": "layers.{}.attention.dense",
    "up": "layers.{}.mlp.dense_h_to_4h",
    "down": "layers.{}.mlp.dense_4h_to_h",
}


def describe(config: Config) -> Architecture:
    bias = config.attention_bias
    dense = Dense(config.hidden_act, gated=False, bias=True)
    mixers = rotary_attention(
        config, partial_rotary(config), window=None, qkv_bias=bias, out_bias=bias
    )
    layers = [Layer(mixer, dense, parallel=config.use_parallel_residual) for mixer in mixers]
    return layered_model(config, layers, layer_norm=True)


FAMILY = Family(
    describe,
    NAMES,
    prefix="gpt_neox.",
    output="embed_out.weight",
    interleaved=_PROJECTIONS,
    spare=r".*\.attention\.(masked_)?bias",
)
