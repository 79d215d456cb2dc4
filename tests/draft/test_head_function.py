"""A function in the place of a trained acceptance head."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import Partial

import mcsd_jax as mcsd
from mcsd_jax.lab.bench.sweep import sweep
from mcsd_jax.lab.tune.estimate import Estimator
from mcsd_jax.text.prompt_files import PromptRow
from tests import tiny
from tests.tiny import GREEDY

MODEL = tiny.Bigram.of([0.2, 0.8])


def levels(head, **settings):
    settings = {
        "sampling": GREEDY,
        "tree": "chain:10",
        "min_depth": 1,
        "stop_threshold": 0.5,
        **settings,
    }
    return mcsd.generate(
        MODEL, MODEL, [[0]], max_new_tokens=1, head=head, **settings
    ).stats.levels.tolist()


def test_chain_stops_by_the_function_and_its_numbers_compile_nothing():
    traces = []

    def scaled(q, token, scale):
        traces.append(scale)
        return scale * q[token]

    # 0.8 ** 4 and 0.6 ** 2 are the first powers under 0.5, and a chance over 1 counts as 1.
    found = [levels(Partial(scaled, scale=scale)) for scale in (1.0, np.float64(0.75), 5.0, np.nan)]
    assert found == [[4], [2], [10], [1]]
    assert len(traces) == 1


def test_function_sees_the_drafts_distribution_without_the_shared_noise():
    sampled = {"sampling": mcsd.Sampling(), "key": jax.random.key(0), "verifier": "coupled"}
    assert levels(lambda q, token: q.max(), **sampled) == [4]


@pytest.mark.parametrize(
    ("draft", "head", "cause"),
    [
        (MODEL, lambda q, token: q, r"must return one number.*shape \(2,\)"),
        (MODEL, lambda q, token: None, "must return one number.*NoneType"),
        (MODEL, 0.5, "or a function of q and a token; got float"),
        (mcsd.SuffixDrafter.build(capacity=64), lambda q, token: 1.0, "shapes its own tree"),
    ],
)
def test_bad_head_is_refused(draft, head, cause):
    with pytest.raises((mcsd.InputError, mcsd.InputTypeError), match=cause):
        mcsd.generate(MODEL, draft, [[0]], sampling=GREEDY, head=head)


@pytest.mark.slow
def test_dynamic_tree_stays_exact_under_a_function_that_favours_a_token():
    draft = tiny.Bigram.of([[0.5, 0.3, 0.2], [0.1, 0.2, 0.7], [0.3, 0.4, 0.3]])
    tree = "dynamic:size=4,depth=2,beam=2,children=2"
    mcsd.check_drafter(
        draft, draft, head=lambda q, token: 3.0 * (token == 1) + q[token] - 0.25, tree=tree
    )


@pytest.mark.slow
def test_function_stops_a_block_drafter(folders, drafter_folder):
    target = mcsd.load_model(folders[0])
    drafter = mcsd.load_drafter(drafter_folder, target)
    settings = {
        "sampling": GREEDY,
        "tree": "1x1x1",
        "verifier": "coupled",
        "min_depth": 1,
        "max_new_tokens": 1,
    }
    for chance, drafted in ((0.0, 1), (1.0, 3)):
        result = mcsd.generate(
            target, drafter, [[1, 2]], head=Partial(constant, chance), **settings
        )
        assert result.stats.drafted.tolist() == [drafted]


def constant(chance, q, token):
    return chance * jnp.sum(q)


@pytest.mark.slow
def test_comparisons_and_sweeps_follow_the_function(tmp_path, monkeypatch):
    model = tiny.Bigram.of(np.arange(258) == 7)
    pipeline = mcsd.Pipeline(model, model, tiny.tokenizer(), head=Partial(constant, 0.0))
    plan = {"tree": "1x1x1", "min_depth": 1}
    settings = {"temperature": 0, "max_new_tokens": 8, "progress": False}

    def compare(chance):
        systems = {"shared": plan, "own": {"head": Partial(constant, chance), **plan}}
        return mcsd.compare(
            pipeline, ["Hi"], systems, plain=False, out=tmp_path / "out.json", **settings
        )

    assert [row["tokens_per_call"] for row in compare(1.0).to_dict()["summary"]] == [2, 4]
    with pytest.raises(mcsd.InputError, match="differs in heads"):
        compare(0.5)

    monkeypatch.setattr(
        Estimator,
        "time",
        lambda _, plans, runs: {name: [1.0] for run in runs for name in run["calls"]},
    )
    plans = [mcsd.Plan(use_head=use_head, **plan) for use_head in (True, False)]
    report = sweep(
        pipeline,
        [PromptRow("Hi", "prompts")],
        plans,
        temperatures=[0],
        max_new_tokens=8,
        progress=False,
    )
    assert [row["tokens_per_call"] for row in report["summary"]] == [1, 2, 4]
