"""From a GGUF file's metadata to the config that `transformers` would have for the model."""

from collections.abc import Callable
from typing import Any

import numpy as np

from mcsd_jax.loading.files import CheckpointError
from mcsd_jax.loading.gguf.file import GGUF
from mcsd_jax.loading.gguf.keys import Hyperparameters, shortest_decimal, unsupported_key
from mcsd_jax.loading.gguf.ollama import with_standard_keys
from mcsd_jax.loading.gguf.rope import proportional_rope_of, rope_of, sliding_rope_of
from mcsd_jax.loading.gguf.special_tokens import end_ids, token_id

Config = dict[str, Any]

_SAMPLING = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}
_OTHER_SAMPLERS = ("general.sampling.mirostat", "general.sampling.xtc_probability")


def check_architecture(file: GGUF) -> None:
    if (kind := file.get("general.type", "model")) != "model":
        raise CheckpointError(f"{file.path} holds an {kind}, and no language model; give a model's file")
    if file.architecture not in _FAMILIES:
        raise CheckpointError(
            f"{file.path} has the architecture {file.architecture!r}, which is not supported; "
            f"these are: {', '.join(_FAMILIES)}"
        )


def config_of(file: GGUF) -> Config:
    check_architecture(file)
    if "token_embd.weight" not in file.tensors:
        raise CheckpointError(f"{file.path} has no tensor 'token_embd.weight'; is it complete?")
    try:
        keys = Hyperparameters(with_standard_keys(file))
        _check_sizes(keys)
        config = {
            "vocab_size": file.tensors["token_embd.weight"].shape[0],
            "tie_word_embeddings": "output.weight" not in file.tensors,
            "bos_token_id": token_id(file, "bos"),
            "eos_token_id": end_ids(file) or None,
            "pad_token_id": None,
            **_FAMILIES[file.architecture](keys),
        }
    except CheckpointError:
        raise
    except (TypeError, ValueError, LookupError, ArithmeticError) as error:
        raise CheckpointError(f"{file.path} has metadata that do not fit its architecture ({error})") from None
    if not keys.get("attention.causal", True):
        config["is_causal"] = False
    keys.refuse_unread()
    return config


def generation_config_of(file: GGUF) -> Config:
    """Returns the settings that the converter copied from `generation_config.json`."""
    for name in _OTHER_SAMPLERS:
        if file.get(name, 0):
            raise unsupported_key(file, name)
    given = {ours: file.get(f"general.sampling.{theirs}", None) for theirs, ours in _SAMPLING.items()}
    settings = {name: shortest_decimal(value) for name, value in given.items() if value is not None}
    # Our penalty counts the whole text, which llama.cpp writes as a window of -1.
    window = "general.sampling.penalty_last_n"
    if settings.get("repetition_penalty", 1) != 1 and file.get(window, -1) != -1:
        raise unsupported_key(file, window)
    if settings.get("temperature"):
        settings["do_sample"] = True
    if suppressed := file.get("tokenizer.ggml.suppress_tokens", None):
        settings["suppress_tokens"] = suppressed
    return settings


def _check_sizes(keys: Hyperparameters) -> None:
    """Raises on a damaged size, which could otherwise take minutes, and all memory, to be found wrong."""
    tensors = keys.file.tensors
    largest = max(len(tensors), *(max(each.shape) for each in tensors.values()))
    for key in ("block_count", "embedding_length", "attention.key_length", "attention.key_length_swa"):
        size = keys.file.get(f"{keys.file.architecture}.{key}", 0)
        if not isinstance(size, int) or size > largest:
            raise CheckpointError(f"{keys.file.path} is damaged: its tensors cannot have the {key} {size!r:.40}")


def _has_bias(keys: Hyperparameters, *modules: str) -> bool:
    endings = tuple(f".{module}.bias" for module in modules)
    return any(name.endswith(endings) for name in keys.file.tensors)


def _attention_model(keys: Hyperparameters, kind: str) -> Config:
    """Returns the sizes that every family but GPT-2 records alike."""
    width = keys.get("embedding_length")
    heads = keys.uniform("attention.head_count")
    return {
        "model_type": kind,
        "num_hidden_layers": keys.get("block_count") - keys.get("nextn_predict_layers", 0),
        "max_position_embeddings": keys.get("context_length"),
        "hidden_size": width,
        "num_attention_heads": heads,
        "head_dim": keys.get("attention.key_length", None) or width // heads,
        "rms_norm_eps": keys.get("attention.layer_norm_rms_epsilon"),
        "attention_bias": _has_bias(keys, "attn_qkv", "attn_q", "attn_k", "attn_v", "attn_output"),
    }


