"""A replay must count what a real run would have."""

import dataclasses
import types

import jax
import numpy as np
import pytest

import mcsd_jax as mcsd
from mcsd_jax.decode.arguments import make_decoder
from mcsd_jax.lab import replay
from mcsd_jax.lab.corpus.answering import answers_to
from mcsd_jax.lab.corpus.states import Text
from mcsd_jax.lab.corpus.stored import Corpus
from mcsd_jax.lab.tune.estimate import Estimator, comparable, seconds_of, speed_ratio
from tests import tiny
from tests.marks import thoroughly

pytestmark = pytest.mark.slow

PROMPTS = ["One", "Two words", "And three more"]


@pytest.mark.parametrize(
    "plan",
    [
        mcsd.Plan(tree="2x1x1x1x1", stop_threshold=0.99, min_depth=1),
        mcsd.Plan(tree="dynamic:size=4", lookup=True, draft_vocabulary=200),
        mcsd.Plan(tree="dynamic:size=4", verifier="coupled", node_threshold=0.2),
    ],
)
def test_greedy_or_coupled_replay_has_the_counts_of_the_real_run(pipeline, plan):
    job = pipeline.prepare(
        PROMPTS,
        max_new_tokens=24,
        plan=plan,
        temperature=0.8 * (plan.verifier == "coupled"),
        seed=3,
    )
    with answers_to(pipeline, job, None, progress=False) as answers:
        runs = Estimator(pipeline, answers, job, 1).count(plan)
    for run, answer in zip(runs, job.answers(), strict=True):
        real = dataclasses.asdict(answer.stats)
        # A replay cannot know what would have followed the answer's end.
        assert all(run[name] == real[name] for name in real.keys() - {"surplus"})
        scoring = sum(
            count
            for name, count in run["calls"].items()
            if name.startswith("target") and name[-1].isdigit()
        )
        assert (scoring, run["tokens"]) == (answer.stats.rounds, len(answer.tokens))


@pytest.mark.parametrize(
    ("tree", "verifier"),
    [
        ("dynamic:size=5,depth=3", "without_replacement"),
        *thoroughly(("3x2", "with_replacement"), ("2x1", "naive")),
    ],
)
def test_sampled_replay_has_the_mean_counts_of_real_runs(tmp_path, tree, verifier):
    random, rows, new = np.random.default_rng(0), 2000, 16
    target, draft = (tiny.Bigram.of(random.dirichlet(np.ones(5), size=5)) for _ in range(2))
    options = {"max_new_tokens": new, "sampling": mcsd.Sampling(temperature=0.8)}
    plain = mcsd.generate(target, None, [[1, 2]] * rows, key=jax.random.key(0), **options)
    corpus = Corpus.open(tmp_path, target, {"max_new_tokens": new}, rows, None)
    for index, tokens in enumerate(np.asarray(plain.sequences)):
        corpus.add(index, Text(tokens[tokens >= 0], 2))
    answers = corpus.answers(range(rows))
    plan = {"tree": tree, "verifier": verifier, "min_depth": 1}
    decoder = make_decoder(target, draft, mcsd.Plan(**plan), max_new_tokens=new)
    replayed = replay.replay(decoder, answers, options["sampling"], mcsd.Plan(**plan), 0)
    real = mcsd.generate(
        target, draft, [[1, 2]] * rows, key=jax.random.key(5), **options, **plan
    ).stats
    for name in ("rounds", "drafted", "draft_calls"):
        ours, theirs = getattr(replayed, name).sum(1), np.asarray(getattr(real, name))
        assert (
            abs(ours.mean() - theirs.mean())
            < 4 * np.sqrt((ours.var() + theirs.var()) / rows)
            < 0.04 * theirs.mean()
        )


def test_replay_honours_end_tokens_stop_strings_and_the_drafts_settings(pipeline):
    plan = mcsd.Plan(tree="2x1")
    whole = pipeline.generate(PROMPTS, max_new_tokens=24, plan=plan, batch_size=1)
    stop = next(letter for letter in whole[1].text[3:] if letter != "\ufffd")
    blind = mcsd.Sampling(temperature=0, logit_bias={0: 99.0, 1: 99.0})
    for settings in ({"eos_ids": whole[0].tokens[5:6]}, {"stop": stop}, {"draft_sampling": blind}):
        job = pipeline.prepare(PROMPTS, max_new_tokens=24, plan=plan, batch_size=1, **settings)
        with answers_to(pipeline, job, None, progress=False) as answers:
            replayed = [
                (run["tokens"], run["rounds"])
                for run in Estimator(pipeline, answers, job, 1).count(plan)
            ]
        real, usual = (
            [(len(each.tokens), each.stats.rounds) for each in run]
            for run in (job.answers(), whole)
        )
        assert replayed == real != usual


@pytest.mark.slow
def test_a_replay_prices_attention_to_the_context_that_its_answers_have(pipeline, monkeypatch):
    def timings(timers, repeats):
        """A byte of the cache takes a second for each token of the row, and all else is free."""
        return {role: {1: [float(role.startswith("used cache"))] * repeats} for role in timers}

    monkeypatch.setattr("mcsd_jax.planning.timers.run", timings)
    monkeypatch.setattr(
        "mcsd_jax.planning.timers.ModelTimer", lambda *_: types.SimpleNamespace(baseline=None)
    )
    plan = mcsd.Plan(tree="1x1")
    job = pipeline.prepare(
        [[5] * 10, [5] * 190], max_new_tokens=20, plan=plan, temperature=0, batch_size=1
    )
    with answers_to(pipeline, job, None, progress=False) as answers:
        estimator = Estimator(pipeline, answers, job, 1)
        short, long = estimator.count(plan)
        costs = estimator.time([plan], [short, long], repeats=1)
    further = 190 + long["tokens"] / 2 - 128
    target, draft = (
        model.init_cache(1, 1).bytes_per_row(further) for model in (pipeline.target, pipeline.draft)
    )
    assert seconds_of(short, costs) == 0
    assert seconds_of(long, costs) == pytest.approx(
        3 * target * long["rounds"] + 2 * draft * long["draft_calls"]
    )


def test_attention_counts_for_no_run_beside_one_from_a_release_that_left_it_out():
    old = {"calls": {"target, 1": 3}}
    new = {"context": 500, "calls": {"target, 8": 2, "used cache of the target, 8": 9000}}
    assert comparable([new]) == [new]
    assert [run["calls"] for run in comparable([old, new])] == [{"target, 1": 3}, {"target, 8": 2}]


def test_speed_follows_from_calls_and_their_costs():
    costs = {
        "target, 1": [1.0] * 3,
        "target, 8": [1.4, 1.6, 9.0],
        "draft, 2": [0.1] * 3,
        "target, prefill": [0.5] * 3,
    }
    plain = [{"calls": {"target, 1": 12, "target, prefill": 4}}] * 2
    tree = [{"calls": {"target, 8": 3, "draft, 2": 5, "target, prefill": 4}}] * 2
    assert speed_ratio(tree, plain, costs, prefill=False)["ratio"] == pytest.approx(12 / 5)
    assert speed_ratio(tree, plain, costs) == {
        "ratio": pytest.approx(2),
        "interval": pytest.approx([14 / 29.5, 14 / 6.7]),
    }
