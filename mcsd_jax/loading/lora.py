"""Merging LoRA and its variants into a base's tensors. Each result is a lazy `Tensor`, computed only when it is
read.
"""

from collections.abc import Sequence

import numpy as np

from mcsd_jax.loading.tensors import QUANTIZED, Index, Tensor
from mcsd_jax.system.errors import InputError

_ROWS_AT_ONCE = 4096


def with_factors(
    weight: Tensor, up: Tensor, down: Tensor, scale: float, transposed: bool, name: str
) -> Tensor:
    """Returns `weight + scale * up @ down`, for one matrix or for a stack of experts.

    For a stack, PEFT stores `down` as `[experts * rank, in]` and `up` as `[out, rank * experts]`.

    Args:
        transposed: whether `weight` is stored `[in, out]`.
    """
    experts = weight.shape[0] if len(weight.shape) == 3 else 1
    sizes = weight.shape[-2:]
    outputs, inputs = sizes[::-1] if transposed and len(sizes) == 2 else (sizes[0], sizes[-1])
    rank = down.shape[0] // experts
    fits = up.shape == (outputs, rank * experts) and down.shape == (experts * rank, inputs)
    if len(sizes) != 2 or not fits:
        raise InputError(
            f"factors of shapes {up.shape} and {down.shape} do not fit {name!r}, of shape {weight.shape}"
        )

    def change(expert: int, rows: slice, columns: slice) -> np.ndarray:
        ups = _floats(up, (columns if transposed else rows,))[:, expert::experts]
        downs = _floats(
            down, (slice(expert * rank, (expert + 1) * rank), rows if transposed else columns)
        )
        return (ups @ downs).T if transposed else ups @ downs

    def read(index: Index) -> np.ndarray:
        *stack, rows, columns = _padded(index, weight)
        changes = [
            change(expert, rows, columns) for expert in (range(experts)[stack[0]] if stack else [0])
        ]
        return _floats(weight, index) + scale * (np.stack(changes) if stack else changes[0])

    return Tensor(weight.shape, _float_dtype(weight, up), read)


def with_magnitudes(weight: Tensor, magnitudes: Tensor, transposed: bool, name: str) -> Tensor:
    """Rescales the weights of each output to the norm that DoRA learned for it."""
    height = weight.shape[0]
    summed = 0 if transposed else 1
    if magnitudes.shape != (weight.shape[1 - summed],):
        raise InputError(f"DoRA's magnitudes of shape {magnitudes.shape} do not fit {name!r}")
    parts = (
        slice(start, min(start + _ROWS_AT_ONCE, height))
        for start in range(0, height, _ROWS_AT_ONCE)
    )
    squares = [np.square(_floats(weight, (part,))).sum(summed) for part in parts]
    norms = np.sqrt(np.sum(squares, axis=0) if transposed else np.concatenate(squares))
    gains = np.broadcast_to(
        np.expand_dims(_floats(magnitudes) / np.where(norms > 0, norms, 1), summed), weight.shape
    )
    return Tensor(weight.shape, weight.dtype, lambda index: _floats(weight, index) * gains[index])


def with_bias(bias: Tensor, change: Tensor, scale: float) -> Tensor:
    if change.shape != bias.shape:
        raise InputError(
            f"lora_bias stored a bias of shape {change.shape} for one of shape {bias.shape}"
        )
    return bias.changed(lambda values: values + scale * _floats(change))


def with_rows(table: Tensor, tokens: Sequence[int], rows: Tensor, name: str) -> Tensor:
    """Returns `table` with `rows` in place of the rows of `tokens`."""
    if rows.shape != (len(tokens), table.shape[1]):
        raise InputError(
            f"trainable_token_indices names {len(tokens)} tokens, but the rows have shape {rows.shape}"
        )
    if outside := [token for token in tokens if token not in range(table.shape[0])]:
        raise InputError(
            f"trainable_token_indices names token {outside[0]}, but {name!r} has {table.shape[0]} rows; "
            "if tokens were added, save the adapter with save_embedding_layers=True"
        )
    row_of_token = np.full(table.shape[0], -1)
    row_of_token[np.array(tokens, int)] = np.arange(len(tokens))

    def read(index: Index) -> np.ndarray:
        wanted, columns = _padded(index, table)
        values = _floats(table, index)
        replacements = row_of_token[wanted]
        values[replacements >= 0] = _floats(rows)[replacements[replacements >= 0], columns]
        return values

    return Tensor(table.shape, _float_dtype(table, rows), read)


def _float_dtype(weight: Tensor, change: Tensor) -> str:
    """Returns the dtype of a merged matrix. A quantised one becomes floats, since requantising would lose most of
    the update.
    """
    return change.dtype if weight.dtype == QUANTIZED else weight.dtype


def _padded(index: Index, tensor: Tensor) -> Index:
    return (*index, *(slice(0, size) for size in tensor.shape[len(index) :]))


def _floats(tensor: Tensor, index: Index = ()) -> np.ndarray:
    return tensor.read(_padded(index, tensor)).astype(np.float32)
