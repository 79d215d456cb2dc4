"""Gemma 4's text model. The "unified" one has neither experts nor an embedding for each layer."""

from mcsd_jax.models.architecture import Architecture, FeedForward, Layer
from mcsd_jax.models.families import gemma2
from mcsd_jax.models.families.base import Config, Family, layered_model
from mcsd_jax.models.layers.attention import Attention
from mcsd_jax.models.layers.dense import Dense
from mcsd_jax.models.layers.experts import Experts
from mcsd_jax.models.layers.gemma4 import BesideDense, Ending, PerLayerEmbedding
from mcsd_jax.models.layers.rotary import Rotary
from mcsd_jax.system.errors import InputError

NAMES = gemma2.NAMES | {
    "by_layer.embedding": "embed_tokens_per_layer",
    "by_layer.projection": "per_layer_model_projection",
    "by_layer.norm": "per_layer_projection_norm",
    "own_gate": "layers.{}.per_layer_input_gate",
    "own_out": "layers.{}.per_layer_projection",
    "own_norm": "layers.{}.post_per_layer_input_norm",
    "stream_scale": "layers.{}.layer_scalar",
    "router": "layers.{}.router.proj",
    "router_scale": "layers.{}.router.scale",
    "expert_scale": "layers.{}.router.per_expert_scale",
    **dict.fromkeys(("expert_gate", "expert_up"), "layers.{}.experts.gate_up_proj"),
    "expert_down": "layers.{}.experts.down_proj",
    "dense_output_norm": "layers.{}.post_feedforward_layernorm_1",
    "expert_norm": "layers.{}.pre_feedforward_layernorm_2",
    "expert_output_norm": "layers.{}.post_feedforward_layernorm_2",
}
# A Gemma 4 assistant is a drafter that reads the target's KV cache, so its layers have this as their `kv_source_layer`.
OF_ANOTHER_MODEL = -1


def describe(config: Config) -> Architecture:
    if getattr(config, "per_layer_config", None) is None:
        raise InputError(
            "Gemma 4 needs transformers 5.15 or later; run `pip install -U transformers`"
        )
    depth = config.num_hidden_layers
    own_dim = getattr(config, "hidden_size_per_layer_input", 0)
    mixers = [_attention(config, number) for number in range(depth)]
    ending = Ending(own_dim, config.hidden_activation)
    return layered_model(
        config.per_layer_config[0],
        [Layer(mixer, _feed_forward(config, mixer), ending) for mixer in mixers],
        norm_outputs=True,
        embedding_scale=config.hidden_size**0.5,
        layer_embedding=PerLayerEmbedding(config.vocab_size_per_layer_input, depth, own_dim)
        if own_dim
        else None,
        logit_softcap=config.final_logit_softcapping,
    )


def _attention(config: Config, number: int) -> Attention:
    """Describes a layer's attention. The last `num_kv_shared_layers` layers reuse the KV cache of an earlier layer.

    In a Gemma 4 assistant, which is a drafter, every layer reads the target model's cache.
    """
    own = config.per_layer_config[number]
    kind = config.layer_types[number]
    with_keys = config.layer_types[: config.num_hidden_layers - config.num_kv_shared_layers]
    if kind not in ("sliding_attention", "full_attention") or (with_keys and kind not in with_keys):
        raise InputError(f"layer {number} is {kind!r}, and no layer makes the keys for such a one")
    last = max(
        (layer for layer, each in enumerate(with_keys) if each == kind), default=OF_ANOTHER_MODEL
    )
    return Attention(
        scale=1.0,
        rotary=Rotary.from_settings(
            config.rope_parameters[kind], own.head_dim, config.max_position_embeddings
        ),
        window=config.sliding_window if kind == "sliding_attention" else None,
        head_dim=own.head_dim,
        kv_heads=own.num_key_value_heads,
        qkv_bias=config.attention_bias,
        out_bias=config.attention_bias,
        norm_heads=True,
        norm_values=True,
        keys_as_values=config.attention_k_eq_v and kind == "full_attention",
        kv_source_layer=last if number > last else None,
    )


def _feed_forward(config: Config, mixer: Attention) -> FeedForward:
    dense = Dense(
        config.hidden_activation,
        widening=2 if config.use_double_wide_mlp and mixer.kv_source_layer is not None else 1,
    )
    if not getattr(config, "enable_moe_block", False):
        return dense
    sizes = {
        "count": config.num_experts,
        "chosen": config.top_k_experts,
        "width": config.moe_intermediate_size,
    }
    return BesideDense(Experts(**sizes, activation=config.hidden_activation), dense)


FAMILY = Family(
    describe, NAMES, overflows_float16=True, spare=r".*\.self_attn\.(k_proj|v_proj|k_norm)\.\w+"
)
