import dataclasses
import json

import jax
import numpy as np
import pytest

import mcsd_jax as mcsd
from mcsd_jax.core.tree import parse_tree
from mcsd_jax.decode.result import Stats
from mcsd_jax.draft.convert import as_drafter
from mcsd_jax.kernels.billing import Billing
from mcsd_jax.planning import auto, measure
from mcsd_jax.planning.costs import CacheUse, Costs, Rounds
from mcsd_jax.planning.forecast import Thresholds, forecast
from mcsd_jax.planning.measure import measure as really_measure
from mcsd_jax.planning.steering import AdaptiveSteering, CostEstimate, Load, Phase
from tests import tiny
from tests.planning import devices

ACCELERATOR = {"target": {1: 1.0, 32: 1.05, 64: 1.6}, "draft": {64: 0.2}, "int8 draft": {64: 0.2}}
CPU = {
    "target": {1: 1.0, 2: 1.05, 8: 2.4, 32: 8.4},
    "draft": {2: 0.3, 16: 1.5},
    "int8 draft": {2: 0.15, 16: 0.7},
}
OBSERVE = AdaptiveSteering.observe  # The other tests keep the clock from it.


@pytest.mark.parametrize(
    ("curves", "changes", "slots", "sizes", "int8"),
    [
        (CPU, {}, 1, range(3, 5), True),
        (ACCELERATOR, {}, 1, [32], False),
        (CPU, {"acceptance": 0.02}, 1, [None], False),  # too weak
        # This is as weak, with a noisy plain step.
        (
            {"target": {1: 1.0, 4: 0.7}},
            {"acceptance": 0.03},
            1,
            [None],
            False,
        ),
        (CPU | {"draft": {2: 1.2}, "int8 draft": {2: 1.1}}, {}, 1, [None], False),  # too slow
        (CPU, {}, 32, [None], False),  # the device is busy already
        (CPU, {"data_ways": 32}, 32, range(3, 5), True),  # each device has one row
    ],
)
def test_plan_follows_the_costs_and_says_why(curves, changes, slots, sizes, int8):
    measured = tiny.measurement(curves, **changes)
    plan, reason = auto.choose(measured, slots)
    assert (plan.tree and parse_tree(plan.tree).size) in sizes and plan.int8_draft == int8
    assert str(plan) in reason and f"{measured.acceptance:.0%}" in reason and "\n" not in reason


def test_a_chain_is_picked_where_no_tree_beats_it():
    assert auto.choose(tiny.measurement({"target": {1: 1.0, 2: 1.0, 3: 9.0}}), 1)[0].tree == "1"


def test_dearer_draft_stops_sooner_and_dearer_nodes_are_pruned():
    plans = [
        auto.choose(tiny.measurement({"int8 draft": {2: cost}}), 1)[0] for cost in (0.005, 0.13)
    ]
    assert plans[0].stop_threshold > plans[1].stop_threshold
    assert (
        auto.choose(tiny.measurement(CPU, billing=Billing.LIVE_TOKENS), 1)[0].node_threshold >= 0.2
    )


@pytest.mark.parametrize("acceptance", [0.3, 0.6, 0.9])
def test_forecast_of_a_chain_is_the_geometric_sum_and_a_tree_adds_to_it(acceptance):
    chain, tree = (
        forecast(parse_tree(each), Thresholds(), acceptance)
        for each in ("chain:3", "dynamic:size=4")
    )
    assert chain.tokens.mean() == pytest.approx(
        sum(acceptance**depth for depth in range(4)), rel=0.03
    )
    assert set(chain.nodes) == set(tree.nodes) == {4} and tree.tokens.mean() > chain.tokens.mean()


