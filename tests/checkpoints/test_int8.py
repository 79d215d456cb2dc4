"""Targets whose weights are held as int8."""

import jax
import numpy as np
import pytest

import mcsd_jax as mcsd
from tests import families, tiny
from tests.fixtures.make_fixtures import CONFIGS, TOKENS


def restored(model):
    """The float model that an int8 one stands for."""
    weights = model.weights
    for path in [path for path in weights if path.endswith(".gain")]:
        weights[path.replace(".gain", ".weight")] *= weights.pop(path)[..., None]
    return type(model)(model.architecture, weights, model.source, model.placement)


@pytest.mark.parametrize("name", ["gpt2", "qwen3.5-moe"])
def test_int8_logits_are_those_of_the_rounded_weights(name, tmp_path):
    folder = tiny.write_checkpoint(tmp_path, CONFIGS[name], families.tensors(name))
    model = mcsd.load_model(folder, dtype="float32", int8=True)
    rounded = restored(model)
    np.testing.assert_allclose(mcsd.logits(model, TOKENS), mcsd.logits(rounded, TOKENS), atol=1e-4)
    for path, original in mcsd.load_model(folder, dtype="float32").weights.items():
        half_step = np.abs(original).max(-1, keepdims=True) / 254
        assert (np.abs(rounded.weights[path] - original) <= 1.001 * half_step).all(), path
    held = [sum(a.size for a in model.weights.values() if (a.dtype == np.int8) == is_int8) for is_int8 in (False, True)]
    assert held[1] > held[0]


@pytest.mark.slow
def test_int8_is_the_same_from_a_save_and_on_a_mesh(tmp_path):
    folder = tiny.write_checkpoint(tmp_path / "in", CONFIGS["mixtral"], families.tensors("mixtral"))
    mcsd.save_model(mcsd.load_model(folder, dtype="float32"), tmp_path / "saved")
    model, mesh = mcsd.load_model(folder, dtype="float32", int8=True), mcsd.make_mesh(data=2, model=4)
    for source in (folder, tmp_path / "saved"):
        split = mcsd.load_model(source, dtype="float32", int8=True, mesh=mesh)
        jax.tree.map(np.testing.assert_array_equal, split.weights, model.weights)
        assert split.weights["blocks.0.expert_up.weight"].addressable_shards[0].data.shape == (3, 6, 16)
    np.testing.assert_allclose(mcsd.logits(split, TOKENS), mcsd.logits(model, TOKENS), atol=1e-4)
    with pytest.raises(mcsd.InputError, match=r"int8|quanti"):
        mcsd.save_model(model, tmp_path / "again")


def test_pipeline_with_an_int8_target_is_exact_for_it_and_keeps_it_through_an_update(folders):
    pipeline = mcsd.Pipeline.from_pretrained(*folders, dtype="float32", int8_target=True)
    before, prompt = pipeline.target.weights, np.array([[5, 6, 7]])
    pipeline.update(target=mcsd.load_model(folders[0], dtype="float32"))
    jax.tree.map(np.testing.assert_array_equal, pipeline.target.weights, before)
    answer = pipeline.generate(prompt[0].tolist(), tree="2x1", max_new_tokens=8, eos_ids=[])
    assert answer.tokens == tiny.greedy_reference(restored(pipeline.target), prompt, np.array([3]), 8)[0].tolist()
    assert pipeline.describe()["int8_target"]
