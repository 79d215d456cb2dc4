"""The model families: how each one's `transformers` config and tensor names map to the one transformer."""

import dataclasses
import functools
import json
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from mcsd_jax.core import lazy
from mcsd_jax.core.errors import InputError, one_line
from mcsd_jax.models.architecture import Architecture, LayerAttention
from mcsd_jax.models.layers.rotary import Rotary, stretched_length

Config = Any  # a transformers.PreTrainedConfig, which has filled in its family's defaults


@dataclasses.dataclass(frozen=True)
class Family:
    """How to read one `model_type`.

    Attributes:
        describe: from the config to the architecture.
        names: the checkpoint's name for each of our modules, where `{}` stands for the layer.
        prefix: what `transformers` puts before those names, the output layer's apart.
        conv1d: whether layers store their matrices as `[in, out]`, with query, key and value in one.
        overflows_float16: whether activations pass float16's range.
    """

    describe: Callable[[Config], Architecture]
    names: Mapping[str, str]
    prefix: str = "model."
    conv1d: bool = False
    overflows_float16: bool = False


def _rotary_model(config: Config, *, windows: list[int | None] | None = None, **differences: Any) -> Architecture:
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    kinds = getattr(config, "layer_types", None) or ["full_attention"] * config.num_hidden_layers
    if unknown := set(kinds) - {"full_attention", "sliding_attention"}:
        raise InputError(
            f"the config's layer_types has {sorted(unknown)}; only full and sliding attention are supported"
        )
    if windows is None:
        windows = [config.sliding_window if kind == "sliding_attention" else None for kind in kinds]
    rope, trained_length = config.rope_parameters, config.max_position_embeddings
    scale = differences.pop("scale", head_dim**-0.5)
    return Architecture(
        family=config.model_type,
        vocab_size=config.vocab_size,
        context_length=stretched_length(rope, trained_length),
        width=config.hidden_size,
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads or config.num_attention_heads,
        head_dim=head_dim,
        ff_width=config.intermediate_size,
        layers=tuple(
            LayerAttention(scale, Rotary.from_settings(rope.get(kind, rope), head_dim, trained_length), window)
            for kind, window in zip(kinds, windows, strict=True)
        ),
        activation=differences.pop("activation", None) or config.hidden_act,
        tied_embeddings=config.tie_word_embeddings,
        norm_epsilon=config.rms_norm_eps,
        **differences,
    )


def _llama(config: Config) -> Architecture:
    windows: list[int | None] = [None] * config.num_hidden_layers
    bias = config.attention_bias
    return _rotary_model(config, windows=windows, qkv_bias=bias, out_bias=bias, ff_bias=config.mlp_bias)


def _mistral(config: Config) -> Architecture:
    return _rotary_model(config, windows=[config.sliding_window] * config.num_hidden_layers)


def _qwen2(config: Config) -> Architecture:
    return _rotary_model(config, qkv_bias=True)


def _qwen3(config: Config) -> Architecture:
    return _rotary_model(config, qkv_bias=config.attention_bias, out_bias=config.attention_bias, norm_heads=True)


def _gemma2(config: Config) -> Architecture:
    return _rotary_model(
        config,
        scale=config.query_pre_attn_scalar**-0.5,
        activation=config.hidden_activation,
        qkv_bias=config.attention_bias,
        out_bias=config.attention_bias,
        norm_offset=1.0,
        norm_outputs=True,
        embedding_scale=config.hidden_size**0.5,
        attention_softcap=config.attn_logit_softcapping,
        logit_softcap=config.final_logit_softcapping,
    )


def _gemma3(config: Config) -> Architecture:
    # The config can name an attention cap, but transformers never applies it in this family.
    return dataclasses.replace(_gemma2(config), norm_heads=True, attention_softcap=None)


def _learned_position_model(config: Config, scales: list[float], **differences: Any) -> Architecture:
    return Architecture(
        family=config.model_type,
        vocab_size=config.vocab_size,
        context_length=config.max_position_embeddings,
        width=config.hidden_size,
        heads=config.num_attention_heads,
        kv_heads=config.num_attention_heads,
        head_dim=config.hidden_size // config.num_attention_heads,
        layers=tuple(map(LayerAttention, scales)),
        activation=config.activation_function,
        tied_embeddings=config.tie_word_embeddings,
        gated=False,
        layer_norm=True,
        **dict.fromkeys(("qkv_bias", "out_bias", "ff_bias"), differences.pop("bias")),
        **differences,
    )


