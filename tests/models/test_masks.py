"""Scoring rows that have padding anywhere, and the entropy."""

import jax
import numpy as np
import pytest

import mcsd_jax as mcsd
from tests import families, tiny

MASK = np.array(
    [[0, 0, 1, 1, 1, 0, 0, 0, 1, 1, 1, 0, 1, 1], [1, 1, 0, 1, 1, 1, 1, 1, 0, 0, 0, 0, 1, 0]], bool
)
PACKED = np.random.default_rng(0).integers(16, size=(2, 8))
TOKENS = np.full(MASK.shape, 10**6)
TOKENS[MASK] = PACKED.ravel()


@jax.jit
def scores(model, tokens, mask):
    logprobs, entropy = mcsd.logprobs(model, tokens, attention_mask=mask, with_entropy=True)
    return mcsd.logits(model, tokens, attention_mask=mask), logprobs, entropy


def assert_ignores_gaps(model):
    logits = mcsd.logits(model, PACKED)
    log_p = np.asarray(jax.nn.log_softmax(logits))[:, :-1]
    chosen = np.take_along_axis(log_p, PACKED[:, 1:, None], axis=2)[..., 0]
    entropy = -(np.exp(log_p) * log_p).sum(-1)
    expected = logits, *(np.pad(each, [(0, 0), (1, 0)]) for each in (chosen, entropy))
    for found, packed in zip(jax.device_get(scores(model, TOKENS, MASK)), expected, strict=True):
        np.testing.assert_allclose(found[MASK].reshape(packed.shape), packed, atol=1e-4)
        assert not found[~MASK].any()


def test_gaps_are_not_read_and_take_no_room_in_the_context():
    assert_ignores_gaps(tiny.model(context=8))


@families.each(pytest.mark.slow)
def test_no_kind_of_layer_reads_a_gap(name):
    assert_ignores_gaps(families.model(name))


def test_what_raises_outside_jit_is_nan_inside():
    model = tiny.model(context=8)
    unknown = np.where(np.arange(14) == 2, 99, TOKENS)
    for message, (tokens, mask) in {
        r"tokens\[0, 2\] is 99": (unknown, MASK),
        "context holds 8": (TOKENS % 16, MASK | [[True], [False]]),
        "must hold 1": (TOKENS, MASK * [[2], [1]]),
    }.items():
        for function in (mcsd.logits, mcsd.logprobs):
            with pytest.raises(mcsd.InputError, match=message):
                function(model, tokens, attention_mask=mask)
        for found in scores(model, tokens, mask):
            assert np.isnan(found[0, 2:]).all() and np.isfinite(found[1]).all()
    assert not any(np.any(found) for found in scores(model, TOKENS, np.zeros_like(MASK)))
    with pytest.raises(mcsd.InputError, match="place of lengths"):
        mcsd.logprobs(model, TOKENS, attention_mask=MASK, lengths=3)


@pytest.mark.slow
def test_entropy_follows_the_filters_and_has_a_gradient():
    def entropy_of(model):
        sampling = mcsd.Sampling(top_k=2)
        options = {"attention_mask": MASK, "sampling": sampling, "tolerance": 0}
        _, entropy = mcsd.logprobs(model, TOKENS, with_entropy=True, **options)
        return entropy.sum(), entropy

    gradient, entropy = jax.jit(jax.grad(entropy_of, has_aux=True))(tiny.model(layers=1))
    assert 0 < entropy.max() <= np.log(2) + 1e-6
    assert all(np.isfinite(leaf).all() and np.any(leaf) for leaf in jax.tree.leaves(gradient))
