"""Quantised safetensors checkpoints."""

import json

import jax
import numpy as np
import pytest

import mcsd_jax as mcsd
from mcsd_jax.kernels.quantized import Quantized
from mcsd_jax.models.layers.modules import pieces_of
from tests import drafters, families, layouts, tiny

TOKENS = np.arange(14).reshape(2, 7) * 2


@pytest.mark.parametrize("config", [layouts.CONFIG, layouts.EXPERTS], ids=["dense", "experts"])
@pytest.mark.parametrize("layout", layouts.LAYOUTS)
def test_weights_stay_quantised_and_stand_for_those_of_the_layouts_equation(
    layout, config, tmp_path
):
    folder, floats = layouts.write(tmp_path, layout, config)
    model = mcsd.load_model(folder, dtype="float32")
    tiny.assert_stands_for(model, floats)
    matrices = (
        held
        for path, held in model.weights.items()
        if "blocks" in path and "norm" not in path and "router" not in path
    )
    assert all(isinstance(piece, Quantized) for held in matrices for piece in pieces_of(held))


@pytest.mark.parametrize(
    ("layout", "config"),
    [
        ("gptq, shuffled", layouts.EXPERTS),
        ("mlx, 6 bits", layouts.CONFIG),
        pytest.param("fp8", layouts.EXPERTS, marks=pytest.mark.slow),
        pytest.param("compressed nvfp4", layouts.EXPERTS, marks=pytest.mark.slow),
    ],
)
@pytest.mark.parametrize("ways", [1, pytest.param(4, marks=pytest.mark.slow)])
def test_logits_are_those_of_the_floats_on_one_device_and_on_a_mesh(layout, config, ways, tmp_path):
    if jax.device_count() < 2 * ways - 1:
        pytest.skip("needs 8 devices")
    folder, floats = layouts.write(tmp_path, layout, config)
    model = mcsd.load_model(
        folder, dtype="float32", mesh=mcsd.make_mesh(data=2, model=ways) if ways > 1 else None
    )
    expected = mcsd.logits(mcsd.from_params(config, floats), TOKENS)
    np.testing.assert_allclose(mcsd.logits(model, TOKENS), expected, atol=2e-4)


@pytest.mark.slow
def test_a_published_drafter_reads_a_quantised_target_inside_jit(tmp_path):
    target = mcsd.load_model(layouts.write(tmp_path / "target", "mlx, 4 bits")[0], dtype="float32")
    draft = drafters.random("dflash", target)
    decode = jax.jit(
        lambda *models: mcsd.generate(
            *models, TOKENS, max_new_tokens=8, tree="2x1", sampling=tiny.GREEDY
        )
    )
    expected = tiny.greedy_reference(tiny.as_floats(target), TOKENS, np.array([7, 7]), 8)
    np.testing.assert_array_equal(decode(target, draft).tokens, expected)


def test_mlx_may_give_a_module_its_own_groups_and_changes_qwen3_5s_norms(tmp_path):
    config = families.config("qwen3.5") | {"intermediate_size": 64}
    floats, name = tiny.params(config), "model.layers.0.mlp.down_proj"
    tensors = {
        key: each + key.endswith(("layernorm.weight", "_norm.weight", "model.norm.weight"))
        for key, each in floats.items()
    }
    tensors = {
        key: each.swapaxes(1, 2).copy() if "conv1d" in key else each
        for key, each in tensors.items()
    }
    own, floats[f"{name}.weight"] = layouts.mlx(np.random.default_rng(0), (16, 64), bits=5)
    settings = {"bits": 4, "group_size": 64, name: {"bits": 5, "group_size": 32}}
    tiny.write_checkpoint(
        tmp_path,
        config | {"quantization": settings},
        tensors | {f"{name}.{k}": v for k, v in own.items()},
    )
    tiny.assert_stands_for(mcsd.load_model(tmp_path, dtype="float32"), floats, atol=1e-6)


@pytest.mark.parametrize("bits", [2, 4, 8])
def test_gptqs_first_format_gives_back_what_a_zero_point_of_0_borrowed(bits, tmp_path):
    floats, name = tiny.params(layouts.CONFIG), "model.layers.0.self_attn.o_proj"
    tensors = {key: values for key, values in floats.items() if key != f"{name}.weight"}
    zero_points = np.arange(64) % 3
    stored = layouts.packed(zero_points[None], bits) - layouts.packed(np.ones((1, 64), int), bits)
    own = {
        "qweight": np.zeros((2 * bits, 64), np.int32),
        "qzeros": stored,
        "scales": np.ones((1, 64), np.float16),
    }
    settings = {"quant_method": "gptq", "bits": bits, "group_size": -1, "sym": False}
    tensors |= {f"{name}.{ending}": array for ending, array in own.items()}
    tiny.write_checkpoint(tmp_path, layouts.CONFIG | {"quantization_config": settings}, tensors)
    floats[f"{name}.weight"] = np.broadcast_to(-zero_points[:, None], (64, 64))
    tiny.assert_stands_for(mcsd.load_model(tmp_path, dtype="float32"), floats)


