import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mcsd_jax as mcsd
from mcsd_jax import FinishReason, Sampling
from mcsd_jax.core.proposal import Kind
from tests import reference, tiny
from tests.tiny import GREEDY

TOKENS, LENGTHS = tiny.prompts([1, 7, 40])
NEW, KEY = 20, jax.random.key(0)
# Most tests share this call's shapes, and so its one compilation.
run = functools.partial(mcsd.generate, lengths=LENGTHS, key=KEY, max_new_tokens=NEW, tree="4x1x1x1")


@pytest.fixture(scope="module")
def pair():
    return tiny.pair()


@pytest.fixture(scope="module")
def greedy(pair):
    return tiny.greedy_reference(pair[0], TOKENS, LENGTHS, NEW)


@pytest.mark.parametrize(
    "tree", ["1", "4x1x1x1", "4x2x2", [-1, 0, 0, 0, 2, 2, 3, 5, 7], "20", "dynamic"]
)
def test_greedy_output_equals_plain_decoding(pair, greedy, tree):
    result = run(*pair, TOKENS, tree=tree, sampling=GREEDY)
    np.testing.assert_array_equal(result.tokens, greedy)
    assert (result.stats.rounds < NEW).all()


def test_plain_decoding_takes_a_round_per_token(pair, greedy):
    result = run(pair[0], None, TOKENS, sampling=GREEDY)
    np.testing.assert_array_equal(result.tokens, greedy)
    assert (result.stats.rounds.tolist(), result.stats.drafted.tolist()) == ([NEW] * 3, [0] * 3)


@pytest.mark.slow
def test_scoring_without_tree_attention_gives_the_same_tokens(pair):
    np.testing.assert_array_equal(
        run(*pair, TOKENS, tree_attention=False).tokens, run(*pair, TOKENS).tokens
    )


@pytest.mark.slow
def test_cache_of_several_blocks_gives_the_same_tokens():
    target, draft = tiny.pair(context=400, model_type="mistral", sliding_window=140)
    tokens, lengths = tiny.prompts([120, 300])
    result = mcsd.generate(
        target, draft, tokens, lengths=lengths, max_new_tokens=NEW, tree="2x1", sampling=GREEDY
    )
    np.testing.assert_array_equal(
        result.tokens, tiny.greedy_reference(target, tokens, lengths, NEW)
    )


@pytest.mark.parametrize("temperature", [0, 1e-6, 1])
def test_target_as_its_own_draft_accepts_every_level(pair, temperature):
    result = run(pair[0], pair[0], TOKENS, sampling=Sampling(temperature=temperature))
    assert (result.stats.rounds.tolist(), result.stats.accepted.tolist()) == ([4] * 3, [16] * 3)
    assert np.isfinite(result.logprobs).all() and np.isfinite(result.sampling_logprobs).all()


def test_children_that_top_k_leaves_no_token_for_are_void(pair, greedy):
    result = run(*pair, TOKENS, sampling=Sampling(top_k=1))
    np.testing.assert_array_equal(result.tokens, greedy)
    # It keeps one node of each level's four.
    np.testing.assert_array_equal(result.stats.drafted, result.stats.levels)


@pytest.mark.parametrize("count", [1, 2, 5])
def test_length_limit_cuts_an_accepted_path(count):
    model = tiny.Bigram.of(np.roll(np.eye(8), 1, axis=1))
    result = mcsd.generate(
        model, model, [[0]], max_new_tokens=count, tree="1x1x1x1", sampling=GREEDY
    )
    assert result.tokens.tolist() == [list(range(1, count + 1))]
    assert (result.finish_reason[0], result.stats.rounds[0], result.stats.surplus[0]) == (
        FinishReason.LENGTH,
        1,
        5 - count,
    )


def test_end_token_inside_path_ends_row():
    model = tiny.Bigram.of(np.roll(np.eye(8), 1, axis=1))
    result = mcsd.generate(
        model, model, [[0], [3]], max_new_tokens=5, tree="1x1x1x1", sampling=GREEDY, eos_ids=(2, 6)
    )
    assert result.tokens.tolist() == [[1, 2, -1, -1, -1], [4, 5, 6, -1, -1]]
    assert result.finish_reason.tolist() == [FinishReason.EOS] * 2
    assert (result.lengths.tolist(), result.stats.accepted.tolist()) == ([2, 3], [2, 3])


@pytest.mark.parametrize(("target_rows", "draft_rows"), [(64, 72), (72, 64)])
def test_tables_padded_to_different_sizes_work(target_rows, draft_rows):
    target, draft = tiny.model(vocab=target_rows, layers=1), tiny.model(vocab=draft_rows, layers=1)
    tokens, lengths = np.array([[target_rows - 1, 5]] * 2), np.array([2, 2])
    result = mcsd.generate(
        target,
        draft,
        tokens,
        key=KEY,
        max_new_tokens=NEW,
        tree="2x1",
        sampling=Sampling(temperature=[0, 1]),
    )
    np.testing.assert_array_equal(
        result.tokens[0], tiny.greedy_reference(target, tokens, lengths, NEW)[0]
    )
    assert (
        result.lengths.tolist() == [NEW] * 2
        and result.tokens.max() < target_rows
        and result.stats.accepted.sum() > 0
    )


