"""Refreshing DFlash and multi-token heads. Training must see the drafts that decoding makes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mcsd_jax as mcsd
from mcsd_jax.lab.train.blocks import block_levels, block_logits
from mcsd_jax.lab.train.chains import chain_levels
from tests import drafters, tiny
from tests.draft import test_makers
from tests.drafters import LEVELS, TEXT
from tests.marks import thoroughly

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:the drafter does not say")]

ROOTS = np.arange(3, 28)
BLOCK_DRAFTERS = ["dflash, z-lab, sliding", "dflash2, z-lab"]
FURTHER_BLOCK_DRAFTERS = ["dflash, z-lab, not causal", "dflash, DeepSpec", "dspark, speculators"]
FURTHER_HEADS = ["head with experts", "qwen3-next's head", "deepseek's head", "glm's head"]


def levels_along_text(levels, network, target):
    tokens = jnp.asarray(TEXT[None])
    output = mcsd.feed(target, tokens, jnp.arange(len(TEXT))[None], None, None, network.layers)
    return levels(
        network, target, tokens, output.states or [output.hidden], jnp.asarray(ROOTS[None]), LEVELS
    )


def assert_same_distributions(logits, fixture, name):
    """DFlash 2 drafts only its selector's candidates, so the logits are compared among those."""
    with np.load(drafters.FIXTURES / fixture) as outputs:
        expected = outputs[name][ROOTS]
    is_drafted = expected > -1e9
    found, expected = (jax.nn.softmax(each, where=is_drafted) for each in (logits, expected))
    np.testing.assert_allclose(found, expected, atol=1e-4)


@pytest.mark.parametrize("name", BLOCK_DRAFTERS + thoroughly(*FURTHER_BLOCK_DRAFTERS))
def test_training_sees_the_blocks_that_the_publishers_code_drafts(name, tmp_path):
    target = drafters.target()
    network = mcsd.load_drafter(drafters.write(tmp_path, name), target).expander

    @jax.jit
    def logits(network, target):
        levels = enumerate(levels_along_text(block_levels, network, target), 1)
        by_level = [
            block_logits(network, target, hidden, TEXT[None, ROOTS + level])[0]
            for level, hidden in levels
        ]
        return jnp.stack(by_level, axis=1)

    assert_same_distributions(logits(network, target), "drafter_outputs.npz", name)


@pytest.mark.parametrize("name", ["head", *thoroughly(*FURTHER_HEADS)])
def test_training_sees_the_chains_that_transformers_drafts(name, tmp_path):
    target, drafter = test_makers.load(tmp_path, name)

    @jax.jit
    def logits(head, target):
        return jnp.stack(
            [
                head.logits(target, each)[0]
                for each in levels_along_text(chain_levels, head, target)
            ],
            1,
        )

    assert_same_distributions(logits(drafter.expander, target), "maker_outputs.npz", name)


@pytest.mark.parametrize("kind", ["dflash", *thoroughly("head", "dflash2", "dspark")])
def test_refreshed_drafter_is_accepted_more_often_and_compiles_nothing_new(
    kind, tmp_path, compilations
):
    if kind == "head":
        target, drafter = test_makers.load(tmp_path, kind, context=128)
    else:
        target = tiny.model(context=128)
        drafter = drafters.random(kind, target)

    def rollouts(drafter, seed):
        # These answers are longer than the number of blocks that DFlash trains on.
        key = jax.random.key(seed)
        return mcsd.generate(
            target, drafter, [[1, 2, 3]], key=key, samples=8, tree="1", max_new_tokens=70
        )

    fresh = mcsd.refresh_draft(target, drafter, rollouts(drafter, 0), epochs=8, learning_rate=0.02)
    compilations.clear()
    before, after = (rollouts(each, 1).stats for each in (drafter, fresh))
    assert not compilations
    assert (
        np.sum(after.accepted) / np.sum(after.rounds)
        > np.sum(before.accepted) / np.sum(before.rounds) + 0.05
    )
