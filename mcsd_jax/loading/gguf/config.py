"""From a GGUF file's metadata to the config that `transformers` would have for the model."""

from collections.abc import Callable
from typing import Any

import numpy as np

from mcsd_jax.loading.files import CheckpointError
from mcsd_jax.loading.gguf.file import GGUF
from mcsd_jax.loading.gguf.tokenizer import end_ids

Config = dict[str, Any]

_SAMPLING = {"temp": "temperature", "top_k": "top_k", "top_p": "top_p", "min_p": "min_p"}
_SAMPLING |= {"penalty_repeat": "repetition_penalty"}
_YARN = {"factor": "factor", "original_context_length": "original_max_position_embeddings", "yarn_truncate": "truncate"}
_YARN |= {"yarn_attn_factor": "attention_factor", "yarn_beta_fast": "beta_fast", "yarn_beta_slow": "beta_slow"}
# Other models borrow these architectures and differ by such a setting, which no layer of ours would apply.
_UNAPPLIED = (".logit_scale", ".residual_scale", ".embedding_scale", ".attention.temperature_scale")


def config_of(file: GGUF) -> Config:
    if (kind := file.get("general.type", "model")) != "model":
        raise CheckpointError(f"{file.path} holds an {kind}, and no language model; give a model's file")
    if file.architecture not in _FAMILIES:
        raise CheckpointError(
            f"{file.path} has the architecture {file.architecture!r}, which is not supported; "
            f"these are: {', '.join(_FAMILIES)}"
        )
    if unapplied := [key for key in _UNAPPLIED if file.get(key, 0)]:
        raise CheckpointError(f"{file.path} sets {file.architecture}{unapplied[0]}, which is not supported")
    if "token_embd.weight" not in file.tensors:
        raise CheckpointError(f"{file.path} has no tensor 'token_embd.weight'; is it complete?")
    # A damaged size could otherwise take minutes, and all memory, to be found wrong.
    most = max(len(file.tensors), *(max(each.shape) for each in file.tensors.values()))
    for key in (".block_count", ".embedding_length", ".attention.key_length"):
        if not isinstance(size := file.get(key, 0), int) or size > most:
            raise CheckpointError(f"{file.path} is damaged: its tensors cannot have the {key[1:]} {size!r:.40}")
    shared = {
        "vocab_size": file.tensors["token_embd.weight"].shape[0],
        "tie_word_embeddings": "output.weight" not in file.tensors,
        "bos_token_id": file.get("tokenizer.ggml.bos_token_id", None),
        "eos_token_id": end_ids(file) or None,
        "pad_token_id": None,
    }
    try:
        return (
            shared
            | _FAMILIES[file.architecture](file)
            | ({} if file.get(".attention.causal", True) else {"is_causal": False})
        )
    except (TypeError, LookupError, ArithmeticError) as error:
        raise CheckpointError(f"{file.path} has metadata that do not fit its architecture ({error})") from None


def generation_config_of(file: GGUF) -> Config:
    """Returns the settings that the converter copied from `generation_config.json`."""
    given = {ours: file.get(f"general.sampling.{theirs}", None) for theirs, ours in _SAMPLING.items()}
    settings = {name: _decimal(value) for name, value in given.items() if value is not None}
    settings |= {"do_sample": True} if settings.get("temperature") else {}
    return settings | ({"suppress_tokens": ids} if (ids := file.get("tokenizer.ggml.suppress_tokens", None)) else {})


def _decimal(number: object) -> object:
    """Returns the shortest decimal for a float32, so that a stored 0.699999988 becomes 0.7 again."""
    return float(str(np.float32(number))) if isinstance(number, float) else number


