"""Checkpoints whose tensors another library has renamed or reshaped. `test_mlx_lm.py` checks these against mlx-lm."""

import json

import numpy as np
import pytest

import mcsd_jax as mcsd
from tests import families, layouts, tiny

MLX = {"quantization": {"bits": 4, "group_size": 32}}
RANDOM_BIAS = tiny.tensor("bias", (64,))


def load(folder, config, tensors):
    contiguous = {name: np.array(array, order="C") for name, array in tensors.items()}
    return mcsd.load_model(tiny.write_checkpoint(folder, config, contiguous), dtype="float32")


def wrapped(family, kind):
    """Returns a multimodal config, its text model's tensors under MLX's names, and those under the usual ones."""
    config = families.config(family)
    floats = tiny.params(config)
    tensors = {f"language_model.{name}": values for name, values in floats.items()}
    return {"model_type": kind, "text_config": config}, tensors, floats


def test_the_convolution_of_gemma_4s_audio_tower_leaves_its_norms_alone(tmp_path):
    config, tensors, floats = wrapped("gemma4", "gemma4")
    tensors["audio_tower.layers.0.lconv1d.depthwise_conv1d.weight"] = tiny.tensor(
        "audio", (8, 5, 1)
    )
    tiny.assert_stands_for(load(tmp_path, config | MLX, tensors), floats)


def test_a_tower_in_a_layout_that_we_lack_is_never_read(tmp_path):
    config, tensors, floats = wrapped("gemma3", "gemma3")
    tensors["vision_tower.patch.scales"] = tiny.tensor("vision", (3, 3))
    tensors["language_model.mtp.fc.weight"] = tiny.tensor("head", (3, 3))
    tiny.assert_stands_for(load(tmp_path, config | MLX, tensors), floats)


@pytest.mark.parametrize(
    "name", ["model.layers.9.mlp.up_proj.weight", "logit_bias", "model.norm.weight"]
)
def test_a_tensor_beside_a_wrapped_text_model_is_refused_unless_it_is_a_towers(tmp_path, name):
    config, tensors, _ = wrapped("gemma3", "gemma3")
    with pytest.raises(mcsd.InputError, match=name):
        load(tmp_path, config, tensors | {name: tiny.tensor(name, (16,))})


@pytest.mark.parametrize("family", ["qwen3.5-moe", "qwen3-next"])
def test_mlx_checkpoint_that_is_not_quantised_has_its_experts_norms_and_convolutions_restored(
    tmp_path, family
):
    config = families.config(family)
    floats = tiny.params(config)
    tensors = {}
    for name, values in floats.items():
        if ".experts." in name:
            roles = ["gate_proj", "up_proj"] if "gate_up" in name else ["down_proj"]
            names = [f"{name.partition('.experts.')[0]}.switch_mlp.{role}.weight" for role in roles]
            tensors |= dict(zip(names, np.split(values, len(roles), axis=1), strict=True))
        elif "conv1d" in name:
            tensors[name] = values.swapaxes(1, 2)
        else:
            tensors[name] = values + name.endswith(
                ("layernorm.weight", "_norm.weight", "model.norm.weight")
            )
    model = load(tmp_path, config, tensors)
    tiny.assert_stands_for(model, floats, atol=1e-6)
    with pytest.raises(mcsd.InputError, match="cannot be read from an MLX checkpoint"):
        mcsd.load_drafter("mtp", model)


def floats_alone(random, shape):
    values = random.standard_normal(shape, np.float32)
    return {"weight": values}, values


def separate_gpt_oss_experts(writer, *, stacked):
    """Returns gpt-oss with its gates apart from its up projections, and the usual tensors that this stands for."""
    config = families.config("gpt-oss") | {
        "hidden_size": 32,
        "intermediate_size": 64,
        "num_hidden_layers": 1,
    }
    config["layer_types"] = ["full_attention"]
    floats = tiny.params(config)
    tensors = {name: values for name, values in floats.items() if ".experts." not in name}
    random = np.random.default_rng(0)
    prefix = "model.layers.0.mlp.experts"
    places = {"gate_proj": ("gate_up_proj", np.s_[::2]), "up_proj": ("gate_up_proj", np.s_[1::2])}
    for role, (fused, outputs) in (places | {"down_proj": ("down_proj", np.s_[:])}).items():
        experts = []
        for matrix, bias in zip(
            floats[f"{prefix}.{fused}"], floats[f"{prefix}.{fused}_bias"], strict=True
        ):
            own, values = writer(random, matrix[:, outputs].T.shape)
            matrix[:, outputs] = values.T
            experts.append(own | {"bias": bias[outputs]})
        for ending in experts[0]:
            if stacked:
                tensors[f"{prefix}.{role}.{ending}"] = np.stack([own[ending] for own in experts])
            else:
                tensors |= {
                    f"{prefix}.{number}.{role}.{ending}": own[ending]
                    for number, own in enumerate(experts)
                }
    return config, tensors, floats


