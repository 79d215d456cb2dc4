"""A GGUF file gives the model, and the multi-token head, that the original checkpoint gives."""

import dataclasses
import re

import jax
import numpy as np
import pytest

import mcsd_jax as mcsd
from mcsd_jax.kernels.quantized import Quantized
from mcsd_jax.loading.load import Checkpoint
from mcsd_jax.models.checkpoint_tensors import named_tensors
from mcsd_jax.models.families import describe
from tests import gguf_conversion, ggufs, tiny
from tests.fixtures.make_fixtures import CONFIGS, TOKENS

# Every matrix has 32 inputs, which is one quantised block.
WIDE = dict.fromkeys(("hidden_size", "intermediate_size"), 32)
EXPERTS = WIDE | {"moe_intermediate_size": 32}
LATENT = EXPERTS | {"kv_lora_rank": 32, "qk_nope_head_dim": 32, "v_head_dim": 8}
YARN = CONFIGS["qwen2"]["rope_parameters"]
# These changes also take out the settings that GGUF cannot record.
CHANGES = {
    "ministral3": WIDE,
    "mistral": WIDE | {"sliding_window": None, "hidden_act": "silu"},
    "gpt-oss": WIDE | {"swiglu_limit": 7.0, "swiglu_alpha": 1.702},
    "deepseek-v3": LATENT
    | {"q_lora_rank": 32, "rope_parameters": YARN | {"mscale": 2.0, "mscale_all_dim": 2.0}},
    "deepseek-v3-plain": LATENT | {"rope_interleave": True, "attention_bias": False},
    "glm4-moe": EXPERTS,
    "phi3": WIDE,
    "phi3-longrope": WIDE,
    "olmo2": WIDE,
    "olmo3": WIDE | {"rope_scaling": None, "rope_parameters": {"full_attention": YARN}},
    "gpt-neox": WIDE,
    "gpt-neox-serial": WIDE,
    "qwen3.5": WIDE | {"linear_num_value_heads": 4},
    "qwen3-next": EXPERTS | {"mlp_only_layers": [], "norm_topk_prob": True},
}
HEADS = ["qwen3.5", "qwen3-next", "glm4-moe", "deepseek-v3"]
TOLERANCES = {"F32": 1e-6, "Q8_0": 0.01}


def config_of(name):
    return CONFIGS[name] | CHANGES[name]


def with_head(config):
    """Returns a model's tensors and those of a head, which has the shapes of the model's second layer."""
    prefix = f"model.layers.{config['num_hidden_layers']}."
    tensors = tiny.params(config)
    shapes = {
        name.removeprefix("model.layers.1."): each.shape
        for name, each in tensors.items()
        if ".1." in name
    }
    shapes |= {f"{name}.weight": (32,) for name in ("enorm", "hnorm", "shared_head.norm")}
    shapes["eh_proj.weight"] = (32, 64)
    return tensors | {
        prefix + name: tiny.tensor(prefix + name, shape) for name, shape in shapes.items()
    }


def write(path, name, tensors=None, kind="F32", keys=None):
    config = config_of(name)
    metadata, stored = gguf_conversion.converted(config, tensors or tiny.params(config))
    return ggufs.write(path, metadata | (keys or {}), stored, kind)


def spelt(architecture):
    """Mistral Small's file gives the family of Ministral 3, which then computes the same."""
    text = repr(dataclasses.replace(architecture, family=""))
    return re.sub(r"\d+\.\d+(e-\d+)?", lambda number: f"{float(number[0]):.4g}", text)


@pytest.mark.parametrize("kind", TOLERANCES)
@pytest.mark.parametrize("name", [name for name in CHANGES if name != "qwen3-next"])
def test_a_file_is_the_model_that_was_converted(name, kind, tmp_path):
    model = mcsd.load_model(write(tmp_path / "model.gguf", name, kind=kind), dtype="float32")
    tiny.assert_stands_for(model, tiny.params(config_of(name)), atol=TOLERANCES[kind])
    assert spelt(model.architecture) == spelt(describe(config_of(name)))
    downs = [held for path, held in model.weights.items() if path.endswith("down.weight")]
    assert {isinstance(held, Quantized) for held in downs} == {kind == "Q8_0"}


@pytest.mark.slow
def test_qwen3_next_gives_its_logits_although_its_file_has_the_layout_of_qwen3_5(tmp_path):
    config = config_of("qwen3-next")
    model = mcsd.load_model(write(tmp_path / "model.gguf", "qwen3-next"), dtype="float32")
    expected = mcsd.logits(mcsd.from_params(config, tiny.params(config)), TOKENS)
    np.testing.assert_allclose(mcsd.logits(model, TOKENS), expected, atol=2e-4)


