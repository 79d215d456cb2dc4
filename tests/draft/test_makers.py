"""Qwen3.5's multi-token head and Gemma 4's assistants."""

import dataclasses
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mcsd_jax as mcsd
from tests import drafters, families, tiny
from tests.draft.test_published import error_of

LAYOUTS = json.loads((drafters.FIXTURES / "maker_layouts.json").read_text())
CHIEF = ["head", "assistant with clusters"]


def write(folder, name, context=64):
    """The target's folder, and the name of its drafter."""
    layout = LAYOUTS[name]
    config, own = families.config(layout["target"], vocab=16, context=context), drafters.tensors(layout["shapes"])
    if "config" not in layout:
        return tiny.write_checkpoint(folder / "target", config, tiny.params(config) | own), "mtp"
    target = tiny.write_checkpoint(folder / "target", config, tiny.params(config))
    return target, tiny.write_checkpoint(folder / "drafter", layout["config"], own)


def load(folder, name, context=64, **placing):
    target, drafter = write(folder, name, context)
    target = mcsd.load_model(target, dtype="float32", **placing)
    return target, mcsd.load_drafter(drafter, target)


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=pytest.mark.slow if name in CHIEF else pytest.mark.thorough) for name in LAYOUTS]
)
def test_drafts_equal_those_of_transformers_at_every_depth_after_partly_accepted_rounds(name, tmp_path):
    (target, drafter), expected = load(tmp_path, name), np.load(drafters.FIXTURES / "maker_outputs.npz")[name]
    assert error_of(drafter, target, expected) < 1e-4
    swapped = {"fc.weight": jnp.roll(drafter.expander.weights["fc.weight"], 16, axis=1)}
    miswired = dataclasses.replace(drafter.expander, weights=drafter.expander.weights | swapped)
    assert error_of(mcsd.TreeDrafter(miswired), target, expected) > 0.01


@pytest.mark.parametrize("name", CHIEF)
@pytest.mark.parametrize("on_mesh", [False, True])
@pytest.mark.thorough
def test_trees_give_the_targets_text(name, on_mesh, tmp_path):
    target, drafter = load(tmp_path, name, 400, mesh=mcsd.make_mesh(data=2, model=4) if on_mesh else None)
    families.assert_rounds_follow_the_text(target, drafter, target, tree="6x2")


@pytest.mark.parametrize("name", CHIEF)
@pytest.mark.thorough
def test_every_way_that_the_draws_can_fall_is_exact(name, tmp_path):
    target, drafter = load(tmp_path, name)
    mcsd.check_drafter(drafter, target, tree="dynamic:size=4,depth=2,beam=2,children=2", min_depth=1)


@pytest.mark.parametrize("name", CHIEF)
def test_pipeline_finds_it_and_a_save_loads_the_same(name, tmp_path):
    pipeline = mcsd.Pipeline.from_pretrained(*write(tmp_path, name), dtype="float32", tokenizer=tiny.tokenizer())
    mcsd.save_drafter(pipeline.draft, tmp_path / "saved")
    jax.tree.map(np.testing.assert_array_equal, mcsd.load_drafter(tmp_path / "saved", pipeline.target), pipeline.draft)


def test_missing_head_and_wrong_target_are_named(tmp_path):
    target, assistant = write(tmp_path, "assistant")
    with pytest.raises(mcsd.InputError, match=r"nor a Qwen3\.5 model with a multi-token head"):
        mcsd.load_drafter("mtp", mcsd.load_model(target))
    with pytest.raises(mcsd.InputError, match="use the Gemma 4 model that it is for"):
        mcsd.load_drafter(assistant, tiny.model())
    bare = tiny.write_checkpoint(tmp_path / "bare", families.CONFIGS["qwen3.5"], families.tensors("qwen3.5"))
    with pytest.raises(mcsd.InputError, match="multi-token head is not in its files"):
        mcsd.load_drafter("mtp", mcsd.load_model(bare))
