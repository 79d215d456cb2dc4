import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mcsd_jax as mcsd
from tests import tiny


def test_logprobs_and_their_gradient_equal_those_from_all_logits():
    settings, (tokens, lengths) = tiny.config(tie_word_embeddings=True), tiny.prompts([40, 9])
    scored = (np.arange(40) > 0) & (np.arange(40) < lengths[:, None])

    def chunked(params):
        values = mcsd.logprobs(mcsd.from_params(settings, params), tokens, lengths=lengths)
        return values.sum(), values

    def whole(params):
        logits = jnp.roll(mcsd.logits(mcsd.from_params(settings, params), tokens % 16), 1, axis=1)
        values = (
            jnp.take_along_axis(jax.nn.log_softmax(logits), tokens[..., None] % 16, axis=-1)[..., 0]
            * scored
        )
        return values.sum(), values

    got, expected = (
        jax.jit(jax.grad(loss, has_aux=True))(tiny.params(settings)) for loss in (chunked, whole)
    )
    for ours, theirs in zip(jax.tree.leaves(got), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-3)
        assert np.abs(theirs).max() > 0.1


def test_gradient_of_logprobs_never_holds_all_logits():
    model, tokens = tiny.model(vocab=20000, context=512, layers=1), np.zeros((1, 512), np.int32)
    program = (
        jax.jit(jax.grad(lambda model: mcsd.logprobs(model, tokens).sum())).lower(model).compile()
    )
    assert program.memory_analysis().temp_size_in_bytes < 512 * 20000 * 4


@pytest.mark.slow
def test_long_text_gets_the_same_gradient_without_holding_the_scores_of_every_pair(monkeypatch):
    model = tiny.model(context=2048, layers=1, model_type="mistral", sliding_window=700)
    tokens, _ = tiny.prompts([2000])

    def program():
        return (
            jax.jit(jax.grad(lambda model: mcsd.logprobs(model, tokens).mean()))
            .lower(model)
            .compile()
        )

    in_blocks = program()
    monkeypatch.setattr("mcsd_jax.kernels.attention._QUERIES_AT_ONCE", 2000)
    jax.clear_caches()
    whole = program()
    assert (
        4 * in_blocks.memory_analysis().temp_size_in_bytes
        < whole.memory_analysis().temp_size_in_bytes
    )
    jax.tree.map(
        functools.partial(np.testing.assert_allclose, atol=1e-5), in_blocks(model), whole(model)
    )


def test_int8_copy_is_close_to_its_model():
    model, (tokens, _) = tiny.model(tie_word_embeddings=True), tiny.prompts([12])
    exact, rough = (np.asarray(mcsd.logits(each, tokens)) for each in (model, mcsd.quantize(model)))
    assert 0 < np.abs(exact - rough).mean() < 0.05 * exact.std()


def test_sampled_token_stays_in_the_support_when_it_is_scored_again():
    model, sampling = (
        tiny.model(vocab=200, placing={"dtype": "bfloat16"}),
        mcsd.Sampling(temperature=3, top_p=0.5),
    )
    result = mcsd.generate(
        model,
        None,
        np.ones((128, 2), int),
        key=jax.random.key(0),
        max_new_tokens=40,
        sampling=sampling,
    )
    lenient, strict = (
        np.asarray(mcsd.logprobs(model, result.sequences, sampling=sampling, **options))[
            np.asarray(result.answer_mask)
        ]
        for options in ({}, {"tolerance": 0})
    )
    assert np.isinf(strict).any() and np.isfinite(lenient).all()
    np.testing.assert_allclose(
        lenient, np.asarray(result.sampling_logprobs)[np.asarray(result.tokens) >= 0], atol=0.1
    )


def test_a_16_bit_rollout_has_finite_scores_under_float32_weights():
    rough, sampling = (
        tiny.model(vocab=200, placing={"dtype": "bfloat16"}),
        mcsd.Sampling(temperature=3, top_p=0.5),
    )
    result = mcsd.generate(
        rough,
        None,
        np.ones((128, 2), int),
        key=jax.random.key(0),
        max_new_tokens=40,
        sampling=sampling,
    )
    usual, strict = (
        np.asarray(
            mcsd.logprobs(tiny.model(vocab=200), result.sequences, sampling=sampling, **options)
        )[:, 2:]
        for options in ({}, {"tolerance": 1e-3})
    )
    assert np.isinf(strict).any() and np.isfinite(usual).all()


@pytest.mark.parametrize(
    "setting", [{"presence_penalty": 1.5}, {"frequency_penalty": [0, 1]}, {"min_new_tokens": 2}]
)
def test_settings_that_count_the_answer_need_to_know_where_it_begins(setting):
    with pytest.raises(mcsd.InputError, match="prompt_lengths"):
        mcsd.logprobs(tiny.Bigram.of([0.5, 0.5]), [[0, 1]] * 2, sampling=mcsd.Sampling(**setting))


def test_a_traced_penalty_without_prompt_lengths_gives_no_number():
    def score(penalty):
        return mcsd.logprobs(
            tiny.Bigram.of([0.5, 0.5]),
            [[0, 1]] * 2,
            sampling=mcsd.Sampling(presence_penalty=penalty),
        )

    assert np.isnan(jax.jit(score)(np.array([0.0, 1.0]))).all(1).tolist() == [False, True]


def test_a_16_bit_model_gives_no_score_to_a_token_far_outside_the_filter():
    model = tiny.model(layers=1, placing={"dtype": "bfloat16"})
    order = np.argsort(mcsd.logits(model, [[3]])[0, 0])
    scores = mcsd.logprobs(model, [[3, order[0]], [3, order[-2]]], sampling=mcsd.Sampling(top_k=2))
    assert scores[0, 1] == -np.inf < scores[1, 1]


@pytest.mark.parametrize(
    ("setting", "expected"),
    [
        # A little less mass on the first token would let the second in.
        (
            {"top_p": 0.9},
            [True, True, True, False],
        ),
        ({"top_p": 0.5}, [True, False, False, False]),
        ({"top_k": 2}, [True, True, True, False]),
        ({"min_p": 0.1}, [True, True, False, False]),
        ({"temperature": 0}, [True, False, False, False]),
    ],
    ids=str,
)
def test_only_what_rounding_could_have_dropped_is_forgiven(setting, expected):
    model = tiny.Bigram.of([0.9001, 0.0669, 0.03, 0.003])
    scores = mcsd.logprobs(
        model, [[0, token] for token in range(4)], sampling=mcsd.Sampling(**setting)
    )
    assert np.isfinite(scores[:, 1]).tolist() == expected


def test_an_output_layer_beside_a_tied_config_gives_one_result_inside_and_outside_jit():
    params = tiny.params(tiny.config(layers=1))

    def logits(params):
        return mcsd.logits(
            mcsd.from_params(tiny.config(layers=1, tie_word_embeddings=True), params), [[1, 2]]
        )

    np.testing.assert_allclose(jax.jit(logits)(params), logits(params), atol=1e-5)


def test_donating_params_never_deletes_a_models_weights():
    first = tiny.model(layers=1)
    params = mcsd.to_params(first)
    second = mcsd.from_params(first.source.config, params)
    jax.jit(lambda params: jax.tree.map(jnp.negative, params), donate_argnums=0)(params)
    assert all(array.is_deleted() for array in params.values())
    assert not any(array.is_deleted() for array in jax.tree.leaves((first, second)))
