"""Biases, processors with data and top log-probabilities, along every path of a tree."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
from jax.tree_util import Partial

import mcsd_jax as mcsd
from tests import reference, tiny

RANDOM = np.random.default_rng(0)
P, Q = RANDOM.dirichlet(np.full(4, 3), (2, 4))
TARGET, DRAFT = tiny.Bigram.of(P), tiny.Bigram.of(Q)


def only_allowed(allowed, logits, prefix):
    return jnp.where(allowed[prefix.tokens[prefix.length - 1]], logits, -jnp.inf)


@pytest.mark.slow
def test_bias_min_new_tokens_and_a_table_leave_the_output_exact():
    rows, end, allowed = 6000, 3, ~np.eye(4, dtype=bool)
    bias, processor = {1: 0.7, 2: -1.0}, Partial(only_allowed, allowed)
    sampling = mcsd.Sampling(logit_bias=bias, min_new_tokens=2, processor=processor)
    options = {
        "key": jax.random.key(0),
        "max_new_tokens": 4,
        "tree": "2x2x1",
        "verifier": "traversal",
    }
    result = mcsd.generate(
        TARGET, DRAFT, np.zeros((rows, 1), int), sampling=sampling, eos_ids=[end], **options
    )

    def chance(answer):
        total, last = 1.0, 0
        for place, token in enumerate(answer):
            weights = P[last] * np.exp([0, 0.7, -1, 0]) * allowed[last] * [1, 1, 1, place >= 2]
            total, last = (
                total * (token == end if last == end else weights[token] / weights.sum()),
                token,
            )
        return total

    outcomes = np.ravel_multi_index(np.where(result.tokens < 0, end, result.tokens).T, (4,) * 4)
    expected = list(map(chance, itertools.product(range(4), repeat=4)))
    assert reference.fit(np.bincount(outcomes, minlength=256), expected) > 1e-3
    scored = mcsd.logprobs(
        TARGET, result.sequences, sampling=sampling, prompt_lengths=1, eos_ids=[end]
    )
    np.testing.assert_allclose(scored[:, 1:], result.sampling_logprobs, atol=1e-5)


def test_processors_arrays_are_data_and_may_differ_by_row(compilations):
    for shifts in ([1, 2, 3], [3, 1, 1]):
        processors = [
            Partial(only_allowed, np.roll(np.eye(4, dtype=bool), shift, axis=1)) for shift in shifts
        ]
        sampling = mcsd.Sampling(
            temperature=0, processor=processors, logit_bias=[{shifts[0]: 1.0}, None, {}]
        )
        result = mcsd.generate(
            TARGET, DRAFT, [[0]] * 3, max_new_tokens=5, tree="2x1", sampling=sampling
        )
        assert result.tokens.tolist() == [
            [shift * step % 4 for step in range(1, 6)] for shift in shifts
        ]
    assert compilations.count("jit(decode)") == 1


@pytest.mark.slow
def test_each_prompt_keeps_its_own_processor_and_bias_across_batches_and_samples(pipeline):
    def forced(token, logits, prefix):
        return jnp.where(
            (prefix.length == prefix.prompt_length) & (jnp.arange(264) != token), -jnp.inf, logits
        )

    settings = {
        "processor": [Partial(forced, np.int32(token)) for token in (5, 6, 7)],
        "samples": 2,
        "batch_size": 4,
    }
    answers = pipeline.generate(
        ["a"] * 3, logit_bias=[{t: 99} for t in (1, 2, 3)], max_new_tokens=2, tree="2", **settings
    )
    assert [[each.tokens for each in group] for group in answers] == [
        [[5 + row, 1 + row]] * 2 for row in range(3)
    ]


@pytest.mark.slow
def test_top_logprobs_are_the_targets_own_at_each_token():
    target, draft = tiny.pair()
    options = {"key": jax.random.key(0), "max_new_tokens": 9, "tree": "3x2", "eos_ids": ()}
    result = mcsd.generate(
        target, draft, [[1, 2]], top_logprobs=3, sampling=mcsd.Sampling(temperature=0.7), **options
    )
    expected = scipy.special.log_softmax(mcsd.logits(target, result.sequences)[:, 1:-1], axis=-1)
    assert result.stats.accepted[0] > 1
    np.testing.assert_array_equal(result.top_logprobs.ids, np.argsort(-expected)[..., :3])
    np.testing.assert_allclose(
        result.top_logprobs.logprobs, -np.sort(-expected)[..., :3], atol=1e-4
    )


@pytest.mark.slow
def test_strict_promotion_of_ranks_and_dtypes_is_no_obstacle(folders, tmp_path):
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        pipeline = mcsd.Pipeline.from_pretrained(*folders, dtype="bfloat16")
        settings = {
            "temperature": 1,
            "top_p": 0.9,
            "seed": 0,
            "max_new_tokens": 9,
            "min_new_tokens": 2,
            "lookup": True,
        }
        assert (
            "".join(pipeline.stream("Hi", **settings)) == pipeline.generate("Hi", **settings).text
        )
        mcsd.check_model(pipeline.target)
        gradient = jax.grad(
            lambda model: mcsd.logprobs(model, [[1, 2, 3]], sampling=mcsd.Sampling(top_k=9)).sum()
        )
        assert gradient(pipeline.target).weights["output.weight"].any()
        report = mcsd.train_head(
            pipeline, list("abcd"), tmp_path / "head", max_new_tokens=8, progress=False
        ).report
        assert report["training_examples"] > 0
