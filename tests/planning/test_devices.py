"""The plans that made-up measurements of an H100, a T4 and a CPU lead to."""

import numpy as np
import pytest

from mcsd_jax.core.tree import parse_tree
from mcsd_jax.kernels.billing import Billing
from mcsd_jax.kernels.platforms import ACCELERATOR
from mcsd_jax.kernels.products import _FEW_TOKENS
from mcsd_jax.planning import auto
from mcsd_jax.planning.costs import CacheUse, Call, Costs, Rounds
from mcsd_jax.planning.forecast import Thresholds, acceptance_behind, forecast
from mcsd_jax.planning.planner import Planner
from tests import tiny
from tests.planning import devices


def tree_for(measured, slots=1, context=None):
    return parse_tree(
        auto.best_tree(measured, slots, context and CacheUse(context, context))[0].tree
    )


def test_block_drafter_on_an_h100_gets_a_deep_wide_tree_that_shrinks_with_the_batch_and_the_context():
    alone = tree_for(devices.h100())
    assert (alone.size, alone.depth, alone.beam, alone.children) == (128, 15, 16, 8)
    assert (
        alone.size
        > tree_for(devices.h100(), slots=8).size
        > tree_for(devices.h100(), slots=32).size
    )
    assert (
        alone.size
        > tree_for(devices.h100(), context=8192).size
        > tree_for(devices.h100(), context=32768).size
    )


@pytest.mark.parametrize("most_depth", [15, 31])
def test_free_nodes_are_taken_up_to_256_and_to_the_drafters_full_depth(most_depth):
    free = {"target": {256: 1.0}, "drafter's level": {8: 0.0}}
    tree = tree_for(tiny.measurement(free, acceptance=0.88, is_model=False, most_depth=most_depth))
    assert (tree.size, tree.depth) == (256, most_depth)


def test_a_t4_at_4_bits_keeps_to_its_cheap_sizes_until_the_batch_has_left_them():
    assert tree_for(devices.t4_at_4_bits()).size == 4
    assert tree_for(devices.t4_at_4_bits(), slots=8).size == 16


def test_the_step_after_the_last_fused_size_is_timed_on_both_sides():
    assert set(range(1, _FEW_TOKENS + 2)) <= set(ACCELERATOR.timed_tokens)
    assert {_FEW_TOKENS, _FEW_TOKENS + 1} <= set(ACCELERATOR.timed_draft_tokens)
    seconds = devices.t4_at_4_bits().costs.seconds([Call("target", np.array([2, 4, 5, 6]))])
    assert seconds == pytest.approx([23, 29, 161.75, 162.1])


def test_a_cpu_gets_a_small_tree_and_forecasts_no_large_one(monkeypatch):
    sizes = set()
    monkeypatch.setattr(
        auto, "forecast", lambda tree, *rest: sizes.add(tree.size) or forecast(tree, *rest)
    )
    assert tree_for(devices.cpu()).size <= 8 and max(sizes) == 64


@pytest.mark.parametrize(
    ("changes", "target_bytes", "draft_bytes"),
    [
        ({}, 4 * (1000 + 100 * 10), 4 * 3 * 1000),
        ({"one_pass": True}, 4 * (1000 + 100 * 10), 4 * 1000),
        ({"billing": Billing.LIVE_TOKENS}, 2 * (1000 + 100 * 10), (3 + 1) * 1000),
    ],
)
def test_attention_reads_each_rows_context_up_to_its_window_in_every_call(
    changes, target_bytes, draft_bytes
):
    sizes = {"target": {devices.ENDLESS: 1, 228: 10}, "draft": {devices.ENDLESS: 1}}
    rounds = Rounds(
        slots=4,
        widths=(5,),
        draft="draft",
        fed=2,
        cache=CacheUse(1128, 0),
        cache_sizes=sizes,
        **changes,
    )
    calls = {
        role: times
        for role, _, times in rounds.calls(nodes=np.array([5, 2]), levels=np.array([3, 1]))
    }
    assert (calls["used cache of the target"], calls["used cache of the draft"]) == (
        target_bytes,
        draft_bytes,
    )


@pytest.mark.parametrize(("reads_unused", "positions"), [(True, 4096 - 256), (False, 1000 - 128)])
def test_unused_room_costs_time_only_where_attention_reads_it(reads_unused, positions):
    free = {"target": {1: 0.0}, "sampling": {1: 0.0}}
    costs = Costs(free | devices.attention(target={1: 1.0}, reads_unused=reads_unused))
    rounds = Rounds(
        slots=1, cache=CacheUse(1000, 4096), cache_sizes={"target": {devices.ENDLESS: 1}}
    )
    assert costs.seconds(rounds.calls(np.ones(1), np.zeros(1))) == positions


def test_a_drafters_work_in_a_round_follows_the_rows_and_not_the_beam():
    def seconds(slots, tree):
        rounds = devices.h100().rounds(slots, parse_tree(tree))
        calls = rounds.calls(np.ones(slots), np.ones(slots))
        return devices.h100().costs.seconds(
            [call for call in calls if call.role == "drafter's round"]
        )

    assert (
        seconds(1, "dynamic:beam=2") == seconds(1, "dynamic:beam=8") < seconds(4, "dynamic:beam=2")
    )


@pytest.mark.parametrize("acceptance", [0.05, 0.42, 0.95])
def test_acceptance_is_read_back_from_the_tokens_per_round(acceptance):
    tree = parse_tree("dynamic:size=8")
    tokens = forecast(tree, Thresholds(), acceptance).tokens.mean()
    assert acceptance_behind(tree, Thresholds(), tokens) == pytest.approx(acceptance, abs=0.01)


def test_automatic_plan_follows_the_context_and_speaks_only_of_a_new_choice(monkeypatch, capsys):
    monkeypatch.setattr("mcsd_jax.planning.planner.measurement", lambda *_, **__: devices.h100())
    model = tiny.Bigram.of([0.5, 0.5])
    planner = Planner(model, model, None, None)
    caches = (CacheUse.expected([length], [100]) for length in (10, 22000, 30000))
    short, longer, longest = (planner.resolve(None, 1, {}, cache=cache) for cache in caches)
    assert short != longer == longest
    assert capsys.readouterr().err.count("picked") == 2
