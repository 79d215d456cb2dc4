"""Reading parts of the tensors in `safetensors` and PyTorch files."""

import dataclasses
import functools
import itertools
import json
import math
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import huggingface_hub as hub
import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike
from safetensors import SafetensorError, safe_open

from mcsd_jax.kernels.quantized import Quantized
from mcsd_jax.loading.files import CheckpointError, Files, read_json

Index = tuple[slice, ...]
Rows = Callable[[tuple[int, ...], slice], Quantized | None]

# A quantised `Tensor` has this as its `dtype`.
QUANTIZED = "quantised"
_FLOATS = {"F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16"}
_SAFETENSORS_DTYPES = _FLOATS | {
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "F8_E8M0": "float8_e8m0fnu",
}
_SAFETENSORS_DTYPES |= {
    f"{kind[0].upper()}{bits}": f"{kind}{bits}"
    for kind in ("int", "uint")
    for bits in (8, 16, 32, 64)
}


@dataclasses.dataclass(frozen=True)
class Tensor:
    """A lazy tensor in a checkpoint. Nothing is read from disk until a part of it is asked for.

    Attributes:
        read: returns a part of the tensor, as floats if it is quantised.
        rows: takes the index of a matrix in the stack and a range of its outputs. It returns those rows still
            quantised, or None if the tensor is not quantised.
    """

    shape: tuple[int, ...]
    dtype: str
    read: Callable[[Index], np.ndarray]
    rows: Rows = lambda matrix, rows: None

    @classmethod
    def quantized(
        cls, shape: tuple[int, ...], rows: Callable[[tuple[int, ...], slice], Quantized]
    ) -> "Tensor":
        def read(index: Index) -> np.ndarray:
            padded = index + tuple(slice(0, size) for size in shape[len(index) :])
            stack = padded[:-2]
            outputs, inputs = padded[-2:]
            spans = [range(size)[span] for span, size in zip(stack, shape, strict=False)]
            parts = [
                np.asarray(rows(matrix, outputs).dequantized())[:, inputs]
                for matrix in itertools.product(*spans)
            ]
            return np.reshape(parts, (*map(len, spans), *parts[0].shape))

        return cls(shape, QUANTIZED, read, rows)

    @property
    def is_weight(self) -> bool:
        """Whether `read` returns floats that a layer can use, rather than codes that lack their scales."""
        return self.dtype == QUANTIZED or self.dtype in _FLOATS.values()

    def whole(self) -> np.ndarray:
        return self.read(tuple(slice(0, size) for size in self.shape))

    def changed(
        self, change: Callable[[np.ndarray], np.ndarray], shape: tuple[int, ...] | None = None
    ) -> "Tensor":
        """Returns a lazy float32 tensor that is `change` applied to this one. Every read loads the whole of this
        tensor.
        """
        return Tensor(
            shape or self.shape,
            "float32",
            lambda index: change(self.whole().astype(np.float32))[index],
        )

    def transposed(self) -> "Tensor":
        """Returns these `[out, in]` matrices as `[in, out]`. The result's `rows` still selects outputs."""

        def read(index: Index) -> np.ndarray:
            return self.read((*index[:-2], index[-1], index[-2])).swapaxes(-1, -2)

        return dataclasses.replace(
            self, shape=(*self.shape[:-2], self.shape[-1], self.shape[-2]), read=read
        )

    def matrix(self, number: int) -> "Tensor":
        """Returns one matrix of a stack."""

        def read(index: Index) -> np.ndarray:
            return self.read((slice(number, number + 1), *index))[0]

        return Tensor(self.shape[1:], self.dtype, read, lambda _, rows: self.rows((number,), rows))


def open_tensors(files: Files, *, allow_pickle: bool, adapter: bool = False) -> dict[str, Tensor]:
    """Returns every tensor of a checkpoint by name, from one file or several. No data is read yet."""
    safe = "adapter_model" if adapter else "model"
    pickled = "adapter_model" if adapter else "pytorch_model"
    if paths := _find(files, f"{safe}.safetensors"):
        return {name: tensor for path in paths for name, tensor in _open_safetensors(path).items()}
    if not files.is_local and hub.constants.HF_HUB_OFFLINE and not allow_pickle:
        raise CheckpointError(
            f"{files.location}: its weights were never downloaded, and HF_HUB_OFFLINE is set; unset it"
        )
    if not allow_pickle:
        # Asking the hub whether a .bin file exists would download it.
        has_pickle = files.is_local and _find(files, f"{pickled}.bin")
        found = (
            "has only PyTorch .bin weights"
            if has_pickle
            else f"has no {safe}.safetensors; if it has .bin weights"
        )
        raise CheckpointError(
            f"{files.location} {found}: install the extra with `pip install 'mcsd-jax[torch]'`, then run "
            f"`mcsd convert {files.location} FOLDER`"
        )
    if paths := _find(files, f"{pickled}.bin"):
        return {name: tensor for path in paths for name, tensor in _open_pickle(path).items()}
    raise CheckpointError(
        f"{files.location} has neither {safe}.safetensors nor {pickled}.bin; is it complete?"
    )


