"""`Family`, which says how to read one `model_type`, and helpers for models like Llama and like GPT-2."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from mcsd_jax.models.architecture import Architecture, FeedForward, Layer, Mixer
from mcsd_jax.models.layers.attention import Attention
from mcsd_jax.models.layers.dense import Dense
from mcsd_jax.models.layers.rotary import Rotary, Settings, stretched_length
from mcsd_jax.models.stored_names import OUTPUT_LAYER
from mcsd_jax.system.errors import InputError

# A `transformers` config object, in which the family's defaults have been filled in.
Config = Any

LLAMA_NAMES = {
    "embedding": "embed_tokens",
    "final_norm": "norm",
    "attention_norm": "layers.{}.input_layernorm",
    "query": "layers.{}.self_attn.q_proj",
    "key": "layers.{}.self_attn.k_proj",
    "value": "layers.{}.self_attn.v_proj",
    "query_norm": "layers.{}.self_attn.q_norm",
    "key_norm": "layers.{}.self_attn.k_norm",
    "out": "layers.{}.self_attn.o_proj",
    "ff_norm": "layers.{}.post_attention_layernorm",
    "gate": "layers.{}.mlp.gate_proj",
    "up": "layers.{}.mlp.up_proj",
    "down": "layers.{}.mlp.down_proj",
    "router": "layers.{}.mlp.gate",
    **dict.fromkeys(("expert_gate", "expert_up"), "layers.{}.mlp.experts.gate_up_proj"),
    "expert_down": "layers.{}.mlp.experts.down_proj",
}


@dataclasses.dataclass(frozen=True)
class Family:
    """How to read one `model_type`.

    Attributes:
        describe: maps the config to the architecture.
        names: the checkpoint's name for each of our modules, where `{}` stands for the layer's number. Modules that
            have the same name are fused in one tensor, as queries, keys and values are in `qkv_proj`.
        prefix: what `transformers` puts before those names, except the output layer's.
        output: the name of the output layer's tensor.
        interleaved: the modules whose rows alternate within their fused tensor, in this order. For example, GPT-NeoX
            stores the query, key and value of head 0, then those of head 1.
        conv1d: whether layers store their matrices as `[in, out]`.
        transposed_experts: whether experts' matrices are stored as `[in, out]`.
        overflows_float16: whether activations pass float16's range.
        spare: a regular expression for tensors that a checkpoint may hold although no layer reads them.
        multi_token_head: whether a checkpoint may hold a multi-token prediction (MTP) head.
        adopted_code: the classes that published configs name in their `auto_map`, and that `transformers` now has too.
    """

    describe: Callable[[Config], Architecture]
    names: Mapping[str, str]
    prefix: str = "model."
    output: str = OUTPUT_LAYER
    interleaved: tuple[str, ...] = ()
    conv1d: bool = False
    transposed_experts: bool = False
    overflows_float16: bool = False
    spare: str = ""
    multi_token_head: bool = False
    adopted_code: tuple[str, ...] = ()


def partial_rotary(config: Config, **changes: object) -> Rotary:
    """Returns a rotary embedding that rotates only the `partial_rotary_factor` share of each head's channels.

    `changes` override the config's `rope_parameters`.
    """
    settings: Settings = {**config.rope_parameters, **changes}
    turning = int(_head_dim(config) * settings.get("partial_rotary_factor", 1))
    return Rotary.from_settings(
        {**settings, "partial_rotary_factor": 1}, turning, config.max_position_embeddings
    )


def rotary_attention(
    config: Config, rotary: Rotary | None = None, **differences: Any
) -> list[Attention]:
    """Returns an `Attention` for each layer, with the window and rotary settings that the config's `layer_types` give
    it.

    `differences` are fields of `Attention`, and override those of every layer.
    """
    kinds = getattr(config, "layer_types", None) or ["full_attention"] * config.num_hidden_layers
    if unknown := set(kinds) - {"full_attention", "sliding_attention"}:
        raise InputError(
            f"the config's layer_types has {sorted(unknown)}; only full and sliding attention are supported"
        )
    rope = config.rope_parameters
    dim = _head_dim(config)

    def of_kind(kind: str) -> Attention:
        own = rotary or Rotary.from_settings(
            rope.get(kind, rope), dim, config.max_position_embeddings
        )
        window = getattr(config, "sliding_window", None) if kind == "sliding_attention" else None
        return dataclasses.replace(
            Attention(scale=dim**-0.5, rotary=own, window=window), **differences
        )

    return [of_kind(kind) for kind in kinds]


def rotary_model(
    config: Config,
    mixers: Sequence[Mixer],
    feed_forward: FeedForward | None = None,
    **differences: Any,
) -> Architecture:
    """Describes a model like Llama. `mixers` holds each layer's attention, or whatever takes its place.

    `differences` override fields of `Architecture`.
    """
    return layered_model(
        config,
        [Layer(mixer, feed_forward or Dense(config.hidden_act)) for mixer in mixers],
        **differences,
    )


def layered_model(config: Config, layers: Sequence[Layer], **differences: Any) -> Architecture:
    """Describes a model like Llama from a list of its layers. Use this if the layers' feed-forward parts differ."""
    has_layer_norm = differences.get("layer_norm")
    norm_epsilon = config.layer_norm_eps if has_layer_norm else config.rms_norm_eps
    return Architecture(
        family=config.model_type,
        vocab_size=config.vocab_size,
        context_length=stretched_length(config.rope_parameters, config.max_position_embeddings),
        width=config.hidden_size,
        heads=config.num_attention_heads,
        kv_heads=getattr(config, "num_key_value_heads", None) or config.num_attention_heads,
        head_dim=_head_dim(config),
        ff_width=differences.pop("ff_width", None) or config.intermediate_size,
        layers=tuple(layers),
        tied_embeddings=config.tie_word_embeddings,
        norm_epsilon=norm_epsilon,
        **differences,
    )


def learned_position_model(
    config: Config, scales: Sequence[float], *, bias: bool, **differences: Any
) -> Architecture:
    """Describes a model with learned position embeddings, like GPT-2. `scales` has each layer's attention scale."""
    dense = Dense(config.activation_function, gated=False, bias=bias)
    return Architecture(
        family=config.model_type,
        vocab_size=config.vocab_size,
        context_length=config.max_position_embeddings,
        width=config.hidden_size,
        heads=config.num_attention_heads,
        kv_heads=config.num_attention_heads,
        head_dim=config.hidden_size // config.num_attention_heads,
        layers=tuple(
            Layer(Attention(scale=scale, qkv_bias=bias, out_bias=bias), dense) for scale in scales
        ),
        tied_embeddings=config.tie_word_embeddings,
        layer_norm=True,
        **differences,
    )


def _head_dim(config: Config) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
