"""A key or a tensor of a GGUF file is applied as llama.cpp applies it, or is refused by name."""

import math
import re

import jax
import numpy as np
import pytest

import mcsd_jax as mcsd
from mcsd_jax.loading.load import Checkpoint
from tests import ggufs
from tests.fixtures.make_gguf_fixtures import CONVERTED

TYPE = ".rope.scaling.type"
FACTOR = ".rope.scaling.factor"
GAIN = ".rope.scaling.attn_factor"
YARN = {TYPE: "yarn", FACTOR: 4.0, ".rope.scaling.original_context_length": 16}
YARN_GAIN = 1 + 0.1 * math.log(4)
YARN_DIVISORS = [1, 4, 4, 4]  # In 16 positions, only the first pair of channels makes a whole turn.


@pytest.fixture
def write(tmp_path):
    """Writes a converted model again, with other keys, and with the tensors that `change` makes of its own."""

    def written(name, keys=None, change=dict):
        metadata, tensors = ggufs.converted(name, tmp_path)
        path = tmp_path / f"variant-{len(list(tmp_path.iterdir()))}.gguf"
        return ggufs.write(path, metadata | (keys or {}), change(tensors))

    return written


def mixers(path):
    return [layer.mixer for layer in Checkpoint.open(path).architecture.layers]


def assert_same_model(path, expected_path):
    model = mcsd.load_model(path, dtype="float32")
    expected = mcsd.load_model(expected_path, dtype="float32")
    assert model.architecture == expected.architecture
    jax.tree.map(np.testing.assert_array_equal, model.weights, expected.weights)


@pytest.mark.parametrize(
    ("keys", "divisors", "gain"),
    [
        ({".rope.scale_linear": 4.0}, 4, 1),
        ({FACTOR: 2.0, ".rope.scale_linear": 4.0}, 2, 1),
        ({TYPE: "none", FACTOR: 4.0}, 1, 1),
        ({TYPE: "linear", FACTOR: 0.0}, 1, 1),
        (YARN | {FACTOR: None}, 1, 1),
        (YARN | {".rope.scaling.yarn_attn_factor": 0.7}, YARN_DIVISORS, YARN_GAIN),
        (YARN | {GAIN: 0.7}, YARN_DIVISORS, 0.7 * YARN_GAIN),
        ({GAIN: 1.3}, 1, 1.3),
    ],
    ids=str,
)
@pytest.mark.parametrize("name", ["llama", "llama-3"])  # The second also has a tensor of divisors.
def test_rotary_scaling_is_that_of_llama_cpp(write, name, keys, divisors, gain):
    unscaled = mixers(write(name))[1].rotary
    rotary = mixers(write(name, keys))[1].rotary
    np.testing.assert_allclose(
        rotary.frequencies, np.divide(unscaled.frequencies, divisors), rtol=1e-6
    )
    assert rotary.gain == pytest.approx(gain)


def test_gemma4_scales_the_frequencies_that_rotate(write):
    rotary = mixers(write("gemma4", {FACTOR: 4.0}))[1].rotary
    np.testing.assert_allclose(
        rotary.frequencies, np.divide(mixers(write("gemma4"))[1].rotary.frequencies, 4)
    )


def test_sliding_layers_take_the_gain_and_no_scaling(write):
    rotary = mixers(write("gemma3", YARN | {GAIN: 1.3}))[0].rotary
    assert rotary.frequencies == mixers(write("gemma3"))[0].rotary.frequencies
    assert rotary.gain == 1.3


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        *((name, ".attention.novel", 0) for name in CONVERTED),
        ("llama", ".attention.scale", 0.5),
        ("llama", ".attention.head_count_kv", [2, 1]),
        ("llama", ".attention.sliding_window_pattern", 2),
        ("llama", TYPE, "longrope"),
        ("llama", "prism.hadamard.version", 1),
        ("mixtral", ".expert_weights_norm", False),
        ("qwen2", ".rope.dimension_count", 4),
        ("qwen2", ".rope.scaling.yarn_log_multiplier", 0.1),
        ("qwen3", ".attention.sliding_window", 4),
        ("qwen3-moe", ".expert_gating_func", 2),
        ("qwen3.5", ".ssm.v_head_reordered", False),
        ("gemma2", ".rope.freq_base_swa", 20.0),
        ("gemma4", ".rope.dimension_count_swa", 4),
        ("gemma4", GAIN, 1.5),
        ("gpt2", ".attention.max_alibi_bias", 8.0),
    ],
)
def test_a_key_that_is_not_applied_is_refused_by_name(write, name, key, value):
    with pytest.raises(
        mcsd.InputError, match=re.escape(f"{key} to {value!r}, which is not supported")
    ):
        Checkpoint.open(write(name, {key: value}))


@pytest.mark.parametrize("name", ["llama", "qwen2", "qwen3-moe"])
def test_keys_that_change_nothing_are_accepted(write, name):
    keys = {
        ".attention.causal": True,
        ".attention.head_count": [4, 4],
        ".attention.head_dim": 8,
        ".attention.layer_norm_epsilon": 1e-5,
        ".expert_gating_func": 1,
        ".pooling_type": 3,
        ".rope.scaling.finetuned": True,
        ".tensor_data_layout": "Meta AI original pth",
        "quantize.imatrix.chunks_count": 125,
        "uploader.note": "anything",
    }
    assert mixers(write(name, keys)) == mixers(write(name))


