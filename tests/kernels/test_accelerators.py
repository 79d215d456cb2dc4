"""The program that an accelerator gets: its results when a CPU runs it. `tests/gpu` compiles it for GPUs."""

import dataclasses
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mcsd_jax as mcsd
from mcsd_jax.checks.enumeration import bias, every_proposal, random_table
from mcsd_jax.core.sampling import policy_logits
from mcsd_jax.kernels import native, platforms
from mcsd_jax.verify import VERIFIERS
from tests import drafters, tiny


def test_the_loop_exports_for_a_tpu_with_a_small_cache_for_short_rows():
    model = tiny.model(layers=1, context=8192, placing={"dtype": "bfloat16"})

    def decode(model, tokens, key):
        return mcsd.generate(model, model, tokens, key=key, max_new_tokens=1024, tree="2x1").tokens

    arguments = model, np.zeros((1, 3000), np.int32), jax.random.key(0)
    text = jax.export.export(jax.jit(decode), platforms=["tpu"])(*arguments).mlir_module()
    loops = " ".join(line for line in text.splitlines() if "stablehlo.while" in line)
    assert set(re.findall(r"<1x2x(\d{4})x4xbf16>", loops)) == {"2048", "4096"}


@pytest.fixture(scope="class")
def as_an_accelerator():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(platforms, "CPU", platforms.ACCELERATOR)
        patch.setattr(native, "load", lambda: None)
        jax.clear_caches()
        yield
    jax.clear_caches()


@pytest.mark.usefixtures("as_an_accelerator")
class TestOnACpu:
    @pytest.mark.slow
    def test_rows_that_cross_from_stage_to_stage_get_the_tokens_of_plain_decoding(
        self, monkeypatch
    ):
        monkeypatch.setattr(platforms, "_FIRST_STAGE", 128)
        for name in ("CPU", "ACCELERATOR"):
            monkeypatch.setattr(
                platforms, name, dataclasses.replace(platforms.ACCELERATOR, prefill_tokens=64)
            )
        settings = {
            "model_type": "qwen2",
            "use_sliding_window": True,
            "sliding_window": 20,
            "max_window_layers": 1,
        }
        target, draft = tiny.pair(context=400, **settings)
        assert [layer.mixer.window for layer in target.architecture.layers] == [None, 20]
        for lengths in (
            [118, 3],
            [150, 140],
        ):  # past the first stage in the answer, and in the prompt
            tokens, lengths = tiny.prompts(lengths, width=160)
            result = mcsd.generate(
                target,
                draft,
                tokens,
                lengths=lengths,
                max_new_tokens=24,
                tree="2x1",
                sampling=tiny.GREEDY,
            )
            np.testing.assert_array_equal(
                result.tokens, tiny.greedy_reference(target, tokens, lengths, 24)
            )

    @pytest.mark.slow
    def test_a_block_drafters_unrolled_levels_give_the_tokens_of_plain_decoding(self):
        target, (tokens, lengths) = tiny.model(vocab=6, layers=1), tiny.prompts([3, 9], vocab=6)
        settings = {
            "lengths": lengths,
            "key": jax.random.key(0),
            "max_new_tokens": 24,
            "verifier": "coupled",
        }
        plain = mcsd.generate(target, None, tokens, **settings)
        drafted = mcsd.generate(
            target, drafters.random("dflash", target), tokens, tree="dynamic:size=12", **settings
        )
        np.testing.assert_array_equal(drafted.tokens, plain.tokens)
        assert drafted.stats.accepted.sum() > 5

    def test_filters_keep_the_tokens_that_a_sort_would(self):
        logits = 3 * np.random.default_rng(0).standard_normal((3, 4, 500), np.float32)
        sampling = mcsd.Sampling(top_k=[7, 0, 0], top_p=[1, 0.8, 0]).for_batch(3)
        kept = (
            jax.jit(lambda logits, sampling: policy_logits(logits, sampling, prefixes))(
                logits, sampling
            )
            > -np.inf
        )
        ranked = -np.sort(-np.asarray(jax.nn.softmax(logits[1]), np.float64))
        counts = [[7] * 4, 1 + (ranked.cumsum(-1) < 0.8).sum(-1), [1] * 4]
        np.testing.assert_array_equal(
            kept, (-logits).argsort().argsort() < np.array(counts)[..., None]
        )

    def test_traversal_is_exact_with_its_spare_steps(self):
        tree, rule, random = (
            mcsd.Tree([-1, 0, 0, 1, 2, 2]),
            VERIFIERS["traversal"],
            np.random.default_rng(0),
        )
        proposals, chances = every_proposal(tree, random_table(random, "zeros"), rule.drawing)
        proposals = dataclasses.replace(proposals, bounds=((1, 3), (3, 3), (3, 3)))
        assert abs(bias(rule.judge, proposals, chances, random_table(random, "dense")).error) < 2e-6


def prefixes():
    return mcsd.Prefix(jnp.zeros((3, 4, 1), jnp.int32), *[jnp.ones((3, 4), jnp.int32)] * 2)
