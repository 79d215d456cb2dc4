"""For each of llama.cpp's architectures, a function from a file's hyperparameters to a config of `transformers`."""

from collections.abc import Callable
from typing import Any

import numpy as np

from mcsd_jax.loading.files import CheckpointError
from mcsd_jax.loading.gguf.keys import Hyperparameters
from mcsd_jax.loading.gguf.rope import (
    original_length,
    phi3_rope_of,
    proportional_rope_of,
    rope_of,
    scaling_alone,
    sliding_rope_of,
)

Config = dict[str, Any]

# Values of the key `expert_gating_func`, which says how a router turns its logits into scores.
_UNSTATED = 0
_SIGMOID = 2


def _has_bias(keys: Hyperparameters, *modules: str) -> bool:
    endings = tuple(f".{module}.bias" for module in modules)
    return any(name.endswith(endings) for name in keys.file.tensors)


def _attention_model(keys: Hyperparameters, kind: str) -> Config:
    """Returns the config keys that GGUF stores in the same way for every family with RMS norms."""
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
    """Returns `_attention_model`'s config, plus the MLP's width and the KV heads, which must be the same in every
    layer.
    """
    config = _attention_model(keys, kind)
    config["intermediate_size"] = keys.uniform("feed_forward_length", 0) or keys.uniform(
        "expert_feed_forward_length"
    )
    config["num_key_value_heads"] = keys.uniform(
        "attention.head_count_kv", config["num_attention_heads"]
    )
    return config


def _rotary_model(keys: Hyperparameters, kind: str, **yarn: float) -> Config:
    """Returns the config of a model whose rotary embedding covers every channel of a head. `yarn` has the family's own
    defaults for YaRN.
    """
    config = _uniform_model(keys, kind)
    keys.expect("rope.dimension_count", config["head_dim"])
    config["rope_parameters"] = rope_of(keys, config["head_dim"], yarn)
    return config


def _partial_rope(
    keys: Hyperparameters, head_dim: int, read: Callable[[Hyperparameters, int], Config] = rope_of
) -> Config:
    """Returns the rotary settings of a model that may rotate only the first channels of a head."""
    rotary_dim = keys.get("rope.dimension_count", head_dim)
    if rotary_dim > head_dim:
        raise keys.unsupported("rope.dimension_count")
    return read(keys, rotary_dim) | {"partial_rotary_factor": rotary_dim / head_dim}


def _llama(keys: Hyperparameters) -> Config:
    """Reads the GGUF architecture "llama", which also covers Mistral and Mixtral."""
    window = keys.get("attention.sliding_window", 0) or None
    if experts := keys.get("expert_count", 0):
        return _rotary_model(keys, "mixtral") | {
            "num_local_experts": experts,
            "num_experts_per_tok": keys.uniform("expert_used_count"),
            "sliding_window": window,
        }
    if window:
        return _rotary_model(keys, "mistral") | {"sliding_window": window}
    return _rotary_model(keys, "llama") | {
        "mlp_bias": _has_bias(keys, "ffn_gate", "ffn_up", "ffn_down")
    }


def _mistral3(keys: Hyperparameters) -> Config:
    """Reads Ministral 3, or Mistral Small 3, which is the same without YaRN or the scaling of queries by position."""
    strength = keys.get("rope.scaling.yarn_log_multiplier", 0)
    yarn = {"mscale": 1.0, "mscale_all_dim": strength} if strength else {}
    config = _rotary_model(keys, "ministral3", **yarn)
    config["sliding_window"] = keys.get("attention.sliding_window", 0) or None
    if growth := keys.get("attention.temperature_scale", 0):
        config["rope_parameters"]["llama_4_scaling_beta"] = growth
        config["rope_parameters"]["original_max_position_embeddings"] = original_length(keys)
    return config


def _smollm3(keys: Hyperparameters) -> Config:
    config = _rotary_model(keys, "smollm3")
    if rotates := keys.get("attention.rope_pattern", None):
        config["no_rope_layers"] = [int(each) for each in rotates]
    return config


def _input_width(keys: Hyperparameters, module: str) -> int:
    """Returns the number of inputs of a matrix, from the first layer that has it."""
    for name, stored in keys.file.tensors.items():
        if name.endswith(f".{module}.weight"):
            return stored.shape[-1]
    raise CheckpointError(f"{keys.file.path} has no tensor {module} in any layer; is it complete?")


def _experts(keys: Hyperparameters) -> Config:
    """Returns the config of a mixture of experts. Their width comes from a tensor, since not every converter records
    it.
    """
    return {
        "num_experts": keys.get("expert_count"),
        "num_experts_per_tok": keys.uniform("expert_used_count"),
        "moe_intermediate_size": _input_width(keys, "ffn_down_exps"),
    }