def test_gemma2_without_its_window_and_caps_gets_the_published_ones(write):
    keys = dict.fromkeys(
        [".attention.sliding_window", ".attn_logit_softcapping", ".final_logit_softcapping"]
    )
    architecture = Checkpoint.open(write("gemma2", keys)).architecture
    assert [(layer.mixer.window, layer.mixer.softcap) for layer in architecture.layers] == [
        (4096, 50),
        (None, 50),
    ]
    assert architecture.logit_softcap == 30


def fused(tensors):
    for name in [name for name in tensors if ".attn_q." in name]:
        parts = [name.replace("attn_q", module) for module in ("attn_q", "attn_k", "attn_v")]
        if all(part in tensors for part in parts):
            tensors[name.replace("attn_q", "attn_qkv")] = np.concatenate(
                [tensors.pop(part) for part in parts]
            )
    assert any("attn_qkv" in name for name in tensors)
    return tensors


@pytest.mark.parametrize("name", ["llama", "qwen2", "qwen3-moe", "qwen3.5", "gemma3", "gemma4"])
def test_fused_queries_keys_and_values_are_the_same_model(write, name):
    assert_same_model(write(name, change=fused), write(name))


@pytest.mark.parametrize(
    ("name", "ending", "value"),
    [
        ("llama", "attn_output.bias", 0),
        ("llama", "ffn_up.bias", 0),
        ("qwen2", ".bias", 0),
        ("gemma4", "layer_output_scale.weight", 1),
    ],
)
def test_an_optional_tensor_may_be_left_out(write, name, ending, value):
    def without(tensors):
        return {key: values for key, values in tensors.items() if not key.endswith(ending)}

    def neutral(tensors):
        return {key: np.full_like(values, value) for key, values in tensors.items()} | without(
            tensors
        )

    assert_same_model(write(name, change=without), write(name, change=neutral))


@pytest.mark.parametrize(
    ("name", "extra", "like"),
    [
        ("llama", "blk.0.ffn_up_shexp.weight", "blk.0.ffn_up.weight"),
        ("llama", "blk.0.attn_qkv.bias", "blk.0.attn_q.bias"),
        ("llama", "blk.0.attn_q.scale", "blk.0.attn_q.bias"),
        ("qwen3.5", "blk.0.ssm_norm.bias", "blk.0.ssm_norm.weight"),
        ("qwen3.5", "blk.3.novel.weight", "blk.0.attn_norm.weight"),
        ("gpt2", "rope_freqs.weight", "output_norm.weight"),
    ],
)
def test_a_tensor_that_is_not_applied_is_refused_by_name(write, name, extra, like):
    with pytest.raises(mcsd.InputError, match=re.escape(extra)):
        mcsd.load_model(write(name, change=lambda tensors: tensors | {extra: tensors[like]}))


def with_towers(tensors):
    names = [
        "v.blk.0.attn_q.weight",
        "mm.input_projection.weight",
        "a.conv1d.0.weight",
        "mtp.fc.weight",
    ]
    return (
        tensors
        | dict.fromkeys(names, np.ones((2, 2), np.float32))
        | {"v.positions": np.ones(3, np.int32)}
    )


def test_ollamas_gemma3_gets_the_settings_that_its_converter_leaves_out(write):
    shared = {".context_length": 131072, ".attention.sliding_window_pattern": [True, False]}
    omitted = [
        TYPE,
        FACTOR,
        ".rope.freq_base",
        ".rope.freq_base_swa",
        ".attention.layer_norm_rms_epsilon",
    ]
    ollamas = dict.fromkeys(omitted) | {".rope.local.freq_base": 20.0, ".mm.tokens_per_image": 256}
    standard = {".rope.freq_base": 1e6, ".attention.layer_norm_rms_epsilon": 1e-6}
    assert_same_model(
        write("gemma3", shared | ollamas, with_towers), write("gemma3", shared | standard)
    )


def test_ollamas_gemma4_has_separate_gates_and_its_own_name_for_the_experts_scale(write):
    def as_ollama_writes(tensors):
        for layer in ("blk.0", "blk.1"):
            gate, up = np.split(tensors.pop(f"{layer}.ffn_gate_up_exps.weight"), 2, axis=1)
            tensors[f"{layer}.ffn_gate_exps.weight"] = gate.copy()
            tensors[f"{layer}.ffn_up_exps.weight"] = up.copy()
            tensors[f"{layer}.ffn_gate_inp.per_expert_scale"] = tensors.pop(
                f"{layer}.ffn_down_exps.scale"
            )
        return with_towers(tensors)

    keys = {".vision.block_count": 1, ".audio.block_count": 1}
    assert_same_model(write("gemma4-moe", keys, as_ollama_writes), write("gemma4-moe"))


def test_ollamas_qwen3_5_lists_its_heads_by_layer(write):
    def as_ollama_writes(tensors):
        return with_towers(
            {name.replace("ssm_dt.bias", "ssm_dt"): values for name, values in tensors.items()}
        )

    keys = {
        ".attention.head_count_kv": [0, 2, 0],
        ".image_token_id": 5,
        ".mrope_sections": [1, 1, 1],
        ".norm_top_k_prob": True,
        ".rope.mrope_interleaved": True,
        ".ssm.v_head_reordered": True,
    }
    assert_same_model(write("qwen3.5-moe", keys, as_ollama_writes), write("qwen3.5-moe"))


def test_ollamas_qwen3_moe_says_in_its_own_key_whether_to_normalise_the_routing(write):
    ollamas = write("qwen3-moe", {".norm_top_k_prob": False, ".expert_feed_forward_length": None})
    assert_same_model(ollamas, write("qwen3-moe", {".expert_weights_norm": False}))
    assert not Checkpoint.open(ollamas).source.config["norm_topk_prob"]
