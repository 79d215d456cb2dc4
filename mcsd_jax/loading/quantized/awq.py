"""AWQ (Lin et al., arXiv 2306.00978), as AutoAWQ's GEMM kernels store it."""

import functools

import numpy as np

from mcsd_jax.kernels.quantized import Quantized
from mcsd_jax.loading.quantized.base import (
    Settings,
    Tensors,
    refuse,
    setting,
    stems,
    take,
    unpacked,
    with_zero_points,
)
from mcsd_jax.loading.tensors import Tensor
from mcsd_jax.system.errors import InputError

# AWQ packs the 4-bit codes of eight outputs in an int32. Output `i` is in the nibble `_NIBBLES[i]`.
_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]


def convert(tensors: Tensors, settings: Settings) -> None:
    for name in ("bits", "w_bit"):
        setting(settings, name, [4], 4)
    setting(settings, "version", ["gemm"], settings.get("format") or "gemm")
    # Only "llm-awq" stores its tensors differently. Every other backend is just another kernel for AutoAWQ's layout.
    if settings.get("backend") == "llm-awq":
        raise InputError(
            "its quantization_config has backend 'llm-awq', which is not supported; use AutoAWQ's layout"
        )
    refuse(settings, "rotation", "adapter")
    for stem in stems(tensors, ".qweight"):
        codes = take(tensors, f"{stem}.qweight", dtypes=["int32"])
        scales = take(tensors, f"{stem}.scales")
        width, words = codes.shape
        groups = scales.shape[0]
        if scales.shape != (groups, 8 * words) or width % groups:
            raise InputError(
                f"{stem}.scales of shape {scales.shape} do not fit its qweight of shape {codes.shape}"
            )
        has_zeros = settings.get("zero_point", True) or f"{stem}.qzeros" in tensors
        zeros = take(tensors, f"{stem}.qzeros", (groups, words), ["int32"]) if has_zeros else None
        tensors[f"{stem}.weight"] = Tensor.quantized(
            (8 * words, width), functools.partial(_rows, codes, scales, zeros)
        )


def _rows(
    codes: Tensor, scales: Tensor, zeros: Tensor | None, _: tuple[int, ...], rows: slice
) -> Quantized:
    def outputs(packed: Tensor) -> np.ndarray:
        words = packed.read((slice(None), slice(rows.start // 8, -(-rows.stop // 8))))
        in_order = (
            unpacked(words, 4).reshape(len(words), -1, 8)[..., _NIBBLES].reshape(len(words), -1)
        )
        return np.ascontiguousarray(in_order.T[rows.start % 8 :][: rows.stop - rows.start])

    return with_zero_points(
        outputs(codes),
        4,
        scales.read((slice(None), rows)).T,
        None if zeros is None else outputs(zeros),
    )