@pytest.mark.parametrize("layout", [None, "mlx mxfp4", "mlx, 4 bits", "gptq"])
def test_gpt_oss_loads_with_its_gates_apart_from_its_up_projections(tmp_path, layout):
    writer, settings = layouts.LAYOUTS.get(layout, (floats_alone, None))
    config, tensors, floats = separate_gpt_oss_experts(writer, stacked=layout != "gptq")
    tiny.assert_stands_for(
        load(tmp_path, config | {"quantization_config": settings}, tensors), floats
    )


def test_gpt_oss_whose_gates_are_shuffled_unlike_its_up_projections_is_refused(tmp_path):
    writer, settings = layouts.LAYOUTS["gptq, shuffled"]
    config, tensors, _ = separate_gpt_oss_experts(
        lambda *given: writer(*given, group=16), stacked=False
    )
    with pytest.raises(mcsd.InputError, match="quantised in different ways"):
        load(tmp_path, config | {"quantization_config": settings}, tensors)


@pytest.mark.parametrize("ending", ["up_proj.weight", "down_proj.bias"])
def test_a_missing_part_of_gpt_oss_experts_is_named(tmp_path, ending):
    config, tensors, _ = separate_gpt_oss_experts(floats_alone, stacked=True)
    del tensors[f"model.layers.0.mlp.experts.{ending}"]
    with pytest.raises(mcsd.InputError, match=ending):
        load(tmp_path, config, tensors)


def test_deepseeks_latent_matrix_is_joined_from_mlxs_two_halves(tmp_path):
    config = families.config("deepseek-v3")
    floats = tiny.params(config)
    tensors = dict(floats)
    for name in (name for name in floats if "kv_b_proj" in name):
        by_head = tensors.pop(name).reshape(
            config["num_attention_heads"], -1, config["kv_lora_rank"]
        )
        keys, values = np.split(by_head, [config["qk_nope_head_dim"]], axis=1)
        tensors[name.replace("kv_b_proj", "embed_q")] = keys.swapaxes(1, 2)
        tensors[name.replace("kv_b_proj", "unembed_out")] = values
    tiny.assert_stands_for(load(tmp_path, config, tensors), floats)


def test_gpt2_loads_under_mlxs_names_with_its_matrices_turned(tmp_path):
    floats = tiny.params(config := families.config("gpt2"))
    tensors = {
        name.replace("transformer.", "model."): values.T if ".c_" in name else values
        for name, values in floats.items()
    }
    tiny.assert_stands_for(load(tmp_path, config, tensors), floats)


def test_gpt_neox_loads_under_mlxs_names(tmp_path):
    floats = tiny.params(config := families.config("gpt-neox"))
    tensors = {
        "model." + name.removeprefix("gpt_neox.").replace("layers.", "h."): values
        for name, values in floats.items()
    }
    tiny.assert_stands_for(load(tmp_path, config, tensors), floats)


@pytest.mark.parametrize("config", [layouts.CONFIG, layouts.EXPERTS], ids=["dense", "experts"])
def test_gptqs_spare_biases_are_dropped_if_they_are_zero_and_refused_otherwise(tmp_path, config):
    config, tensors, floats = layouts.contents("gptq", config)
    biases = {
        name.replace("qweight", "bias"): np.zeros(codes.shape[1], np.float16)
        for name, codes in tensors.items()
        if name.endswith("qweight")
    }
    tiny.assert_stands_for(load(tmp_path, config, tensors | biases), floats)
    name = next(name for name in biases if "down_proj" in name)
    with pytest.raises(mcsd.InputError, match=f"{name}', which is not zero"):
        load(tmp_path, config, tensors | biases | {name: RANDOM_BIAS})


def test_gemma_4_never_ignores_the_bias_of_keys_that_it_computes(tmp_path):
    config = families.config("gemma4")
    bias = {"model.layers.0.self_attn.k_proj.bias": RANDOM_BIAS[:16]}
    with pytest.raises(mcsd.InputError, match=r"k_proj\.bias"):
        load(tmp_path, config, tiny.params(config) | bias)


@pytest.mark.parametrize("has_stale_index", [True, False])
def test_numbered_shards_load_without_an_index_of_their_own_unless_one_is_missing(
    tmp_path, has_stale_index
):
    floats = tiny.params(config := tiny.config())
    (tmp_path / "config.json").write_text(json.dumps(config))
    for number in (1, 2):
        part = dict(list(floats.items())[number - 1 :: 2])
        tiny.save_file(part, tmp_path / f"model-0000{number}-of-00002.safetensors")
    if has_stale_index:
        index = {"weight_map": dict.fromkeys(floats, "model-00001-of-00005.safetensors")}
        (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    tiny.assert_stands_for(mcsd.load_model(tmp_path, dtype="float32"), floats)
    (tmp_path / "model-00002-of-00002.safetensors").unlink()
    with pytest.raises(mcsd.InputError, match="cannot find model-00002-of-00002"):
        mcsd.load_model(tmp_path)
