"""Helpers that the quantised layouts share."""

import math
from collections.abc import Callable, Collection, Mapping
from typing import Any

import ml_dtypes
import numpy as np
from jaxtyping import Shaped, UInt8

from mcsd_jax.kernels.quantized import Coding, Quantized
from mcsd_jax.loading.tensors import Tensor
from mcsd_jax.system.errors import InputError

Settings = Mapping[str, Any]
Tensors = dict[str, Tensor]
# A function that reads the quantisation scales of some rows. Like `Tensor.rows`, it takes a matrix's index in the stack
# and a range of rows.
Factor = Callable[[tuple[int, ...], slice], Shaped[np.ndarray, "rows groups"]]

# The 16 values of FP4 (E2M1), doubled so that they are integers. Whoever uses this coding must halve the scales.
DOUBLED_E2M1 = Coding.of_values(
    [sign * value for sign in (1, -1) for value in (0, 1, 2, 3, 4, 6, 8, 12)]
)


def stems(tensors: Tensors, ending: str) -> list[str]:
    """Returns the names that end in `ending`, with that ending removed."""
    return [name.removesuffix(ending) for name in tensors if name.endswith(ending)]


def take(
    tensors: Tensors, name: str, shape: tuple[int, ...] | None = None, dtypes: Collection[str] = ()
) -> Tensor:
    """Removes and returns a tensor that a quantisation format needs, after checking its shape and dtype."""
    if (tensor := tensors.pop(name, None)) is None:
        raise InputError(
            f"the tensor {name!r} is missing, and a quantised matrix needs it; is it complete?"
        )
    if shape not in (None, tensor.shape):
        raise InputError(
            f"{name!r} has shape {tensor.shape}, but its matrix and the config need {shape}"
        )
    if dtypes and tensor.dtype not in dtypes:
        raise InputError(
            f"{name!r} holds {tensor.dtype}, which is not supported there; it takes {' or '.join(dtypes)}"
        )
    return tensor


def setting(
    settings: Settings, name: str, allowed: Collection[object], default: object = None
) -> Any:
    """Returns a quantisation setting, in lower case if it is text. Raises unless it is one of `allowed`."""
    value = default if settings.get(name) is None else settings[name]
    if isinstance(value, str):
        value = value.lower()
    if value not in list(allowed):
        raise InputError(
            f"its quantization_config has {name} {value!r:.80}, which is not supported; "
            f"these are: {', '.join(map(str, allowed))}"
        )
    return value


def refuse(settings: Settings, *names: str) -> None:
    """Raises if any of these settings is on. Each changes what the tensors mean, in a way that we do not implement."""
    for name in filter(settings.get, names):
        raise InputError(
            f"its quantization_config sets {name}, which is not supported; use a checkpoint without it"
        )


def rows_of(tensor: Tensor, matrix: tuple[int, ...], rows: slice) -> np.ndarray:
    return np.ascontiguousarray(
        tensor.read((*(slice(at, at + 1) for at in matrix), rows))[(0,) * len(matrix)]
    )


def unpacked(packed: np.ndarray, bits: int) -> UInt8[np.ndarray, "*rows codes"]:
    """Unpacks the codes of each row, which lie one after another with the first in the lowest bits."""
    octets = np.ascontiguousarray(packed).view(np.uint8)
    if 8 % bits == 0:
        fields = [octets >> shift & 2**bits - 1 for shift in range(0, 8, bits)]
        return np.stack(fields, -1).reshape(*octets.shape[:-1], -1)
    stream = np.unpackbits(octets, axis=-1, bitorder="little")
    codes = stream[..., : stream.shape[-1] // bits * bits].reshape(*octets.shape[:-1], -1, bits)
    return np.packbits(codes, axis=-1, bitorder="little")[..., 0]


def by_blocks(
    name: str, scales: Tensor, shape: tuple[int, ...], block: tuple[int, ...] | None = None
) -> Factor:
    """Returns a reader of a matrix's scales, of which there is one for each block, one for each row, or only one.

    Args:
        block: a block's height and width. It is needed only if those may not divide the matrix's own.
    """
    *stack, height, width = shape
    own = scales.shape[len(stack) :]
    counts = (*own, 1, 1)[:2]
    sizes = height // max(counts[0], 1), width // max(counts[1], 1)
    covers_matrix = sizes[0] * counts[0] == height and sizes[1] * counts[1] == width
    if (
        block is not None
        and len(own) == 2
        and counts == (-(-height // block[0]), -(-width // block[1]))
    ):
        sizes = block[0], block[1]
    elif scales.shape[: len(stack)] != tuple(stack) or not covers_matrix:
        raise InputError(
            f"the scales of {name!r} have shape {scales.shape}, which does not fit its own, {shape}"
        )
    group = math.gcd(sizes[1], width) if counts[1] > 1 else width

    def factor(matrix: tuple[int, ...], rows: slice) -> np.ndarray:
        all_blocks = np.asarray(scales.whole()[matrix]).reshape(counts)
        numbers = all_blocks[np.arange(rows.start, rows.stop) // sizes[0]]
        return as_factor(numbers[:, np.arange(0, width, group) // sizes[1]])

    return factor


def as_factor(numbers: np.ndarray) -> np.ndarray:
    """Converts scales to a dtype that the kernels read."""
    if numbers.dtype == ml_dtypes.float8_e8m0fnu:
        return powers_of_two(numbers.view(np.uint8))
    return numbers.astype(np.float32) if numbers.dtype == np.float64 else numbers


def powers_of_two(exponents: UInt8[np.ndarray, "*shape"], times: float = 1) -> np.ndarray:
    """Returns the values of E8M0 codes, multiplied by `times`."""
    return (exponents.view(ml_dtypes.float8_e8m0fnu).astype(np.float32) * times).astype(
        ml_dtypes.bfloat16
    )


def with_zero_points(
    codes: np.ndarray,
    bits: int,
    scales: np.ndarray,
    zeros: np.ndarray | None,
    order: np.ndarray | None = None,
) -> Quantized:
    """Builds the weight `scales * (codes - zeros)`, from unsigned codes. If `zeros` is None, it is `2 ** (bits -
    1)`.
    """
    middle = 2 ** (bits - 1)
    offsets = () if zeros is None else ((zeros.astype(np.int16) - middle).astype(np.int8), scales)
    if bits == 8:
        return Quantized.of(codes ^ 0x80, Coding(8), (scales,), offsets=offsets, order=order)
    return Quantized.of(codes, Coding(bits, middle), (scales,), offsets=offsets, order=order)
