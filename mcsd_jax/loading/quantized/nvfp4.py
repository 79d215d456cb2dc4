"""NVFP4: 4-bit floats, in which every 16 weights share an E4M3 scale. A second scale applies to the whole matrix."""

import numpy as np

from mcsd_jax.kernels.quantized import Quantized
from mcsd_jax.loading.quantized.base import DOUBLED_E2M1, by_blocks, rows_of
from mcsd_jax.loading.tensors import Tensor


def scaled(name: str, codes: Tensor, scales: Tensor, whole_scale: Tensor) -> Tensor:
    shape = *codes.shape[:-1], 2 * codes.shape[-1]
    fine = by_blocks(name, scales, shape)
    coarse = by_blocks(name, whole_scale, shape)

    def rows(matrix: tuple[int, ...], span: slice) -> Quantized:
        return Quantized(
            (fine(matrix, span), coarse(matrix, span).astype(np.float32) / 2),
            rows_of(codes, matrix, span),
            DOUBLED_E2M1,
        )

    return Tensor.quantized(shape, rows)
