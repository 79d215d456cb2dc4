"""Where drafting stops, and that stopping saves the work."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mcsd_jax as mcsd
from tests import logged, tiny
from tests.tiny import GREEDY


def constant_head(draft, sampled, greedy, judges_drawn=False):
    head = mcsd.Head.init(draft, jax.random.key(0), judges_drawn=judges_drawn)
    return dataclasses.replace(
        head, readout=0 * head.readout, bias=jax.scipy.special.logit(jnp.array([sampled, greedy]))
    )


def first_round_levels(result):
    live, parents = (
        np.asarray(result.trace.tokens[:, 0] >= 0),
        np.asarray(result.trace.parents[0, 0]),
    )
    return (np.array(mcsd.Tree(parents).depths) * live).max(-1).tolist()


# 0.8 ** 4 is under 0.5, and 0.8 ** 6 and 0.5 ** 2 are under 0.3. The paper's head finds so one draw later.
@pytest.mark.parametrize(
    ("judges_drawn", "levels"), [(False, [3, 5, 7, 10, 3]), (True, [3, 4, 6, 10, 3])]
)
def test_chain_stops_by_the_papers_rule_and_each_row_by_itself(judges_drawn, levels):
    model = tiny.Bigram.of([0.5, 0.5])
    result = mcsd.generate(
        model,
        model,
        np.zeros((5, 1), int),
        key=jax.random.key(0),
        max_new_tokens=1,
        tree=mcsd.Tree.chain(10),
        sampling=mcsd.Sampling(temperature=[1, 1, 1, 1, 0]),
        head=constant_head(model, sampled=0.8, greedy=0.5, judges_drawn=judges_drawn),
        stop_threshold=[0.0, 0.5, 0.7, 1.0, 0.7],
        min_depth=3,
        trace=True,
    )
    assert first_round_levels(result) == result.stats.levels.tolist() == levels


@pytest.mark.parametrize("with_head", [True, False])
def test_tree_stops_by_the_sum_over_its_deepest_level(with_head):
    model = tiny.Bigram.of([0.4, 0.4, 0.1, 0.1])
    head = constant_head(model, 0.4, 0.4) if with_head else None
    # Each level has twice the nodes at 0.4 the chance, so the sums are 0.8, 0.64, 0.512. A head learns each one late.
    floors = np.array([0.9, 0.7, 0.6]) if with_head else np.array([0.7, 0.6, 0.5])
    options = {"head": head, "stop_threshold": 1 - floors, "min_depth": 1}
    result = mcsd.generate(
        model,
        model,
        np.zeros((3, 1), int),
        max_new_tokens=1,
        tree="2x2x2x2x1",
        sampling=GREEDY,
        **options,
    )
    assert result.stats.levels.tolist() == [2, 3, 4]


@pytest.mark.parametrize(
    ("threshold", "draft_calls", "cpu_width", "other_width"),
    [(0.15, 2, 3, 8), (0.3, 4, 5, 8), (0.7, 12, 21, 21)],
)
def test_short_draft_costs_fewer_calls_and_a_narrower_target_call(
    threshold, draft_calls, cpu_width, other_width
):
    width = cpu_width if jax.default_backend() == "cpu" else other_width
    target, draft = (
        dataclasses.replace(logged.Logged.of([0.9, 0.1]), name=name) for name in ("target", "draft")
    )
    options = {
        "max_new_tokens": 1,
        "tree": mcsd.Tree.chain(20),
        "sampling": GREEDY,
        "stop_threshold": threshold,
    }
    with logged.calls() as calls:
        jax.block_until_ready(mcsd.generate(target, draft, [[0]], **options))
    assert sorted(calls) == [("draft", 1, 2)] * draft_calls + [("target", 1, width)]


@pytest.mark.parametrize(("threshold", "drafted"), [(None, 7), (0.3, 3), (0.9, 1)])
def test_dynamic_tree_leaves_out_unlikely_nodes_but_never_the_first(threshold, drafted):
    model = tiny.Bigram.of([0.6, 0.35, 0.05])  # Only 0.6, 0.36 and 0.35 are over 0.3.
    plan = mcsd.Plan(tree="dynamic", stop_threshold=1.0, node_threshold=threshold)
    result = mcsd.generate(model, model, [[0]], max_new_tokens=1, sampling=GREEDY, plan=plan)
    assert result.stats.drafted.tolist() == [drafted]


@pytest.mark.slow
def test_default_tree_suits_the_platform_that_a_program_is_lowered_for():
    model = tiny.Bigram.of(np.full(40, 1 / 40))

    def drafted(model):
        return mcsd.generate(model, model, [[0]], max_new_tokens=1, sampling=GREEDY).stats.drafted

    assert drafted(model).tolist() == jax.jit(drafted)(model).tolist() == [3]
    assert (
        "1x32x40xf32" in jax.export.export(jax.jit(drafted), platforms=["tpu"])(model).mlir_module()
    )


@pytest.mark.slow
def test_greedy_output_with_a_random_head_equals_plain_decoding():
    (target, draft), (tokens, lengths) = tiny.pair(), tiny.prompts([1, 9])
    options = {
        "tree": "2x2x1x1x1",
        "head": tiny.random_head(draft),
        "stop_threshold": 0.4,
        "min_depth": 1,
    }
    result = mcsd.generate(
        target, draft, tokens, lengths=lengths, max_new_tokens=20, sampling=GREEDY, **options
    )
    np.testing.assert_array_equal(result.tokens, tiny.greedy_reference(target, tokens, lengths, 20))
    assert (result.stats.levels < 5 * result.stats.rounds).all()


def test_dynamic_tree_goes_deep_where_the_draft_is_sure_and_broad_where_it_is_not():
    model = tiny.Bigram.of([[0.97, 0.01, 0.01, 0.01]] + [[0.001, 0.34, 0.33, 0.329]] * 3)
    options = {"tree": "dynamic:size=5", "min_depth": 1, "trace": True}
    trace = mcsd.generate(
        model, model, [[0], [1]], max_new_tokens=1, sampling=GREEDY, **options
    ).trace
    assert trace.parents[:, 0].tolist() == [[-1, 0, 1, 2, 3], [-1, 0, 0, 0, 1]]
