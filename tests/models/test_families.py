import types
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mcsd_jax as mcsd
from mcsd_jax.models.families import gemma4
from tests import families, tiny
from tests.families import OUTPUTS, SHAPES, tensors
from tests.fixtures.make_fixtures import CONFIGS, SAMPLED_IDS, TOKENS

ONE_OF_EACH = ["llama-3", "mistral", "qwen2", "qwen3", "gemma2", "gemma3", "opt-350m", "gpt2"]
VARIANTS = ["mistral-mixed", "gemma4-unified", "deepseek-v3-plain"]


@pytest.mark.parametrize("name", CONFIGS)
def test_logits_equal_those_of_transformers(name, tmp_path):
    model = mcsd.load_model(
        tiny.write_checkpoint(tmp_path, CONFIGS[name], tensors(name)), dtype="float32"
    )
    np.testing.assert_allclose(mcsd.logits(model, TOKENS), OUTPUTS[name], atol=1e-4)


@pytest.mark.parametrize("name", ["llama", "opt-350m", "gpt2", "gemma4-moe", "gpt-oss", "gpt-neox"])
def test_params_come_back_as_they_went_in(name):
    back = mcsd.to_params(mcsd.from_params(CONFIGS[name], tensors(name)))
    assert back.keys() == SHAPES[name].keys()
    assert all(np.array_equal(back[key], array) for key, array in tensors(name).items())


def test_gemma_4_names_the_release_of_transformers_that_it_needs():
    older = types.SimpleNamespace()  # It has no settings for each layer.
    with pytest.raises(mcsd.InputError, match=r"transformers 5\.15"):
        gemma4.describe(older)


@pytest.mark.parametrize("name", [*ONE_OF_EACH, *VARIANTS, *families.EVERY_KIND, *families.FURTHER])
def test_tree_logits_equal_those_of_each_path_alone(name):
    assert families.tree_error(name) < 1e-4


@pytest.mark.parametrize(
    ("target", "draft"), list(zip(ONE_OF_EACH, ONE_OF_EACH[1:] + ONE_OF_EACH[:1], strict=True))
)
@pytest.mark.slow
def test_greedy_output_equals_plain_with_a_draft_of_another_family(target, draft):
    target, draft = (mcsd.from_params(CONFIGS[name], tensors(name)) for name in (target, draft))
    # So broad a tree has some accepted nodes even from an unrelated draft.
    result = mcsd.generate(
        target,
        draft,
        TOKENS[:, :4],
        max_new_tokens=10,
        tree="16x2",
        sampling=tiny.GREEDY,
        eos_ids=(),
    )
    np.testing.assert_array_equal(
        result.tokens, tiny.greedy_reference(target, TOKENS[:, :4], np.array([4]), 10)
    )


@pytest.mark.parametrize(("dtype", "tolerance"), [("bfloat16", 0.15), ("float16", 0.02)])
def test_16_bit_logits_are_close(dtype, tolerance, tmp_path):
    model = mcsd.load_model(
        tiny.write_checkpoint(tmp_path, CONFIGS["llama"], tensors("llama")), dtype=dtype
    )
    logits = mcsd.logits(model, TOKENS)
    assert ({leaf.dtype.name for leaf in jax.tree.leaves(model)}, logits.dtype) == (
        {dtype},
        jnp.float32,
    )
    np.testing.assert_allclose(logits, OUTPUTS["llama"], atol=tolerance)


@pytest.mark.hub
def test_smollm2_logits_equal_those_of_transformers():
    model = mcsd.load_model("HuggingFaceTB/SmolLM2-135M-Instruct", dtype="float32")
    logits = mcsd.logits(model, OUTPUTS["SmolLM2-135M-Instruct tokens"])
    np.testing.assert_allclose(
        logits[..., SAMPLED_IDS], OUTPUTS["SmolLM2-135M-Instruct logits"], atol=1e-3
    )
    assert model.eos_ids == (2,)


@pytest.mark.hub
@pytest.mark.slow
def test_gpt2_with_distilgpt2_as_draft_equals_transformers():
    models = {
        name: mcsd.load_model(f"{owner}/{name}", dtype="float32")
        for owner, name in [("openai-community", "gpt2"), ("distilbert", "distilgpt2")]
    }
    for name, model in models.items():
        logits = mcsd.logits(model, OUTPUTS[f"{name} tokens"])
        np.testing.assert_allclose(logits[..., SAMPLED_IDS], OUTPUTS[f"{name} logits"], atol=2e-3)
    result = mcsd.generate(
        *models.values(),
        OUTPUTS["gpt2 tokens"],
        max_new_tokens=16,
        tree="2x1x1",
        sampling=tiny.GREEDY,
    )
    np.testing.assert_array_equal(result.tokens, OUTPUTS["gpt2 greedy"])
    assert result.stats.rounds[0] < 12


@pytest.mark.hub
@pytest.mark.thorough
@pytest.mark.parametrize(
    ("owner", "name"), [("EleutherAI", "pythia-160m"), ("allenai", "OLMo-2-0425-1B-Instruct")]
)
def test_published_weights_give_the_logits_and_the_text_of_transformers(owner, name):
    model, tokens = mcsd.load_model(f"{owner}/{name}", dtype="float32"), OUTPUTS[f"{name} tokens"]
    np.testing.assert_allclose(
        mcsd.logits(model, tokens)[..., SAMPLED_IDS],
        OUTPUTS[f"{name} logits"],
        atol=2e-3,
        rtol=1e-5,
    )
    result = mcsd.generate(
        model, model, tokens, max_new_tokens=16, tree="2x1x1", sampling=tiny.GREEDY
    )
    np.testing.assert_array_equal(result.tokens[:, : result.lengths[0]], OUTPUTS[f"{name} greedy"])


def test_the_readme_promises_the_same_text_for_no_family_with_recurrent_layers():
    """Their sums run in another order in a tree, so a text may part from plain decoding's."""
    readme = (Path(__file__).parents[2] / "README.md").read_text()
    [promise] = [line for line in readme.splitlines() if "token for token" in line]
    exceptions = promise.lower().partition("except")[2]
    recurrent = {
        name
        for name, config in CONFIGS.items()
        if "linear_attention" in config.get("layer_types", ())
    }
    assert recurrent and all(name.removesuffix("-moe") in exceptions for name in recurrent)