def test_full_context_ends_the_row_after_the_targets_own_tokens():
    # Learned positions have no row past the end.
    target, draft = tiny.pair(context=40, model_type="gpt2", head_dim=None)
    tokens, lengths = tiny.prompts([37, 40])
    result = mcsd.generate(
        target, draft, tokens, lengths=lengths, max_new_tokens=8, tree="2x1x1x1", sampling=GREEDY
    )
    expected = tiny.greedy_reference(target, tokens[:1], lengths[:1], 3)[0]
    assert result.tokens.tolist() == [[*expected, *[-1] * 5], [-1] * 8]
    assert result.finish_reason.tolist() == [FinishReason.CONTEXT] * 2


def test_output_goes_on_past_the_drafts_context(pair, greedy):
    result = run(pair[0], tiny.model(noise=0.15, context=12), TOKENS, sampling=GREEDY)
    np.testing.assert_array_equal(result.tokens, greedy)
    assert result.stats.accepted[0] > 0 and result.stats.drafted[2] == 0


def test_each_row_is_as_if_it_ran_alone(pair):
    together = run(*pair, TOKENS, eos_ids=(3,))
    assert len(set(together.lengths.tolist())) > 1
    for row in range(3):
        key = jax.random.fold_in(KEY, row)[None]
        alone = run(
            *pair, TOKENS[row : row + 1], lengths=LENGTHS[row : row + 1], key=key, eos_ids=(3,)
        )
        assert alone.tokens[0].tolist() == together.tokens[row].tolist()
        assert jax.tree.leaves(alone.stats) == [
            counts[row] for counts in jax.tree.leaves(together.stats)
        ]


def test_bfloat16_greedy_differs_only_at_ties(pair):
    target, draft = (
        jax.tree.map(lambda array: array.astype(jnp.bfloat16), model) for model in pair
    )
    result = run(target, draft, TOKENS, sampling=GREEDY)
    logits = np.asarray(mcsd.logits(target, result.sequences.clip(0)))[:, :-1]
    chosen = np.take_along_axis(logits, np.asarray(result.sequences.clip(0))[:, 1:, None], -1)[
        ..., 0
    ]
    assert (logits.max(-1) - chosen)[np.asarray(result.answer_mask)[:, 1:]].max() < 2**-6 * np.abs(
        logits
    ).max()


def test_result_joins_prompt_and_answer_and_reports_both_logprobs(pair):
    sampling = Sampling(temperature=0.7, top_p=0.9, presence_penalty=0.5)
    result = run(*pair, TOKENS, sampling=sampling, eos_ids=(3,))
    mask, answered = np.asarray(result.answer_mask), np.asarray(result.tokens) >= 0
    for row, length in enumerate(LENGTHS):
        joined = [*TOKENS[row, :length], *result.tokens[row, : result.lengths[row]]]
        assert result.sequences[row].tolist() == joined + [-1] * (60 - len(joined))
    assert result.sequences[mask].tolist() == result.tokens[answered].tolist()
    np.testing.assert_allclose(
        mcsd.logprobs(pair[0], result.sequences)[mask], result.logprobs[answered], atol=1e-4
    )
    policy = mcsd.logprobs(pair[0], result.sequences, sampling=sampling, prompt_lengths=LENGTHS)
    np.testing.assert_allclose(policy[mask], result.sampling_logprobs[answered], atol=1e-4)
    assert not result.logprobs[~answered].any() and not result.sampling_logprobs[~answered].any()


def test_each_node_is_penalised_for_its_own_path():
    logits, penalties = (
        np.array([2.0, 1.7, 1.1, 0.3]),
        {"repetition_penalty": 1.5, "frequency_penalty": 0.45},
    )
    model, expected = tiny.Bigram.of(np.exp(logits)), []
    for _ in range(12):
        expected.append(int(reference.penalised(logits, [3], expected, **penalties).argmax()))
    sampling = Sampling(temperature=0, **penalties)
    result = mcsd.generate(model, model, [[3]], max_new_tokens=12, tree="3x2x2", sampling=sampling)
    assert (result.tokens[0].tolist(), result.stats.rounds[0]) == (expected, 3)


def test_processor_sees_each_nodes_own_path():
    def count_up(logits, prefix):
        answered = prefix.length - prefix.prompt_length
        return jnp.where(
            jnp.arange(8) == (prefix.tokens[prefix.length - 1] + answered) % 8, logits, -jnp.inf
        )

    model = tiny.Bigram.of(np.ones(8))
    options = {"sampling": Sampling(processor=count_up), "draft_sampling": Sampling()}
    result = mcsd.generate(model, model, [[5, 1]], key=KEY, max_new_tokens=6, tree="8x2", **options)
    assert result.tokens[0].tolist() == [1, 2, 4, 7, 3, 0]