def _rotary_model(file: GGUF, kind: str) -> Config:
    width, heads = file.get(".embedding_length"), file.get(".attention.head_count")
    return {
        "model_type": kind,
        "num_hidden_layers": file.get(".block_count") - file.get(".nextn_predict_layers", 0),
        "max_position_embeddings": file.get(".context_length"),
        "hidden_size": width,
        "intermediate_size": file.get(".feed_forward_length", None) or file.get(".expert_feed_forward_length"),
        "num_attention_heads": heads,
        "num_key_value_heads": file.get(".attention.head_count_kv", heads),
        "head_dim": file.get(".attention.key_length", None) or width // heads,
        "rms_norm_eps": _decimal(file.get(".attention.layer_norm_rms_epsilon")),
        "attention_bias": any(name.endswith("attn_output.bias") for name in file.tensors),
        "rope_parameters": _rope(file),
    }


def _rope(file: GGUF) -> Config:
    rope = {"rope_type": file.get(".rope.scaling.type", "none"), "rope_theta": file.get(".rope.freq_base", 10000.0)}
    if rope["rope_type"] != "none":
        given = {ours: file.get(f".rope.scaling.{theirs}", None) for theirs, ours in _YARN.items()}
        return rope | {name: _decimal(value) for name, value in given.items() if value is not None}
    if "rope_freqs.weight" not in file.tensors:
        return rope | {"rope_type": "default"}
    # Llama 3's scaling comes as a divisor for each frequency, which is how LongRoPE's is written.
    divisors = file.tensors["rope_freqs.weight"].octets().view(np.float32).tolist()
    return rope | {"rope_type": "longrope", "short_factor": divisors, "long_factor": divisors, "factor": 1.0}


def _llama(file: GGUF) -> Config:
    """GGUF files also call Mistral and Mixtral "llama"."""
    experts, window = file.get(".expert_count", 0), file.get(".attention.sliding_window", 0) or None
    config = _rotary_model(file, "mixtral" if experts else "mistral" if window else "llama")
    if file.get(".rope.dimension_count", config["head_dim"]) != config["head_dim"]:
        raise CheckpointError(f"{file.path} turns only a part of each head, which is not supported in this family")
    config |= {"num_local_experts": experts, "num_experts_per_tok": file.get(".expert_used_count")} if experts else {}
    return config | (
        {"sliding_window": window} if experts or window else {"mlp_bias": "blk.0.ffn_up.bias" in file.tensors}
    )


def _smollm3(file: GGUF) -> Config:
    turns = [int(each) for each in file.get(".attention.rope_pattern", ())]
    return _rotary_model(file, "smollm3") | ({"no_rope_layers": turns} if turns else {})


def _experts(file: GGUF) -> Config:
    return {
        "num_experts": file.get(".expert_count"),
        "num_experts_per_tok": file.get(".expert_used_count"),
        "moe_intermediate_size": file.get(".expert_feed_forward_length"),
    }


def _qwen3_moe(file: GGUF) -> Config:
    return (
        _rotary_model(file, "qwen3_moe") | _experts(file) | {"norm_topk_prob": file.get(".expert_weights_norm", True)}
    )


def _qwen3_5(file: GGUF, kind: str = "qwen3_5_text") -> Config:
    config, value_heads = _rotary_model(file, kind), file.get(".ssm.time_step_rank")
    config["rope_parameters"]["partial_rotary_factor"] = file.get(".rope.dimension_count") / config["head_dim"]
    recurrent = (f"blk.{layer}.ssm_out.weight" in file.tensors for layer in range(config["num_hidden_layers"]))
    return config | {
        "layer_types": ["linear_attention" if each else "full_attention" for each in recurrent],
        "linear_conv_kernel_dim": file.get(".ssm.conv_kernel"),
        "linear_key_head_dim": file.get(".ssm.state_size"),
        "linear_num_key_heads": file.get(".ssm.group_count"),
        "linear_num_value_heads": value_heads,
        "linear_value_head_dim": file.get(".ssm.inner_size") // value_heads,
    }


def _qwen3_5_moe(file: GGUF) -> Config:
    shared = {"shared_expert_intermediate_size": file.get(".expert_shared_feed_forward_length")}
    return _qwen3_5(file, "qwen3_5_moe_text") | _experts(file) | shared


