import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mcsd_jax import Prefix, Sampling
from mcsd_jax.core.categorical import draw, draw_several
from mcsd_jax.core.keys import Purpose, row_keys, uniforms
from mcsd_jax.core.sampling import policy_logits
from tests import reference

PROMPT, ANSWER = [3, 3, 7], [7, 9, 9, 0]


@jax.jit
def probabilities(logits, sampling):
    prefix = Prefix(jnp.array([[[*PROMPT, *ANSWER, -1, -1]]]), jnp.array([[7]]), jnp.array([[3]]))
    return jax.nn.softmax(policy_logits(logits[None, None], sampling, lambda: prefix))[0, 0]


@given(
    seed=st.integers(0, 999),
    filters=st.fixed_dictionaries(
        {
            "temperature": st.sampled_from([0, 1e-6, 0.5, 1, 3]),
            "top_k": st.sampled_from([0, 1, 5, 1000]),
            "top_p": st.sampled_from([0, 0.3, 0.9, 1]),
            "min_p": st.sampled_from([0, 0.1, 1]),
        }
    ),
    penalties=st.fixed_dictionaries(
        {
            "repetition_penalty": st.sampled_from([1, 0.5, 1.7]),
            "presence_penalty": st.sampled_from([0, -1, 0.6]),
            "frequency_penalty": st.sampled_from([0, 0.4]),
        }
    ),
)
def test_settings_give_the_distribution_of_transformers(seed, filters, penalties):
    logits = 2 * np.random.default_rng(seed).standard_normal(40, np.float32)
    expected = reference.distribution(
        reference.penalised(logits, PROMPT, ANSWER, **penalties), **filters
    )
    np.testing.assert_allclose(
        probabilities(logits, Sampling(**filters, **penalties).for_batch(1)), expected, atol=1e-5
    )


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": -1},
        {"temperature": float("nan")},
        {"temperature": "hot"},
        {"temperature": [1, 1, 1]},
        {"top_k": -1},
        {"top_k": 2.5},
        {"top_p": 1.5},
        {"min_p": -0.1},
        {"repetition_penalty": 0},
        {"frequency_penalty": float("inf")},
        {"processor": 3},
        {"logit_bias": [1, 2]},
        {"logit_bias": {"cat": 1}},
        {"logit_bias": {1: float("nan")}},
        {"min_new_tokens": -1},
    ],
)
def test_bad_setting_is_named(settings):
    with pytest.raises((ValueError, TypeError), match=next(iter(settings))):
        Sampling(**settings).for_batch(2)


@pytest.mark.parametrize(
    ("logits", "settings", "kept"),
    [
        (np.linspace(1, 0, 40), {"temperature": 1e8, "top_k": 3}, [0, 1, 2]),
        (np.linspace(0, 1, 40), {"temperature": 1e30, "top_p": 0.06}, [37, 38, 39]),
        (np.zeros(40), {"top_p": 0.06}, [0, 1, 2]),
        (np.r_[0, 2, 2, 3, np.zeros(36)], {"top_k": 2}, [1, 2, 3]),
    ],
)
def test_filters_keep_what_the_manual_says_at_any_temperature_and_with_ties(logits, settings, kept):
    assert (
        np.flatnonzero(
            probabilities(logits.astype(np.float32), Sampling(**settings).for_batch(1))
        ).tolist()
        == kept
    )


WEIGHTS = np.array([0, 3, 0, 1, 2, 0, 0, 0, 0, 4, 0], np.float32) / 10


def test_extreme_random_numbers_never_draw_an_impossible_token():
    edges = np.array([0, np.nextafter(np.float32(1), 0)], np.float32)
    assert [
        int(draw(WEIGHTS, np.array([first, second]))) for first in edges for second in edges
    ] == [1, 3, 9, 9]


@pytest.mark.parametrize("replace", [True, False])
def test_pairs_of_draws_have_the_right_joint_distribution(replace):
    numbers = jax.random.uniform(jax.random.key(0), (20000, 2, 2))
    tokens, _ = jax.vmap(lambda u: draw_several(WEIGHTS, u, jnp.zeros(2, bool), replace=replace))(
        numbers
    )
    second = WEIGHTS if replace else WEIGHTS * (1 - np.eye(11)) / (1 - WEIGHTS[:, None])
    counts = np.bincount(tokens[:, 0] * 11 + tokens[:, 1], minlength=121)
    assert reference.fit(counts, WEIGHTS[:, None] * second.astype(float)) > 1e-3


def test_draws_run_out_but_picks_do_not():
    numbers = jnp.full((6, 2), 0.5)
    tokens, found = draw_several(WEIGHTS, numbers, jnp.zeros(6, bool), replace=False)
    assert (sorted(tokens[:4].tolist()), found.tolist()) == ([1, 3, 4, 9], [True] * 4 + [False] * 2)
    tokens, found = draw_several(WEIGHTS, numbers, jnp.ones(6, bool), replace=True)
    assert (tokens.tolist(), found.all()) == ([9, 1, 4, 3, 0, 2], True)


def test_no_two_draws_share_a_random_number():
    keys = row_keys(jax.random.key(0, impl="rbg"), 2)
    numbers = [
        uniforms(key, round_, purpose, 4)
        for key in keys
        for round_ in range(3)
        for purpose in Purpose
    ]
    assert len(np.unique(numbers)) == np.size(numbers)
