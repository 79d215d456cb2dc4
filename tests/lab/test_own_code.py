"""Stored work is resumed with the same code of one's own, and refused once any of that code has changed."""

import dataclasses
import functools
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mcsd_jax as mcsd
from mcsd_jax.lab.bench import turns
from mcsd_jax.lab.corpus.answering import training_corpus
from mcsd_jax.lab.corpus.identity import model_code_identity, plan_code_identity
from mcsd_jax.pipeline.job import Job
from mcsd_jax.verify import VERIFIERS
from tests import tiny
from tests.marks import thoroughly

pytestmark = pytest.mark.slow


def helper(values):
    return values * 1.0


def edit_helper(monkeypatch):
    monkeypatch.setattr(sys.modules[__name__], "helper", lambda values: values * 0.5)


def rule(scale=1.0):
    def judge(proposal, p, coins):
        return VERIFIERS["naive"].judge(proposal, p, helper(coins) * scale)

    return mcsd.Verifier("with_replacement", judge)


def rule_with_data(scale):
    def judge(scale, proposal, p, coins):
        return VERIFIERS["naive"].judge(proposal, p, coins * scale)

    return mcsd.Verifier("with_replacement", jax.tree_util.Partial(judge, scale), "scaled")


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Waves(mcsd.Expander):
    def expand(self, state, work, frontier, context):
        angles = frontier.tokens[..., None] * jnp.arange(context.target.vocab_size)
        return frontier.tokens[..., None], helper(jnp.cos(angles)), work


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Scaled(tiny.Bigram):
    def logits(self, hidden):
        return helper(hidden)


def scaling(logits, prefix):
    return helper(logits)


def scaling_on_host(logits, prefix):
    shape = jax.ShapeDtypeStruct(logits.shape, logits.dtype)
    return jax.pure_callback(
        lambda logits: helper(np.asarray(logits)), shape, logits, vmap_method="sequential"
    )


def model(kind=tiny.Bigram):
    return kind.of(np.ones(258) / 258)


@pytest.fixture
def compare(tmp_path, monkeypatch):
    """Compares with nothing compiled or timed, since only the report's settings matter here."""
    counts = {"seconds": 1.0, "tokens": 2, "rounds": 1}
    monkeypatch.setattr(Job, "warm_up", lambda *_, **__: 0)
    monkeypatch.setattr(turns, "_time_ours", lambda *_: counts)
    pipeline = mcsd.Pipeline(model(), model(), tiny.tokenizer())
    out = tmp_path / "out.json"
    return lambda **own: mcsd.compare(
        pipeline, ["Hi"], {"mine": own}, max_new_tokens=2, out=out
    ).to_dict()


@pytest.mark.parametrize(
    "own",
    [
        lambda: {"verifier": rule()},
        lambda: {"draft": mcsd.TreeDrafter(Waves())},
        lambda: {"draft": model(Scaled)},
        lambda: {"processor": scaling},
        lambda: {"processor": scaling_on_host},
    ],
    ids=["rule", "drafter", "draft model", "processor", "host callback"],
)
def test_a_comparison_is_refused_once_a_helper_of_its_code_is_edited(compare, monkeypatch, own):
    assert compare(tree="1", **own()) == compare(tree="1", **own())
    edit_helper(monkeypatch)
    with pytest.raises(mcsd.InputError, match="is from a run that differs in"):
        compare(tree="1", **own())


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({"verifier": rule(1.0)}, {"verifier": rule(0.5)}),
        (
            {"verifier": rule(np.ones(2, np.float32))},
            {"verifier": rule(np.arange(2, dtype=np.float32))},
        ),
        ({"verifier": rule_with_data(1.0)}, {"verifier": rule_with_data(0.5)}),
        ({"head": lambda q, token: q.max()}, {"head": lambda q, token: q[token]}),
        ({"verifier": "naive"}, {}),
        ({}, {"seed": 1}),
        ({}, {"chat": False}),
        ({}, {"prefix_cache": True}),
    ],
)
def test_a_comparison_is_refused_with_another_closure_or_option(compare, first, second):
    compare(tree="1", **first)
    with pytest.raises(mcsd.InputError, match="is from a run that differs in"):
        compare(tree="1", **second)


def test_stored_answers_of_an_edited_model_are_refused(tmp_path, monkeypatch):
    pipeline = mcsd.Pipeline(model(Scaled), None, tiny.tokenizer())
    settings = {"answers": ["Yes"] * 3, "seed": 0, "progress": False}
    corpus = functools.partial(training_corpus, pipeline, ["a", "b", "c"], tmp_path, **settings)
    with corpus() as opened:
        stage = opened.stage_folder("training", {}, pipeline.target)
    with corpus() as opened:
        edit_helper(monkeypatch)
        assert opened.stage_folder("training", {}, pipeline.target) != stage
    with pytest.raises(mcsd.InputError, match="differs in target code"), corpus():
        pass


@pytest.mark.parametrize("ways", [None, *thoroughly(2)])
def test_our_own_code_has_no_identity_so_that_reports_outlast_a_release(
    folders, drafter_folder, ways
):
    for draft in (folders[1], drafter_folder, "suffix"):
        pipeline = mcsd.Pipeline.from_pretrained(
            folders[0], draft, mesh=ways and mcsd.make_mesh(model=ways)
        )
        plan = mcsd.Plan(tree="own" if draft == "suffix" else "1", int8_draft=draft is folders[1])
        assert model_code_identity(pipeline.target) is None
        assert plan_code_identity(pipeline.planner, plan) is None
