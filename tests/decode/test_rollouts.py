"""What a training step asks of `generate`."""

import functools

import jax
import numpy as np
import pytest

import mcsd_jax as mcsd
from tests import drafters, logged, tiny
from tests.marks import thoroughly
from tests.tiny import GREEDY

END = 250
TOKENS, LENGTHS = tiny.prompts([1, 20, 7, 3, 12])


def assert_same(got, expected):
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-4), got, expected)


@pytest.mark.slow
def test_samples_read_their_prompt_once():
    prompt = np.random.default_rng(0).integers(200, size=(1, 1500))
    for slots in (None, 3):
        with logged.calls() as calls:
            options = {"samples": 8, "slots": slots, "max_new_tokens": 2, "sampling": GREEDY}
            tokens = mcsd.generate(logged.counting(), None, prompt, **options).tokens.tolist()
        assert (
            1499 < logged.tokens_fed(calls) < 1.3 * 1500
            and tokens == [[prompt[0, -1] + 1, prompt[0, -1] + 2]] * 8
        )


def test_slots_inside_jit_stay_busy():
    lengths = np.where(np.arange(160) % 8 == 0, 100, 10)

    @jax.jit
    def step(model, tokens):
        return mcsd.generate(model, None, tokens, slots=8, eos_ids=[END], sampling=GREEDY).lengths

    with logged.calls() as calls:
        np.testing.assert_array_equal(
            step(logged.counting(), np.stack([0 * lengths, END - lengths], 1)), lengths
        )
    assert lengths.sum() / (8 * calls.count(("target", 8, 1))) > 0.8


@pytest.mark.parametrize(
    "kind", ["model", "eagle3", "explicit mesh", *thoroughly("dflash", "sliding", "mesh")]
)
@pytest.mark.slow
def test_rows_are_the_same_with_slots_samples_and_padding_on_the_left(kind):
    meshes = {
        "mesh": mcsd.make_mesh(data=2, model=2),
        "explicit mesh": jax.make_mesh((2, 2), ("fsdp", "model")),
    }
    settings = {"model_type": "mistral", "sliding_window": 5} if kind == "sliding" else {}
    target, draft = tiny.pair(placing={"mesh": meshes.get(kind)}, **settings)
    draft = drafters.random(kind, target) if kind in ("eagle3", "dflash") else draft
    budgets, temperatures = np.array([9, 0, 4, 9, 1, 9, 9, 2, 0, 0]), np.array([1, 0.7, 0, 1, 1.3])
    run = functools.partial(
        mcsd.generate,
        target,
        draft,
        key=jax.random.key(0),
        max_new_tokens=9,
        tree="2x1",
        eos_ids=[3],
        budgets=budgets,
    )
    rows = np.repeat(np.arange(5), 2)
    expected = run(
        TOKENS[rows], lengths=LENGTHS[rows], sampling=mcsd.Sampling(temperature=temperatures[rows])
    )
    padded = np.stack([np.roll(row, -length) for row, length in zip(TOKENS, LENGTHS, strict=True)])
    sampling = mcsd.Sampling(temperature=temperatures)
    for slots in (3, None) if "mesh" in kind else (3,):
        assert_same(
            run(padded, attention_mask=padded < 16, samples=2, slots=slots, sampling=sampling),
            expected,
        )
    assert (np.asarray(expected.lengths) <= budgets).all() and len(
        set(expected.lengths.tolist())
    ) > 3


def test_a_key_for_each_prompt_gives_its_samples_different_draws():
    model, keys = (
        tiny.Bigram.of(np.full(16, 1 / 16)),
        jax.random.split(jax.random.key(0))[np.array([0, 1, 0])],
    )
    tokens = mcsd.generate(
        model, None, [[1]] * 3, key=keys, samples=2, max_new_tokens=8
    ).tokens.tolist()
    assert tokens[:2] == tokens[4:] and len(set(map(tuple, tokens))) == 4


def test_stop_sequences_end_an_answer_wherever_they_fall_in_a_round():
    model = tiny.Bigram.of(np.roll(np.eye(16), 1, axis=1))
    prompts = np.array([[0], [1], [2], [4], [5], [9], [13]])
    options = {"tree": "1x1x1", "max_new_tokens": 8, "sampling": GREEDY, "eos_ids": [15]}
    result = mcsd.generate(model, model, prompts, stop_sequences=[[5, 6, 7], [12], [15]], **options)
    # From 5, the first sequence would begin in the prompt.
    assert result.lengths.tolist() == [7, 6, 5, 3, 7, 3, 2]
    assert result.finish_reason.tolist() == [mcsd.FinishReason.STOP] * 6 + [mcsd.FinishReason.EOS]