@pytest.mark.parametrize("verifier", ["without_replacement", "traversal", "univer"])
def test_nonfinite_logits_end_only_the_row_that_reaches_them(pair, greedy, verifier):
    bad = next(
        token
        for token in range(16)
        if token in greedy[0, 1:] and token not in [TOKENS[0, 0], *TOKENS[1], *greedy[1, :6]]
    )
    params = tiny.params(tiny.config())
    params["model.embed_tokens.weight"][bad] = np.nan
    result = run(
        mcsd.from_params(tiny.config(), params), pair[1], TOKENS, sampling=GREEDY, verifier=verifier
    )
    for row in (0, 1):
        length = [*greedy[row].tolist(), bad].index(bad) + 1
        assert result.tokens[row, :length].tolist() == greedy[row, :length].tolist()
        assert result.lengths[row] == min(length, NEW)
    assert result.finish_reason[0] == FinishReason.NONFINITE


def test_nonfinite_draft_only_costs_speed(pair, greedy):
    result = run(
        pair[0], jax.tree.map(lambda array: array * jnp.nan, pair[1]), TOKENS, sampling=GREEDY
    )
    np.testing.assert_array_equal(result.tokens, greedy)
    assert not result.stats.drafted.any()


@pytest.mark.slow
def test_trace_holds_the_path_that_was_emitted(pair):
    result = run(*pair, TOKENS, trace=True)
    trace = jax.device_get(result.trace)
    for row in range(3):
        emitted, rounds = [], int(result.stats.rounds[row])
        for tokens, accepted in zip(
            trace.tokens[row, :rounds], trace.accepted[row, :rounds], strict=True
        ):
            emitted += tokens[accepted].tolist()
        assert emitted[1 : NEW + 1] == result.tokens[row].tolist()[: len(emitted) - 1]
        assert len(emitted) >= NEW and (trace.kinds[row, rounds:] == Kind.VOID).all()


def test_new_weights_settings_and_keys_do_not_recompile(pair, compilations):
    first = run(*pair, TOKENS)
    others = tiny.model(seed=5), tiny.model(seed=7)
    compilations.clear()
    run(
        *others,
        TOKENS,
        lengths=[1, 2, 3],
        key=jax.random.key(1),
        sampling=Sampling(temperature=[0, 1, 2], top_k=3),
    )
    old_style = run(*pair, TOKENS, key=jax.random.PRNGKey(0))
    assert "jit(decode)" not in compilations
    np.testing.assert_array_equal(old_style.tokens, first.tokens)


def test_inside_a_scan_bad_traced_values_end_their_rows_alone():
    model = tiny.Bigram.of(np.roll(np.eye(8), 1, axis=1))

    @jax.jit
    def steps(model, tokens, lengths, temperature):
        def step(_, key):
            sampling = Sampling(temperature=temperature)
            return None, mcsd.generate(
                model,
                model,
                tokens,
                lengths=lengths,
                key=key,
                max_new_tokens=2,
                tree="2",
                sampling=sampling,
            )

        return jax.lax.scan(step, None, jax.random.split(jax.random.key(0, impl="rbg"), 2))[1]

    tokens = np.array([[0], [0], [0], [8], [0]])
    result = steps(model, tokens, np.array([1, 0, 2, 1, 1]), np.array([1, 1, 1, 1, np.nan]))
    assert result.finish_reason[1].tolist() == [FinishReason.LENGTH] + [FinishReason.INVALID] * 4
    assert result.tokens[1].tolist() == [[1, 2]] + [[-1, -1]] * 4


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"tokens": [1, 2]}, "tokens must have shape"),
        ({"tokens": [[1, 2], [3]]}, "rectangular"),
        ({"tokens": [[0.5]]}, "whole numbers"),
        ({"tokens": [[16]]}, r"tokens\[0, 0\] is 16"),
        ({"tokens": [[2**32 + 1]]}, "outside the vocabulary"),
        ({"tokens": [[0] * 65]}, "context holds 64"),
        ({"lengths": [0]}, "lengths"),
        ({"lengths": [1, 1]}, "lengths"),
        ({"key": 0}, "key must be"),
        ({"key": None}, "key is needed"),
        ({"key": jax.random.split(KEY, 2)}, "one per row"),
        ({"max_new_tokens": 0}, "max_new_tokens"),
        ({"verifier": "best"}, "without_replacement"),
        ({"sampling": 0.7}, "Sampling"),
        ({"eos_ids": (99,)}, "eos_ids"),
        ({"stop_threshold": 2}, "stop_threshold"),
        ({"head": "folder"}, "load_head"),
        ({"draft": "small"}, "draft must be a model"),
        ({"draft": None, "stop_threshold": 0.5}, "pass a draft"),
    ],
)
def test_bad_argument_is_named(pair, changes, cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        mcsd.generate(
            **{"target": pair[0], "draft": pair[1], "tokens": [[1]], "key": KEY} | changes
        )
