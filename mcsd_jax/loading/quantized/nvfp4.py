"""NVFP4: 4-bit floats, with an E4M3 scale for each 16 and one more for the whole matrix."""

import numpy as np

from mcsd_jax.kernels.quantized import Quantized
from mcsd_jax.loading.quantized import fp8
from mcsd_jax.loading.quantized.base import DOUBLED_E2M1, Settings, Tensors, by_blocks, rows_of, setting, stems, take
from mcsd_jax.loading.tensors import Tensor


def convert_modelopt(tensors: Tensors, settings: Settings) -> None:
    """NVIDIA's ModelOpt also writes FP8, and may mix the two."""
    setting(
        settings, "quant_algo", ("nvfp4", "w4a16_nvfp4", "fp8", "fp8_per_channel_per_token", "mixed_precision"), "nvfp4"
    )
    for name in stems(tensors, "_scale_2"):
        codes, scales = take(tensors, name, dtypes=["uint8"]), take(tensors, f"{name}_scale", dtypes=[fp8.FLOAT8])
        tensors[name] = scaled(name, codes, scales, take(tensors, f"{name}_scale_2"))
    fp8.convert(tensors, {})


def scaled(name: str, codes: Tensor, scales: Tensor, whole_scale: Tensor) -> Tensor:
    shape = *codes.shape[:-1], 2 * codes.shape[-1]
    fine, coarse = by_blocks(name, scales, shape), by_blocks(name, whole_scale, shape)

    def rows(matrix: tuple[int, ...], span: slice) -> Quantized:
        return Quantized(
            (fine(matrix, span), coarse(matrix, span).astype(np.float32) / 2),
            rows_of(codes, matrix, span),
            DOUBLED_E2M1,
        )

    return Tensor.quantized(shape, rows)
