"""Stores a model's config and tensors as llama.cpp's converter does, in the form that `ggufs.write` takes."""

import math

import gguf
import numpy as np

ARCHITECTURES = {
    "ministral3": "mistral3",
    "mistral": "mistral3",
    "qwen3_next": "qwen3next",
    "qwen3_5_text": "qwen35",
    "gpt_oss": "gpt-oss",
    "deepseek_v3": "deepseek2",
    "glm4_moe": "glm4moe",
    "phi3": "phi3",
    "olmo2": "olmo2",
    "olmo3": "olmo2",
    "gpt_neox": "gptneox",
}
_KEYS = {
    "num_hidden_layers": ".block_count",
    "max_position_embeddings": ".context_length",
    "hidden_size": ".embedding_length",
    "intermediate_size": ".feed_forward_length",
    "num_attention_heads": ".attention.head_count",
    "num_key_value_heads": ".attention.head_count_kv",
    "head_dim": ".attention.key_length",
    "rms_norm_eps": ".attention.layer_norm_rms_epsilon",
    "layer_norm_eps": ".attention.layer_norm_epsilon",
    "sliding_window": ".attention.sliding_window",
    "use_parallel_residual": ".use_parallel_residual",
    "rope_theta": ".rope.freq_base",
    "original_max_position_embeddings": ".rope.scaling.original_context_length",
    "llama_4_scaling_beta": ".attention.temperature_scale",
    **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts"), ".expert_count"),
    "num_experts_per_tok": ".expert_used_count",
    "moe_intermediate_size": ".expert_feed_forward_length",
    "n_shared_experts": ".expert_shared_count",
    "n_group": ".expert_group_count",
    "topk_group": ".expert_group_used_count",
    "routed_scaling_factor": ".expert_weights_scale",
    "first_k_dense_replace": ".leading_dense_block_count",
    "q_lora_rank": ".attention.q_lora_rank",
    "kv_lora_rank": ".attention.kv_lora_rank",
    "v_head_dim": ".attention.value_length_mla",
    "linear_conv_kernel_dim": ".ssm.conv_kernel",
    "linear_key_head_dim": ".ssm.state_size",
    "linear_num_key_heads": ".ssm.group_count",
    "linear_num_value_heads": ".ssm.time_step_rank",
}
_RENAMED = {
    ".sinks": ".sinks.weight",
    ".dt_bias": ".dt_proj.bias",
    ".e_score_correction_bias": ".e_score_correction.bias",
}


def converted(config, tensors):
    """Returns the metadata and the tensors. A multi-token head is one more layer, as in DeepSeek's checkpoints."""
    import transformers

    full = transformers.AutoConfig.for_model(**config)
    settings = full.to_dict() | full.rope_parameters.get("full_attention", full.rope_parameters)
    architecture = ARCHITECTURES[config["model_type"]]
    metadata = _metadata(architecture, settings)
    if any("eh_proj" in name for name in tensors):
        metadata[".block_count"] += 1
        metadata[".nextn_predict_layers"] = 1
    numbers = {name: number for number, name in gguf.MODEL_ARCH_NAMES.items()}
    own, glms = (
        gguf.get_tensor_name_map(numbers[each], metadata[".block_count"])
        for each in (architecture, "glm4moe")
    )
    stored = {}
    for name, values in tensors.items():
        for part, changed in _changed(architecture, settings, name, values).items():
            theirs = own.get_name(part, [".weight", ".bias"]) or glms.get_name(part, [".weight"])
            stored[theirs] = np.ascontiguousarray(changed)
    if settings["rope_type"] == "longrope":
        stored |= {
            f"rope_factors_{each}.weight": np.float32(settings[f"{each}_factor"])
            for each in ("short", "long")
        }
    return metadata, stored


