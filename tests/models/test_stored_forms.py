"""Families whose checkpoints interleave, transpose or fold their matrices, and the settings that they refuse."""

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

import mcsd_jax as mcsd
from mcsd_jax.kernels.quantized import Quantized
from mcsd_jax.loading.end_tokens import end_tokens
from mcsd_jax.loading.identity import model_identity
from mcsd_jax.models.families import describe
from tests import families, layouts, tiny
from tests.families import tensors
from tests.fixtures.make_fixtures import CONFIGS, TOKENS

REARRANGED = ["gpt-oss", "deepseek-v3", "qwen3-next", "gpt-neox", "phi3"]
OFFSETS = "model.layers.1.mlp.gate.e_score_correction_bias"


def load(folder, name, dtype="float32", **options):
    return mcsd.load_model(
        tiny.write_checkpoint(folder, CONFIGS[name], tensors(name)), dtype=dtype, **options
    )


@pytest.mark.parametrize("name", REARRANGED)
def test_export_has_the_checkpoints_tensors(name, tmp_path):
    mcsd.save_model(load(tmp_path / "in", name), tmp_path / "out", format="safetensors")
    exported = load_file(tmp_path / "out" / "model.safetensors")
    for key, array in tensors(name).items():
        if ".experts." not in key or key in exported:  # separate experts are written as stacks
            np.testing.assert_array_equal(exported[key], array, err_msg=key)
    again = mcsd.load_model(tmp_path / "out", dtype="float32")
    jax.tree.map(np.testing.assert_array_equal, again.weights, load(tmp_path / "in", name).weights)


@pytest.mark.thorough
@pytest.mark.parametrize("name", [*REARRANGED, "glm4-moe", "olmo3"])
def test_params_a_save_and_a_rounded_copy_stand_for_the_model(name, tmp_path):
    model = load(tmp_path / "in", name)
    mcsd.save_model(model, tmp_path / "out")
    copies = (
        mcsd.from_params(CONFIGS[name], mcsd.to_params(model)),
        mcsd.load_model(tmp_path / "out", dtype="float32"),
    )
    for copy in copies:
        jax.tree.map(np.testing.assert_array_equal, copy.weights, model.weights)
    eight_bits = load(tmp_path / "in", name, int8=True)
    tiny.assert_stands_for(eight_bits, jax.device_get(mcsd.to_params(model)), atol=0.01)
    rounded = mcsd.quantize(model, bits=4)
    np.testing.assert_allclose(
        mcsd.logits(rounded, TOKENS), mcsd.logits(tiny.as_floats(rounded), TOKENS), atol=2e-4
    )


def mxfp4_checkpoint(folder):
    """A gpt-oss checkpoint in its published form, and the floats that it stands for."""
    config = CONFIGS["gpt-oss"] | {"hidden_size": 64, "intermediate_size": 64}
    floats, random = tiny.params(config), np.random.default_rng(0)
    stored = dict(floats)
    for name in (name for name in floats if name.endswith("_proj")):
        count, inputs, outputs = stored.pop(name).shape
        experts = [
            layouts.mxfp4(random, (outputs, inputs), names=("blocks", "scales"))
            for _ in range(count)
        ]
        stored |= {
            f"{name}_{part}": np.stack([own[part] for own, _ in experts])
            for part in ("blocks", "scales")
        }
        floats[name] = np.stack([values.T for _, values in experts]).astype(np.float32)
    return tiny.write_checkpoint(
        folder, config | {"quantization_config": {"quant_method": "mxfp4"}}, stored
    ), floats


def test_mxfp4_experts_stay_quantised(tmp_path):
    folder, floats = mxfp4_checkpoint(tmp_path)
    model = mcsd.load_model(folder, dtype="float32")
    tiny.assert_stands_for(model, floats)
    experts = [
        held for path, held in model.weights.items() if "expert" in path and path.endswith("weight")
    ]
    assert len(experts) == 6 and all(
        isinstance(held, Quantized) and held.has_nibbles for held in experts
    )


@pytest.mark.torch
@pytest.mark.parametrize("on_mesh", [False, True])
def test_mxfp4_experts_give_the_logits_of_transformers(on_mesh, tmp_path):
    import torch
    import transformers

    folder, _ = mxfp4_checkpoint(tmp_path)
    options = {
        "quantization_config": transformers.Mxfp4Config(dequantize=True),
        "attn_implementation": "eager",
    }
    theirs = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, **options
    ).float()
    model = mcsd.load_model(
        folder, dtype="float32", mesh=mcsd.make_mesh(data=2, model=4) if on_mesh else None
    )
    np.testing.assert_allclose(
        mcsd.logits(model, TOKENS), theirs(torch.tensor(TOKENS)).logits.detach(), atol=5e-4
    )


