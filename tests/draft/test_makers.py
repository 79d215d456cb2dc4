"""Multi-token heads and Gemma 4's assistants."""

import dataclasses
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import mcsd_jax as mcsd
from tests import drafters, families, tiny
from tests.decode.test_distribution import LEAST_P_VALUE, VOCAB, p_values
from tests.draft.test_published import error_of

LAYOUTS = json.loads((drafters.FIXTURES / "maker_layouts.json").read_text())
CHIEF = ["head", "assistant with clusters"]


def write(folder, name, context=64, vocab=16):
    """The target's folder, and the name of its drafter."""
    layout = LAYOUTS[name]
    by_token = ("embed_tokens.weight", "token_ordering")
    shapes = {
        key: [vocab, *shape[1:]] if key.endswith(by_token) else shape
        for key, shape in layout["shapes"].items()
    }
    config, own = (
        families.config(layout["target"], vocab=vocab, context=context),
        drafters.tensors(shapes),
    )
    if "config" not in layout:
        return tiny.write_checkpoint(folder / "target", config, tiny.params(config) | own), "mtp"
    target = tiny.write_checkpoint(folder / "target", config, tiny.params(config))
    settings = layout["config"] | {
        "text_config": layout["config"]["text_config"] | {"vocab_size": vocab}
    }
    return target, tiny.write_checkpoint(folder / "drafter", settings, own)


def load(folder, name, context=64, vocab=16, **placing):
    target, drafter = write(folder, name, context, vocab)
    target = mcsd.load_model(target, dtype="float32", **placing)
    return target, mcsd.load_drafter(drafter, target)


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=pytest.mark.slow if name in CHIEF else pytest.mark.thorough)
        for name in LAYOUTS
    ],
)
def test_drafts_equal_those_of_transformers_at_every_depth_after_partly_accepted_rounds(
    name, tmp_path
):
    (target, drafter), expected = (
        load(tmp_path, name),
        np.load(drafters.FIXTURES / "maker_outputs.npz")[name],
    )
    assert error_of(drafter, target, expected) < 1e-4
    swapped = {"fc.weight": jnp.roll(drafter.expander.weights["fc.weight"], 16, axis=1)}
    miswired = dataclasses.replace(drafter.expander, weights=drafter.expander.weights | swapped)
    assert error_of(mcsd.TreeDrafter(miswired), target, expected) > 0.01


@pytest.mark.parametrize("name", CHIEF)
@pytest.mark.parametrize("on_mesh", [False, True])
@pytest.mark.thorough
def test_trees_give_the_targets_text(name, on_mesh, tmp_path):
    target, drafter = load(
        tmp_path, name, 400, mesh=mcsd.make_mesh(data=2, model=4) if on_mesh else None
    )
    families.assert_rounds_follow_the_text(target, drafter, target, tree="6x2")


@pytest.mark.parametrize("name", CHIEF)
@pytest.mark.thorough
def test_every_way_that_the_draws_can_fall_is_exact(name, tmp_path):
    target, drafter = load(tmp_path, name)
    mcsd.check_drafter(
        drafter, target, tree="dynamic:size=4,depth=2,beam=2,children=2", min_depth=1
    )


@pytest.mark.parametrize("name", CHIEF)
@pytest.mark.slow
def test_loop_samples_the_target(name, tmp_path):
    """Only four tokens, so that every answer has an exact probability. The assistant scores three of them at a node."""
    target, drafter = load(tmp_path, name, vocab=VOCAB)
    assert min(p_values(target, drafter, tree="2x1")) > LEAST_P_VALUE


@pytest.mark.parametrize("name", CHIEF)
def test_pipeline_finds_it_and_a_save_loads_the_same(name, tmp_path):
    pipeline = mcsd.Pipeline.from_pretrained(
        *write(tmp_path, name), dtype="float32", tokenizer=tiny.tokenizer()
    )
    mcsd.save_drafter(pipeline.draft, tmp_path / "saved")
    jax.tree.map(
        np.testing.assert_array_equal,
        mcsd.load_drafter(tmp_path / "saved", pipeline.target),
        pipeline.draft,
    )


def test_missing_head_and_wrong_target_are_named(tmp_path):
    target, assistant = write(tmp_path, "assistant")
    with pytest.raises(mcsd.InputError, match="nor a model with a multi-token head"):
        mcsd.load_drafter("mtp", mcsd.load_model(target))
    with pytest.raises(mcsd.InputError, match="use the Gemma 4 model that it is for"):
        mcsd.load_drafter(assistant, tiny.model())
    bare = tiny.write_checkpoint(
        tmp_path / "bare", families.CONFIGS["qwen3.5"], families.tensors("qwen3.5")
    )
    with pytest.raises(mcsd.InputError, match="multi-token head is not in its files"):
        mcsd.load_drafter("mtp", mcsd.load_model(bare))


def test_head_loads_from_a_second_file_that_only_the_index_names(tmp_path):
    target, _ = write(tmp_path, "head")
    expected = mcsd.load_drafter("mtp", mcsd.load_model(target))
    tensors = load_file(target / "model.safetensors")
    files = {
        name: "model_mtp.safetensors" if name.startswith("mtp.") else "model.safetensors"
        for name in tensors
    }
    for file in set(files.values()):
        save_file(
            {name: array for name, array in tensors.items() if files[name] == file}, target / file
        )
    (target / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    found = mcsd.load_drafter("mtp", mcsd.load_model(target))
    jax.tree.map(np.testing.assert_array_equal, found.expander.weights, expected.expander.weights)


@pytest.mark.parametrize(
    ("name", "folder", "key"),
    [("head", "target", "mtp_use_dedicated_embeddings"), ("assistant", "drafter", "novelty")],
)
def test_a_key_that_is_not_followed_is_refused_by_name(name, folder, key, tmp_path):
    (target, drafter), path = write(tmp_path, name), tmp_path / folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {key: True}))
    with pytest.raises(mcsd.InputError, match=f"sets {key} to True"):
        mcsd.load_drafter(drafter, mcsd.load_model(target))
