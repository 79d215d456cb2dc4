"""A lossy rule: its numbers are data, and a comparison says how far its text moves."""

import numpy as np
import pytest
from jax.tree_util import Partial

import mcsd_jax as mcsd
from mcsd_jax.lab.bench.drift import drift_totals
from mcsd_jax.verify import VERIFIERS
from tests import tiny

TRACES = []
TARGET = tiny.Bigram.of(np.pad([0.7, 0.2, 0.1], (0, 255)))
DRAFT = tiny.Bigram.of(np.pad([0.1, 0.2, 0.7], (0, 255)))


def lenient(proposal, p, coins, lenience):
    TRACES.append(lenience)
    return VERIFIERS["without_replacement"].judge(proposal, p, coins * lenience)


def rule(lenience):
    return mcsd.Verifier("without_replacement", Partial(lenient, lenience=lenience))


@pytest.mark.parametrize(
    ("settings", "expected_logprob", "ruled_out"),
    [
        ({"temperature": 0}, np.log(0.7), 2),
        ({"temperature": 1}, np.log([0.7, 0.2, 0.1]) @ [0.7, 0.2, 0.1], 0),
        ({"temperature": 1, "top_k": 2}, np.log([0.7, 0.2]) @ [7 / 9, 2 / 9], 1),
    ],
)
def test_drift_is_measured_against_what_the_settings_would_sample(
    settings, expected_logprob, ruled_out
):
    job = mcsd.Pipeline(TARGET, None, tiny.tokenizer()).prepare("Hi", plan=mcsd.Plan(), **settings)
    totals = drift_totals(TARGET, job.tasks, [[0, 1, 2]])
    excess = 3 * expected_logprob - np.log([0.7, 0.2, 0.1]).sum()
    assert totals == pytest.approx({"excess_surprise": excess, "ruled_out": ruled_out}, abs=1e-5)


def test_sweep_over_a_rules_number_compiles_once_and_shows_the_loss():
    pipeline = mcsd.Pipeline(TARGET, DRAFT, tiny.tokenizer())
    settings = {
        "tree": "1x1",
        "temperature": 1,
        "max_new_tokens": 64,
        "plain": False,
        "progress": False,
    }
    TRACES.clear()
    systems = {
        name: {"verifier": rule(lenience)} for name, lenience in (("exact", 1.0), ("lossy", 0.1))
    }
    report = mcsd.compare(pipeline, ["Hi"] * 8, systems, **settings)
    assert len(TRACES) == 1
    exact, lossy = report.to_dict()["summary"]
    assert exact["excess_surprise"]["interval"][0] < 0 < exact["excess_surprise"]["interval"][1]
    # Every draft is accepted, and those two tokens in three cost 1.17 nats more than the target's own.
    assert lossy["excess_surprise"]["mean"] == pytest.approx(2 / 3 * 1.17, abs=0.1)
    assert "excess surprise" in report.table()


def test_rule_is_named_for_its_numbers_and_checked_with_them():
    assert rule(0.5).name == "lenient(lenience=0.5)"
    mcsd.check_verifier(rule(1.0), trees=["1"])
    with pytest.raises(mcsd.InputError):
        mcsd.check_verifier(rule(0.5), trees=["1"])
