"""The whole compiled loop, sampled and compared with exact sequence probabilities."""

import collections
import functools
import itertools

import jax
import numpy as np
import pytest

import mcsd_jax as mcsd
from mcsd_jax.core.proposal import Drawing
from mcsd_jax.verify import VERIFIERS
from tests import reference, tiny
from tests.marks import slowly, thoroughly

VOCAB, NEW, ROWS, PROMPT = 4, 4, 3000, [2, 1, 3, 0, 2, 1, 3]
LEAST_P_VALUE = 1e-4
PENALTIES = {"repetition_penalty": 1.6, "presence_penalty": 0.3, "frequency_penalty": 0.4}
# The target's settings and the draft's. Each pair gets its own rows of one batch.
CASES = [
    ({}, {}),
    ({"temperature": 1.5, "top_k": 3}, {"temperature": 0.7, "top_k": 2}),
    ({"temperature": 2.0, "top_p": 0.8, "min_p": 0.2}, {"temperature": 0}),
    ({"temperature": 1.3, **PENALTIES}, PENALTIES),
]


def exact(target, settings):
    answers = list(itertools.product(range(VOCAB), repeat=NEW))
    logits = np.asarray(mcsd.logits(target, [[*PROMPT, *answer] for answer in answers]))[
        :, len(PROMPT) - 1 :
    ]
    filters = {name: value for name, value in settings.items() if name not in PENALTIES}
    penalties = {name: value for name, value in settings.items() if name in PENALTIES}

    def chance(row, answer, place):
        scores = reference.penalised(row[place], PROMPT, answer[:place], **penalties)
        return reference.distribution(scores, **filters)[answer[place]]

    return [
        np.prod([chance(row, answer, place) for place in range(NEW)])
        for row, answer in zip(logits, answers, strict=True)
    ]


def per_row(cases):
    return mcsd.Sampling(
        **{
            name: np.repeat([case.get(name, off) for case in cases], ROWS)
            for name, off in mcsd.Sampling().numbers().items()
        }
    )


def p_values(target, draft, **options):
    generate = functools.partial(
        mcsd.generate,
        samples=ROWS,
        key=jax.random.key(0),
        max_new_tokens=NEW,
        sampling=per_row([case for case, _ in CASES]),
        draft_sampling=per_row([case for _, case in CASES]),
        **options,
    )
    # Outside `jit` the rows would be padded, which is slow for so many.
    result = jax.jit(generate)(target, draft, np.tile(PROMPT, (len(CASES), 1)))
    assert (
        not result.stats.drafted.any()
        or 0 < result.stats.accepted.sum() < result.stats.levels.sum()
    ), "both outcomes must occur"
    outcomes = np.ravel_multi_index(np.asarray(result.tokens).T, (VOCAB,) * NEW).reshape(
        len(CASES), ROWS
    )
    return [
        reference.fit(np.bincount(rows, minlength=VOCAB**NEW), exact(target, settings))
        for rows, (settings, _) in zip(outcomes, CASES, strict=True)
    ]


DEFAULT_RULES = "coupled", "without_replacement"


@pytest.fixture(scope="module")
def models():
    return tiny.model(vocab=VOCAB, layers=1), tiny.model(vocab=VOCAB, layers=1, noise=0.5)


@pytest.mark.parametrize(
    "verifier",
    [*DEFAULT_RULES, *slowly(*(rule for rule in VERIFIERS if rule not in DEFAULT_RULES))],
)
def test_loop_samples_the_target(models, verifier):
    assert min(p_values(*models, tree="3x2", verifier=verifier)) > LEAST_P_VALUE


def test_plain_decoding_samples_the_target(models):
    assert min(p_values(models[0], None)) > LEAST_P_VALUE


@pytest.mark.parametrize(
    ("tree", "judges_drawn"),
    [
        ("2x2x1", False),
        ("dynamic:size=6,depth=3", True),
        *thoroughly(("1x1x1", False), ("dynamic:size=6,depth=3", False)),
    ],
)
@pytest.mark.slow
def test_loop_with_a_random_head_samples_the_target(models, tree, judges_drawn):
    options = {
        "head": tiny.random_head(models[1], judges_drawn=judges_drawn),
        "stop_threshold": 0.5,
        "min_depth": 1,
    }
    assert min(p_values(*models, tree=tree, **options)) > LEAST_P_VALUE


