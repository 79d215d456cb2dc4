"""FP8: E4M3 weights, with a scale for each block, for each row, or for the whole matrix."""

import numpy as np

from mcsd_jax.kernels.quantized import Coding, Quantized
from mcsd_jax.loading.files import CheckpointError
from mcsd_jax.loading.quantized.base import (
    Settings,
    Tensors,
    by_blocks,
    rows_of,
    setting,
    stems,
    take,
)
from mcsd_jax.loading.tensors import Tensor

FLOAT8 = "float8_e4m3fn"


def convert(tensors: Tensors, settings: Settings) -> None:
    block = settings.get("weight_block_size") or (128, 128)
    if (
        not isinstance(block, list | tuple)
        or [type(size) for size in block] != [int, int]
        or min(block) < 1
    ):
        raise CheckpointError(
            f"weight_block_size must be two whole numbers, like [128, 128]; got {block!r}"
        )
    # Weights are multiplied by their scales, even by those named `_scale_inv`. Only GPTQModel divides, and its config
    # says so.
    divides = setting(settings, "weight_scale_semantics", ["inverse", None]) == "inverse"
    for ending in ("_scale_inv", "_scale"):
        for name in stems(tensors, ending):
            if name.endswith((".weight", "_proj")):
                codes = take(tensors, name, dtypes=[FLOAT8])
                scales = as_exponents(take(tensors, name + ending))
                tensors[name] = scaled(
                    name, codes, scales.changed(np.reciprocal) if divides else scales, tuple(block)
                )


def scaled(
    name: str, codes: Tensor, scales: Tensor, block: tuple[int, ...] | None = None
) -> Tensor:
    scale = by_blocks(name, scales, codes.shape, block)
    return Tensor.quantized(
        codes.shape, lambda *at: Quantized((scale(*at),), rows_of(codes, *at), Coding(8))
    )


def as_exponents(scales: Tensor) -> Tensor:
    """Reinterprets uint8 scales as E8M0 exponents, which is how MXFP8 stores its power-of-two scales."""
    if scales.dtype != "uint8":
        return scales
    return Tensor(
        scales.shape, "float8_e8m0fnu", lambda index: scales.read(index).view("float8_e8m0fnu")
    )
