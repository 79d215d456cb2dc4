import json
import shutil
import types

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
from etils import epath
from safetensors.numpy import load_file

import mcsd_jax as mcsd
from mcsd_jax.loading.export import check_empty
from tests import tiny
from tests.fixtures.make_fixtures import CONFIGS


def same_weights(first, second):
    return first.weights.keys() == second.weights.keys() and all(
        np.array_equal(array, second.weights[path]) for path, array in first.weights.items()
    )


@pytest.mark.slow
def test_converted_folder_is_enough_for_a_pipeline(folders, pipeline, tmp_path, mcsd_command):
    source = shutil.copytree(folders[0], tmp_path / "source")
    assert mcsd_command("convert", source, tmp_path / "first")[0] == 0
    shutil.rmtree(source)
    model = mcsd.load_model(tmp_path / "first", dtype="float32")
    for _ in range(2):  # onto itself too, where the tokenizer's files move
        mcsd.save_model(model, tmp_path / "first")
    moved = (tmp_path / "first").rename(tmp_path / "moved")
    restored = mcsd.Pipeline.from_pretrained(moved, folders[1], dtype="float32")
    assert restored.generate("Hello", seed=0, temperature=1) == pipeline.generate(
        "Hello", seed=0, temperature=1
    )
    assert json.loads((moved / "mcsd.json").read_text())["version"] == 1
    assert sorted(entry.name for entry in moved.iterdir()) == [".mcsd.lock", "mcsd.json", "save-3"]


def test_saved_model_loads_at_another_dtype(tmp_path):
    model = tiny.model(placing={"dtype": "bfloat16"})
    mcsd.save_model(model, tmp_path)
    restored = mcsd.load_model(tmp_path, dtype="float32")
    assert same_weights(restored, model) and restored.dtype == np.float32


@pytest.mark.parametrize(
    ("owner", "step"), [(ocp.StandardCheckpointer, "save"), (type(epath.Path()), "replace")]
)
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


@pytest.mark.parametrize(
    "name", ["notes.txt", "save-7/notes.txt", "save-1/arrays/mine", "save-1/config.json"]
)
def test_save_never_touches_a_folder_of_other_files(tmp_path, name):
    (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / name).write_text("mine")
    with pytest.raises(ValueError, match="other files"):
        mcsd.save_model(tiny.model(), tmp_path)
    assert [entry for entry in tmp_path.rglob("*") if entry.is_file()] == [tmp_path / name]


def test_save_deletes_only_what_an_earlier_save_wrote(tmp_path):
    mcsd.save_model(tiny.model(), tmp_path)
    mine = [
        tmp_path / name for name in ("save-1/notes.txt", "save-2/config.json", "save-7/arrays/0")
    ]
    for path in mine:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("mine")
    for seed in (1, 2):
        mcsd.save_model(tiny.model(seed=seed), tmp_path)
    assert [path.read_text() for path in mine] == ["mine"] * 3 and list(
        mine[0].parent.iterdir()
    ) == mine[:1]
    assert same_weights(mcsd.load_model(tmp_path, dtype="float32"), tiny.model(seed=2))


@pytest.mark.parametrize("shrink", [mcsd.quantize, lambda model: mcsd.keep_tokens(model, 8)])
def test_cheaper_copy_is_neither_saved_nor_exported_as_if_it_were_the_model(tmp_path, shrink):
    mcsd.save_model(model := tiny.model(), tmp_path)
    for store in (lambda copy: mcsd.save_model(copy, tmp_path), mcsd.to_params):
        with pytest.raises(ValueError, match="quantize or keep_tokens"):
            store(shrink(model))
    assert same_weights(mcsd.load_model(tmp_path, dtype="float32"), model)