@pytest.mark.slow
def test_plan_with_a_tail_and_a_cheaper_draft_works_inside_jit():
    target, _ = tiny.pair()
    plan = mcsd.Plan(tree="1x1", tail_rows=2, int8_draft=True).to_dict()
    options = {
        "lengths": LENGTHS,
        "max_new_tokens": 20,
        "sampling": GREEDY,
        "plan": plan,
        "slots": 3,
    }
    budgets = np.array([20, 2, 3, 2, 20])
    result = jax.jit(
        lambda model, budgets: mcsd.generate(model, model, TOKENS, budgets=budgets, **options)
    )(target, budgets)
    expected = np.where(
        np.arange(20) < budgets[:, None], tiny.greedy_reference(target, TOKENS, LENGTHS, 20), -1
    )
    np.testing.assert_array_equal(result.tokens, expected)
    assert (result.stats.drafted > 0).tolist() == [True, False, False, False, True]
    assert result.stats.accepted.sum() > 0.8 * result.stats.drafted.sum()


def test_traced_budget_out_of_range_ends_only_its_row():
    model = tiny.Bigram.of([0.5, 0.5])
    options = {"max_new_tokens": 3, "sampling": GREEDY, "slots": 2}
    result = jax.jit(
        lambda budgets: mcsd.generate(model, None, [[0]] * 3, budgets=budgets, **options)
    )(np.array([4, -1, 3]))
    assert [mcsd.FinishReason(code).name for code in result.finish_reason.tolist()] == [
        "INVALID",
        "INVALID",
        "LENGTH",
    ]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"attention_mask": [[0, 0, 0]]}, "a real token in every row"),
        ({"attention_mask": [[0.0, -np.inf, 0.0]]}, "1 at real tokens"),
        ({"attention_mask": [[1, 1]]}, "must both be"),
        ({"attention_mask": [[1, 1, 1]], "lengths": [3]}, "one of the two"),
        ({"budgets": [129]}, "between 0 and max_new_tokens"),
        ({"budgets": [1, 2], "samples": 3}, "one per row"),
        ({"stop_sequences": [1, 0]}, "lists of token ids"),
        ({"stop_sequences": [[1], []]}, "must hold ids"),
        ({"stop_sequences": [[2]]}, "from 0 to 1"),
        ({"slots": 0}, "slots must be at least 1"),
        ({"plan": mcsd.Plan(), "tree": "2"}, "leave those out"),
        ({"plan": mcsd.Plan(), "tree": "4x2x2"}, "leave those out"),
        ({"plan": mcsd.Plan(), "min_depth": 2}, "leave those out"),
        ({"plan": mcsd.Plan(tree="2")}, "needs a draft"),
    ],
)
def test_bad_arguments_are_refused(options, cause):
    with pytest.raises(mcsd.InputError, match=cause):
        mcsd.generate(tiny.Bigram.of([0.5, 0.5]), None, [[0, 1, 0]], sampling=GREEDY, **options)


@pytest.mark.parametrize("lengths", [None, [3, 2]])
@pytest.mark.parametrize(("row", "first"), [([9, 9, 6], 9), ([9, 5, 6], 1)])
def test_padding_on_the_left_without_a_mask_is_refused(row, first, lengths):
    run = functools.partial(
        mcsd.generate, draft=None, tokens=np.array([[first, 5, 6], row]), sampling=GREEDY
    )
    with pytest.raises(mcsd.InputError, match=r"row 1 .* pass attention_mask"):
        jax.eval_shape(
            functools.partial(run, lengths=lengths),
            tiny.model(layers=1, pad_token_id=9, bos_token_id=first),
        )


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["model", "eagle3", "explicit mesh"])
def test_refreshed_draft_is_accepted_more_often_and_compiles_nothing_new(kind, compilations):
    placing = (
        {"mesh": jax.make_mesh((2, 2), ("fsdp", "model"))} if kind == "explicit mesh" else None
    )
    target = tiny.model(placing=placing)
    draft = (
        drafters.random(kind, target)
        if kind == "eagle3"
        else tiny.model(noise=0.6, placing=placing)
    )
    run = functools.partial(
        mcsd.generate,
        target,
        tokens=TOKENS,
        lengths=LENGTHS,
        samples=8,
        tree="1",
        max_new_tokens=24,
    )
    fresh = mcsd.refresh_draft(
        target, draft, run(draft, key=jax.random.key(0)), epochs=6, learning_rate=0.02
    )
    key = jax.random.key(1)
    compilations.clear()
    before, after = (run(each, key=key).stats for each in (draft, fresh))
    assert not compilations
    assert (
        np.sum(after.accepted) / np.sum(after.rounds)
        > np.sum(before.accepted) / np.sum(before.rounds) + 0.1
    )
