"""Saving a model with Orbax."""

import json
import os
import shutil
from pathlib import Path
from typing import Any

from jax.sharding import Mesh

from mcsd_jax.checkpoints import store
from mcsd_jax.checkpoints.files import TOKENIZER_FILES
from mcsd_jax.checkpoints.load import Checkpoint, tokenizer_files
from mcsd_jax.models.layout import layout
from mcsd_jax.models.transformer import Source, Transformer
from mcsd_jax.sharding import Placement


def save_model(model: Transformer, folder: str | os.PathLike[str], *, tokenizer: Any = None) -> None:
    """Write a folder that `load_model` restores onto any mesh, and that is enough for a `Pipeline`.

    An interrupted save leaves the folder's previous checkpoint whole. With several hosts, all of them call this.

    Args:
        tokenizer: to save instead of the one where the model came from.
    """
    if not isinstance(model, Transformer):
        raise TypeError(
            f"model must come from load_model or from_params; save a {type(model).__name__} with Orbax itself"
        )
    if model.weights.keys() != layout(model.architecture).keys():
        raise ValueError("an int8 copy is not saved; save the original, and quantize it after loading")
    source = model.source

    def add_files(path: Path) -> None:
        for filename, settings in (
            ("config.json", source.config),
            ("generation_config.json", source.generation_config),
        ):
            (path / filename).write_text(json.dumps(dict(settings), indent=2, default=str))
        if tokenizer is not None:
            tokenizer.save_pretrained(path)
        elif files := tokenizer_files(source):
            for found in filter(None, map(files.find, TOKENIZER_FILES)):
                shutil.copyfile(found, path / found.name)

    store.save(folder, "model", model.weights, {"dtype": model.dtype.name}, add_files)


def convert(
    name: str | os.PathLike[str],
    folder: str | os.PathLike[str],
    *,
    dtype: Any = None,
    revision: str | None = None,
    mesh: Mesh | None = None,
) -> Transformer:
    """Save any checkpoint in our format, by default in its own dtype. This alone reads PyTorch `.bin` files."""
    checkpoint = Checkpoint.open(name, revision)
    check_keeps_inputs(folder, checkpoint.source)
    model = checkpoint.load(dtype, Placement.on(mesh), allow_pickle=True)
    save_model(model, folder)
    return model


def check_keeps_inputs(folder: str | os.PathLike[str], *inputs: Source) -> None:
    """Raise unless a model can be saved in `folder` without replacing one that it is made from."""
    destination = store.check_destination(folder, "model").parent
    for source in inputs:
        if source.location == str(destination):
            raise ValueError(f"saving to {folder} would replace {source.name}, which is an input; use another folder")