def _metadata(architecture, settings):
    metadata = {"general.architecture": architecture}
    metadata |= {
        key: settings[name] for name, key in _KEYS.items() if settings.get(name) is not None
    }
    head_dim = (
        settings.get("head_dim") or settings["hidden_size"] // settings["num_attention_heads"]
    )
    metadata[".rope.dimension_count"] = int(head_dim * settings.get("partial_rotary_factor", 1))
    if settings["rope_type"] == "yarn":
        metadata[".rope.scaling.type"] = "yarn"
        metadata[".rope.scaling.factor"] = settings["factor"]
        metadata[".rope.scaling.yarn_log_multiplier"] = settings.get("mscale_all_dim")
    if settings["rope_type"] == "longrope":
        original = settings["original_max_position_embeddings"]
        stretch = settings["max_position_embeddings"] / original
        metadata[".rope.scaling.attn_factor"] = math.sqrt(
            1 + math.log(stretch) / math.log(original)
        )
    if architecture in ("deepseek2", "glm4moe"):
        metadata[".expert_gating_func"] = 2
        metadata[".expert_weights_norm"] = settings["norm_topk_prob"] or None
    if architecture == "deepseek2":
        metadata[".attention.head_count_kv"] = 1
        metadata[".attention.key_length"] = settings["kv_lora_rank"] + settings["qk_rope_head_dim"]
        metadata[".attention.key_length_mla"] = (
            settings["qk_nope_head_dim"] + settings["qk_rope_head_dim"]
        )
        metadata[".rope.scaling.yarn_log_multiplier"] = (
            0.1 * settings.get("mscale_all_dim", 0) or None
        )
    if architecture.startswith("qwen"):
        metadata[".ssm.inner_size"] = (
            settings["linear_num_value_heads"] * settings["linear_value_head_dim"]
        )
    if settings["model_type"] == "olmo3":
        metadata[".attention.sliding_window_pattern"] = [
            kind != "full_attention" for kind in settings["layer_types"]
        ]
        metadata[".rope.freq_base_swa"] = settings["rope_parameters"]["sliding_attention"][
            "rope_theta"
        ]
    return metadata


def _changed(architecture, settings, name, values):
    """Returns the tensors that the converter makes of one, under names that llama.cpp's own table knows."""
    heads = settings["num_attention_heads"]
    for ending, other in _RENAMED.items():
        name = name.replace(ending, other)
    if ".experts." in name:
        return _experts(architecture, name, values)
    if architecture == "mistral3" and name.endswith(("q_proj.weight", "k_proj.weight")):
        values = (
            values.reshape(-1, 2, settings["head_dim"] // 2, values.shape[1])
            .swapaxes(1, 2)
            .reshape(values.shape)
        )
    if "query_key_value" in name:
        values = values.reshape(heads, 3, -1).swapaxes(0, 1).reshape(values.shape)
    if "kv_b_proj" in name:
        keys, rest = np.split(
            values.reshape(heads, -1, values.shape[1]), [settings["qk_nope_head_dim"]], axis=1
        )
        return {name.replace("kv_b", "k_b"): keys.swapaxes(1, 2), name.replace("kv_b", "v_b"): rest}
    return _delta_net(settings, name, values) if architecture.startswith("qwen") else {name: values}


def _experts(architecture, name, values):
    stack, _, matrix = name.rpartition(".")
    parameter = "bias" if matrix.endswith("_bias") else "weight"
    if architecture == "gpt-oss" and parameter == "weight":
        values = values.swapaxes(1, 2)
    if matrix.startswith("down"):
        return {f"{stack}.down_proj.{parameter}": values}
    gate, up = (
        (values[:, ::2], values[:, 1::2])
        if architecture == "gpt-oss"
        else np.split(values, 2, axis=1)
    )
    return {f"{stack}.gate_proj.{parameter}": gate, f"{stack}.up_proj.{parameter}": up}


def _delta_net(settings, name, values):
    """Qwen3.5 needs as many value heads as key heads here, since the converter would otherwise reorder them."""
    if name.endswith("A_log"):
        return {name: -np.exp(values)}
    if "conv1d" in name:
        return {name: values.squeeze()}
    if name.endswith("norm.weight") and "linear_attn" not in name:
        return {name: values + 1}
    if "in_proj_qkvz" not in name:
        return {name: values}
    by_head = values.reshape(settings["linear_num_key_heads"], -1, values.shape[1])
    key_dim = settings["linear_key_head_dim"]
    parts = np.split(by_head, [key_dim, 2 * key_dim, key_dim + by_head.shape[1] // 2], axis=1)
    *convolved, gate = (part.reshape(-1, values.shape[1]) for part in parts)
    return {name.replace("qkvz", "qkv"): np.concatenate(convolved), name.replace("qkvz", "z"): gate}