def _balanced_experts(keys: Hyperparameters) -> Config:
    """Returns the config keys for the mixture of experts of DeepSeek-V3 and GLM-4.5, with its shared experts and
    grouped routing.
    """
    config = _experts(keys)
    config["n_routed_experts"] = config.pop("num_experts")
    return config | {
        "n_shared_experts": keys.get("expert_shared_count"),
        "first_k_dense_replace": keys.get("leading_dense_block_count", 0),
        "n_group": keys.get("expert_group_count", 0) or 1,
        "topk_group": keys.get("expert_group_used_count", 0) or 1,
        "routed_scaling_factor": keys.get("expert_weights_scale", 0) or 1.0,
        "norm_topk_prob": keys.get("expert_weights_norm", False),
    }


def _deepseek2(keys: Hyperparameters) -> Config:
    if keys.get("expert_gating_func", _UNSTATED) != _SIGMOID:
        raise CheckpointError(
            f"{keys.file.path} does not set deepseek2.expert_gating_func to {_SIGMOID}, the sigmoid of DeepSeek-V3; "
            "a model that routes as DeepSeek-V2 does is not supported"
        )
    config = _uniform_model(keys, "deepseek_v3") | _balanced_experts(keys)
    # Newer files use `key_length` for the size of the latent vector, and give a head's real sizes in the `_mla` keys.
    key_dim = keys.get("attention.key_length_mla", 0) or config["head_dim"]
    value_dim = keys.get("attention.value_length_mla", 0) or keys.get("attention.value_length")
    del config["head_dim"]
    rotary_dim = keys.get("rope.dimension_count")
    rope = scaling_alone(keys)
    # For this family, llama.cpp's converter stores `0.1 * mscale_all_dim`.
    strength = 10 * keys.get("rope.scaling.yarn_log_multiplier", 0)
    if strength and rope["rope_type"] != "default":
        rope |= {"mscale": strength, "mscale_all_dim": strength}
    return config | {
        "rope_parameters": rope,
        "num_key_value_heads": config["num_attention_heads"],
        "q_lora_rank": keys.get("attention.q_lora_rank", 0) or None,
        "kv_lora_rank": keys.get("attention.kv_lora_rank"),
        "qk_nope_head_dim": key_dim - rotary_dim,
        "qk_rope_head_dim": rotary_dim,
        "v_head_dim": value_dim,
    }


def _glm4_moe(keys: Hyperparameters) -> Config:
    if keys.get("expert_gating_func", _UNSTATED) not in (_UNSTATED, _SIGMOID):
        raise keys.unsupported("expert_gating_func")
    config = _uniform_model(keys, "glm4_moe") | _balanced_experts(keys)
    config["rope_parameters"] = _partial_rope(keys, config["head_dim"])
    config["use_qk_norm"] = any(name.endswith(".attn_q_norm.weight") for name in keys.file.tensors)
    return config


def _qwen3_moe(keys: Hyperparameters) -> Config:
    config = _rotary_model(keys, "qwen3_moe") | _experts(keys)
    config["norm_topk_prob"] = keys.get("expert_weights_norm", True)
    return config


def _qwen3_5(keys: Hyperparameters, kind: str = "qwen3_5_text") -> Config:
    config = _uniform_model(keys, kind)
    value_heads = keys.get("ssm.time_step_rank")
    recurrent = (keys.file.is_recurrent(layer) for layer in range(config["num_hidden_layers"]))
    return config | {
        "rope_parameters": _partial_rope(keys, config["head_dim"]),
        "layer_types": ["linear_attention" if each else "full_attention" for each in recurrent],
        "linear_conv_kernel_dim": keys.get("ssm.conv_kernel"),
        "linear_key_head_dim": keys.get("ssm.state_size"),
        "linear_num_key_heads": keys.get("ssm.group_count"),
        "linear_num_value_heads": value_heads,
        "linear_value_head_dim": keys.get("ssm.inner_size") // value_heads,
    }


def _qwen3_5_moe(keys: Hyperparameters) -> Config:
    config = _qwen3_5(keys, "qwen3_5_moe_text") | _experts(keys)
    config["shared_expert_intermediate_size"] = _input_width(keys, "ffn_down_shexp")
    return config


def _sliding_layers(
    keys: Hyperparameters, config: Config, period: int, usual_window: int = 0
) -> Config:
    """Returns `layer_types` and `sliding_window`. By default, the last layer of every `period` has full attention."""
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
    """Returns Gemma's `query_pre_attn_scalar`, which GGUF does not store. Like llama.cpp, we recognise 27B by its
    depth.
    """
    if config["num_hidden_layers"] == depth_of_27b:
        return config["hidden_size"] // config["num_attention_heads"]
    return config["head_dim"]


