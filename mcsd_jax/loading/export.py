"""Writing a model as a folder that `transformers` opens."""

import math
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np
from safetensors.numpy import save_file

from mcsd_jax.loading.files import CheckpointError, is_remote
from mcsd_jax.models.layout import Layout, layout
from mcsd_jax.models.params import named_tensors, whole_weights
from mcsd_jax.models.transformer import Transformer
from mcsd_jax.system.files import write_json
from mcsd_jax.system.hosts import on_first_process, to_host

_FILE_BYTES = 2**31  # the host holds one file's weights at a time


def check_empty(folder: str | os.PathLike[str]) -> None:
    """An export has no record of its own files, so it never replaces any."""

    def look(path: Path) -> None:
        if is_remote(folder) or path.is_file() or any(path.glob("[!.]*")):
            raise CheckpointError(f"{folder} cannot take the export; name a new or empty folder on this machine")

    on_first_process(look, Path(folder).expanduser())


def export_model(model: Transformer, folder: str | os.PathLike[str], add_files: Callable[[Path], None]) -> None:
    """The config comes last, so a folder that was cut short does not open as a model."""
    weights, parts = whole_weights(model), _by_file(layout(model.architecture), model.dtype.itemsize)
    check_empty(folder)
    folder = Path(folder).expanduser()
    index: dict[str, str] = {}
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".export-", dir=folder) as name:
        staged = Path(name)
        on_first_process(add_files, staged)
        for number, part in enumerate(parts, 1):
            file = f"model-{number:05}-of-{len(parts):05}.safetensors" if len(parts) > 1 else "model.safetensors"
            tensors = named_tensors(part, to_host({path: weights[path] for path in part}), np.concatenate)
            on_first_process(save_file, jax.tree.map(np.ascontiguousarray, tensors), staged / file, {"format": "pt"})
            index |= dict.fromkeys(tensors, file)

        def publish() -> None:
            if len(parts) > 1:
                sizes = {"total_size": sum(array.nbytes for array in weights.values())}
                write_json(staged / "model.safetensors.index.json", {"metadata": sizes, "weight_map": index})
            for path in sorted(staged.iterdir(), key=lambda path: path.name == "config.json"):
                path.rename(folder / path.name)

        on_first_process(publish)


def _by_file(weights: Layout, itemsize: int) -> list[Layout]:
    """Weights that are parts of one stored tensor stay together."""
    files: list[Layout] = [{}]
    file_of: dict[str, Layout] = {}
    held = 0
    for path, weight in weights.items():
        if (name := weight.pieces[0].name) not in file_of and held >= _FILE_BYTES:
            files, held = [*files, {}], 0
        file_of.setdefault(name, files[-1])[path] = weight
        held += math.prod(weight.shape) * itemsize
    return files
