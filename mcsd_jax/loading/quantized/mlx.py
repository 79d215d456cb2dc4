"""The quantised matrices of MLX. `loading/rearranged.py` undoes its other changes to a model's tensors."""

import numpy as np

from mcsd_jax.kernels.quantized import Coding, Quantized
from mcsd_jax.loading.quantized import fp8, mxfp4, nvfp4
from mcsd_jax.loading.quantized.base import (
    Settings,
    Tensors,
    rows_of,
    setting,
    stems,
    take,
    unpacked,
)
from mcsd_jax.loading.tensors import Tensor
from mcsd_jax.system.errors import InputError

_MODES = ("affine", "mxfp4", "nvfp4", "mxfp8")
_NVFP4_RANGE = 6 * 448  # This is the largest code times the largest scale.


def convert(tensors: Tensors, settings: Settings) -> None:
    setting(settings, "mode", _MODES, "affine")
    for stem in stems(tensors, ".scales"):
        words = take(tensors, f"{stem}.weight", dtypes=["uint32"])
        scales = take(tensors, f"{stem}.scales")
        if scales.dtype == "uint8":
            tensors[f"{stem}.weight"] = _floats(tensors, stem, words, scales)
            continue
        own = settings[stem] if isinstance(settings.get(stem), dict) else settings
        group = own.get("group_size") or settings.get("group_size", 64)
        tensors[f"{stem}.weight"] = _affine(tensors, stem, words, scales, group)


def _floats(tensors: Tensors, stem: str, words: Tensor, scales: Tensor) -> Tensor:
    """Reads an MXFP8, MXFP4 or NVFP4 matrix. The config may not say which, so we go by the number of uint32s for
    each scale.
    """
    words_to_a_scale = (
        words.shape[-1] / scales.shape[-1] if words.shape[:-1] == scales.shape[:-1] else None
    )
    if words_to_a_scale == 8:
        return fp8.scaled(stem, _viewed(words, fp8.FLOAT8), fp8.as_exponents(scales))
    if words_to_a_scale == 4:
        return mxfp4.scaled(stem, words, scales)
    if words_to_a_scale != 2:
        raise InputError(
            f"{stem}.scales of shape {scales.shape} do not fit its weight of shape {words.shape}"
        )
    stack = words.shape[:-2]
    factors = np.ones(stack, np.float32)
    # MLX's `global_scale` is the max magnitude in each matrix, from which we derive NVFP4's scale for the whole matrix.
    if f"{stem}.global_scale" in tensors:
        factors = take(tensors, f"{stem}.global_scale", stack).whole() / np.float32(_NVFP4_RANGE)
    whole_scale = Tensor(stack, "float32", np.asarray(factors).__getitem__)
    return nvfp4.scaled(stem, _viewed(words, "uint8"), _viewed(scales, fp8.FLOAT8), whole_scale)


def _affine(tensors: Tensors, stem: str, words: Tensor, scales: Tensor, group: int) -> Tensor:
    shape = *scales.shape[:-1], group * scales.shape[-1]
    bits, left_over = divmod(32 * words.shape[-1], shape[-1])
    if left_over or not 2 <= bits <= 8 or words.shape[:-1] != shape[:-1]:
        raise InputError(
            f"{stem}.scales of shape {scales.shape} do not fit its weight with groups of {group}"
        )
    biases = take(tensors, f"{stem}.biases", scales.shape)

    def rows(matrix: tuple[int, ...], span: slice) -> Quantized:
        codes = unpacked(rows_of(words, matrix, span), bits)
        factors = (rows_of(scales, matrix, span),)
        coding = Coding(8, -128) if bits == 8 else Coding(bits)
        return Quantized.of(
            codes ^ 0x80 if bits == 8 else codes,
            coding,
            factors,
            offsets=(-rows_of(biases, matrix, span),),
        )

    return Tensor.quantized(shape, rows)


def _viewed(tensor: Tensor, dtype: str) -> Tensor:
    """Reinterprets the tensor's bytes as a one-byte `dtype`."""
    shape = *tensor.shape[:-1], tensor.shape[-1] * np.dtype(tensor.dtype).itemsize
    return Tensor(shape, dtype, lambda index: tensor.whole().view(dtype)[index])
