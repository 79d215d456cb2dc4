"""Models whose floats we round: an int8 target, and drafts of 8 or 4 bits."""

import jax
import numpy as np
import pytest

import mcsd_jax as mcsd
from mcsd_jax.kernels.quantized import Quantized
from mcsd_jax.loading.identity import model_identity, weights_digest
from mcsd_jax.models.shrink import is_int8
from tests import families, tiny
from tests.fixtures.make_fixtures import CONFIGS, TOKENS


@pytest.mark.parametrize("name", ["gpt2", "qwen3.5-moe"])
@pytest.mark.slow
def test_int8_logits_are_those_of_the_rounded_weights(name, tmp_path):
    folder = tiny.write_checkpoint(tmp_path, CONFIGS[name], families.tensors(name))
    model = mcsd.load_model(folder, dtype="float32", int8=True)
    rounded = tiny.as_floats(model)
    np.testing.assert_allclose(mcsd.logits(model, TOKENS), mcsd.logits(rounded, TOKENS), atol=1e-4)
    for path, original in mcsd.load_model(folder, dtype="float32").weights.items():
        half_step = np.abs(original).max(-1, keepdims=True) / 254
        assert (np.abs(rounded.weights[path] - original) <= 1.001 * half_step).all(), path
    held = [
        sum(
            np.prod(w.shape)
            for w in model.weights.values()
            if isinstance(w, Quantized) == quantized
        )
        for quantized in (False, True)
    ]
    assert held[1] > held[0]


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.slow
def test_a_quantised_copy_is_within_half_a_step_and_drafts_exactly(bits):
    target = tiny.model(vocab=40, hidden_size=32, intermediate_size=64, head_dim=8, layers=1)
    draft = mcsd.keep_tokens(mcsd.quantize(target, bits=bits), 35)
    original, held = target.weights["blocks.0.down.weight"], draft.weights["blocks.0.down.weight"]
    step = (
        np.ptp(original.reshape(32, 2, 32), axis=-1).repeat(32, -1) / 15
        if bits == 4
        else abs(original).max() / 127
    )
    assert (
        abs(held.dequantized() - original) <= 0.501 * step
    ).all() and held.codes.nbytes == original.size * bits // 8
    tokens, lengths = tiny.prompts([3, 5], vocab=40)
    result = mcsd.generate(
        target, draft, tokens, lengths=lengths, max_new_tokens=12, tree="2x1", sampling=tiny.GREEDY
    )
    np.testing.assert_array_equal(result.tokens, tiny.greedy_reference(target, tokens, lengths, 12))
    assert result.stats.accepted.sum() > 8
    with pytest.raises(mcsd.InputError, match="bits must be 4 or 8"):
        mcsd.quantize(target, bits=3)


def test_an_int8_target_keeps_the_digest_that_stored_runs_have_of_it(tmp_path):
    config = tiny.config(vocab=40, hidden_size=32, intermediate_size=48, attention_bias=True)
    model = mcsd.load_model(
        tiny.write_checkpoint(tmp_path, config, tiny.params(config)), dtype="bfloat16", int8=True
    )
    assert weights_digest(model) == "063dcefb2754b881"


@pytest.mark.slow
def test_int8_is_the_same_from_a_save_and_on_a_mesh(tmp_path):
    folder = tiny.write_checkpoint(tmp_path / "in", CONFIGS["mixtral"], families.tensors("mixtral"))
    mcsd.save_model(mcsd.load_model(folder, dtype="float32"), tmp_path / "saved")
    model, mesh = (
        mcsd.load_model(folder, dtype="float32", int8=True),
        mcsd.make_mesh(data=2, model=4),
    )
    for source in (folder, tmp_path / "saved"):
        split = mcsd.load_model(source, dtype="float32", int8=True, mesh=mesh)
        jax.tree.map(
            np.testing.assert_array_equal,
            tiny.as_floats(split).weights,
            tiny.as_floats(model).weights,
        )
        assert split.weights["blocks.0.expert_up.weight"].codes.addressable_shards[
            0
        ].data.shape == (3, 6, 16)
        assert model_identity(split) == model_identity(model)
    np.testing.assert_allclose(mcsd.logits(split, TOKENS), mcsd.logits(model, TOKENS), atol=1e-4)
    with pytest.raises(mcsd.InputError, match=r"int8|quanti"):
        mcsd.save_model(model, tmp_path / "again")


@pytest.mark.slow
def test_pipeline_with_an_int8_target_is_exact_for_it_and_keeps_it_through_an_update(folders):
    pipeline = mcsd.Pipeline.from_pretrained(*folders, dtype="float32", int8_target=True)
    before, prompt = pipeline.target.weights, np.array([[5, 6, 7]])
    pipeline.update(target=mcsd.load_model(folders[0], dtype="float32"))
    jax.tree.map(np.testing.assert_array_equal, pipeline.target.weights, before)
    answer = pipeline.generate(prompt[0].tolist(), tree="2x1", max_new_tokens=8, eos_ids=[])
    assert (
        answer.tokens
        == tiny.greedy_reference(tiny.as_floats(pipeline.target), prompt, np.array([3]), 8)[
            0
        ].tolist()
    )
    assert pipeline.describe()["int8_target"]


@pytest.mark.parametrize(
    ("form", "codes"), [("int-quantized", "int8"), ("float-quantized", "float8_e4m3fn")]
)
def test_a_checkpoint_with_a_scale_for_each_row_is_not_reported_as_an_int8_target(
    tmp_path, form, codes
):
    scheme = {"weights": {"num_bits": 8, "symmetric": True}}
    settings = {
        "quant_method": "compressed-tensors",
        "format": form,
        "config_groups": {"all": scheme},
    }
    config = tiny.config(layers=1, quantization_config=settings)
    tensors = tiny.params(config)
    for name in [name for name in tensors if name.endswith("proj.weight")]:
        scales = np.full((len(tensors[name]), 1), 0.01, np.float32)
        tensors |= {name: (tensors[name] / scales).astype(codes), f"{name}_scale": scales}
    assert not is_int8(mcsd.load_model(tiny.write_checkpoint(tmp_path, config, tensors), int8=True))
    assert is_int8(mcsd.quantize(tiny.model(layers=1))) and not is_int8(
        mcsd.quantize(tiny.model(layers=1), bits=4)
    )
