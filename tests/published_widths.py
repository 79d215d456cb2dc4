"""Each family at the width and with the heads of one of its published models, and with random weights.

The depth, the vocabulary, the feed-forward width and the number of experts are cut, to save time and memory. To record
what `transformers` computes, run `python -m tests.published_widths`, with the torch extra.
"""

import functools
import math
import tempfile
import zlib
from pathlib import Path

import numpy as np

from mcsd_jax.models.families import describe
from mcsd_jax.models.layout import layout
from tests import tiny

RECORDED = Path(__file__).parent / "fixtures" / "published_width_outputs.npz"
VOCAB = 512
TOKENS = np.random.RandomState(0).randint(3, VOCAB, size=(1, 75))
RECORDED_LOGITS = np.s_[:, ::2, ::32]

_FF = 256
_COMMON = {
    "vocab_size": VOCAB,
    "num_hidden_layers": 1,
    "bos_token_id": 0,
    "eos_token_id": 1,
    "pad_token_id": 0,
}
_MIXED = {
    "num_hidden_layers": 2,
    "sliding_window": 32,
    "layer_types": ["sliding_attention", "full_attention"],
}
_EXPERTS = {"num_experts": 16, "num_experts_per_tok": 8, "moe_intermediate_size": 128}
_DELTA_NET = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
_DELTA_NET |= {"linear_num_key_heads": 16, "linear_key_head_dim": 128, "linear_value_head_dim": 128}
_DELTA_EXPERTS = (
    _DELTA_NET | _EXPERTS | {"linear_num_value_heads": 32, "shared_expert_intermediate_size": 128}
)
_BALANCED = {"n_routed_experts": 16, "moe_intermediate_size": 128, "first_k_dense_replace": 0}
_BALANCED |= {"n_group": 1, "topk_group": 1}
_MINISTRAL3 = {
    "rope_type": "yarn",
    "rope_theta": 1e6,
    "factor": 16.0,
    "original_max_position_embeddings": 32,
}
_MINISTRAL3 |= {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.1}
_GEMMA4 = _MIXED | {
    "global_head_dim": 512,
    "vocab_size_per_layer_input": VOCAB,
    "final_logit_softcapping": 30.0,
}


def _config(model_type, width, heads, kv_heads, head_dim=None, **settings):
    sizes = {"hidden_size": width, "num_attention_heads": heads, "num_key_value_heads": kv_heads}
    sizes |= {"intermediate_size": _FF} | ({"head_dim": head_dim} if head_dim else {})
    return _COMMON | {"model_type": model_type} | sizes | settings