def _uniform_model(keys: Hyperparameters, kind: str) -> Config:
    """Adds the sizes that only Gemma 4 varies from layer to layer."""
    config = _attention_model(keys, kind)
    config["intermediate_size"] = keys.uniform("feed_forward_length", 0) or keys.uniform("expert_feed_forward_length")
    config["num_key_value_heads"] = keys.uniform("attention.head_count_kv", config["num_attention_heads"])
    return config


def _rotary_model(keys: Hyperparameters, kind: str) -> Config:
    """Describes a model that rotates every channel of a head."""
    config = _uniform_model(keys, kind)
    keys.expect("rope.dimension_count", config["head_dim"])
    config["rope_parameters"] = rope_of(keys, config["head_dim"])
    return config


def _llama(keys: Hyperparameters) -> Config:
    """GGUF files also call Mistral and Mixtral "llama"."""
    window = keys.get("attention.sliding_window", 0) or None
    if experts := keys.get("expert_count", 0):
        return _rotary_model(keys, "mixtral") | {
            "num_local_experts": experts,
            "num_experts_per_tok": keys.uniform("expert_used_count"),
            "sliding_window": window,
        }
    if window:
        return _rotary_model(keys, "mistral") | {"sliding_window": window}
    return _rotary_model(keys, "llama") | {"mlp_bias": _has_bias(keys, "ffn_gate", "ffn_up", "ffn_down")}


def _smollm3(keys: Hyperparameters) -> Config:
    config = _rotary_model(keys, "smollm3")
    if rotates := keys.get("attention.rope_pattern", None):
        config["no_rope_layers"] = [int(each) for each in rotates]
    return config


def _experts(keys: Hyperparameters) -> Config:
    """Takes the experts' width from a tensor, since not every converter records it."""
    down = keys.file.tensors["blk.0.ffn_down_exps.weight"]
    return {
        "num_experts": keys.get("expert_count"),
        "num_experts_per_tok": keys.uniform("expert_used_count"),
        "moe_intermediate_size": down.shape[-1],
    }


def _qwen3_moe(keys: Hyperparameters) -> Config:
    config = _rotary_model(keys, "qwen3_moe") | _experts(keys)
    config["norm_topk_prob"] = keys.get("expert_weights_norm", True)
    return config


def _qwen3_5(keys: Hyperparameters, kind: str = "qwen3_5_text") -> Config:
    config = _uniform_model(keys, kind)
    rotary_dim = keys.get("rope.dimension_count", config["head_dim"])
    if rotary_dim > config["head_dim"]:
        raise keys.unsupported("rope.dimension_count")
    value_heads = keys.get("ssm.time_step_rank")
    recurrent = (keys.file.is_recurrent(layer) for layer in range(config["num_hidden_layers"]))
    return config | {
        "rope_parameters": rope_of(keys, rotary_dim) | {"partial_rotary_factor": rotary_dim / config["head_dim"]},
        "layer_types": ["linear_attention" if each else "full_attention" for each in recurrent],
        "linear_conv_kernel_dim": keys.get("ssm.conv_kernel"),
        "linear_key_head_dim": keys.get("ssm.state_size"),
        "linear_num_key_heads": keys.get("ssm.group_count"),
        "linear_num_value_heads": value_heads,
        "linear_value_head_dim": keys.get("ssm.inner_size") // value_heads,
    }


def _qwen3_5_moe(keys: Hyperparameters) -> Config:
    config = _qwen3_5(keys, "qwen3_5_moe_text") | _experts(keys)
    config["shared_expert_intermediate_size"] = keys.file.tensors["blk.0.ffn_down_shexp.weight"].shape[-1]
    return config


def _sliding_layers(keys: Hyperparameters, config: Config, period: int, usual_window: int = 0) -> Config:
    """Unless the file lists the sliding layers, every layer has a sliding window but the last of each `period`."""
    layers = range(config["num_hidden_layers"])
    window = keys.get("attention.sliding_window", usual_window)
    slides = keys.get("attention.sliding_window_pattern", period)
    if not window:
        slides = [False for _ in layers]
    elif isinstance(slides, int):
        slides = [slides == 0 or (layer + 1) % slides != 0 for layer in layers]
    return {
        "layer_types": ["sliding_attention" if each else "full_attention" for each in slides],
        "sliding_window": window or config["max_position_embeddings"],
    }


