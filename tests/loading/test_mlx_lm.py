"""Each family as mlx-lm's converter saves it, against the logits that mlx-lm computes from those files."""

import numpy as np
import pytest

import mcsd_jax as mcsd
from tests import tiny
from tests.fixtures.make_fixtures import CONFIGS, TOKENS

pytestmark = pytest.mark.torch

# MLX quantises only matrices whose width is a multiple of the group, which is 64 for routers.
WIDE = {"hidden_size": 64, "intermediate_size": 64, "head_dim": 16, "tie_word_embeddings": False}
PLAIN_ROTARY = {"rope_theta": 50.0, "rope_parameters": None, "rope_scaling": None}
EXPERTS = {"moe_intermediate_size": 64, "shared_expert_intermediate_size": 64}
DELTA_NET = {"linear_key_head_dim": 32, "linear_value_head_dim": 32, "attention_bias": False}
SPARSE = {"decoder_sparse_step": 1, "mlp_only_layers": [], "norm_topk_prob": False}
GEMMA4 = {"global_head_dim": 16, "sliding_window_pattern": 2, "tie_word_embeddings": True}
# mlx-lm fixes some settings at their published values, and needs others spelled out.
CHANGES = {
    "llama": {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]},
    "mixtral": PLAIN_ROTARY | {"sliding_window": None, "num_experts_per_tok": 2},
    "smollm3": {},
    "qwen2": PLAIN_ROTARY | {"use_sliding_window": False},
    "qwen3": PLAIN_ROTARY | {"attention_bias": False},
    "qwen3-moe": PLAIN_ROTARY | EXPERTS | SPARSE,
    "qwen3.5": DELTA_NET | {"full_attention_interval": 2},
    "qwen3.5-moe": DELTA_NET | EXPERTS | SPARSE | {"full_attention_interval": 2},
    "qwen3-next": PLAIN_ROTARY
    | DELTA_NET
    | EXPERTS
    | SPARSE
    | {"full_attention_interval": 2, "partial_rotary_factor": 0.5},
    "gemma2": {"sliding_window": 64, "tie_word_embeddings": True},
    "gemma3": {"sliding_window_pattern": 2, "final_logit_softcapping": None},
    "gemma4": GEMMA4 | {"hidden_size_per_layer_input": 32},
    "gemma4-moe": GEMMA4 | EXPERTS,
    "gpt-oss": {
        "swiglu_limit": 7.0,
        "swiglu_alpha": 1.702,
        "rope_theta": 50.0,
        "rope_parameters": None,
        "rope_scaling": None,
    },
    "deepseek-v3": PLAIN_ROTARY
    | EXPERTS
    | {
        "head_dim": None,
        "kv_lora_rank": 32,
        "q_lora_rank": 32,
        "qk_nope_head_dim": 32,
        "v_head_dim": 16,
        "rms_norm_eps": 1e-6,
    },
    "glm4-moe": EXPERTS
    | {
        "partial_rotary_factor": 0.5,
        "norm_topk_prob": True,
        "n_shared_experts": 1,
        "rope_scaling": None,
    },
    "phi3": {"sliding_window": None},
    "olmo2": {"attention_bias": False},
    "olmo3": PLAIN_ROTARY,
    "gpt-neox": {
        "intermediate_size": 256,
        "hidden_act": "gelu_new",
        "head_dim": None,
        "use_parallel_residual": True,
    },
    "gpt2": dict.fromkeys(WIDE)
    | {"n_embd": 64, "n_inner": None, "n_ctx": 64, "scale_attn_by_inverse_layer_idx": False},
}
WRAPPERS = {"qwen3.5": "qwen3_5", "qwen3.5-moe": "qwen3_5_moe", "gemma4": "gemma4"}


def published(folder, name):
    """Writes the family's checkpoint with the names and shapes that its publisher uses."""
    config = CONFIGS[name] | WIDE | CHANGES[name]
    config = {
        key: value
        for key, value in config.items()
        if value is not None or key in ("rope_scaling", "sliding_window")
    }
    tensors = {}
    for key, values in tiny.params(config).items():
        values = values / 2 if values.ndim > 1 else values
        stack, _, matrix = key.rpartition(".")
        if name == "gpt-oss" and values.ndim == 3:
            random = np.random.default_rng(len(tensors))
            blocks = (len(values), values.shape[2], values.shape[1] // 32)
            tensors[f"{key}_blocks"] = random.integers(256, size=(*blocks, 16), dtype=np.uint8)
            tensors[f"{key}_scales"] = random.integers(120, 124, size=blocks, dtype=np.uint8)
            config["quantization_config"] = {"quant_method": "mxfp4"}
        elif stack.endswith("mlp.experts") and name not in ("gpt-oss", "qwen3.5-moe"):
            roles = ["gate_proj", "up_proj"] if matrix == "gate_up_proj" else ["down_proj"]
            if name == "mixtral":
                stack = stack.replace("mlp", "block_sparse_moe")
                roles = [
                    {"gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"}[role] for role in roles
                ]
            for number, expert in enumerate(values):
                parts = zip(roles, np.split(expert, len(roles)), strict=True)
                tensors |= {f"{stack}.{number}.{role}.weight": part for role, part in parts}
        else:
            key = key.replace("mlp", "block_sparse_moe") if name == "mixtral" else key
            tensors[key.removeprefix("transformer.")] = values
    if name in WRAPPERS:
        config = {
            "model_type": WRAPPERS[name],
            "text_config": config,
            "vocab_size": config["vocab_size"],
        }
        tensors = {
            key.replace("model.", "model.language_model."): values
            for key, values in tensors.items()
        }
    return tiny.write_checkpoint(folder, config, tensors)


def assert_follows_mlx_lm(folder, name, **quantization):
    utils = pytest.importorskip("mlx_lm.utils")
    import mlx.core as mx

    model, config = utils.load_model(published(folder / "published", name))
    if quantization:
        model, config = utils.quantize_model(model, config, **quantization)
    utils.save_model(folder / "mlx", model)
    utils.save_config(config, folder / "mlx" / "config.json")
    expected = np.array(utils.load_model(folder / "mlx")[0](mx.array(TOKENS)))
    np.testing.assert_allclose(
        mcsd.logits(mcsd.load_model(folder / "mlx", dtype="float32"), TOKENS), expected, atol=5e-4
    )


@pytest.mark.parametrize("name", CHANGES)
def test_plain_checkpoint_gives_the_logits_of_mlx_lm(tmp_path, name):
    assert_follows_mlx_lm(tmp_path, name)


@pytest.mark.parametrize("name", CHANGES)
def test_quantised_checkpoint_gives_the_logits_of_mlx_lm(tmp_path, name):
    assert_follows_mlx_lm(tmp_path, name, group_size=32, bits=4)


@pytest.mark.parametrize("mode", ["mxfp4", "mxfp8", "nvfp4"])
def test_experts_of_small_floats_give_the_logits_of_mlx_lm(tmp_path, mode):
    assert_follows_mlx_lm(tmp_path, "qwen3-moe", group_size=None, bits=None, mode=mode)