MODELOPT = {
    "producer": {"name": "modelopt"},
    "quantization": {"quant_algo": "NVFP4", "kv_cache_quant_algo": "FP8"},
}
W4A16 = layouts.LAYOUTS["compressed w4a16"][1]
EARLY_AUTO_ROUND = layouts.LAYOUTS["auto-round"][1] | {
    "quant_method": "intel/auto-round",
    "packing_format": None,
}


@pytest.mark.parametrize(
    ("layout", "place", "settings"),
    [
        ("modelopt nvfp4", "hf_quant_config.json", MODELOPT),
        ("modelopt nvfp4", "quantization_config", MODELOPT),
        ("modelopt fp8", "quantization_config", {"quant_algo": "FP8", "config_groups": {}}),
        (
            "modelopt nvfp4",
            "quantization_config",
            {"quant_method": "modelopt_fp4", "quant_algo": "NVFP4"},
        ),
        ("compressed w4a16", "compression_config", W4A16),
        ("compressed w4a16", "quantization_config", W4A16 | {"quant_method": "compressed_tensors"}),
        ("gptq", "quantize_config.json", {"bits": 4, "group_size": 32, "desc_act": False}),
        (
            "awq",
            "quant_config.json",
            {"w_bit": 4, "q_group_size": 32, "zero_point": True, "version": "GEMM"},
        ),
        (
            "auto-round",
            "quantization_config",
            EARLY_AUTO_ROUND | {"backend": "auto_round:gptq:exllamav2"},
        ),
        (
            "auto-round, zero points",
            "quantization_config",
            EARLY_AUTO_ROUND | {"backend": "auto_round:exllamav2"},
        ),
        ("mlx, 4 bits", "quantization_config", {"bits": 4, "group_size": 32}),
        ("mlx mxfp4", "quantization", {"bits": 4, "group_size": 64}),
    ],
)
def test_settings_are_found_wherever_their_writer_puts_them(layout, place, settings, tmp_path):
    _, tensors, floats = layouts.contents(layout)
    is_file = place.endswith(".json")
    tiny.write_checkpoint(
        tmp_path, layouts.CONFIG | ({} if is_file else {place: settings}), tensors
    )
    if is_file:
        (tmp_path / place).write_text(json.dumps(settings))
    tiny.assert_stands_for(mcsd.load_model(tmp_path, dtype="float32"), floats)


@pytest.mark.parametrize(
    "settings",
    [
        {
            "quant_method": "compressed-tensors",
            "format": "dense",
            "kv_cache_scheme": {"num_bits": 8, "type": "float"},
        },
        {
            "producer": {"name": "modelopt"},
            "quantization": {"quant_algo": None, "kv_cache_quant_algo": "FP8"},
        },
    ],
    ids=["compressed-tensors", "modelopt"],
)
def test_a_checkpoint_that_quantises_only_its_cache_loads_as_floats(settings, tmp_path):
    floats = tiny.params(layouts.CONFIG)
    names = ("k_scale", "v_scale", "k_proj.k_scale", "k_proj.k_bias")
    for_cache = {f"model.layers.0.self_attn.{name}": np.ones(1, np.float32) for name in names}
    tiny.write_checkpoint(
        tmp_path, layouts.CONFIG | {"quantization_config": settings}, floats | for_cache
    )
    tiny.assert_stands_for(mcsd.load_model(tmp_path, dtype="float32"), floats)


def test_ministral_3s_fp8_has_one_scale_for_a_matrix_and_lies_inside_a_multimodal_model(tmp_path):
    text = families.CONFIGS["ministral3"] | {"tie_word_embeddings": True}
    floats = tiny.params(text)
    tensors = dict(floats)
    for name in [name for name in floats if name.endswith("proj.weight")]:
        own, floats[name] = layouts.fp8(np.random.default_rng(0), floats[name].shape)
        tensors[name] = own["weight"]
        tensors[f"{name}_scale_inv"] = np.asarray(own["weight_scale"])
        tensors[name.replace(".weight", ".activation_scale")] = own["input_scale"]
    settings = {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None}
    config = {"model_type": "mistral3", "text_config": text, "quantization_config": settings}
    tiny.write_checkpoint(
        tmp_path, config, {f"language_model.{name}": array for name, array in tensors.items()}
    )
    tiny.assert_stands_for(mcsd.load_model(tmp_path, dtype="float32"), floats)


def test_float_weights_that_were_never_rounded_to_their_scales_are_refused(tmp_path):
    scales = {"model.layers.0.mlp.up_proj.weight_scale": np.ones((96, 2), np.float32)}
    config = layouts.CONFIG | {
        "quantization_config": W4A16 | {"format": "dense", "quantization_status": "frozen"}
    }
    with pytest.raises(mcsd.InputError, match="has a scale and holds float32"):
        mcsd.load_model(
            tiny.write_checkpoint(tmp_path, config, tiny.params(layouts.CONFIG) | scales)
        )


