import dataclasses

import jax
import numpy as np
import pytest

import mcsd_jax as mcsd
from mcsd_jax.core.tree import DynamicTree, parse_tree
from mcsd_jax.decode.default_plan import with_default_tree
from mcsd_jax.draft.convert import as_drafter
from mcsd_jax.kernels.platforms import ACCELERATOR, CPU
from tests import tiny

MODEL = tiny.Bigram.of([0.98, 0.01, 0.01])


@jax.tree_util.register_static
class Stepping(mcsd.Expander):
    def expand(self, state, work, frontier, context):
        return (
            frontier.tokens[..., None],
            np.log([0.98, 0.01, 0.01]) + 0.0 * frontier.tokens[..., None],
            work,
        )


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Block(Stepping):
    most_depth: int = 15
    one_pass = True


DRAFTERS = {
    "model": as_drafter(MODEL),
    "stepping": mcsd.TreeDrafter(Stepping()),
    "block": mcsd.TreeDrafter(Block()),
}


@pytest.mark.parametrize(
    ("kind", "platform", "settings", "expected"),
    [
        ("model", CPU, {}, "dynamic:size=4,depth=3"),
        ("stepping", CPU, {}, "dynamic:size=4,depth=3"),
        ("block", CPU, {}, "chain:15"),
        ("model", ACCELERATOR, {}, "dynamic:size=32,depth=5,beam=4"),
        ("stepping", ACCELERATOR, {"verifier": "coupled"}, "dynamic:size=32,depth=8,beam=4"),
        ("block", ACCELERATOR, {}, "dynamic:size=32,depth=15,beam=4"),
        ("model", CPU, {"verifier": "univer"}, "1x1x1"),
        ("model", ACCELERATOR, {"verifier": "univer"}, "4x2x2"),
        ("block", ACCELERATOR, {"verifier": "univer"}, "chain:15"),
        ("model", CPU, {"tree_attention": False}, "4x2x2"),
        ("block", CPU, {"tree_attention": False}, "chain:15"),
    ],
)
def test_default_tree_suits_the_drafter_the_platform_and_the_rule(
    kind, platform, settings, expected
):
    plan = with_default_tree(mcsd.Plan(**settings), DRAFTERS[kind], platform)
    assert parse_tree(plan.tree) == parse_tree(expected)
    assert (plan.stop_threshold is not None) == (
        kind == "block" and platform is CPU and plan.tree_attention
    )


@pytest.mark.parametrize(("block", "size", "depth"), [(1, 32, 1), (31, 64, 31), (100, 130, 64)])
def test_a_block_of_any_length_gets_a_tree_within_the_limits(block, size, depth):
    plan = with_default_tree(mcsd.Plan(), mcsd.TreeDrafter(Block(block)), ACCELERATOR)
    assert parse_tree(plan.tree) == DynamicTree(size=size, depth=depth, beam=4)


@pytest.mark.slow
def test_generate_takes_a_whole_block_in_one_round_inside_jit_too():
    def rounds(model):
        greedy = mcsd.Sampling(temperature=0)
        return mcsd.generate(
            model, DRAFTERS["block"], [[0]], max_new_tokens=16, sampling=greedy
        ).stats.rounds

    assert jax.jit(rounds)(MODEL).tolist() == [1]
