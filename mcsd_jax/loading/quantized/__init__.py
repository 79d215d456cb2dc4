"""Reading quantised safetensors checkpoints. Each format, such as AWQ or GPTQ, is a *layout* with its own file here."""

import re
from collections.abc import Callable, Mapping
from typing import Any

from mcsd_jax.loading.files import CheckpointError, Files, read_json
from mcsd_jax.loading.quantized import (
    auto_round,
    awq,
    compressed_tensors,
    fp8,
    gptq,
    mlx,
    modelopt,
    mxfp4,
)
from mcsd_jax.loading.quantized.base import Settings, Tensors
from mcsd_jax.models.families.wrappers import QUANTIZATION
from mcsd_jax.system.errors import InputError

# The converter for each `quant_method`. It checks the settings, and then replaces each quantised matrix's tensors
# (codes, scales and so on) with a single `Tensor`, in place.
LAYOUTS: dict[str, Callable[[Tensors, Settings], None]] = {
    "fp8": fp8.convert,
    "fbgemm_fp8": fp8.convert,
    "mxfp8": fp8.convert,
    "compressed-tensors": compressed_tensors.convert,
    "modelopt": modelopt.convert,
    "mxfp4": mxfp4.convert,
    "awq": awq.convert,
    "gptq": gptq.convert,
    "auto-round": auto_round.convert,
    "mlx": mlx.convert,
}
# If the settings have no `quant_method`, the first of these keys that they do have identifies the format.
_TELLING_KEYS = {
    "load_in_4bit": "bitsandbytes",
    **dict.fromkeys(("quant_algo", "kv_cache_quant_algo"), "modelopt"),
    **dict.fromkeys(("config_groups", "kv_cache_scheme"), "compressed-tensors"),
    **dict.fromkeys(("zero_point", "w_bit"), "awq"),
    **dict.fromkeys(("desc_act", "sym", "damp_percent"), "gptq"),
    **dict.fromkeys(("group_size", "bits", "mode"), "mlx"),
}
# These tensors are for quantising activations or the KV cache. We keep both at a higher precision, so we drop them.
_UNUSED = re.compile(
    r".*[._]((input|input_global|output|activation|[qkv]|kv|prob)_(scale|scale_ub|zero_point))|.*_proj\.[kv]_bias"
)
# Older releases of ModelOpt, AutoGPTQ and AutoAWQ keep their settings only in a file of their own. We look for each
# file if a tensor's name has one of these endings.
_OWN_FILES = {
    "hf_quant_config.json": (".weight_scale", ".k_scale"),
    "quantize_config.json": (".qweight",),
    "quant_config.json": (".qweight",),
}


def settings_of(config: Mapping[str, Any], files: Files) -> Settings | None:
    """Returns a checkpoint's quantisation settings, or None. An unsupported format raises, before any weights are
    downloaded.
    """
    given = next(filter(None, map(config.get, QUANTIZATION)), None)
    return None if given is None else _checked(given, files)


def with_quantized(tensors: Tensors, settings: Settings | None, files: Files) -> Tensors:
    """Returns the tensors, with each quantised matrix's codes, scales and so on combined into one `Tensor` under the
    name of its weight.
    """
    settings = settings or _settings_in_own_file(tensors, files)
    if settings is None:
        return tensors
    tensors = {name: tensor for name, tensor in tensors.items() if not _UNUSED.fullmatch(name)}
    try:
        LAYOUTS[settings["quant_method"]](tensors, settings)
    except InputError as error:
        raise CheckpointError(f"{files.location}: {error}") from None
    return tensors


def _settings_in_own_file(tensors: Tensors, files: Files) -> Settings | None:
    for filename, endings in _OWN_FILES.items():
        if any(name.endswith(endings) for name in tensors) and (path := files.find(filename)):
            return _checked(read_json(path), files)
    return None


def _checked(given: object, files: Files) -> Settings:
    """Returns the settings as one flat mapping, whose `quant_method` is a key of `LAYOUTS`."""
    if not isinstance(given, Mapping):
        raise CheckpointError(
            f"{files.location}: its quantization_config must be a JSON object, got {given!r:.60}"
        )
    settings = dict(given)
    # ModelOpt nests most of its settings under "quantization".
    if isinstance(nested := given.get("quantization"), Mapping):
        settings |= nested
    method = _method(settings)
    settings["quant_method"] = method
    if method not in LAYOUTS:
        raise CheckpointError(
            f"{files.location}: its quantization_config has the quant_method {method!r}, which is not supported; "
            f"these are: {', '.join(LAYOUTS)}, and GGUF files"
        )
    # Running the format's converter on no tensors makes it check the settings, before any weights are downloaded.
    with_quantized({}, settings, files)
    return settings


def _method(settings: Settings) -> str | None:
    if not settings.get("quant_method"):
        return next((method for key, method in _TELLING_KEYS.items() if key in settings), None)
    named = (
        str(settings["quant_method"]).lower().replace("compressed_tensors", "compressed-tensors")
    )
    if named.endswith(("auto-round", "auto_round")):  # Early releases wrote `intel/auto-round`.
        return "auto-round"
    # vLLM and SGLang also write `modelopt_fp4`.
    return "modelopt" if named.startswith("modelopt") else named