def stacked(experts: list[list[Tensor]]) -> Tensor:
    """Concatenates each expert's matrices along their rows, and stacks the experts as `[experts, rows, columns]`."""
    height, width = experts[0][0].shape

    def read(index: Index) -> np.ndarray:
        which, rows, columns = index
        spans = [
            (max(rows.start - top, 0), min(rows.stop - top, height))
            for top in range(0, shape[1], height)
        ]
        wanted = [
            (part, slice(start, stop)) for part, (start, stop) in enumerate(spans) if start < stop
        ]
        return np.stack(
            [
                np.concatenate([own[part].read((span, columns)) for part, span in wanted])
                for own in experts[which]
            ]
        )

    # A caller asks for the `rows` of one projection, such as the gate, so the range never spans two of the concatenated
    # matrices.
    def own_rows(matrix: tuple[int, ...], rows: slice) -> Quantized | None:
        part, start = divmod(rows.start, height)
        return experts[matrix[0]][part].rows((), slice(start, start + rows.stop - rows.start))

    shape = len(experts), len(experts[0]) * height, width
    unreadable = (each for own in experts for each in own if not each.is_weight)
    return Tensor(shape, next(unreadable, experts[0][0]).dtype, read, own_rows)


def by_expert(tensor: Tensor, stack: str, matrix: str) -> dict[str, Tensor]:
    """Splits a stack of experts' matrices, and names them as in a checkpoint where each expert has its own tensors."""
    return {
        f"{stack}.{number}.{matrix}.weight": tensor.matrix(number)
        for number in range(tensor.shape[0])
    }


def mapped(path: Path, offset: int, shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """Memory-maps a part of a file. We map afresh for each read, since one lasting mapping would keep the whole file
    resident.
    """
    if not math.prod(shape):
        return np.zeros(shape, dtype)
    # We pass a `str`. Given a `Path`, NumPy would resolve its symlinks, which takes longer than the mapping itself.
    return np.asarray(np.memmap(str(path), dtype, "r", offset, shape or 1)).reshape(shape)


def _find(files: Files, filename: str) -> list[Path]:
    """Returns the files that hold the weights: `filename` itself, or the shards that its index lists.

    If both exist, we use the index only if it lists `filename`, as it does when a multi-token head has a file of its
    own.
    """
    path = files.find(filename)
    if (index := files.find(f"{filename}.index.json")) is None:
        if path is None and files.is_local:
            return [files.require(shard) for shard in _numbered_shards(files, filename)]
        return [] if path is None else [path]
    shards = read_json(index).get("weight_map")
    if path is not None and not (isinstance(shards, dict) and filename in shards.values()):
        return [path]  # The index is left from an earlier save.
    if (
        not isinstance(shards, dict)
        or not shards
        or not all(isinstance(shard, str) for shard in shards.values())
    ):
        raise CheckpointError(f"{index} has no weight_map from tensors to files; download it again")
    names = sorted(set(shards.values()))
    # Some mlx-vlm checkpoints carry the original model's index, which names shards that do not exist. We then go by the
    # files' names.
    if files.find(names[0]) is None:
        names = _numbered_shards(files, filename) or names
    return [files.require(shard) for shard in names]


def _numbered_shards(files: Files, filename: str) -> list[str]:
    """Returns the names of all the parts like `model-00001-of-00003.safetensors`, if the files have one such series."""
    stem, suffix = filename.split(".")
    pattern = re.compile(rf"{stem}-\d{{5}}-of-(\d{{5}})\.{suffix}")
    counts = {int(match[1]) for match in map(pattern.fullmatch, files.names()) if match}
    if len(counts) != 1:
        return []
    (count,) = counts
    return [f"{stem}-{number:05}-of-{count:05}.{suffix}" for number in range(1, count + 1)]


def _open_safetensors(path: Path) -> dict[str, Tensor]:
    """Opens a safetensors file lazily.

    The `safetensors` library only validates it. We map the data ourselves, since the library copies what it reads and
    has no 8-bit floats for NumPy.
    """
    try:
        with safe_open(path, "numpy"), path.open("rb") as file:
            length = int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(length))
    except SafetensorError as error:
        raise CheckpointError(
            f"{path} is truncated or damaged ({error}); download it again"
        ) from None

    def described(entry: Mapping[str, Any]) -> Tensor:
        shape = tuple(entry["shape"])
        dtype = _SAFETENSORS_DTYPES.get(entry["dtype"], entry["dtype"].lower())
        offset = 8 + length + entry["data_offsets"][0]
        return Tensor(shape, dtype, lambda index: mapped(path, offset, shape, dtype)[index])

    return {name: described(entry) for name, entry in header.items() if name != "__metadata__"}


def _open_pickle(path: Path) -> dict[str, Tensor]:
    try:
        import torch
    except ImportError:
        raise CheckpointError(
            f"reading {path} needs PyTorch; run `pip install 'mcsd-jax[torch]'`"
        ) from None

    with path.open("rb") as file:
        # Only a zip archive can be memory-mapped, and PyTorch has written those since version 1.6.
        mappable = file.read(2) == b"PK"
    try:
        state = torch.load(path, map_location="cpu", weights_only=True, mmap=mappable)
    except Exception as error:  # Damage surfaces as almost any kind of error.
        raise CheckpointError(
            f"{path} is damaged, or holds pickled code, which never runs ({type(error).__name__}); "
            "download it again, or use a checkpoint of plain weights"
        ) from None
    if not isinstance(state, dict) or not all(
        isinstance(tensor, torch.Tensor) for tensor in state.values()
    ):
        raise CheckpointError(
            f"{path} is not a mapping from names to tensors; save the model's state_dict()"
        )

    def read(tensor: torch.Tensor, index: Index) -> np.ndarray:
        part = tensor.detach()[index]
        return (
            part.view(torch.uint16).numpy().view(ml_dtypes.bfloat16)
            if part.dtype == torch.bfloat16
            else part.numpy()
        )

    return {
        name: Tensor(
            tuple(tensor.shape),
            str(tensor.dtype).removeprefix("torch."),
            functools.partial(read, tensor),
        )
        for name, tensor in state.items()
    }
