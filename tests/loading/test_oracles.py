"""Each layout against its makers' own code."""

import numpy as np
import pytest

import mcsd_jax as mcsd
from tests import ggufs, layouts, tiny

pytestmark = pytest.mark.torch
TOKENS = np.arange(14).reshape(2, 7) * 2


def assert_same_logits(name, theirs):
    import torch

    with torch.no_grad():
        expected = theirs(torch.from_numpy(TOKENS)).logits.numpy()
    np.testing.assert_allclose(
        mcsd.logits(mcsd.load_model(name, dtype="float32"), TOKENS), expected, atol=2e-4
    )


def loaded(folder, **options):
    import torch
    import transformers

    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, **options)


def test_gguf_gives_the_logits_of_transformers(tmp_path):
    ggufs.write_llama(
        tmp_path / "model.gguf", {"attn_v": "Q6_K", "ffn_down": "Q5_K", "output": "Q8_0"}
    )
    assert_same_logits(tmp_path / "model.gguf", loaded(tmp_path, gguf_file="model.gguf"))


def test_fp8_gives_the_logits_of_transformers(tmp_path):
    from transformers import FineGrainedFP8Config

    folder, _ = layouts.write(tmp_path, "fp8")
    assert_same_logits(
        folder, loaded(folder, quantization_config=FineGrainedFP8Config(dequantize=True))
    )


@pytest.mark.parametrize(
    "layout", [name for name in layouts.LAYOUTS if "compressed" in name and "shuffled" not in name]
)
def test_compressed_tensors_give_the_logits_of_transformers(layout, tmp_path):
    from transformers import CompressedTensorsConfig

    config, tensors, _ = layouts.contents(layout)
    folder = tiny.write_checkpoint(
        tmp_path,
        config,
        {name: each for name, each in tensors.items() if "input_scale" not in name},
    )
    assert_same_logits(
        folder, loaded(folder, quantization_config=CompressedTensorsConfig(dequantize=True))
    )


def test_awq_gives_the_logits_of_its_conversion_to_compressed_tensors(tmp_path):
    from compressed_tensors.entrypoints.convert import convert_checkpoint
    from compressed_tensors.entrypoints.convert.converters.autoawq import AutoAWQConverter
    from transformers import CompressedTensorsConfig

    folder, _ = layouts.write(tmp_path / "awq", "awq")
    convert_checkpoint(
        str(folder),
        str(tmp_path / "theirs"),
        converter=AutoAWQConverter.from_pretrained(str(folder)),
    )
    assert_same_logits(
        folder,
        loaded(tmp_path / "theirs", quantization_config=CompressedTensorsConfig(dequantize=True)),
    )


def test_mxfp4_holds_the_weights_that_transformers_unpacks(tmp_path):
    import torch
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    tensors, random = tiny.params(layouts.EXPERTS), np.random.default_rng(0)
    floats = dict(tensors)
    for name in [name for name in tensors if ".experts." in name]:
        *stack, width = tensors.pop(name).shape
        blocks = tensors[f"{name}_blocks"] = random.integers(
            256, size=(*stack, width // 32, 16), dtype=np.uint8
        )
        scales = tensors[f"{name}_scales"] = random.integers(
            118, 126, size=blocks.shape[:-1], dtype=np.uint8
        )
        theirs = convert_moe_packed_tensors(
            torch.from_numpy(blocks), torch.from_numpy(scales), dtype=torch.float32
        )
        floats[name] = theirs.numpy().swapaxes(1, 2)
    tiny.write_checkpoint(
        tmp_path, layouts.EXPERTS | {"quantization_config": {"quant_method": "mxfp4"}}, tensors
    )
    tiny.assert_stands_for(mcsd.load_model(tmp_path, dtype="float32"), floats)


@pytest.mark.parametrize(
    ("mode", "bits", "group"),
    [
        *(("affine", bits, 32) for bits in (2, 3, 4, 5, 6, 8)),
        ("mxfp4", 4, 32),
        ("nvfp4", 4, 16),
        ("mxfp8", 8, 32),
    ],
)
def test_mlx_holds_the_weights_that_mlx_quantised(mode, bits, group, tmp_path):
    import mlx.core as mx

    floats, tensors, settings = (
        tiny.params(layouts.CONFIG),
        {},
        {"mode": mode, "bits": bits, "group_size": group},
    )
    for name, values in list(floats.items()):
        parts = mx.quantize(mx.array(values), **settings) if values.ndim == 2 else [values]
        names = (name.removesuffix("weight") + ending for ending in ("weight", "scales", "biases"))
        tensors |= dict(zip(names, map(np.array, parts), strict=False))
        floats[name] = (
            np.array(mx.dequantize(*parts, **settings, dtype=mx.float32))
            if values.ndim == 2
            else values
        )
    tiny.write_checkpoint(tmp_path, layouts.CONFIG | {"quantization": settings}, tensors)
    tiny.assert_stands_for(mcsd.load_model(tmp_path, dtype="float32"), floats)


def test_mlx_applies_the_global_scale_of_each_nvfp4_expert(tmp_path):
    import mlx.core as mx

    floats, settings = tiny.params(layouts.EXPERTS), {"mode": "nvfp4", "bits": 4, "group_size": 16}
    tensors = dict(floats)
    experts = tensors.pop(name := "model.layers.0.mlp.experts.down_proj")
    largest = np.abs(experts).max((1, 2))
    scaled = [{"global_scale": mx.array(each), **settings} for each in largest]
    parts = [
        mx.quantize(mx.array(expert), **own) for expert, own in zip(experts, scaled, strict=True)
    ]
    floats[name] = np.array(
        [
            mx.dequantize(*own, **given, dtype=mx.float32)
            for own, given in zip(parts, scaled, strict=True)
        ]
    )
    stored = {
        "weight": [codes for codes, _ in parts],
        "scales": [scales for _, scales in parts],
        "global_scale": largest,
    }
    tensors |= {
        f"model.layers.0.mlp.switch_mlp.down_proj.{ending}": np.array(each)
        for ending, each in stored.items()
    }
    gates, ups = np.split(tensors.pop("model.layers.0.mlp.experts.gate_up_proj"), 2, axis=1)
    for role, values in {"gate_proj": gates, "up_proj": ups}.items():
        tensors[f"model.layers.0.mlp.switch_mlp.{role}.weight"] = values.copy()
    tiny.write_checkpoint(tmp_path, layouts.EXPERTS | {"quantization": settings}, tensors)
    tiny.assert_stands_for(mcsd.load_model(tmp_path, dtype="float32"), floats)
