"""Saving a model."""

import contextlib
import json
import os
from pathlib import Path

from jax.sharding import Mesh
from jax.typing import DTypeLike

from mcsd_jax.core.sharding import Placement
from mcsd_jax.loading import store
from mcsd_jax.loading.end_tokens import with_end_tokens
from mcsd_jax.loading.export import check_empty, export_model
from mcsd_jax.loading.files import CheckpointError
from mcsd_jax.loading.load import Checkpoint
from mcsd_jax.loading.tokenizers import Tokenizer, copy_tokenizer, find_tokenizer, peek_tokenizer
from mcsd_jax.models.params import whole_weights
from mcsd_jax.models.source import GENERATION, Source
from mcsd_jax.models.transformer import Transformer
from mcsd_jax.system.errors import InputError


def save_model(
    model: Transformer,
    folder: str | os.PathLike[str],
    *,
    tokenizer: Tokenizer | None = None,
    format: str = "orbax",
) -> None:
    """Writes a folder that `load_model` restores onto any mesh, and that is enough for a `Pipeline`.

    A save that is interrupted, or that would not load, leaves the folder's previous checkpoint whole. With several
    hosts, all of them call this. An adapter is merged into the saved weights; `save_adapter` writes it alone.

    Args:
        folder: on this machine, or in a bucket such as `gs://bucket/model`.
        tokenizer: saved in place of the one in the model's checkpoint. If there is neither, a folder that held the
            same architecture keeps its tokenizer.
        format: `"safetensors"` writes what `transformers` opens, to a new or empty folder on this machine.
    """
    if format not in ("orbax", "safetensors"):
        raise InputError(f"format must be orbax or safetensors, got {format!r}")
    weights = whole_weights(model)
    source = model.source

    def add_files(path: Path) -> None:
        config = {name: value for name, value in source.config.items() if name != GENERATION}
        if format == "safetensors":
            config.pop("torch_dtype", None)
            config |= {
                "dtype": model.dtype.name,
                "tie_word_embeddings": model.architecture.tied_embeddings,
            }
        (path / "config.json").write_text(json.dumps(config, indent=2, default=str))
        # We write no empty generation config, since it would hide the sampling defaults in `config.json`.
        if generation := dict(source.generation_config):
            (path / "generation_config.json").write_text(
                json.dumps(generation, indent=2, default=str)
            )
        if tokenizer is not None:
            tokenizer.save_pretrained(path)
        elif not copy_tokenizer(source, path) and store.holds_save(folder):
            with contextlib.suppress(CheckpointError):  # A damaged save may be replaced.
                if (previous := Checkpoint.open(folder)).architecture == model.architecture:
                    copy_tokenizer(previous.source, path)
        staged = Checkpoint.open(path)
        if staged.architecture != model.architecture:
            raise CheckpointError(
                "the model's source.config describes another model, so the save would not load"
            )
        find_tokenizer(staged.source)

    if format == "safetensors":
        export_model(model, folder, add_files)
    else:
        store.save(folder, "model", weights, {"dtype": model.dtype.name}, add_files)


def convert(
    name: str | os.PathLike[str],
    folder: str | os.PathLike[str],
    *,
    dtype: DTypeLike | None = None,
    revision: str | None = None,
    mesh: Mesh | None = None,
    format: str = "orbax",
) -> Transformer:
    """Loads any checkpoint and saves it, by default in its own dtype. Unlike `load_model`, this reads `.bin` files."""
    checkpoint = Checkpoint.open(name, revision)
    check_keeps_inputs(folder, checkpoint.source)
    if format != "orbax":
        check_empty(folder)
    with store.reserved(folder, "model") if format == "orbax" else contextlib.nullcontext():
        model = checkpoint.load(dtype, Placement.on(mesh), allow_pickle=True)
        if (tokenizer := peek_tokenizer(checkpoint.source)) is not None:
            model = with_end_tokens(model, tokenizer)
        save_model(model, folder, format=format)
    return model


def check_keeps_inputs(folder: str | os.PathLike[str], *inputs: Source) -> None:
    """Raises if a save in `folder` would replace a model that it is made from."""
    destination = store.place(folder)
    for source in inputs:
        if source.location == str(destination) and store.holds_save(destination):
            raise InputError(
                f"saving to {folder} would replace {source.name}, which is an input; use another folder"
            )