@pytest.mark.parametrize(
    ("billing", "target", "draft", "passes"),
    [(Billing.LIVE_TOKENS, 3 + 2, 2 * 1.5, 3), (Billing.WHOLE_SHAPE, 4 * 5, 2 * 4, 8)],
)
def test_a_round_costs_what_it_holds_or_else_its_narrowest_compiled_width(
    billing, target, draft, passes
):
    # Each call costs in proportion to its tokens.
    costs = Costs({"target": {1: 1.0}, "draft": {1: 0.1}, "sampling": {1: 0.001}})
    rounds = Rounds(slots=4, widths=(2, 5, 8), billing=billing, draft="draft", fed=2)
    seconds = costs.seconds(rounds.calls(nodes=np.array([3, 2]), levels=np.array([2, 1])))
    assert seconds == pytest.approx(target + 2 * 0.1 * draft + 0.001 * 4 * (passes + 2 * 2 * 2))


def steered(slots):
    draft = {2: 0.35, 16: 1.5} if slots == 1 else {2: 0.05, 16: 0.7}
    measured = tiny.measurement(
        CPU | {"int8 draft": draft, "draft": {2: 1.0}}, billing=Billing.LIVE_TOKENS
    )
    return AdaptiveSteering(auto.choose(measured, slots)[0], slots, measured, CostEstimate())


def run_rounds(steering, tokens_per_round, seconds=None):
    phase, one = steering.choose(Load(1, 1000, 100)), np.ones(1, int)
    tokens, drafted = (tokens_per_round, 2) if phase.speculates else (1, 0)
    added = Stats(
        16 * one, 16 * drafted * one, 16 * drafted * one, 0 * one, 0 * one, 16 * drafted * one
    )
    OBSERVE(steering, added, 16 * tokens * one, seconds and seconds[phase.speculates])
    return phase


def test_steering_follows_the_running_rows():
    steering = steered(8)
    phases = [steering.choose(Load(rows, 100 * rows, 100 * rows)) for rows in (20, 1, 8)]
    assert phases == [Phase(8, False), Phase(2, True), Phase(8, False)]


@pytest.mark.parametrize(
    ("ahead", "held", "speculates"), [(5, 500, False), (500, 500, True), (5, 5, True)]
)
def test_a_tail_speculates_only_if_it_is_long_enough_to_pay_for_the_drafts_prefill(
    ahead, held, speculates
):
    assert steered(8).choose(Load(1, ahead, held)).speculates == speculates


def test_the_drafts_prefill_is_not_divided_by_a_meshs_data_axis():
    measured = tiny.measurement(
        CPU | {"int8 draft": {2: 0.05, 16: 0.7}}, billing=Billing.LIVE_TOKENS, data_ways=4
    )
    steering = AdaptiveSteering(auto.choose(measured, 32)[0], 32, measured, CostEstimate())
    assert not steering.choose(Load(4, 4 * 50, 4 * 200)).speculates
    assert steering.choose(Load(3, 4 * 50, 200)).speculates


@pytest.mark.parametrize(
    ("reads_unused", "cache", "speculates"),
    [
        (False, CacheUse(100, 8192), True),
        (False, CacheUse(8000, 8192), False),
        (True, CacheUse(100, 256), True),
        (True, CacheUse(100, 8192), False),
    ],
)
def test_steering_drops_a_draft_whose_attention_has_grown_too_dear(reads_unused, cache, speculates):
    attention = devices.attention(
        target={1: 1e-5, 8: 2e-5}, draft={2: 4e-4}, reads_unused=reads_unused
    )
    measured = tiny.measurement(attention, cache_sizes={"target": {2**31: 1}, "draft": {2**31: 1}})
    steering = AdaptiveSteering(auto.choose(measured, 1)[0], 1, measured, CostEstimate())
    assert steering.choose(Load(1, 1000, 100, CacheUse(100, 256))).speculates
    assert steering.choose(Load(1, 1000, 100, cache)).speculates == speculates


def test_steering_drops_a_drafter_that_is_not_accepted_and_tries_it_again_later():
    steering = steered(1)
    assert all(run_rounds(steering, 3).speculates for _ in range(20)) and steering.acceptance > 0.8
    speculated = [run_rounds(steering, 1).speculates for _ in range(120)]
    assert not speculated[12] and 0 < np.mean(speculated[12:]) < 0.25


def test_steering_learns_from_the_clock_that_a_phase_is_slower_than_it_was_priced():
    steering = steered(1)
    while run_rounds(steering, 1, seconds=(16, 90)).speculates:
        pass
    assert not any(run_rounds(steering, 3, seconds=(16, 90)).speculates for _ in range(120))


