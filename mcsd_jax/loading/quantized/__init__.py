"""From the tensors of a quantised `safetensors` checkpoint to one tensor for each matrix. A layout is a file here."""

import re
from collections.abc import Callable, Mapping
from typing import Any

from mcsd_jax.loading.files import CheckpointError, Files, read_json
from mcsd_jax.loading.quantized import awq, compressed_tensors, fp8, gptq, mlx, mxfp4, nvfp4
from mcsd_jax.loading.quantized.base import Settings, Tensors
from mcsd_jax.models.families.wrappers import QUANTIZATION
from mcsd_jax.system.errors import InputError

# By `quant_method`. Each checks its settings, and replaces the tensors of every quantised matrix with one.
LAYOUTS: dict[str, Callable[[Tensors, Settings], None]] = {
    "fp8": fp8.convert,
    "fbgemm_fp8": fp8.convert,
    "compressed-tensors": compressed_tensors.convert,
    "modelopt": nvfp4.convert_modelopt,
    "mxfp4": mxfp4.convert,
    "awq": awq.convert,
    "gptq": gptq.convert,
    "mlx": mlx.convert,
}
# These tensors are for rounding activations or the KV cache, which we compute more precisely.
_UNUSED = re.compile(r".*[._]((input|input_global|output|activation|[qkv]|kv|prob)_(scale|scale_ub|zero_point))")


def settings_of(config: Mapping[str, Any], files: Files) -> Settings | None:
    """Returns a checkpoint's quantisation settings, or None. An unsupported layout raises, before any download."""
    if own := config.get(QUANTIZATION[0]):
        settings = {"quant_method": "mlx", **own} if isinstance(own, Mapping) else own
    elif not (settings := config.get(QUANTIZATION[1])):
        return None
    if not isinstance(settings, Mapping):
        raise CheckpointError(f"{files.location}: its quantization_config must be a JSON object, got {settings!r:.60}")
    method = str(settings.get("quant_method", "bitsandbytes" if "load_in_4bit" in settings else None)).lower()
    if method not in LAYOUTS:
        raise CheckpointError(
            f"{files.location}: its quantization_config has the quant_method {method!r}, which is not supported; "
            f"these are: {', '.join(LAYOUTS)}, and GGUF files"
        )
    settings = {**settings, "quant_method": method}
    with_quantized({}, settings, files)
    return settings


def with_quantized(tensors: Tensors, settings: Settings | None, files: Files) -> Tensors:
    if settings is None:
        # Older releases of ModelOpt say so only in a file of their own.
        if not any(name.endswith(".weight_scale") for name in tensors) or not (
            path := files.find("hf_quant_config.json")
        ):
            return tensors
        settings = {"quant_method": "modelopt", **read_json(path).get("quantization", {})}
    tensors = {name: tensor for name, tensor in tensors.items() if not _UNUSED.fullmatch(name)}
    try:
        LAYOUTS[settings["quant_method"]](tensors, settings)
    except InputError as error:
        raise CheckpointError(f"{files.location}: {error}") from None
    return tensors
