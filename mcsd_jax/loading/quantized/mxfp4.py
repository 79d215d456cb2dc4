"""MXFP4: 4-bit floats, in which every 32 weights share a scale that is a power of two."""

import math

import numpy as np

from mcsd_jax.kernels.quantized import Quantized
from mcsd_jax.loading.quantized.base import (
    DOUBLED_E2M1,
    Settings,
    Tensors,
    powers_of_two,
    rows_of,
    stems,
    take,
)
from mcsd_jax.loading.tensors import Tensor
from mcsd_jax.system.errors import InputError


def convert(tensors: Tensors, settings: Settings) -> None:
    for joint in "_.":
        for stem in stems(tensors, f"{joint}blocks"):
            blocks = take(tensors, f"{stem}{joint}blocks", dtypes=["uint8"])
            name = stem if stem.endswith(".weight") or len(blocks.shape) > 3 else f"{stem}.weight"
            tensors[name] = scaled(
                name, blocks, take(tensors, f"{stem}{joint}scales", blocks.shape[:-1], ["uint8"])
            )


def scaled(name: str, codes: Tensor, exponents: Tensor) -> Tensor:
    if math.prod(codes.shape) * np.dtype(codes.dtype).itemsize != 16 * math.prod(exponents.shape):
        raise InputError(
            f"the scales of {name!r} have shape {exponents.shape}, and it needs one for each 32 weights"
        )

    def rows(matrix: tuple[int, ...], span: slice) -> Quantized:
        scales = powers_of_two(rows_of(exponents, matrix, span).view(np.uint8), 0.5)
        return Quantized(
            (scales,),
            rows_of(codes, matrix, span).view(np.uint8).reshape(len(scales), -1),
            DOUBLED_E2M1,
        )

    return Tensor.quantized((*exponents.shape[:-1], 32 * exponents.shape[-1]), rows)