def test_save_keeps_every_file_of_the_tokenizer(tmp_path):
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = {"default": tiny.CHAT_TEMPLATE, "tool_use": "tools"}
    tokenizer.save_pretrained(source := tiny.write_text_model(tmp_path / "source"))
    model = mcsd.load_model(source)
    for each in (
        model,
        mcsd.from_params(model.source.config, mcsd.to_params(model)),
    ):  # the second has no tokenizer
        mcsd.save_model(each, tmp_path / "saved")
        assert (
            mcsd.Pipeline.from_pretrained(tmp_path / "saved").tokenizer.chat_template
            == tokenizer.chat_template
        )


def test_bucket_is_never_taken_for_a_local_folder(tmp_path, monkeypatch):
    (bucket := tmp_path / "bucket").mkdir()
    (here := tmp_path / "here").mkdir()
    monkeypatch.chdir(here)
    addresses, real = [], epath.Path

    def path(*parts):
        addresses.append(str(parts[0]))
        return real(str(parts[0]).replace("gs://bucket", str(bucket)), *parts[1:])

    monkeypatch.setattr("mcsd_jax.loading.store.epath", types.SimpleNamespace(Path=path))
    mcsd.save_model(tiny.model(), "gs://bucket/x")
    assert addresses[0] == "gs://bucket/x" and (bucket / "x" / "mcsd.json").exists()
    assert same_weights(mcsd.load_model("gs://bucket/x", dtype="float32"), tiny.model())
    with pytest.raises(ValueError, match="neither a folder nor in a bucket"):
        mcsd.save_model(tiny.model(), "nowhere://bucket/x")
    assert not list(here.iterdir())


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
    head = mcsd.Head.init(tiny.model(), jax.random.key(0), blocks=blocks, judges_drawn=blocks > 0)
    mcsd.save_head(head, tmp_path)
    restored = mcsd.load_head(tmp_path)
    assert all(map(np.array_equal, jax.tree.leaves(restored), jax.tree.leaves(head)))
    assert vars(restored.record) == vars(head.record) and restored.judges_drawn == (blocks > 0)
    with pytest.raises(ValueError, match="not a model"):
        mcsd.load_model(tmp_path)


@pytest.mark.parametrize("name", ["llama", "gpt2-unscaled", "gemma3"])
def test_export_has_the_tensors_of_transformers_in_files_of_bounded_size(
    name, tmp_path, monkeypatch
):
    monkeypatch.setattr("mcsd_jax.loading.export._FILE_BYTES", 1000)
    model = mcsd.from_params(CONFIGS[name], tiny.params(CONFIGS[name]), dtype="bfloat16")
    mcsd.save_model(model, tmp_path, format="safetensors")
    files = list(tmp_path.glob("*.safetensors"))
    stored = {name: array for file in files for name, array in load_file(file).items()}
    assert len(files) > 3 and not list(tmp_path.glob(".*"))
    jax.tree.map(np.testing.assert_array_equal, stored, mcsd.to_params(model))
    jax.tree.map(
        np.testing.assert_array_equal,
        mcsd.load_model(tmp_path, dtype="bfloat16").weights,
        model.weights,
    )
    with pytest.raises(ValueError, match="new or empty folder"):
        mcsd.save_model(model, tmp_path, format="safetensors")


@pytest.mark.torch
def test_transformers_opens_an_export_and_its_tokenizer(folders, pipeline, tmp_path, mcsd_command):
    import torch
    import transformers

    assert mcsd_command("convert", folders[0], tmp_path, "--format", "safetensors")[0] == 0
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    tokens = tokenizer.apply_chat_template([{"role": "user", "content": "Hi"}], return_dict=False)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)(
        torch.tensor([tokens])
    ).logits
    assert tokens == pipeline.encode("Hi")
    np.testing.assert_allclose(theirs.detach(), mcsd.logits(pipeline.target, [tokens]), atol=1e-4)


def test_an_export_to_a_folder_that_cannot_be_made_is_refused_before_the_work(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(mcsd.InputError, match="file"):
        check_empty(tmp_path / "file" / "export")
