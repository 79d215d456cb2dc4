import json
import shutil
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest

import mcsd_jax as mcsd
from tests import tiny


def same_weights(first, second):
    return first.weights.keys() == second.weights.keys() and all(
        np.array_equal(array, second.weights[path]) for path, array in first.weights.items()
    )


def test_converted_folder_is_enough_for_a_pipeline(folders, pipeline, tmp_path, mcsd_command):
    source = shutil.copytree(folders[0], tmp_path / "source")
    assert mcsd_command("convert", source, tmp_path / "first")[0] == 0
    shutil.rmtree(source)
    model = mcsd.load_model(tmp_path / "first", dtype="float32")
    for _ in range(2):  # onto itself too, where the tokenizer's files move
        mcsd.save_model(model, tmp_path / "first")
    moved = (tmp_path / "first").rename(tmp_path / "moved")
    restored = mcsd.Pipeline.from_pretrained(moved, folders[1], dtype="float32")
    assert restored.generate("Hello", seed=0, temperature=1) == pipeline.generate("Hello", seed=0, temperature=1)
    assert json.loads((moved / "mcsd.json").read_text())["version"] == 1
    assert sorted(entry.name for entry in moved.iterdir()) == ["mcsd.json", "save-3"]


def test_saved_model_loads_at_another_dtype(tmp_path):
    model = tiny.model(placing={"dtype": "bfloat16"})
    mcsd.save_model(model, tmp_path)
    restored = mcsd.load_model(tmp_path, dtype="float32")
    assert same_weights(restored, model) and restored.dtype == np.float32


@pytest.mark.parametrize(("owner", "step"), [(ocp.StandardCheckpointer, "save"), (Path, "replace")])
def test_interrupted_save_leaves_the_previous_checkpoint_whole(tmp_path, monkeypatch, owner, step):
    old, new = tiny.model(), tiny.model(seed=9, vocab=20)
    mcsd.save_model(old, tmp_path)

    def interrupt(*_, **__):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(owner, step, interrupt)
        mcsd.save_model(new, tmp_path)
    assert same_weights(mcsd.load_model(tmp_path, dtype="float32"), old)
    mcsd.save_model(new, tmp_path)
    assert same_weights(mcsd.load_model(tmp_path, dtype="float32"), new)


def test_save_never_touches_a_folder_of_other_files(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(ValueError, match="other files"):
        mcsd.save_model(tiny.model(), tmp_path)
    assert [entry.name for entry in tmp_path.iterdir()] == ["notes.txt"]


def test_quantised_copy_is_not_saved_as_if_it_were_a_checkpoint(tmp_path):
    with pytest.raises(ValueError, match="quantize"):
        mcsd.save_model(mcsd.quantize(tiny.model()), tmp_path)


def test_newer_format_and_damaged_arrays_are_named(tmp_path):
    mcsd.save_model(tiny.model(), tmp_path)
    manifest = (tmp_path / "mcsd.json").read_text()
    (tmp_path / "mcsd.json").write_text(manifest.replace('"version": 1', '"version": 2'))
    with pytest.raises(ValueError, match=r"version 2.*upgrade"):
        mcsd.load_model(tmp_path)
    (tmp_path / "mcsd.json").write_text(manifest)
    shutil.rmtree(tmp_path / "save-1" / "arrays")
    with pytest.raises(ValueError, match="damaged"):
        mcsd.load_model(tmp_path)


@pytest.mark.parametrize("blocks", [0, 3])
def test_head_comes_back_with_its_record(tmp_path, blocks):
    head = mcsd.Head.init(tiny.model(), jax.random.key(0), blocks=blocks)
    mcsd.save_head(head, tmp_path)
    restored = mcsd.load_head(tmp_path)
    assert all(map(np.array_equal, jax.tree.leaves(restored), jax.tree.leaves(head)))
    assert vars(restored.record) == vars(head.record)
    with pytest.raises(ValueError, match="not a model"):
        mcsd.load_model(tmp_path)