@pytest.mark.slow
def test_dynamic_tree_from_an_int8_draft_samples_the_target(models):
    target, draft = models
    options = {"tree": "dynamic:size=6,depth=3", "verifier": "traversal", "min_depth": 1}
    assert min(p_values(target, mcsd.quantize(draft), **options)) > LEAST_P_VALUE


@pytest.mark.parametrize("verifier", [None, *thoroughly("traversal", "univer")])
@pytest.mark.slow
def test_loop_with_look_up_drafts_samples_the_target(models, verifier):
    target, draft = models
    options = {"tree": "2x2", "verifier": verifier} if verifier else {}
    assert min(p_values(target, verifier and draft, lookup=True, **options)) > LEAST_P_VALUE


@pytest.mark.parametrize(
    ("verifier", "tree"),
    [("traversal", "dynamic:size=5,depth=3"), *thoroughly(("univer", "2x2x1"))],
)
@pytest.mark.slow
def test_every_addition_at_once_on_a_mesh_samples_the_target(models, verifier, tree):
    if jax.device_count() < 4:
        pytest.skip("needs 4 devices")
    mesh = mcsd.make_mesh(data=2, model=2)
    target = tiny.model(vocab=VOCAB, layers=1, placing={"mesh": mesh})
    draft = tiny.model(
        vocab=VOCAB, layers=1, noise=0.5, placing={"mesh": mesh, "replicate": verifier == "univer"}
    )
    options = {
        "head": tiny.random_head(draft),
        "stop_threshold": 0.5,
        "min_depth": 1,
        "lookup": True,
    }
    cheaper = mcsd.keep_tokens(mcsd.quantize(draft), 3 if verifier == "univer" else 2)
    assert min(p_values(target, cheaper, tree=tree, verifier=verifier, **options)) > LEAST_P_VALUE


@pytest.mark.slow
def test_rows_that_begin_to_speculate_in_mid_answer_sample_the_target():
    """Short rows end first, so the last ones move to the tail at a point that depends on the others' samples."""
    p, q, rows = np.array([[0.6, 0.1, 0.3], [0.2, 0.5, 0.3], [1, 0, 0]]), [0.2, 0.7, 0.1], 4000
    plan = mcsd.Plan(tree="2x1", verifier="traversal", tail_rows=rows * 3 // 5)
    options = {"plan": plan, "slots": rows, "samples": rows, "max_new_tokens": 5, "eos_ids": [2]}
    result = mcsd.generate(
        tiny.Bigram.of(p), tiny.Bigram.of(q), [[0]], key=jax.random.key(0), **options
    )
    texts = [
        (*start, 2) for length in range(5) for start in itertools.product((0, 1), repeat=length)
    ]
    texts += itertools.product((0, 1), repeat=5)
    found = collections.Counter(tuple(row[row >= 0].tolist()) for row in np.asarray(result.tokens))
    assert (
        0.3 < (result.stats.drafted > 0).mean() < 0.6
        and result.stats.accepted.any()
        and found.keys() <= set(texts)
    )
    expected = [p[(0, *text[:-1]), text].prod() for text in texts]
    assert reference.fit(np.array([found[text] for text in texts]), expected) > LEAST_P_VALUE


@pytest.mark.slow
def test_chi_square_rejects_a_rule_that_assumes_the_wrong_q(models):
    wrong = mcsd.Verifier(Drawing.WITHOUT_REPLACEMENT, VERIFIERS["with_replacement"].judge)
    assert min(p_values(*models, tree="3x2", verifier=wrong)) < 1e-9


@pytest.mark.parametrize("verifier", ["without_replacement", "with_replacement", "naive"])
def test_top_picks_are_not_taken_for_draws(verifier):
    for tree, p, q in [("1", [0.6, 0.4], [0.8, 0.2]), ("2", [0.51, 0.49], [0.51, 0.49])]:
        result = mcsd.generate(
            tiny.Bigram.of(p),
            tiny.Bigram.of(q),
            np.zeros((200, 1), int),
            key=jax.random.key(0),
            max_new_tokens=100,
            tree=tree,
            verifier=verifier,
            draft_sampling=tiny.GREEDY,
        )
        assert reference.fit(np.bincount(np.ravel(result.tokens)), p) > LEAST_P_VALUE
