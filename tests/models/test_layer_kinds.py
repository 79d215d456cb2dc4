"""Recurrent, sliding and shared layers, and experts, through the whole loop."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mcsd_jax as mcsd
from mcsd_jax.kernels import native
from mcsd_jax.models.cache.groups import groups
from mcsd_jax.models.prefill import prefill
from mcsd_jax.models.protocol import causal
from tests import families, tiny
from tests.decode.test_distribution import LEAST_P_VALUE, VOCAB, p_values
from tests.fixtures.make_fixtures import TOKENS, WRAPPED


@families.each(pytest.mark.slow)
def test_deep_trees_with_an_imperfect_draft_give_the_targets_text(name):
    target, draft = (families.model(name, noise, context=400) for noise in (0, 0.1))
    result = families.assert_rounds_follow_the_text(target, draft, target, tree="3x2x1x1x1")
    assert (result.origins == mcsd.Origin.LATER_CANDIDATE).any()


@families.each(pytest.mark.thorough)
def test_model_as_its_own_draft_is_never_rejected(name):
    """A draft whose state went wrong would only lose speed, which no other test sees."""
    model, (tokens, lengths) = families.model(name, context=400), tiny.prompts([1, 120])
    options = {"max_new_tokens": 40, "tree": "2x2x1x1", "sampling": tiny.GREEDY}
    np.testing.assert_array_equal(
        mcsd.generate(model, model, tokens, lengths=lengths, **options).stats.rounds, 8
    )


@families.each(pytest.mark.thorough)
def test_loop_samples_the_target(name):
    target, draft = (families.model(name, noise, vocab=VOCAB) for noise in (0, 0.5))
    assert min(p_values(target, draft, tree="2x2", verifier="traversal")) > LEAST_P_VALUE


@families.each(pytest.mark.thorough)
def test_gradient_of_logprobs_equals_a_finite_difference(name):
    # The text is longer than one chunk of a recurrent layer.
    config, tokens = (
        families.config(name, context=100),
        tiny.prompts([70])[0],
    )
    params = tiny.params(config)
    direction = {key: tiny.tensor("direction", array.shape) / 100 for key, array in params.items()}

    @jax.jit
    @functools.partial(jax.grad, has_aux=True)
    def loss(step):
        moved = jax.tree.map(lambda array, change: array + step * change, params, direction)
        scores = mcsd.logprobs(mcsd.from_params(config, moved), tokens)
        return scores.sum(), scores

    difference = (
        loss(0.02)[1] - loss(-0.02)[1]
    ).sum()  # token by token, since the sums differ by only a few roundings
    np.testing.assert_allclose(loss(0.0)[0], difference / 0.04, rtol=0.02)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gpt-oss", "deepseek-v3"])
def test_sinks_and_latent_attention_give_the_same_bits_in_any_tree_batch_or_chunk(name):
    if not native.load():
        pytest.skip("needs the native kernels")
    # This is wider than one of the kernel's chunks of channels.
    config = families.config(name) | {"kv_lora_rank": 80}
    texts = tiny.prompts([36, 36])[0]
    texts[1, :30] = texts[0, :30]
    # The texts' two endings are one tree that crosses position 32.
    chains = np.kron(np.eye(2), np.tri(6))[None] > 0

    @jax.jit
    def both_ways(model):
        whole = mcsd.feed(model, texts, *causal(2, 36), model.init_cache(2, 128)).hidden[:, 30:]
        cache, _ = prefill(model, texts[:1, :30], jnp.array([30]), 128)
        tree = mcsd.feed(
            model, texts[:, 30:].reshape(1, 12), 29 + chains.sum(-1), chains, cache
        ).hidden
        return model.logits(whole), model.logits(tree).reshape(2, 6, -1)

    np.testing.assert_array_equal(
        *both_ways(mcsd.from_params(config, tiny.params(config), dtype="bfloat16"))
    )
    model = mcsd.from_params(config, tiny.params(config))
    np.testing.assert_allclose(both_ways(model)[1], mcsd.logits(model, texts)[:, 30:], atol=1e-4)


def test_token_that_is_not_finite_spoils_only_the_nodes_that_see_it():
    config = families.config("qwen3.5") | {
        "layer_types": ["linear_attention"],
        "num_hidden_layers": 1,
    }
    params = tiny.params(config)
    params["model.embed_tokens.weight"][5] = np.nan
    model, mask = (
        mcsd.from_params(config, params),
        np.array([[[1, 0, 0, 0], [1, 1, 0, 0], [1, 0, 1, 0], [1, 1, 0, 1]]]),
    )
    hidden = jax.jit(mcsd.feed)(
        model, np.array([[1, 5, 2, 3]]), mask.sum(-1) - 1, mask > 0, None
    ).hidden
    assert np.isfinite(hidden).all(-1).tolist() == [[True, False, True, False]]


def test_memory_follows_the_window_and_is_constant_for_recurrent_layers():
    def held(name, tokens):
        prompt, model = jnp.zeros((1, tokens), jnp.int32), families.model(name, context=8192)
        cache, _ = jax.eval_shape(lambda: prefill(model, prompt, jnp.array([tokens]), tokens))
        return {
            type(each).__name__: sum(array.size for array in jax.tree.leaves(each))
            for each in groups(cache)
        }

    for name, bounded in (("gemma4", "Window"), ("qwen3.5", "Recurrent")):
        short, long = held(name, 100), held(name, 8000)
        assert long[bounded] == short[bounded] and long["Cache"] > 50 * short["Cache"]


def test_image_in_a_prompt_is_refused(tmp_path):
    config = WRAPPED["gemma4-wrapped"] | {"image_token_id": 7}
    model = mcsd.load_model(
        tiny.write_checkpoint(tmp_path, config, families.tensors("gemma4-wrapped"))
    )
    pipeline = mcsd.Pipeline(model, tokenizer=tiny.tokenizer())
    with pytest.raises(mcsd.InputError, match="token id 7, which stands for an image"):
        pipeline.generate([1, 7, 2])
    with pytest.raises(mcsd.InputError, match="such as an image"):
        pipeline.generate([{"role": "user", "content": [{"type": "image", "url": "cat.png"}]}])


def test_missing_expert_is_named(tmp_path):
    tensors = families.tensors("mixtral")
    del tensors["model.layers.1.block_sparse_moe.experts.1.w3.weight"]
    with pytest.raises(mcsd.InputError, match=r"layers\.1\.mlp\.experts\.1\.up_proj is missing"):
        mcsd.load_model(tiny.write_checkpoint(tmp_path, families.config("mixtral"), tensors))


@pytest.mark.torch
@pytest.mark.parametrize(
    "name", ["mixtral", "qwen3.5-moe-wrapped", "gemma4-wrapped", "deepseek-v3", "gpt-neox"]
)
def test_transformers_opens_an_export(name, tmp_path):
    import torch
    import transformers

    folder = tiny.write_checkpoint(tmp_path / "in", families.CONFIGS[name], families.tensors(name))
    mcsd.save_model(
        mcsd.load_model(folder, dtype="float32"), tmp_path / "out", format="safetensors"
    )
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")(
        torch.tensor(TOKENS)
    ).logits
    np.testing.assert_allclose(theirs.detach(), families.OUTPUTS[name], atol=1e-4)
