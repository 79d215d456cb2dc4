"""The checkpoints of `mlx-lm`, which also rearranges a few of a model's tensors."""

import re

import numpy as np

from mcsd_jax.kernels.quantized import Coding, Quantized
from mcsd_jax.loading.quantized import fp8, mxfp4, nvfp4
from mcsd_jax.loading.quantized.base import Settings, Tensors, rows_of, setting, stems, take, unpacked
from mcsd_jax.loading.tensors import Tensor, by_expert
from mcsd_jax.system.errors import InputError

_MODES = ("affine", "mxfp4", "nvfp4", "mxfp8")
_EXPERTS = re.compile(r"(?P<layer>.*)\.(switch_mlp|experts\.switch_glu)\.(?P<matrix>\w+)\.weight")
_SHIFTED = re.compile(r".*(layernorm|model\.norm|\.[qk]_norm)\.weight")


def convert(tensors: Tensors, settings: Settings) -> None:
    setting(settings, "mode", _MODES, "affine")
    for stem in stems(tensors, ".scales"):
        own = settings[stem] if isinstance(settings.get(stem), dict) else settings
        tensors[f"{stem}.weight"] = _matrix(tensors, stem, own.get("group_size") or settings.get("group_size", 64))
    for found in filter(None, map(_EXPERTS.fullmatch, list(tensors))):
        tensors |= by_expert(tensors.pop(found[0]), f"{found['layer']}.experts", found["matrix"])
    # For Qwen3.5, mlx-lm transposes the convolutions and adds 1 to the norms.
    if turned := [name for name, each in tensors.items() if name.endswith("conv1d.weight") and each.shape[-1] == 1]:
        for name in turned:
            channels, taps, _ = tensors[name].shape
            tensors[name] = tensors[name].changed(lambda array: array.swapaxes(1, 2), (channels, 1, taps))
        for name in filter(_SHIFTED.fullmatch, list(tensors)):
            tensors[name] = tensors[name].changed(lambda array: array - 1)


def _matrix(tensors: Tensors, stem: str, group: int) -> Tensor:
    words, scales = take(tensors, f"{stem}.weight", dtypes=["uint32"]), take(tensors, f"{stem}.scales")
    shape = *scales.shape[:-1], group * scales.shape[-1]
    bits, left_over = divmod(32 * words.shape[-1], shape[-1])
    if left_over or not 2 <= bits <= 8 or words.shape[:-1] != shape[:-1]:
        raise InputError(f"{stem}.scales of shape {scales.shape} do not fit its weight with groups of {group}")
    if scales.dtype == "uint8":
        if bits == 8:
            return fp8.scaled(stem, _viewed(words, fp8.FLOAT8), fp8.as_exponents(scales))
        if group == 32:
            return mxfp4.scaled(stem, words, scales)
        ones = np.ones(shape[:-2], np.float32)
        return nvfp4.scaled(
            stem, _viewed(words, "uint8"), _viewed(scales, fp8.FLOAT8), Tensor(ones.shape, "float32", ones.__getitem__)
        )
    biases = take(tensors, f"{stem}.biases", scales.shape)

    def rows(matrix: tuple[int, ...], span: slice) -> Quantized:
        codes, factors = unpacked(rows_of(words, matrix, span), bits), (rows_of(scales, matrix, span),)
        coding = Coding(8, -128) if bits == 8 else Coding(bits)
        return Quantized.of(
            codes ^ 0x80 if bits == 8 else codes, coding, factors, offsets=(-rows_of(biases, matrix, span),)
        )

    return Tensor.quantized(shape, rows)


def _viewed(tensor: Tensor, dtype: str) -> Tensor:
    """Reinterprets the tensor's bytes as a one-byte `dtype`."""
    shape = *tensor.shape[:-1], tensor.shape[-1] * np.dtype(tensor.dtype).itemsize
    return Tensor(shape, dtype, lambda index: tensor.whole().view(dtype)[index])