def _gemma2(keys: Hyperparameters) -> Config:
    """Reads Gemma 2. Its earliest GGUF files lack the window and the soft caps, so those get llama.cpp's defaults."""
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
    kv_heads = np.broadcast_to(
        keys.get("attention.head_count_kv", config["num_attention_heads"]), depth
    ).tolist()
    full_dim = config["head_dim"]
    sliding_dim = keys.get("attention.key_length_swa")
    keys.expect("rope.dimension_count", full_dim)
    keys.expect("rope.dimension_count_swa", sliding_dim)
    if "blk.0.ffn_gate_inp.weight" in tensors:
        config |= _experts(keys)
        config["enable_moe_block"] = True
        config["top_k_experts"] = config["num_experts_per_tok"]
    has_values = any(
        f"blk.{first_full}.{module}.weight" in tensors for module in ("attn_v", "attn_qkv")
    )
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


def _gpt_oss(keys: Hyperparameters) -> Config:
    """Reads gpt-oss. Its earliest GGUF files omit YaRN's `truncate=False`, which every published config has, so we
    assume it.
    """
    config = _rotary_model(keys, "gpt_oss", truncate=False)
    keys.expect("rope.freq_base_swa", config["rope_parameters"]["rope_theta"])
    return config | {
        **_sliding_layers(keys, config, period=2, usual_window=128),
        "intermediate_size": _input_width(keys, "ffn_down_exps"),
        "num_local_experts": keys.get("expert_count"),
        "num_experts_per_tok": keys.uniform("expert_used_count"),
    }


def _phi3(keys: Hyperparameters) -> Config:
    config = _uniform_model(keys, "phi3")
    return config | {
        "rope_parameters": _partial_rope(keys, config["head_dim"], phi3_rope_of),
        "original_max_position_embeddings": original_length(keys),
        "sliding_window": keys.get("attention.sliding_window", 0) or None,
    }


def _olmo2(keys: Hyperparameters) -> Config:
    """Reads OLMo 2, or OLMo 3 if the file has a sliding window. OLMo 3's sliding layers use no rotary scaling."""
    if not keys.get("attention.sliding_window", 0):
        return _rotary_model(keys, "olmo2")
    config = _rotary_model(keys, "olmo3")
    full = config["rope_parameters"]
    sliding = {
        "rope_type": "default",
        "rope_theta": keys.get("rope.freq_base_swa", full["rope_theta"]),
    }
    config["rope_parameters"] = {"full_attention": full, "sliding_attention": sliding}
    return config | _sliding_layers(keys, config, period=4)


def _plain_heads(keys: Hyperparameters, width: int) -> int:
    """Returns the number of attention heads, after checking that the model has plain multi-head attention of this
    `width`.
    """
    heads = keys.uniform("attention.head_count")
    keys.expect("attention.head_count_kv", heads)
    keys.expect("attention.key_length", width // heads)
    return heads


def _gpt_neox(keys: Hyperparameters) -> Config:
    width = keys.get("embedding_length")
    heads = _plain_heads(keys, width)
    return {
        "model_type": "gpt_neox",
        "num_hidden_layers": keys.get("block_count"),
        "max_position_embeddings": keys.get("context_length"),
        "hidden_size": width,
        "intermediate_size": keys.uniform("feed_forward_length"),
        "num_attention_heads": heads,
        "layer_norm_eps": keys.get("attention.layer_norm_epsilon"),
        "use_parallel_residual": keys.get("use_parallel_residual"),
        "attention_bias": _has_bias(keys, "attn_qkv", "attn_output"),
        "rope_parameters": _partial_rope(keys, width // heads),
    }


def _gpt2(keys: Hyperparameters) -> Config:
    width = keys.get("embedding_length")
    heads = _plain_heads(keys, width)
    return {
        "model_type": "gpt2",
        "n_layer": keys.get("block_count"),
        "n_positions": keys.get("context_length"),
        "n_embd": width,
        "n_inner": keys.file.tensors["blk.0.ffn_up.weight"].shape[0],
        "n_head": heads,
        "layer_norm_epsilon": keys.get("attention.layer_norm_epsilon"),
    }


ARCHITECTURES: dict[str, Callable[[Hyperparameters], Config]] = {
    "llama": _llama,
    "mistral3": _mistral3,
    "smollm3": _smollm3,
    "qwen2": lambda keys: _rotary_model(keys, "qwen2"),
    "qwen3": lambda keys: _rotary_model(keys, "qwen3"),
    "qwen3moe": _qwen3_moe,
    "qwen35": _qwen3_5,
    "qwen35moe": _qwen3_5_moe,
    # Qwen3-Next computes the same function as Qwen3.5's MoE, and its GGUF tensors map onto Qwen3.5's, so we load it as
    # that.
    "qwen3next": _qwen3_5_moe,
    "gemma2": _gemma2,
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    "gpt-oss": _gpt_oss,
    "deepseek2": _deepseek2,
    "glm4moe": _glm4_moe,
    "phi3": _phi3,
    "olmo2": _olmo2,
    "gptneox": _gpt_neox,
    "gpt2": _gpt2,
}
