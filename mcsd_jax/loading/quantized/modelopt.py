"""The layouts of NVIDIA's ModelOpt: NVFP4 and several kinds of FP8, which one checkpoint may mix."""

from mcsd_jax.loading.quantized import fp8, nvfp4
from mcsd_jax.loading.quantized.base import Settings, Tensors, refuse, setting, stems, take

_FP8 = ("fp8", "w8a16_fp8", "fp8_per_channel_per_token", "fp8_pb_wo", "mxfp8")
_ALGORITHMS = ("nvfp4", "w4a16_nvfp4", *_FP8, "mixed_precision")


def convert(tensors: Tensors, settings: Settings) -> None:
    setting(settings, "quant_algo", _ALGORITHMS, "nvfp4")
    refuse(settings, "weight_scale_encoding")
    for name in stems(tensors, "_scale_2"):
        codes = take(tensors, name, dtypes=["uint8"])
        scales = take(tensors, f"{name}_scale", dtypes=[fp8.FLOAT8])
        tensors[name] = nvfp4.scaled(name, codes, scales, take(tensors, f"{name}_scale_2"))
    for name, scales in tensors.items():
        # ModelOpt stores block scales as `[row_blocks, 1, column_blocks, 1]`, so we drop the axes of size 1.
        if name.endswith(".weight_scale") and scales.shape[1::2] == (1, 1):
            tensors[name] = scales.changed(lambda array: array[:, 0, :, 0], scales.shape[::2])
    fp8.convert(tensors, {})
