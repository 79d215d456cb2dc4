"""From llama.cpp's names for tensors to those of `transformers`."""

import re

from mcsd_jax.loading.gguf.file import GGUF
from mcsd_jax.loading.tensors import Tensor, by_expert
from mcsd_jax.models.families.base import Family
from mcsd_jax.models.stored_names import OUTPUT_LAYER

_NAME = re.compile(
    r"(blk\.(?P<layer>\d+)\.)?(?P<module>.*?)(?P<parameter>\.weight|\.bias|)", re.DOTALL
)
# Maps each of llama.cpp's module names to ours. A fused tensor, such as `attn_qkv`, maps to any one of the modules that
# it holds.
_MODULES = {
    "token_embd": "embedding",
    "position_embd": "position_embedding",
    "output_norm": "final_norm",
    "attn_norm": "attention_norm",
    "attn_qkv": "query",
    "attn_q": "query",
    "attn_k": "key",
    "attn_v": "value",
    "attn_q_norm": "query_norm",
    "attn_k_norm": "key_norm",
    "attn_output": "out",
    "attn_sinks": "sinks",
    "post_attention_norm": "ff_norm",
    "ffn_norm": "ff_norm",
    "post_ffw_norm": "ff_output_norm",
    **{f"ffn_{name}{shared}": name for name in ("gate", "up", "down") for shared in ("", "_shexp")},
    "ffn_gate_inp": "router",
    "ffn_gate_inp_shexp": "shared_router",
    "ffn_gate_up_exps": "expert_gate",
    "exp_probs_b": "router_offsets",
    # These are the modules of latent attention.
    "attn_q_a": "query_down",
    "attn_q_a_norm": "query_down_norm",
    "attn_q_b": "query_up",
    "attn_kv_a_mqa": "latent",
    "attn_kv_a_norm": "latent_norm",
    "attn_kv_b": "key_up",
    # These are the modules of a delta-net.
    "attn_gate": "delta_gate",
    "ssm_alpha": "delta_decay",
    "ssm_beta": "delta_strength",
    "ssm_conv1d": "query_taps",
    "ssm_a": "decay_log_scale",
    "ssm_dt": "decay_bias",
    "ssm_norm": "delta_norm",
    "ssm_out": "delta_out",
    # These are the modules of Gemma 4.
    "per_layer_token_embd": "by_layer.embedding",
    "per_layer_model_proj": "by_layer.projection",
    "per_layer_proj_norm": "by_layer.norm",
    "inp_gate": "own_gate",
    "proj": "own_out",
    "post_norm": "own_norm",
    "layer_output_scale": "stream_scale",
    "ffn_gate_inp.scale": "router_scale",
    "ffn_down_exps.scale": "expert_scale",
    "ffn_gate_inp.per_expert_scale": "expert_scale",  # This is Ollama's name.
    "post_ffw_norm_1": "dense_output_norm",
    "pre_ffw_norm_2": "expert_norm",
    "post_ffw_norm_2": "expert_output_norm",
}
# Some of llama.cpp's names mean different modules in different model families. If a family has the module that is given
# here, we use it in place of the one in `_MODULES`.
_PREFERRED = {
    "attn_qkv": "delta_query",
    "post_attention_norm": "attention_output_norm",
    **{f"ffn_{name}_shexp": f"shared_{name}" for name in ("gate", "up", "down")},
}
# We add no ".weight" or ".bias" to these modules' names: either `transformers` uses no such suffix, or the name in the
# family's `names` table already has it.
_BARE = (
    "expert_gate",
    "stream_scale",
    "query_taps",
    "decay_bias",
    "delta_norm",
    "sinks",
    "router_offsets",
    "query_down_norm",
    "latent_norm",
    "key_up",
)
# These modules are in no model family's `names` table, so we map them straight to a checkpoint's names within a layer.
# We use DeepSeek's names for a multi-token head, and MLX's for the two halves of `kv_b_proj`, which `rearranged.py`
# then joins.
_WITHIN_LAYER = {
    "nextn.eh_proj": "eh_proj",
    "nextn.enorm": "enorm",
    "nextn.hnorm": "hnorm",
    "nextn.embed_tokens": "embed_tokens",
    "nextn.shared_head_norm": "shared_head.norm",
    "nextn.shared_head_head": "shared_head.head",
    "attn_k_b": "self_attn.embed_q",
    "attn_v_b": "self_attn.unembed_out",
}
_EXPERTS = re.compile(r"ffn_(gate|up|down)_exps")


def split_name(name: str) -> tuple[int | None, str, str]:
    """Returns the layer, the module and the parameter: 3, "attn_q" and ".bias" for "blk.3.attn_q.bias"."""
    parts = _NAME.fullmatch(name)
    assert parts is not None
    return (
        None if parts["layer"] is None else int(parts["layer"]),
        parts["module"],
        parts["parameter"],
    )


def renamed(file: GGUF, family: Family, name: str, tensor: Tensor) -> dict[str, Tensor]:
    """Returns the tensor under its name in `transformers`. A stack of experts may become a tensor for each.

    A tensor that the family does not know keeps its GGUF name, so that the loader's error can show it.
    """
    layer, module, parameter = split_name(name)
    if module in _WITHIN_LAYER and family.multi_token_head:
        return {f"{family.prefix}layers.{layer}.{_WITHIN_LAYER[module]}{parameter}": tensor}
    if (experts := _EXPERTS.fullmatch(module)) and "expert_down" in family.names:
        stack = family.prefix + family.names["expert_down"].format(layer).removesuffix(".down_proj")
        matrix = f"{experts[1]}_proj"
        if family.transposed_experts:  # These are gpt-oss's, which `rearranged.py` fuses.
            return {f"{stack}.{matrix}{parameter}": tensor}
        if parameter == ".weight":
            is_fused = f"blk.{layer}.ffn_gate_up_exps.weight" in file.tensors
            return {f"{stack}.{matrix}": tensor} if is_fused else by_expert(tensor, stack, matrix)
    for ours in (_PREFERRED.get(module), _MODULES.get(module)):
        if ours is not None and ours in family.names:
            suffix = "" if ours in _BARE else parameter
            return {family.prefix + family.names[ours].format(layer) + suffix: tensor}
    return {OUTPUT_LAYER if name == "output.weight" else name: tensor}