def test_qwen3_nexts_first_files_keep_the_delta_nets_projections_fused(tmp_path):
    tensors = tiny.params(config_of("qwen3-next"))
    metadata, stored = gguf_conversion.converted(config_of("qwen3-next"), tensors)
    for layer in (0, 2):
        stored[f"blk.{layer}.ssm_in.weight"] = tensors[
            f"model.layers.{layer}.linear_attn.in_proj_qkvz.weight"
        ]
        del stored[f"blk.{layer}.attn_qkv.weight"], stored[f"blk.{layer}.attn_gate.weight"]
    paths = (
        ggufs.write(tmp_path / "old.gguf", metadata, stored),
        write(tmp_path / "new.gguf", "qwen3-next"),
    )
    jax.tree.map(np.testing.assert_array_equal, *(mcsd.load_model(path).weights for path in paths))


@pytest.mark.parametrize(
    ("name", "keys", "cause"),
    [
        *((name, {".attention.novel": 1}, "attention.novel to 1") for name in CHANGES),
        ("deepseek-v3", {".expert_gating_func": None}, "routes as DeepSeek-V2"),
        ("deepseek-v3", {".attention.temperature_scale": 0.1}, "temperature_scale to 0.1"),
        ("glm4-moe", {".expert_gating_func": 1}, "expert_gating_func to 1"),
        ("gpt-neox", {".rope.dimension_count": 10}, "dimension_count to 10"),
    ],
    ids=str,
)
def test_a_key_that_is_not_applied_is_refused_by_name(name, keys, cause, tmp_path):
    with pytest.raises(mcsd.InputError, match=cause):
        Checkpoint.open(write(tmp_path / "model.gguf", name, keys=keys))


def assert_same_head(drafter, expected, tolerance):
    heads = drafter.expander, expected.expander
    floats = (
        {
            path: held.dequantized() if isinstance(held, Quantized) else held
            for path, held in head.weights.items()
        }
        for head in jax.device_get(heads)
    )
    ours, theirs = (
        named_tensors(head.layout(), own, np.concatenate)
        for head, own in zip(heads, floats, strict=True)
    )
    jax.tree.map(lambda *pair: np.testing.assert_allclose(*pair, atol=tolerance), ours, theirs)


@pytest.mark.parametrize("kind", TOLERANCES)
@pytest.mark.parametrize("name", HEADS)
def test_a_head_loads_from_its_models_file_and_from_a_file_of_its_own(name, kind, tmp_path):
    config = config_of(name)
    tensors = with_head(config)
    target = mcsd.load_model(
        write(tmp_path / f"model-{kind}.gguf", name, tensors, kind), dtype="float32"
    )
    expected = mcsd.load_drafter(
        tiny.write_checkpoint(tmp_path / "original", config, tensors), target
    )
    assert_same_head(mcsd.load_drafter("mtp", target), expected, TOLERANCES[kind])

    of_model = tuple(f"model.layers.{layer}." for layer in range(config["num_hidden_layers"]))
    alone = {key: values for key, values in tensors.items() if not key.startswith(of_model)}
    write(tmp_path / f"mtp-model-{kind}.gguf", name, alone, kind)
    assert_same_head(
        mcsd.load_drafter(f"{tmp_path}:mtp-{kind}", target), expected, TOLERANCES[kind]
    )
    with pytest.raises(mcsd.InputError, match="holds only a multi-token head"):
        mcsd.load_model(f"{tmp_path}:mtp-{kind}")


def test_a_file_without_a_head_says_where_to_find_one(tmp_path):
    target = mcsd.load_model(write(tmp_path / "model.gguf", "deepseek-v3"))
    with pytest.raises(mcsd.InputError, match=r"has no multi-token head.*original model's name"):
        mcsd.load_drafter("mtp", target)


def test_a_pipeline_finds_the_head_and_a_save_of_it_loads_the_same(tmp_path):
    path = write(tmp_path / "model.gguf", "glm4-moe", with_head(config_of("glm4-moe")))
    pipeline = mcsd.Pipeline.from_pretrained(path, "mtp", tokenizer=tiny.tokenizer())
    mcsd.save_drafter(pipeline.draft, tmp_path / "saved")
    jax.tree.map(
        np.testing.assert_array_equal,
        mcsd.load_drafter(tmp_path / "saved", pipeline.target),
        pipeline.draft,
    )


@pytest.mark.slow
def test_a_quantised_head_drafts_the_targets_own_text(tmp_path):
    path = write(tmp_path / "model.gguf", "qwen3.5", with_head(config_of("qwen3.5")), "Q8_0")
    target = mcsd.load_model(path, dtype="float32")
    options = {"max_new_tokens": 8, "tree": "16x1", "sampling": tiny.GREEDY, "eos_ids": ()}
    result = mcsd.generate(target, mcsd.load_drafter("mtp", target), TOKENS[:, :4], **options)
    np.testing.assert_array_equal(
        result.tokens, tiny.greedy_reference(target, TOKENS[:, :4], np.array([4]), 8)
    )
    assert result.stats.accepted.sum() > 0