def test_a_gptq_matrix_whose_own_bits_we_lack_is_refused(tmp_path):
    config, tensors, _ = layouts.contents("gptq")
    own, _ = layouts.gptq(np.random.default_rng(0), (64, 64), bits=5)
    tensors |= {
        f"model.layers.0.self_attn.o_proj.{ending}": np.array(array, order="C")
        for ending, array in own.items()
    }
    with pytest.raises(mcsd.InputError, match="codes of 5 bits"):
        mcsd.load_model(tiny.write_checkpoint(tmp_path, config, tensors))


def test_an_adapter_is_merged_into_a_quantised_base_without_rounding(tmp_path):
    base, floats = layouts.write(tmp_path / "base", "awq")
    name, down, up = (
        "model.layers.0.self_attn.v_proj",
        tiny.tensor("a", (2, 64)),
        tiny.tensor("b", (32, 2)),
    )
    settings = {"peft_type": "LORA", "lora_alpha": 2, "base_model_name_or_path": str(base)}
    (tmp_path / "adapter_config.json").write_text(json.dumps(settings))
    tiny.save_file(
        {f"{name}.lora_A.weight": down, f"{name}.lora_B.weight": up},
        tmp_path / "adapter_model.safetensors",
    )
    floats[f"{name}.weight"] += up @ down
    tiny.assert_stands_for(mcsd.load_model(tmp_path, dtype="float32"), floats)


@pytest.mark.parametrize("size", ["128", [128, None], [1.5, 2], [0, 8], [8]], ids=str)
def test_a_malformed_block_size_is_named(size, tmp_path):
    config, tensors, _ = layouts.contents("fp8")
    config = config | {
        "quantization_config": config["quantization_config"] | {"weight_block_size": size}
    }
    with pytest.raises(mcsd.InputError, match="weight_block_size"):
        mcsd.load_model(tiny.write_checkpoint(tmp_path, config, tensors))


@pytest.mark.parametrize(
    "layout",
    [
        "fp8",
        "compressed w4a16, zero points",
        "compressed nvfp4",
        "awq",
        "gptq, shuffled",
        "mlx, 4 bits",
        "mxfp4",
        "auto-round",
    ],
)
def test_a_missing_or_misshapen_part_is_named(layout, tmp_path):
    config, tensors, _ = layouts.contents(layout)
    for name in (name for name in tensors if "down_proj" in name and "input" not in name):
        wrong = np.resize(tensors[name], [size + 5 for size in tensors[name].shape])
        for damaged in (
            {key: each for key, each in tensors.items() if key != name},
            tensors | {name: wrong},
        ):
            with pytest.raises(mcsd.InputError, match="down_proj"):
                mcsd.load_model(tiny.write_checkpoint(tmp_path, config, damaged))


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"quant_method": "bitsandbytes"}, "quant_method 'bitsandbytes'.*awq"),
        ({"quant_method": "awq", "version": "gemv"}, "version 'gemv'"),
        ({"quant_method": "gptq", "checkpoint_format": "marlin"}, "checkpoint_format 'marlin'"),
        ({"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"}, "quant_algo 'w4a8_awq'"),
        ({"quant_method": "compressed-tensors", "format": "marlin-24"}, "format 'marlin-24'"),
        (
            {
                "quant_method": "compressed-tensors",
                "transform_config": {"config_groups": {"R1": {}}},
            },
            "transform_config",
        ),
        ({"quant_method": "gptq", "rotation": "hadamard"}, "sets rotation"),
        ({"quant_method": "gptq", "adapter": {"name": "lora"}}, "sets adapter"),
        ({"quant_method": "gptq", "format": "gptq_v2", "checkpoint_format": "gptq"}, "differ"),
        ({"quant_method": "awq", "backend": "llm-awq"}, "backend 'llm-awq'"),
        (
            {"quant_method": "modelopt", "quantization": {"quant_algo": "INT4_AWQ"}},
            "quant_algo 'int4_awq'",
        ),
        ({"quant_algo": "NVFP4", "weight_scale_encoding": "csf"}, "sets weight_scale_encoding"),
        (
            {"quant_method": "auto-round", "packing_format": "auto_round:fp8"},
            "packing_format 'auto_round:fp8'",
        ),
        (
            {"quant_method": "auto-round", "extra_config": {"lm_head": {"data_type": "nf4"}}},
            "data_type 'nf4'",
        ),
        ({"quant_method": "auto-round", "extra_config": ["lm_head"]}, "extra_config"),
        (
            {"quant_method": "auto-round", "rotation_config": {"type": "hadamard"}},
            "sets rotation_config",
        ),
        ("fp8", "JSON object"),
    ],
)
def test_a_layout_that_we_lack_is_named_before_any_weights_are_needed(settings, cause, tmp_path):
    (tmp_path / "config.json").write_text(
        json.dumps(layouts.CONFIG | {"quantization_config": settings})
    )
    with pytest.raises(mcsd.InputError, match=cause):
        mcsd.load_model(tmp_path)