def _gemma(file: GGUF, kind: str, period: int) -> Config:
    """Unless the file lists the sliding layers, every layer has a sliding window but the last of each `period`."""
    config, window = _rotary_model(file, kind), file.get(".attention.sliding_window", 0)
    slides = file.get(".attention.sliding_window_pattern", period if window else 1)
    if isinstance(slides, int):
        slides = [(layer + 1) % slides for layer in range(config["num_hidden_layers"])]
    return config | {
        "layer_types": ["sliding_attention" if each else "full_attention" for each in slides],
        "sliding_window": window or config["max_position_embeddings"],
        "final_logit_softcapping": file.get(".final_logit_softcapping", 0) or None,
    }


def _query_scalar(config: Config, deepest: int) -> Config:
    """Adds the scale of the queries, which no file records. As in llama.cpp, the 27B model is known by its depth."""
    by_width = config["hidden_size"] // config["num_attention_heads"]
    return config | {
        "query_pre_attn_scalar": by_width if config["num_hidden_layers"] == deepest else config["head_dim"]
    }


def _two_ropes(file: GGUF, full: Config) -> Config:
    sliding = {"rope_type": "default", "rope_theta": file.get(".rope.freq_base_swa", 10000.0)}
    return {"rope_parameters": {"full_attention": full, "sliding_attention": sliding}}


def _gemma2(file: GGUF) -> Config:
    cap = {"attn_logit_softcapping": file.get(".attn_logit_softcapping", 0) or None}
    return _query_scalar(_gemma(file, "gemma2", 2), 46) | cap


def _gemma3(file: GGUF) -> Config:
    return _query_scalar(_gemma(file, "gemma3_text", 6), 62) | _two_ropes(file, _rope(file))


def _gemma4(file: GGUF) -> Config:
    config, full = _gemma(file, "gemma4_text", 6), _rope(file)
    depth, first_full = config["num_hidden_layers"], config["layer_types"].index("full_attention")
    widths, heads = (
        np.broadcast_to(config[name], depth).tolist() for name in ("intermediate_size", "num_key_value_heads")
    )
    # The frequencies that do not rotate have a huge divisor.
    turning = np.mean(np.array(full.get("short_factor", [1])) < 1e9).item()
    config |= _two_ropes(
        file, {"rope_type": "proportional", "rope_theta": full["rope_theta"], "partial_rotary_factor": turning}
    )
    if file.get(".expert_count", 0):
        config |= _experts(file) | {"enable_moe_block": True, "top_k_experts": file.get(".expert_used_count")}
    table = file.tensors.get("per_layer_token_embd.weight", file.tensors["token_embd.weight"])
    return config | {
        "intermediate_size": widths[0],
        "use_double_wide_mlp": widths[-1] != widths[0],
        "head_dim": file.get(".attention.key_length_swa"),
        "global_head_dim": config["head_dim"],
        "num_key_value_heads": heads[config["layer_types"].index("sliding_attention")],
        "num_global_key_value_heads": heads[first_full],
        "attention_k_eq_v": f"blk.{first_full}.attn_v.weight" not in file.tensors,
        "num_kv_shared_layers": file.get(".attention.shared_kv_layers", 0),
        "hidden_size_per_layer_input": file.get(".embedding_length_per_layer_input", 0),
        "vocab_size_per_layer_input": table.shape[0],
    }


def _gpt2(file: GGUF) -> Config:
    return {
        "model_type": "gpt2",
        "n_layer": file.get(".block_count"),
        "n_positions": file.get(".context_length"),
        "n_embd": file.get(".embedding_length"),
        "n_inner": file.tensors["blk.0.ffn_up.weight"].shape[0],
        "n_head": file.get(".attention.head_count"),
        "layer_norm_epsilon": _decimal(file.get(".attention.layer_norm_epsilon")),
    }


_FAMILIES: dict[str, Callable[[GGUF], Config]] = {
    "llama": _llama,
    "smollm3": _smollm3,
    "qwen2": lambda file: _rotary_model(file, "qwen2"),
    "qwen3": lambda file: _rotary_model(file, "qwen3"),
    "qwen3moe": _qwen3_moe,
    "qwen35": _qwen3_5,
    "qwen35moe": _qwen3_5_moe,
    "gemma2": _gemma2,
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    "gpt2": _gpt2,
}