def _query_scalar(config: Config, depth_of_27b: int) -> int:
    """Returns the scale of the queries, which no file records. As in llama.cpp, the 27B model is known by its depth."""
    if config["num_hidden_layers"] == depth_of_27b:
        return config["hidden_size"] // config["num_attention_heads"]
    return config["head_dim"]


def _gemma2(keys: Hyperparameters) -> Config:
    """The first files of this family record neither the window nor the caps, so those have llama.cpp's defaults."""
    config = _rotary_model(keys, "gemma2")
    keys.expect("rope.freq_base_swa", config["rope_parameters"]["rope_theta"])
    return config | {
        **_sliding_layers(keys, config, period=2, usual_window=4096),
        "query_pre_attn_scalar": _query_scalar(config, depth_of_27b=46),
        "attn_logit_softcapping": keys.get("attn_logit_softcapping", 50.0) or None,
        "final_logit_softcapping": keys.get("final_logit_softcapping", 30.0) or None,
    }


def _gemma3(keys: Hyperparameters) -> Config:
    config = _rotary_model(keys, "gemma3_text")
    return config | {
        **_sliding_layers(keys, config, period=6),
        "query_pre_attn_scalar": _query_scalar(config, depth_of_27b=62),
        "final_logit_softcapping": keys.get("final_logit_softcapping", 0) or None,
        "rope_parameters": {
            "full_attention": config["rope_parameters"],
            "sliding_attention": sliding_rope_of(keys, config["head_dim"]),
        },
    }


def _gemma4(keys: Hyperparameters) -> Config:
    tensors = keys.file.tensors
    config = _attention_model(keys, "gemma4_text")
    config |= _sliding_layers(keys, config, period=6)
    depth = config["num_hidden_layers"]
    first_full = config["layer_types"].index("full_attention")
    first_sliding = config["layer_types"].index("sliding_attention")
    widths = np.broadcast_to(keys.get("feed_forward_length"), depth).tolist()
    kv_heads = np.broadcast_to(keys.get("attention.head_count_kv", config["num_attention_heads"]), depth).tolist()
    full_dim = config["head_dim"]
    sliding_dim = keys.get("attention.key_length_swa")
    keys.expect("rope.dimension_count", full_dim)
    keys.expect("rope.dimension_count_swa", sliding_dim)
    if "blk.0.ffn_gate_inp.weight" in tensors:
        config |= _experts(keys)
        config["enable_moe_block"] = True
        config["top_k_experts"] = config["num_experts_per_tok"]
    has_values = any(f"blk.{first_full}.{module}.weight" in tensors for module in ("attn_v", "attn_qkv"))
    per_layer_table = tensors.get("per_layer_token_embd.weight", tensors["token_embd.weight"])
    return config | {
        "rope_parameters": {
            "full_attention": proportional_rope_of(keys, full_dim),
            "sliding_attention": sliding_rope_of(keys, sliding_dim),
        },
        "final_logit_softcapping": keys.get("final_logit_softcapping", 0) or None,
        "intermediate_size": widths[0],
        "use_double_wide_mlp": widths[-1] != widths[0],
        "head_dim": sliding_dim,
        "global_head_dim": full_dim,
        "num_key_value_heads": kv_heads[first_sliding],
        "num_global_key_value_heads": kv_heads[first_full],
        "attention_k_eq_v": not has_values,
        "num_kv_shared_layers": keys.get("attention.shared_kv_layers", 0),
        "hidden_size_per_layer_input": keys.get("embedding_length_per_layer_input", 0),
        "vocab_size_per_layer_input": per_layer_table.shape[0],
    }


def _gpt2(keys: Hyperparameters) -> Config:
    width = keys.get("embedding_length")
    heads = keys.uniform("attention.head_count")
    keys.expect("attention.head_count_kv", heads)
    keys.expect("attention.key_length", width // heads)
    return {
        "model_type": "gpt2",
        "n_layer": keys.get("block_count"),
        "n_positions": keys.get("context_length"),
        "n_embd": width,
        "n_inner": keys.file.tensors["blk.0.ffn_up.weight"].shape[0],
        "n_head": heads,
        "layer_norm_epsilon": keys.get("attention.layer_norm_epsilon"),
    }


_FAMILIES: dict[str, Callable[[Hyperparameters], Config]] = {
    "llama": _llama,
    "smollm3": _smollm3,
    "qwen2": lambda keys: _rotary_model(keys, "qwen2"),
    "qwen3": lambda keys: _rotary_model(keys, "qwen3"),
    "qwen3moe": _qwen3_moe,
    "qwen35": _qwen3_5,
    "qwen35moe": _qwen3_5_moe,
    "gemma2": _gemma2,
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    "gpt2": _gpt2,
}
