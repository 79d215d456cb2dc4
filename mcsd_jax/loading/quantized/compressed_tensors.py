"""The layouts of `compressed-tensors`, which LLM Compressor writes. We tell each matrix's layout from its tensors."""

import numpy as np

from mcsd_jax.kernels.quantized import Quantized
from mcsd_jax.loading.quantized import fp8, mxfp4, nvfp4
from mcsd_jax.loading.quantized.base import (
    Settings,
    Tensors,
    by_blocks,
    refuse,
    rows_of,
    setting,
    stems,
    take,
    unpacked,
    with_zero_points,
)
from mcsd_jax.loading.quantized.gptq import sorted_by_group
from mcsd_jax.loading.tensors import Tensor
from mcsd_jax.system.errors import InputError

_FORMATS = [
    f"{kind}-quantized"
    for kind in ("pack", "int", "float", "naive", "nvfp4-pack", "mxfp4-pack", "mxfp8")
]


def convert(tensors: Tensors, settings: Settings) -> None:
    # The format is "dense" if only activations or the KV cache are quantised.
    setting(settings, "format", [*_FORMATS, "mixed-precision", "dense"], _FORMATS[0])
    setting(settings.get("sparsity_config") or {}, "format", ["dense"], "dense")
    refuse(settings, "transform_config")
    groups = (settings.get("config_groups") or {}).values()
    schemes = [
        group["weights"] for group in groups if isinstance(group, dict) and group.get("weights")
    ]
    for name in {
        *stems(tensors, "_packed"),
        *(stem + ".weight" for stem in stems(tensors, ".weight_scale")),
    }:
        codes = take(tensors, f"{name}_packed" if f"{name}_packed" in tensors else name)
        scales = take(tensors, f"{name}_scale")
        if codes.dtype in ("int32", "int8"):
            tensors[name] = _integers(tensors, name, codes, scales, schemes)
            continue
        # Float formats have no zero point, but older releases saved a tensor of zeros for it.
        tensors.pop(f"{name}_zero_point", None)
        if codes.dtype == fp8.FLOAT8:
            block = next(
                (each["block_structure"] for each in schemes if each.get("block_structure")), None
            )
            tensors[name] = fp8.scaled(
                name, codes, fp8.as_exponents(scales), block and tuple(block)
            )
        elif codes.dtype != "uint8":
            raise InputError(
                f"{name!r} has a scale and holds {codes.dtype}, which is not supported"
            )
        elif scales.dtype == "uint8":
            tensors[name] = mxfp4.scaled(name, codes, scales)
        else:
            tensors[name] = nvfp4.scaled(
                name, codes, scales, take(tensors, f"{name}_global_scale").changed(np.reciprocal)
            )


def _integers(
    tensors: Tensors, name: str, codes: Tensor, scales: Tensor, schemes: list[Settings]
) -> Tensor:
    is_packed = codes.dtype == "int32"
    shape = codes.shape
    bits = 8
    if is_packed:
        shape = tuple(take(tensors, f"{name}_shape").whole().tolist())
        if len(shape) != len(codes.shape):
            raise InputError(f"{name}_shape holds {shape}, which does not fit {name}_packed")
        fitting = {
            each["num_bits"]
            for each in schemes
            if -(-shape[-1] * each["num_bits"] // 32) == codes.shape[-1]
        }
        if len(fitting) != 1 or shape[:-1] != codes.shape[:-1]:
            raise InputError(
                f"{name}_packed has shape {codes.shape}, which fits no num_bits for a matrix {shape}"
            )
        (bits,) = fitting
    is_symmetric = any(each.get("symmetric", True) for each in schemes)
    zeros = (
        tensors.pop(f"{name}_zero_point", None)
        if is_symmetric
        else take(tensors, f"{name}_zero_point")
    )
    if zeros is not None and is_packed:
        words = -(-shape[-2] * bits // 32) if zeros.dtype == "int32" else shape[-2]
        take(
            {f"{name}_zero_point": zeros},
            f"{name}_zero_point",
            (*shape[:-2], words, scales.shape[-1]),
        )
    index = tensors.pop(f"{name}_g_idx", None)
    order = None
    in_turn: slice | np.ndarray = slice(None)
    # A `g_idx` that was never filled in holds -1, and means that the columns are in their usual order.
    if index is not None and index.whole().min() >= 0:
        order, in_turn = sorted_by_group(np.array(index.whole()), shuffles=True)
    scale = by_blocks(name, scales, shape)

    def own_rows(matrix: tuple[int, ...], span: slice) -> Quantized:
        own = rows_of(codes, matrix, span)
        own = unpacked(own, bits)[:, : shape[-1]] if is_packed else own.view(np.uint8) ^ 0x80
        own = np.ascontiguousarray(own if order is None else own[:, order[0]])
        points = (
            None
            if zeros is None
            else _zero_points(zeros, bits, shape[-2], matrix, span)[:, in_turn]
        )
        return with_zero_points(own, bits, scale(matrix, span)[:, in_turn], points, order=order)

    return Tensor.quantized(shape, own_rows)


def _zero_points(
    zeros: Tensor, bits: int, height: int, matrix: tuple[int, ...], rows: slice
) -> np.ndarray:
    """Returns some rows' zero points, unsigned. The file has them either packed in int32 along the rows, or as
    signed bytes.
    """
    stored = np.atleast_1d(zeros.whole()[matrix])
    if zeros.dtype == "int32":
        return unpacked(stored.T, bits).T[rows]
    by_row = stored.reshape(len(stored), -1).astype(np.int16) + 2 ** (bits - 1)
    return np.broadcast_to(by_row, (height, by_row.shape[1]))[rows]
