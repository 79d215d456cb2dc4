"""Reading parts of the tensors in `safetensors` and PyTorch files."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from safetensors import SafetensorError, safe_open

from mcsd_jax.checkpoints.files import CheckpointError, Files, read_json

Index = tuple[slice, ...]

_SAFETENSORS_DTYPES = {"F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16"}


@dataclasses.dataclass(frozen=True)
class Tensor:
    """A tensor on disk."""

    shape: tuple[int, ...]
    dtype: str
    read: Callable[[Index], np.ndarray]

    @property
    def is_float(self) -> bool:
        return self.dtype in _SAFETENSORS_DTYPES.values()


def open_tensors(files: Files, *, allow_pickle: bool, adapter: bool = False) -> dict[str, Tensor]:
    """Every tensor of a checkpoint in one file or several, by name. None is read yet."""
    safe, pickled = ("adapter_model",) * 2 if adapter else ("model", "pytorch_model")
    if paths := _find(files, f"{safe}.safetensors"):
        return {name: tensor for path in paths for name, tensor in _open_safetensors(path).items()}
    if not allow_pickle:
        # Asking the hub whether a .bin file exists would download it.
        has_pickle = files.is_local and _find(files, f"{pickled}.bin")
        found = "has only PyTorch .bin weights" if has_pickle else f"has no {safe}.safetensors; if it has .bin weights"
        raise CheckpointError(
            f"{files.location} {found}: install the extra with `pip install 'mcsd-jax[torch]'`, then run "
            f"`mcsd convert {files.location} FOLDER`"
        )
    if paths := _find(files, f"{pickled}.bin"):
        return {name: tensor for path in paths for name, tensor in _open_pickle(path).items()}
    raise CheckpointError(f"{files.location} has neither {safe}.safetensors nor {pickled}.bin; is it complete?")


def stacked(experts: list[list[Tensor]]) -> Tensor:
    """One tensor `[experts, rows, columns]`, in which each expert has the rows of its own tensors in turn."""
    height, width = experts[0][0].shape

    def read(index: Index) -> np.ndarray:
        which, rows, columns = index
        spans = [(max(rows.start - top, 0), min(rows.stop - top, height)) for top in range(0, shape[1], height)]
        wanted = [(part, slice(start, stop)) for part, (start, stop) in enumerate(spans) if start < stop]
        return np.stack(
            [np.concatenate([own[part].read((span, columns)) for part, span in wanted]) for own in experts[which]]
        )

    shape = len(experts), len(experts[0]) * height, width
    return Tensor(shape, experts[0][0].dtype, read)


def _find(files: Files, filename: str) -> list[Path]:
    if path := files.find(filename):
        return [path]
    if (index := files.find(f"{filename}.index.json")) is None:
        return []
    shards = read_json(index).get("weight_map")
    if not isinstance(shards, dict) or not shards or not all(isinstance(shard, str) for shard in shards.values()):
        raise CheckpointError(f"{index} has no weight_map from tensors to files; download it again")
    return [files.require(shard) for shard in sorted(set(shards.values()))]


@contextlib.contextmanager
def _safetensors(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, "numpy") as file:
            yield file
    except SafetensorError as error:
        raise CheckpointError(f"{path} is truncated or damaged ({error}); download it again") from None


def _open_safetensors(path: Path) -> dict[str, Tensor]:
    def read(name: str, index: Index) -> np.ndarray:
        # Opened anew each time: a mapping that stayed open would keep the whole file resident.
        with _safetensors(path) as file:
            return file.get_slice(name)[index]

    def describe(name: str, view: Any) -> Tensor:
        dtype = _SAFETENSORS_DTYPES.get(view.get_dtype(), view.get_dtype())
        return Tensor(tuple(view.get_shape()), dtype, functools.partial(read, name))

    with _safetensors(path) as file:
        names = file.keys()
        return {name: describe(name, file.get_slice(name)) for name in names}


def _open_pickle(path: Path) -> dict[str, Tensor]:
    try:
        import torch
    except ImportError:
        raise CheckpointError(f"reading {path} needs PyTorch; run `pip install 'mcsd-jax[torch]'`") from None

    with path.open("rb") as file:
        mappable = file.read(2) == b"PK"  # files from before PyTorch 1.6 are no zip archives
    try:
        state = torch.load(path, map_location="cpu", weights_only=True, mmap=mappable)
    except Exception as error:  # damage surfaces as almost any kind of error
        raise CheckpointError(
            f"{path} is damaged, or holds pickled code, which never runs ({type(error).__name__}); "
            "download it again, or use a checkpoint of plain weights"
        ) from None
    if not isinstance(state, dict) or not all(isinstance(tensor, torch.Tensor) for tensor in state.values()):
        raise CheckpointError(f"{path} is not a mapping from names to tensors; save the model's state_dict()")

    def read(tensor: Any, index: Index) -> np.ndarray:
        part = tensor.detach()[index]
        return (
            part.view(torch.uint16).numpy().view(ml_dtypes.bfloat16) if part.dtype == torch.bfloat16 else part.numpy()
        )

    return {
        name: Tensor(tuple(tensor.shape), str(tensor.dtype).removeprefix("torch."), functools.partial(read, tensor))
        for name, tensor in state.items()
    }
