import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mcsd_jax as mcsd
from mcsd_jax.draft.lookup import guess
from tests import tiny


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        # The longest match wins, and not the latest.
        (
            [1, 2, 3, 4, 5, 9, 3, 8, 1, 2, 3],
            [4, 5, 9, 3, 8, 1],
        ),
        ([3, 4, 9, 3, 5, 8, 3], [5, 8]),  # the latest of equal ones
        ([7, 1, 2, 1, 2], [1, 2, 1, 2]),  # a repetition goes on
        ([1, 2, 3], []),
        ([1], []),
    ],
)
def test_guess_follows_the_longest_earlier_match(text, expected):
    tokens, matched = guess(jnp.array(text + [-1] * (12 - len(text))), jnp.array(len(text)))
    assert tokens[: 2 * matched].tolist() == expected


@pytest.mark.parametrize(("node_threshold", "drafted"), [(None, 4), (0.2, 2), (0.5, 0)])
def test_unlikely_guesses_are_left_out(node_threshold, drafted):
    plan = mcsd.Plan(lookup=True, node_threshold=node_threshold)
    model = tiny.Bigram.of(np.roll(np.eye(5), 1, axis=1))
    result = mcsd.generate(
        model, None, [[1, 2, 3, 4, 0, 0, 1, 2]], max_new_tokens=1, sampling=tiny.GREEDY, plan=plan
    )
    assert result.stats.drafted[0] == drafted


@pytest.mark.skipif(
    jax.default_backend() != "cpu", reason="only on a CPU does a match replace the tree"
)
def test_a_long_match_spares_the_draft_model_its_calls_and_leaves_its_cache_right():
    target, (tokens, lengths) = tiny.model(vocab=4), tiny.prompts([1, 12, 20], vocab=4)
    settings = {
        "tree": "1x1",
        "verifier": "coupled",
        "lookup": True,
        "trace": True,
        "key": jax.random.key(0),
    }
    result = mcsd.generate(target, target, tokens, lengths=lengths, max_new_tokens=40, **settings)
    nodes, accepted = (result.trace.tokens >= 0).sum(-1), result.trace.accepted.sum(-1)

    np.testing.assert_array_equal(result.stats.draft_calls, 2 * (nodes == 3).sum(-1))
    assert set(np.unique(nodes)) == {0, 3, 8}, (
        "a round has the model's own tree or the guesses, and both occur"
    )
    assert ((nodes[:, :-1] == 8) & (nodes[:, 1:] == 3)).any()
    # The draft is the target, so only a stale cache could have one of its tokens rejected.
    assert (accepted[nodes == 3] == 3).all()


def test_look_up_alone_speeds_up_text_that_repeats():
    model = tiny.Bigram.of(np.roll(np.eye(5), 1, axis=1))
    result = mcsd.generate(
        model,
        None,
        [[0, 1, 2, 3, 4, 0, 1, 2, 3]],
        max_new_tokens=16,
        sampling=tiny.GREEDY,
        lookup=True,
    )
    assert (result.tokens[0].tolist(), result.stats.rounds[0]) == (
        [(4 + step) % 5 for step in range(16)],
        2,
    )


@pytest.mark.slow
def test_draft_model_keeps_up_with_rounds_that_take_the_guesses():
    target, (tokens, lengths) = tiny.model(vocab=4), tiny.prompts([1, 12, 20], vocab=4)
    result = mcsd.generate(
        target,
        target,
        tokens,
        lengths=lengths,
        max_new_tokens=40,
        tree="1x1",
        sampling=tiny.GREEDY,
        lookup=True,
        trace=True,
    )
    np.testing.assert_array_equal(result.tokens, tiny.greedy_reference(target, tokens, lengths, 40))
    assert result.trace.accepted.sum(-1).max() > 3, (
        "some round must go deeper than the model's own tree"
    )
    # The draft is the target, so a stale cache would show as a wrong first pick.
    for row, (trace_tokens, parents, accepted) in enumerate(
        zip(result.trace.tokens, result.trace.parents, result.trace.accepted, strict=True)
    ):
        emitted = np.cumsum(accepted.sum(-1)) - accepted.sum(-1)
        for round_ in range(result.stats.rounds[row]):
            own = trace_tokens[round_][(parents[round_] == 0) & (trace_tokens[round_] >= 0)][-1]
            assert own == result.tokens[row, emitted[round_]]