def test_measurement_is_kept_per_pair_and_serves_every_batch(
    pipeline, tmp_path, monkeypatch, capsys
):
    monkeypatch.setenv("MCSD_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr("mcsd_jax.pipeline.pipeline.keep_compiled_programs", lambda: None)
    made = []
    monkeypatch.setattr(measure, "measure", lambda *_: made.append(1) or tiny.measurement())

    def plans(draft, *counts):
        fresh = mcsd.Pipeline(pipeline.target, draft, pipeline.tokenizer)
        return [fresh.prepare(["Hi"] * count, tree="auto").plan for count in counts]

    assert plans(pipeline.draft, 1, 1, 2)[:2] == plans(pipeline.draft, 1) * 2
    assert (len(made), capsys.readouterr().err.count("picked")) == (1, 3)
    plans(jax.tree.map(lambda weight: 2 * weight, pipeline.draft), 1)
    for path in (tmp_path / "measurements").iterdir():
        path.write_text(json.dumps(json.loads(path.read_text()) | {"costs": {"curves": {}}}))
    plans(pipeline.draft, 1)
    assert len(made) == 3


def test_settings_for_a_draft_do_no_harm_where_plain_decoding_is_picked(pipeline, monkeypatch):
    monkeypatch.setattr(measure, "measure", lambda *_: tiny.measurement(acceptance=0.0))
    fresh = mcsd.Pipeline(
        pipeline.target, pipeline.draft, pipeline.tokenizer, head=tiny.random_head(pipeline.draft)
    )
    job = fresh.prepare(["Hi"], stop_threshold=0.5, int8_draft=True)
    assert (job.plan.tree, fresh.planner.decoder(job.plan, 1).drafter.size) == (None, 1)


def test_a_pipeline_plans_for_the_length_of_its_prompts(pipeline, monkeypatch):
    attention = devices.attention(target={1: 0.0}, draft={2: 0.01}, reads_unused=False)
    measured = tiny.measurement(attention, cache_sizes={"draft": {devices.ENDLESS: 1}})
    monkeypatch.setattr(measure, "measure", lambda *_: measured)
    fresh = mcsd.Pipeline(pipeline.target, pipeline.draft, pipeline.tokenizer)
    short, long = (fresh.prepare([[5] * length], max_new_tokens=8).plan for length in (10, 500))
    assert short.tree is not None and long.tree is None


def test_a_threshold_or_a_rule_of_the_users_keeps_the_plan_from_adapting(pipeline):
    plans = [
        pipeline.prepare("Hi", **given).plan
        for given in ({}, {"stop_threshold": 0.5}, {"verifier": "naive"})
    ]
    assert [plan.adaptive for plan in plans] == [True, False, False] and plans[
        1
    ].stop_threshold == 0.5


def test_a_plan_still_adapts_with_look_up_turned_off(pipeline):
    plan = pipeline.prepare("Hi", lookup=False).plan
    assert plan.adaptive and not plan.lookup


@pytest.mark.parametrize("sharded", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_real_measurement_times_every_call_and_tells_a_useless_draft(folders, pipeline, sharded):
    if sharded:
        mesh = jax.make_mesh((2, 2), ("data", "model"))
        pipeline = mcsd.Pipeline.from_pretrained(*folders, dtype="float32", mesh=mesh)
    measured = really_measure(pipeline.target, as_drafter(pipeline.target), pipeline.tokenizer)
    assert measured.acceptance == pytest.approx(1, abs=1e-4) and measured.data_ways == 1 + sharded
    assert measure._from_json(json.loads(json.dumps(dataclasses.asdict(measured)))) == measured
    curves = measured.costs.curves
    assert (
        curves["int8 draft"].keys() == curves["draft"].keys()
        and {1, 2, 4} < curves["target"].keys()
    )
    useless = as_drafter(tiny.Bigram.of(np.eye(264)[0]))
    assert measure.estimate_acceptance(pipeline.target, useless, pipeline.tokenizer) < 0.05