CONFIGS = {
    "Llama-3.2-1B": _config("llama", 2048, 32, 8, 64, tie_word_embeddings=True),
    "Mistral-7B": _config("mistral", 4096, 32, 8, 128, sliding_window=32),
    "Ministral-8B": _config(
        "ministral", 4096, 32, 8, 128, sliding_window=32, layer_types=["sliding_attention"]
    ),
    "Ministral-3-3B": _config(
        "ministral3", 3072, 32, 8, 128, max_position_embeddings=512, rope_parameters=_MINISTRAL3
    ),
    "Mixtral-8x7B": _config(
        "mixtral", 4096, 32, 8, 128, num_local_experts=8, num_experts_per_tok=2
    ),
    "Qwen2.5-1.5B": _config("qwen2", 1536, 12, 2),
    "Qwen3-1.7B": _config("qwen3", 2048, 16, 8, 128),
    "Qwen3-30B-A3B": _config("qwen3_moe", 2048, 32, 4, 128, **_EXPERTS, norm_topk_prob=True),
    "Qwen3.5-2B": _config("qwen3_5_text", 2048, 8, 2, 256, **_DELTA_NET, linear_num_value_heads=16),
    "Qwen3.5-35B-A3B": _config("qwen3_5_moe_text", 2048, 16, 2, 256, **_DELTA_EXPERTS),
    "Qwen3-Next-80B": _config(
        "qwen3_next", 2048, 16, 2, 256, **_DELTA_EXPERTS | {"num_experts_per_tok": 10}
    ),
    "gemma-2-2b": _config("gemma2", 2304, 8, 4, 256, **_MIXED),
    "gemma-3-1b": _config("gemma3_text", 1152, 4, 1, 256, **_MIXED),
    "gemma-4-E2B": _config(
        "gemma4_text", 1536, 8, 1, 256, **_GEMMA4, hidden_size_per_layer_input=256
    ),
    "gemma-4-26B-A4B": _config(
        "gemma4_text", 2816, 16, 8, 256, **_GEMMA4, hidden_size_per_layer_input=0
    )
    | {"attention_k_eq_v": True, "num_global_key_value_heads": 2}
    | {
        "enable_moe_block": True,
        "num_experts": 16,
        "top_k_experts": 8,
        "moe_intermediate_size": 128,
    },
    "gpt-oss-20b": _config(
        "gpt_oss", 2880, 64, 8, 64, **_MIXED, num_local_experts=8, num_experts_per_tok=4
    ),
    "Moonlight-16B-A3B": _config(
        "deepseek_v3", 2048, 16, 16, **_BALANCED, num_experts_per_tok=6, q_lora_rank=None
    ),
    "GLM-4.5-Air": _config(
        "glm4_moe", 4096, 96, 8, 128, **_BALANCED, num_experts_per_tok=8, attention_bias=True
    ),
    "Phi-3-mini": _config("phi3", 3072, 32, 32),
    "OLMo-2-1B": _config("olmo2", 2048, 16, 16),
    "OLMo-3-7B": _config(
        "olmo3", 4096, 32, 32, sliding_window=32, layer_types=["sliding_attention"]
    ),
    "SmolLM3-3B": _config("smollm3", 2048, 16, 4, num_hidden_layers=2, no_rope_layer_interval=2),
    "pythia-1b": _config("gpt_neox", 2048, 8, 8, rotary_pct=0.25),
    "opt-1.3b": _config("opt", 2048, 32, 32, ffn_dim=_FF, word_embed_proj_dim=2048),
    "gpt2-large": _COMMON
    | {"model_type": "gpt2", "n_embd": 1280, "n_head": 20, "n_layer": 1, "n_inner": _FF},
}


@functools.cache
def _noise():
    return np.random.RandomState(0).standard_normal(1_000_003).astype(np.float32)


def tensor(name, shape, width):
    """A prime number of draws, repeated, since a fresh draw for every weight would take most of a test's time."""
    if len(shape) == 1:
        return tiny.tensor(name, shape)
    scale = 0.25 if "bias" in name or "conv1d" in name else width**-0.5
    draws = np.float32(scale) * np.roll(_noise(), zlib.crc32(name.encode()))
    return np.resize(draws, math.prod(shape)).reshape(shape)


def params(name):
    architecture = describe(CONFIGS[name])
    pieces = {
        piece.name: piece for weight in layout(architecture).values() for piece in weight.pieces
    }
    return {
        key: tensor(key, piece.stored_shape, architecture.width) for key, piece in pieces.items()
    }


def record():
    import torch
    from transformers import AutoModelForCausalLM

    outputs = {}
    for name, config in CONFIGS.items():
        with tempfile.TemporaryDirectory() as folder, torch.no_grad():
            tiny.write_checkpoint(Path(folder), config, params(name))
            options = {
                "attn_implementation": "eager",
                "dtype": torch.float32,
                "output_loading_info": True,
            }
            model, loading = AutoModelForCausalLM.from_pretrained(folder, **options)
            assert not loading["missing_keys"] and not loading["unexpected_keys"], (name, loading)
            outputs[name] = model(torch.from_numpy(TOKENS)).logits.numpy()[RECORDED_LOGITS]
    np.savez_compressed(RECORDED, **outputs)


if __name__ == "__main__":
    record()
