"""Writing a model as a folder that `transformers` opens."""

import os
import tempfile
from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np
from huggingface_hub import split_state_dict_into_shards_factory
from safetensors.numpy import save_file

from mcsd_jax.loading.files import CheckpointError, is_remote
from mcsd_jax.models.checkpoint_tensors import named_tensors
from mcsd_jax.models.layout import Layout, layout
from mcsd_jax.models.params import whole_weights
from mcsd_jax.models.transformer import Transformer
from mcsd_jax.system.destinations import require_writable_folder
from mcsd_jax.system.files import write_json
from mcsd_jax.system.hosts import on_first_process, to_host

_FILE_BYTES = 2**31  # The host holds one file's weights at a time.


def check_empty(folder: str | os.PathLike[str]) -> None:
    """Raises unless `folder` is new or empty. An export cannot tell its own earlier files from a user's, so it
    replaces none.
    """

    def look(path: Path) -> None:
        if is_remote(folder) or path.is_file() or any(path.glob("[!.]*")):
            raise CheckpointError(
                f"{folder} cannot take the export; name a new or empty folder on this machine"
            )
        require_writable_folder(path)

    on_first_process(look, Path(folder).expanduser())


def export_model(
    model: Transformer, folder: str | os.PathLike[str], add_files: Callable[[Path], None]
) -> None:
    """Writes the model as safetensors files, with the files that `add_files` makes, such as the config and the
    tokenizer.

    `config.json` is moved into place last, so that an interrupted export cannot be loaded by mistake.
    """
    weights = whole_weights(model)
    # Several of our weights may be joined into one tensor of the checkpoint, so we split the files by tensor.
    by_tensor: dict[str, Layout] = {}
    for path, weight in layout(model.architecture).items():
        by_tensor.setdefault(weight.pieces[0].name, {})[path] = weight
    split = split_state_dict_into_shards_factory(
        by_tensor,
        get_storage_size=lambda part: sum(weights[path].nbytes for path in part),
        filename_pattern="model{suffix}.safetensors",
        max_shard_size=_FILE_BYTES,
    )
    check_empty(folder)
    folder = Path(folder).expanduser()
    index: dict[str, str] = {}
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".export-", dir=folder) as scratch:
        staged = Path(scratch)
        on_first_process(add_files, staged)
        for file, names in split.filename_to_tensors.items():
            part = {path: weight for name in names for path, weight in by_tensor[name].items()}
            on_host = to_host({path: weights[path] for path in part})
            arrays = {path: np.asarray(array) for path, array in on_host.items()}
            tensors = named_tensors(part, arrays, np.concatenate)
            on_first_process(
                save_file,
                jax.tree.map(np.ascontiguousarray, tensors),
                staged / file,
                {"format": "pt"},
            )
            index |= dict.fromkeys(tensors, file)

        def publish() -> None:
            if split.is_sharded:
                write_json(
                    staged / "model.safetensors.index.json",
                    {"metadata": split.metadata, "weight_map": index},
                )
            for path in sorted(staged.iterdir(), key=lambda path: path.name == "config.json"):
                path.rename(folder / path.name)

        on_first_process(publish)
