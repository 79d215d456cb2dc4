"""Drafts from earlier answers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mcsd_jax as mcsd
from mcsd_jax.draft.matching import GAP, context_of
from mcsd_jax.verify import VERIFIERS
from tests import tiny
from tests.decode.test_distribution import LEAST_P_VALUE, VOCAB, p_values

build = mcsd.SuffixDrafter.build
# It counts upwards, so its text never repeats.
COUNTING = tiny.Bigram.of(np.roll(np.eye(64), 1, axis=1))


def count_from(first, drafter, prompt=()):
    result = mcsd.generate(
        COUNTING, drafter, [[*prompt, first]], max_new_tokens=24, sampling=tiny.GREEDY
    )
    assert result.tokens[0].tolist() == list(range(first + 1, first + 25))
    return jax.tree.map(lambda counts: int(counts[0]), result.stats)


def test_it_drafts_from_stored_texts_and_its_own_and_nothing_where_neither_matches():
    assert count_from(0, build([range(30)], capacity=64, node_cost=0.05)).rounds < 10
    assert count_from(0, build([range(34, 64)], capacity=64, node_cost=0.05)).drafted == 0
    assert count_from(0, build(capacity=64, node_cost=0.05), prompt=range(30)).rounds < 8


def test_ids_that_the_target_lacks_are_never_proposed():
    drafter = build([[token, 1000] * 2 for token in range(12)], capacity=64, node_cost=0.05)
    assert count_from(0, drafter).drafted == 0


def test_it_keeps_only_the_latest_tokens_and_no_padding_inside_jit_or_outside():
    rows, lengths = np.arange(60).reshape(3, 20), np.array([20, 0, 15])
    expected = [*range(5, 20), GAP, *range(40, 55), GAP]
    traced = jax.jit(lambda rows, lengths: build(rows, lengths=lengths, capacity=32))(rows, lengths)
    in_turn = build(rows[:1], capacity=32).extended([[-1, -7, *range(40, 55), -1]])
    for drafter in (build(rows, lengths=lengths, capacity=32), traced, in_turn):
        assert drafter.index.tokens.tolist() == expected
        assert sum(leaf.nbytes for leaf in jax.tree.leaves(drafter)) == 12 * 32


def test_index_finds_the_long_match_among_thousands_of_short_ones():
    text = np.random.default_rng(0).integers(4, size=8000)
    index, ends = build([text], capacity=2**13).index, jnp.arange(100, 8000, 400)
    found = jax.jit(jax.vmap(lambda end: index.matches(context_of(jnp.asarray(text), end), 32)))(
        ends
    )
    for end, matches in zip(ends.tolist(), found, strict=True):
        assert text[end - 32 : end + 1][::-1].tolist() in matches.tolist()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"sequences": [1, 2]}, "must be rows of token ids"),
        ({"sequences": [[1, 2], [3]]}, "rectangular"),
        ({"sequences": [[1, 2]], "lengths": [3]}, "lengths must be between 0 and"),
        ({"capacity": 4}, "capacity"),
        ({"size": 1}, "size"),
        ({"node_cost": 2}, "node_cost"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(mcsd.InputError, match=message):
        build(**{"capacity": 32} | arguments)


@pytest.mark.parametrize(
    "axes",
    [
        pytest.param(None, marks=pytest.mark.slow),
        pytest.param("Explicit", marks=pytest.mark.thorough),
    ],
)
def test_last_epoch_drafts_for_the_next_inside_jit_and_coupled_gives_the_plain_text(axes):
    mesh = axes and jax.make_mesh((2, 2), ("data", "model"))
    target, (tokens, lengths) = tiny.model(layers=1, placing={"mesh": mesh}), tiny.prompts([1, 9])
    settings = {
        "lengths": lengths,
        "max_new_tokens": 30,
        "verifier": "coupled",
        "sampling": mcsd.Sampling(temperature=0.5),
    }

    @jax.jit
    def epoch(target, drafter, key):
        result = mcsd.generate(target, drafter, tokens % 16, key=key, **settings)
        return result, drafter.extended(result.sequences)

    first, drafter = epoch(target, build(capacity=256, node_cost=0.1), jax.random.key(0))
    again, other = (epoch(target, drafter, jax.random.key(seed))[0] for seed in (0, 1))
    for result, seed in ((first, 0), (again, 0), (other, 1)):
        plain = mcsd.generate(target, None, tokens % 16, key=jax.random.key(seed), **settings)
        np.testing.assert_array_equal(result.tokens, plain.tokens)
    assert 2 * np.sum(again.stats.rounds) < np.sum(first.stats.rounds)


@pytest.mark.slow
def test_bushy_trees_pass_the_check():
    texts = np.random.default_rng(0).integers(3, size=(4, 30))
    mcsd.check_drafter(build(texts, capacity=128, size=6, node_cost=0.02), tiny.model(layers=1))


@pytest.mark.parametrize("rule", VERIFIERS)
@pytest.mark.thorough
def test_loop_samples_the_target(rule):
    drafter = build(
        np.random.default_rng(0).integers(VOCAB, size=(4, 30)), capacity=128, size=5, node_cost=0.02
    )
    assert min(p_values(tiny.model(vocab=VOCAB, layers=1), drafter, verifier=rule)) > LEAST_P_VALUE