def _opt(config: Config) -> Architecture:
    return _learned_position_model(
        config,
        [(config.hidden_size // config.num_attention_heads) ** -0.5] * config.num_hidden_layers,
        bias=config.enable_bias,
        ff_width=config.ffn_dim,
        norm_epsilon=1e-5,
        norm_weights=config.layer_norm_elementwise_affine,
        norm_inputs=config.do_layer_norm_before,
        final_norm=config.do_layer_norm_before and not config._remove_final_layer_norm,
        embedding_width=None if config.word_embed_proj_dim == config.hidden_size else config.word_embed_proj_dim,
        position_offset=2,
    )


def _gpt2(config: Config) -> Architecture:
    scale = (config.n_embd // config.n_head) ** -0.5 if config.scale_attn_weights else 1.0
    return _learned_position_model(
        config,
        [scale / (layer + 1 if config.scale_attn_by_inverse_layer_idx else 1) for layer in range(config.n_layer)],
        bias=True,
        ff_width=config.n_inner or 4 * config.n_embd,
        norm_epsilon=config.layer_norm_epsilon,
        position_offset=0,
    )


_LLAMA_NAMES = {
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
}
_GEMMA_NAMES = _LLAMA_NAMES | {
    "attention_output_norm": "layers.{}.post_attention_layernorm",
    "ff_norm": "layers.{}.pre_feedforward_layernorm",
    "ff_output_norm": "layers.{}.post_feedforward_layernorm",
}
_OPT_NAMES = _LLAMA_NAMES | {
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
_GPT2_NAMES = {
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

FAMILIES = {
    "llama": Family(_llama, _LLAMA_NAMES),
    "mistral": Family(_mistral, _LLAMA_NAMES),
    "ministral": Family(_rotary_model, _LLAMA_NAMES),
    "qwen2": Family(_qwen2, _LLAMA_NAMES),
    "qwen3": Family(_qwen3, _LLAMA_NAMES),
    "gemma2": Family(_gemma2, _GEMMA_NAMES, overflows_float16=True),
    "gemma3_text": Family(_gemma3, _GEMMA_NAMES, overflows_float16=True),
    "opt": Family(_opt, _OPT_NAMES, prefix="model.decoder."),
    "gpt2": Family(_gpt2, _GPT2_NAMES, prefix="transformer.", conv1d=True),
}

# Each of these changes the output when it is set, in a way that the transformer does not implement.
_UNSUPPORTED = ("quantization_config", "add_cross_attention", "use_bidirectional_attention", "pruned_heads")


def describe(config: Mapping[str, Any]) -> Architecture:
    """The architecture that the contents of a `config.json` describe."""
    kind = config.get("model_type")
    if not isinstance(kind, str) or kind not in FAMILIES:
        raise InputError(
            f"the architecture {kind!r} is not supported; use one of {', '.join(FAMILIES)}, or implement mcsd.Model"
        )
    for setting in _UNSUPPORTED:
        if config.get(setting):
            raise InputError(f"the config sets {setting}, which is not supported; use a checkpoint without it")
    if config.get("is_causal") is False:
        raise InputError("the config sets is_causal to false; use a causal language model")
    if {"AutoConfig", "AutoModelForCausalLM"} & set(config.get("auto_map") or ()):  # other classes do not generate
        raise InputError(
            "the config's auto_map asks for the checkpoint's own code, which never runs; implement mcsd.Model"
        )
    try:
        full = _with_defaults(config)
        return dataclasses.replace(FAMILIES[full.model_type].describe(full), family=kind)
    except Exception as error:  # transformers has many kinds of error for a bad value
        raise InputError(f"cannot use this {kind} config: {one_line(error)}") from error


def with_layers(config: Mapping[str, Any], kept: Sequence[int]) -> dict[str, Any]:
    """The config of a model that has only some of these layers."""
    full = _with_defaults(config)
    depth = dict.fromkeys(
        ("num_hidden_layers", full.attribute_map.get("num_hidden_layers", "num_hidden_layers")), len(kept)
    )
    kinds = getattr(full, "layer_types", None)
    return {**config, **depth, **({"layer_types": [kinds[layer] for layer in kept]} if kinds else {})}


def _with_defaults(config: Mapping[str, Any]) -> Config:
    settings = {name: value for name, value in config.items() if name not in ("auto_map", "generation_config")}
    return _loaded(
        json.dumps(settings, default=lambda value: value.tolist() if hasattr(value, "tolist") else str(value))
    )


@functools.lru_cache
def _loaded(text: str) -> Config:
    """Through a file, since only then does `transformers` apply all its rules, such as which family a config means."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(text)
        return lazy.transformers().AutoConfig.from_pretrained(folder, trust_remote_code=False)
