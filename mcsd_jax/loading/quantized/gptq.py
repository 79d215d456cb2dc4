"""GPTQ (Frantar et al., arXiv 2210.17323), as AutoGPTQ and GPTQModel store it."""

import functools

import numpy as np
from jaxtyping import Int, Int32, UInt8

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

_BITS = (2, 3, 4, 8)
_FORMATS = ("gptq", "gptq_v2")


def convert(tensors: Tensors, settings: Settings) -> None:
    setting(settings, "bits", _BITS, 4)
    # We implement none of these: `rotation` rotates activations at run time, `adapter` adds a LoRA, and Marlin packs
    # differently.
    refuse(settings, "rotation", "adapter", "is_marlin_format")
    formats = {
        setting(settings, name, _FORMATS)
        for name in ("checkpoint_format", "format")
        if settings.get(name)
    }
    if len(formats) > 1:
        raise InputError(
            "the format and checkpoint_format of its quantization_config differ; correct one of them"
        )
    first_format = "gptq_v2" not in formats
    for stem in stems(tensors, ".qweight"):
        tensors[f"{stem}.weight"] = _matrix(tensors, stem, settings, first_format)


def _matrix(tensors: Tensors, stem: str, settings: Settings, first_format: bool) -> Tensor:
    codes = take(tensors, f"{stem}.qweight", dtypes=["int32"])
    shuffles = bool(settings.get("desc_act"))
    bits = int(settings.get("bits") or 4)
    index = take(tensors, f"{stem}.g_idx") if shuffles else tensors.pop(f"{stem}.g_idx", None)
    if index is not None:
        group_of = np.array(index.whole())
        bits = 32 * codes.shape[0] // index.shape[0]  # A matrix may have its own bits.
        if bits not in _BITS:
            raise InputError(
                f"the qweight and g_idx of {stem} make codes of {bits} bits, which is not supported"
            )
    else:
        width = 32 * codes.shape[0] // bits
        group_size = int(settings.get("group_size") or 128)
        # A group size of -1 means one group for the whole row.
        group_of = np.arange(width) // (group_size if group_size > 0 else width)
    return unpacked_matrix(
        tensors, stem, codes, bits, group_of, settings, first_format=first_format
    )


def unpacked_matrix(
    tensors: Tensors,
    stem: str,
    codes: Tensor,
    bits: int,
    group_of: Int[np.ndarray, " inputs"],
    settings: Settings,
    *,
    first_format: bool,
) -> Tensor:
    """Takes a matrix's scales and zero points from `tensors`, and combines them with its `codes` into one quantised
    `Tensor`.

    Args:
        group_of: the quantisation group of each input column.
        first_format: whether this is GPTQ's original format, which stores each zero point minus 1.
    """
    scales = take(tensors, f"{stem}.scales")
    zeros = take(tensors, f"{stem}.qzeros", dtypes=["int32"])
    height = codes.shape[1]
    groups = int(group_of.max()) + 1
    fits = scales.shape == (groups, height) and zeros.shape == (groups, -(-height * bits // 32))
    if not fits or group_of.min() < 0:
        raise InputError(
            f"the scales, qzeros and g_idx of {stem} do not fit its qweight of shape {codes.shape}"
        )

    @functools.cache
    def zero_points() -> np.ndarray | None:
        points = (
            _plus_one(zeros.whole(), bits) if first_format else unpacked(zeros.whole(), bits)
        )[:, :height]
        return None if settings.get("sym", True) and (points == 2 ** (bits - 1)).all() else points.T

    order, group_in_turn = sorted_by_group(group_of, bool(settings.get("desc_act")))

    def own_rows(_: tuple[int, ...], rows: slice) -> Quantized:
        own = unpacked(codes.read((slice(None), rows)).T, bits)[:, : len(group_of)]
        points = zero_points()
        own = np.ascontiguousarray(own if order is None else own[:, order[0]])
        scale = scales.read((slice(None), rows)).T[:, group_in_turn]
        return with_zero_points(
            own,
            bits,
            scale,
            None if points is None else points[rows][:, group_in_turn],
            order=order,
        )

    return Tensor.quantized((height, len(group_of)), own_rows)


def _plus_one(
    words: Int32[np.ndarray, "groups words"], bits: int
) -> UInt8[np.ndarray, "groups outputs"]:
    """Unpacks the zero points of GPTQ's original format, which stores each minus 1, and adds the 1 back.

    GPTQModel subtracts from whole packed int32s, so a zero point of 0 borrows from its neighbour. Adding to whole
    int32s undoes that. But 3-bit codes straddle int32s, so GPTQModel changes those one by one, and so do we.
    """
    if 32 % bits:
        return (unpacked(words, bits) + 1) & 2**bits - 1
    ones = np.uint32(sum(1 << shift for shift in range(0, 32, bits)))
    return unpacked(words.view(np.uint32) + ones, bits)


def sorted_by_group(group_of: np.ndarray, shuffles: bool) -> tuple[np.ndarray | None, np.ndarray]:
    """Sorts a matrix's columns by quantisation group, since GPTQ's act-order scatters each group's columns.

    Returns the permutation, or None if none is needed. Also returns the group of each run of sorted columns, where all
    runs have one length. Indexing the scales by that gives one scale for each run.
    """
    order = np.argsort(group_of, kind="stable").astype(np.int32)
    in_turn = group_of[order][:: np.gcd.reduce(np.bincount(group_of))]
    needs_order = shuffles or (np.diff(group_of) < 0).any()
    return order[None] if needs_order else None, in_turn
