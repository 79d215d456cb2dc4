import dataclasses
import itertools
import json

import jax
import numpy as np
import pytest

import mcsd_jax as mcsd
from mcsd_jax.core.tree import parse_tree
from mcsd_jax.planning import auto, costs, measure
from mcsd_jax.planning.measure import measure as really_measure
from tests import tiny

ACCELERATOR = {
    "target": {1: 1.0, 8: 1.0, 16: 1.02, 32: 1.05, 64: 1.3},
    "draft": {2: 0.2, 8: 0.2},
    "int8_draft": {8: 0.2},
}


@pytest.mark.parametrize(
    ("changes", "size", "int8"),
    [
        ({}, 8, True),
        (ACCELERATOR, 32, False),
        ({"acceptance": 0.02}, None, False),  # too weak
        ({"acceptance": 0.03, "target": {1: 1.0, 4: 0.7}}, None, False),  # as weak, with a noisy plain step
        ({"draft": {2: 0.8}, "int8_draft": {}}, None, False),  # too slow
        ({"batch": 32, "target": {1: 1.0, 2: 1.9}}, None, False),  # the device is busy already
    ],
)
def test_plan_follows_the_costs_and_says_why(changes, size, int8):
    measured = tiny.measurement(**changes)
    plan, reason = auto.choose(measured, use_head=False)
    assert (plan.tree and parse_tree(plan.tree).size, plan.int8_draft) == (size, int8)
    assert str(plan) in reason and f"{measured.acceptance:.0%}" in reason and "\n" not in reason


def test_dearer_draft_stops_sooner():
    plans = [auto.choose(tiny.measurement(int8_draft={2: cost}), use_head=False)[0] for cost in (0.02, 0.13)]
    assert plans[0].stop_threshold > plans[1].stop_threshold


@pytest.mark.parametrize(("acceptance", "depth"), [(0.3, 4), (0.6, 2), (0.9, 4)])
def test_expected_tokens_are_those_of_the_best_of_all_trees(acceptance, depth):
    tried = np.cumprod([1, *(1 - acceptance * odds for odds in auto._SIBLING_ODDS)])

    def tokens(tree):
        worth = [1.0]
        for parent, rank in zip(tree.parents[1:], tree.ranks[1:], strict=True):
            worth.append(worth[parent] * (tried[rank] - tried[rank + 1]))
        return sum(worth)

    trees = [mcsd.Tree([-1, *parents]) for parents in itertools.product(*map(range, range(1, 5)))]
    best = max(tokens(tree) for tree in trees if tree.depth <= depth)
    assert auto.expected_tokens(acceptance, 5, depth) == pytest.approx(best)


def test_measurement_is_kept_per_pair_and_batch(pipeline, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("MCSD_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr("mcsd_jax.pipeline.pipeline.keep_compiled_programs", lambda: None)
    batches = []
    monkeypatch.setattr(measure, "measure", lambda *given: batches.append(given[-1]) or tiny.measurement())

    def plans(draft, *counts):
        fresh = mcsd.Pipeline(pipeline.target, draft, pipeline.tokenizer)
        return [fresh.prepare(["Hi"] * count, tree="auto").plan for count in counts]

    assert plans(pipeline.draft, 1, 1, 2) == plans(pipeline.draft, 1) * 3
    assert (batches, capsys.readouterr().err.count("picked")) == ([1, 2], 3)
    plans(jax.tree.map(lambda weight: 2 * weight, pipeline.draft), 1)
    for path in (tmp_path / "measurements").iterdir():
        path.write_text(json.dumps(json.loads(path.read_text()) | {"target": {}}))
    plans(pipeline.draft, 1)
    assert batches == [1, 2, 1, 1]


def test_settings_for_a_draft_do_no_harm_where_plain_decoding_is_picked(pipeline, monkeypatch):
    monkeypatch.setattr(measure, "measure", lambda *_: tiny.measurement(acceptance=0.0))
    fresh = mcsd.Pipeline(pipeline.target, pipeline.draft, pipeline.tokenizer, head=tiny.random_head(pipeline.draft))
    job = fresh.prepare(["Hi"], stop_threshold=0.5, int8_draft=True)
    assert (job.plan.tree, fresh.planner.decoder(job.plan, 1).drafter.size) == (None, 1)


@pytest.mark.parametrize("sharded", [False, True])
def test_real_measurement_times_every_call_and_tells_a_useless_draft(folders, pipeline, sharded):
    if sharded:
        if jax.device_count() < 4:
            pytest.skip("needs 4 devices")
        mesh = jax.make_mesh((2, 2), ("data", "model"))
        pipeline = mcsd.Pipeline.from_pretrained(*folders, dtype="float32", mesh=mesh)
    measured = really_measure(pipeline.target, pipeline.target, pipeline.tokenizer, 1)
    assert measured.acceptance == pytest.approx(1, abs=1e-4)
    assert measure._from_json(json.loads(json.dumps(dataclasses.asdict(measured)))) == measured
    assert measured.int8_draft.keys() == measured.draft.keys() and {1} < measured.target.keys()
    assert measure.estimate_acceptance(pipeline.target, tiny.Bigram.of(np.eye(264)[0]), pipeline.tokenizer) < 0.05


def test_cost_of_a_call_scales_its_timed_layers_to_all_and_leaves_out_the_round_trip(monkeypatch):
    call, clock = costs.Call(tiny.model(layers=12), [1, 2], batch=1, width=2), iter([9.0, 1.0, 4.0, 1.5])
    monkeypatch.setattr(costs, "seconds_of", lambda function: next(clock))  # a warm-up, nothing, 6 layers, the output
    assert call() == 2 * (4 - 1) + (1.5 - 1)
