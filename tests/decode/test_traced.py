"""What an eager call refuses never gives a plausible result inside `jit`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mcsd_jax as mcsd
from tests import tiny

COUNTER = tiny.Bigram.of(np.roll(np.eye(8), 1, axis=1))
UNIFORM = tiny.Bigram.of(np.full(8, 1 / 8))
GOOD = {
    "attention_mask": np.array([[0, 1, 1]]),
    "eos_ids": np.array([7]),
    "stop_sequences": np.array([[-1, 6, 6]]),
    "bias": np.float32(1),
    "min_new_tokens": np.int32(1),
}


def continued(bias, min_new_tokens, **options):
    sampling = mcsd.Sampling(temperature=0, logit_bias={5: bias}, min_new_tokens=min_new_tokens)
    return mcsd.generate(COUNTER, None, [[0, 1, 2]], max_new_tokens=2, sampling=sampling, **options)


traced_continued = jax.jit(continued)


@pytest.mark.parametrize(
    "change",
    [
        {"attention_mask": np.array([[-10000, 0, 0]])},
        {"attention_mask": np.array([[1, 2, 2]])},
        {"eos_ids": np.array([8])},
        {"stop_sequences": np.array([[6, -1, 6]])},
        {"stop_sequences": np.array([[-1, -1, -1]])},
        {"stop_sequences": np.array([[-1, 6, 8]])},
        {"bias": np.float32(np.inf)},
        {"min_new_tokens": np.int32(-1)},
    ],
    ids=str,
)
def test_setting_that_is_refused_outside_jit_ends_its_row_as_invalid_inside(change):
    assert traced_continued(**GOOD).tokens.tolist() == [[3, 4]]
    with pytest.raises(mcsd.InputError):
        continued(**GOOD | change)
    result = traced_continued(**GOOD | change)
    assert result.finish_reason.tolist() == [mcsd.FinishReason.INVALID]
    assert result.tokens.tolist() == [[-1, -1]]


def test_left_padding_without_a_mask_is_invalid_inside_jit():
    model = tiny.model(layers=1, pad_token_id=0, eos_token_id=None)

    @jax.jit
    def reasons(tokens):
        return mcsd.generate(
            model, None, tokens, max_new_tokens=1, sampling=tiny.GREEDY
        ).finish_reason

    assert reasons(np.array([[0, 4, 5], [3, 4, 5]])).tolist() == [
        mcsd.FinishReason.INVALID,
        mcsd.FinishReason.LENGTH,
    ]


def test_logprobs_of_a_row_that_would_be_refused_are_nan():
    tokens = np.array([[1, 2, 3, -1], [-1, 1, 2, 3], [1, -1, 2, 3], [1, 8, 2, 3]])
    scores = np.asarray(jax.jit(mcsd.logprobs)(UNIFORM, tokens))
    np.testing.assert_allclose(scores[0], [0, -np.log(8), -np.log(8), 0], rtol=1e-6)
    assert np.isnan(scores[1:, 1:]).all()


def test_logprobs_under_traced_lengths_or_settings_out_of_range_are_nan():
    @jax.jit
    def score(lengths, temperature):
        sampling = mcsd.Sampling(temperature=temperature)
        return mcsd.logprobs(UNIFORM, np.ones((4, 3), int), lengths=lengths, sampling=sampling)

    scores = score(np.array([3, 0, 4, 3]), np.array([1.0, 1.0, 1.0, -1.0]))
    assert np.isnan(scores[:, 1]).tolist() == [False, True, True, True]


def test_gradient_of_a_row_that_would_be_refused_is_nan():
    gradient = jax.jit(jax.grad(lambda model, tokens: mcsd.logprobs(model, tokens).sum()))
    assert np.isnan(gradient(UNIFORM, np.array([[-1, 1, 2]])).table).any()
    assert np.isfinite(gradient(UNIFORM, np.array([[1, 2, -1]])).table).all()


def test_logits_are_nan_from_an_unknown_id_on():
    logits = jax.jit(mcsd.logits)(UNIFORM, np.array([[1, 8, 2], [1, 2, -1]]))
    assert np.isnan(logits).all(-1).tolist() == [[False, True, True], [False, False, True]]


@pytest.mark.parametrize("draft", [None, UNIFORM], ids=["plain", "default tree"])
def test_gradient_of_a_results_logprobs_raises_and_names_the_function_that_has_one(draft):
    def rollout(model):
        return mcsd.generate(model, draft, [[1]], max_new_tokens=2, key=jax.random.key(0))

    def ratio(model):
        result = rollout(model)
        old = jax.lax.stop_gradient(result.sampling_logprobs)
        return jnp.exp(mcsd.logprobs(model, result.sequences)[:, 1:] - old).sum()

    with pytest.raises(mcsd.InputError, match=r"mcsd\.logprobs"):
        jax.eval_shape(jax.grad(jax.jit(lambda model: rollout(model).logprobs.sum())), UNIFORM)
    assert jax.eval_shape(jax.grad(jax.jit(ratio)), UNIFORM).table.shape == (8, 8)