@pytest.mark.parametrize("name", ["deepseek-v3", "qwen3-next", "gpt-neox"])
def test_fp8_matrices_stand_for_their_floats_however_their_rows_are_ordered(name, tmp_path):
    floats, random = tiny.params(CONFIGS[name]), np.random.default_rng(0)
    stored = dict(floats)
    for key in (
        key for key in floats if key.endswith(("proj.weight", "qkvz.weight", "key_value.weight"))
    ):
        own, floats[key] = layouts.fp8(random, floats[key].shape, block=(4, 4), ending="_scale_inv")
        stored |= {
            key.removesuffix("weight") + part: np.array(array, order="C")
            for part, array in own.items()
        }
    config = CONFIGS[name] | {
        "quantization_config": {"quant_method": "fp8", "weight_block_size": [4, 4]}
    }
    tiny.assert_stands_for(
        mcsd.load_model(tiny.write_checkpoint(tmp_path, config, stored), dtype="float32"), floats
    )


def test_router_offsets_keep_their_precision_in_a_16_bit_model(tmp_path):
    loaded = load(tmp_path / "in", "glm4-moe", "bfloat16")
    mcsd.save_model(loaded, tmp_path / "out")
    built = mcsd.from_params(CONFIGS["glm4-moe"], tensors("glm4-moe"), dtype="bfloat16")
    for model in (loaded, built, mcsd.load_model(tmp_path / "out", dtype="bfloat16")):
        np.testing.assert_array_equal(
            model.weights["blocks.1.router_offsets.values"], tensors("glm4-moe")[OFFSETS]
        )


def test_latent_attention_caches_one_latent_vector_and_one_rotated_key_for_a_token():
    config, cache = CONFIGS["deepseek-v3"], families.model("deepseek-v3").init_cache(1, 128)
    expected = (
        config["num_hidden_layers"]
        * 128
        * (config["kv_lora_rank"] + config["qk_rope_head_dim"])
        * 4
    )
    assert (
        cache.bytes_per_row(128)
        == sum(array.nbytes for array in jax.tree.leaves(cache.layers))
        == expected
    )


def test_longrope_ends_the_context_where_its_frequencies_would_change():
    assert describe(CONFIGS["phi3-longrope"]).context_length == 14


@pytest.mark.parametrize(
    ("name", "setting", "value"),
    [
        ("deepseek-v3", "scoring_func", "softmax"),
        ("deepseek-v3", "topk_method", "greedy"),
        ("deepseek-v3", "moe_layer_freq", 2),
        ("glm4-moe", "n_group", 2),
        ("olmo2", "partial_rotary_factor", 0.5),
        ("gpt-oss", "layer_types", ["chunked_attention", "full_attention"]),
        ("phi3", "auto_map", {"AutoModelForCausalLM": "modeling.Phi3SmallForCausalLM"}),
    ],
)
def test_setting_that_is_not_implemented_is_refused_by_name(name, setting, value):
    with pytest.raises(mcsd.InputError, match=setting):
        describe(CONFIGS[name] | {setting: value})


@pytest.mark.parametrize(("name", "stem"), [("phi3", "Phi3"), ("deepseek-v3", "DeepseekV3")])
def test_auto_map_for_code_that_transformers_adopted_is_ignored(name, stem):
    classes = {
        "AutoConfig": f"configuration.{stem}Config",
        "AutoModelForCausalLM": f"modeling.{stem}ForCausalLM",
    }
    assert describe(CONFIGS[name] | {"auto_map": classes}) == describe(CONFIGS[name])


@pytest.mark.parametrize(
    ("name", "identity"),
    [
        ("opt-350m", "88a6437fb7334e73"),
        ("qwen3.5-moe", "a47929e7f6c77bcc"),
        ("gemma4-moe", "41ae758799ae94b9"),
    ],
)
def test_stored_identity_outlasts_new_fields_of_the_architecture(name, identity):
    assert model_identity(mcsd.from_params(CONFIGS[name], tensors(name))) == identity


def test_token_that_also_ends_the_reasoning_of_gpt_oss_is_no_end_token():
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = (
        "{% for m in messages %}<|channel|>final<|message|>{{ m.content }}<start>{% endfor %}"
    )
    assert end_tokens(tokenizer) == [tokenizer.eos_token_id]
