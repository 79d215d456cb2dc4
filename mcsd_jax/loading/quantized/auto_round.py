"""AutoRound (Cheng et al., arXiv 2309.05516). It stores tensors in another library's layout, named in `packing_format`.

Its `extra_config` gives some matrices their own bits and group size, under module names that may differ from the
checkpoint's. So we ignore those names, and find each matrix's settings from the shapes of its tensors.
"""

import re
from collections.abc import Mapping

import numpy as np
from jaxtyping import Int

from mcsd_jax.loading.quantized import awq, compressed_tensors, gptq
from mcsd_jax.loading.quantized.base import Settings, Tensors, refuse, setting, stems, take
from mcsd_jax.loading.tensors import Tensor
from mcsd_jax.system.errors import InputError

_BITS = (2, 3, 4, 5, 6, 8)
# Both of these groups of formats use GPTQ's tensors. The first stores each zero point minus 1, and the second as it is.
_GPTQ = ("auto_round:auto_gptq", "auto_round:gptq", "auto")
_GPTQ_V2 = ("auto_round", "auto_round:gptqmodel")
_AWQ = ("auto_round:auto_awq", "auto_round:awq")
_FLOATS = "auto_round:llm_compressor"
_INTEGER_TYPES = re.compile(r"int(_a?sym)?")
_FLOAT_TYPES = re.compile(r"mx_fp(4|8|4e2m1|8e4m3)?(_rceil)?|nv_fp4?")


def convert(tensors: Tensors, settings: Settings) -> None:
    # Each of these settings rotates the activations at run time, which we do not implement.
    refuse(settings, "rotation_config", "spinquant_config", "hadamard_config")
    packing = setting(
        settings, "packing_format", (*_GPTQ, *_GPTQ_V2, *_AWQ, _FLOATS), _older_packing(settings)
    )
    schemes = _schemes(settings)
    for scheme in schemes:
        _check_scheme(scheme, packing)
    if packing == _FLOATS:
        compressed_tensors.convert(tensors, {})
    elif packing in _AWQ:
        awq.convert(tensors, {})
    else:
        for stem in stems(tensors, ".qweight"):
            tensors[f"{stem}.weight"] = _matrix(
                tensors, stem, settings, schemes, first_format=packing in _GPTQ
            )


def _older_packing(settings: Settings) -> str:
    """Infers `packing_format` from `backend`, which is where older releases of AutoRound recorded it."""
    backend = str(settings.get("backend") or "auto")
    if "awq" in backend:
        return _AWQ[0]
    if "gptqmodel" in backend or (backend.startswith("auto_round") and "gptq" not in backend):
        return _GPTQ_V2[0]
    return _GPTQ[0] if "gptq" in backend else backend


def _schemes(settings: Settings) -> list[Settings]:
    """Returns the checkpoint's quantisation schemes (bits, group size and data type): the default one, and those that
    `extra_config` gives single modules.
    """
    extra = settings.get("extra_config") or {}
    if not isinstance(extra, Mapping) or not all(
        isinstance(own, Mapping) for own in extra.values()
    ):
        raise InputError(
            "the extra_config of its quantization_config must give a JSON object for each module"
        )
    usual = {"bits": 4, "group_size": 128, "data_type": "int"}
    schemes: list[Settings] = []
    overrides: list[Settings] = [{}, *extra.values()]
    for own in overrides:
        scheme = {
            name: own.get(name) or settings.get(name) or default for name, default in usual.items()
        }
        if scheme["bits"] not in (16, 32) and scheme not in schemes:
            schemes.append(scheme)
    return schemes


def _check_scheme(scheme: Settings, packing: str) -> None:
    types = _FLOAT_TYPES if packing == _FLOATS else _INTEGER_TYPES
    if not types.fullmatch(str(scheme["data_type"])):
        raise InputError(
            f"its quantization_config has data_type {scheme['data_type']!r}, which is not supported with {packing}"
        )
    setting(scheme, "bits", [4] if packing in _AWQ else _BITS)
    if not isinstance(scheme["group_size"], int):
        raise InputError(
            f"its quantization_config has group_size {scheme['group_size']!r}, which is no whole number"
        )


def _matrix(
    tensors: Tensors, stem: str, settings: Settings, schemes: list[Settings], *, first_format: bool
) -> Tensor:
    codes = take(tensors, f"{stem}.qweight", dtypes=["int32"])
    bits, group_of = _bits_and_groups(tensors, stem, codes, schemes)
    index = tensors.pop(f"{stem}.g_idx", None)
    if index is not None and not np.array_equal(index.whole(), group_of):
        raise InputError(
            f"{stem}.g_idx shuffles the groups, which AutoRound never does; is the quant_method gptq?"
        )
    return gptq.unpacked_matrix(
        tensors, stem, codes, bits, group_of, settings, first_format=first_format
    )


def _bits_and_groups(
    tensors: Tensors, stem: str, codes: Tensor, schemes: list[Settings]
) -> tuple[int, Int[np.ndarray, " inputs"]]:
    """Returns a matrix's bit width, and the quantisation group of each input column. They come from the one of the
    `schemes` that fits the shapes of its tensors.
    """
    zeros = tensors.get(f"{stem}.qzeros")
    if zeros is None or len(codes.shape) != 2:
        raise InputError(
            f"{stem} needs qzeros beside a qweight of two axes; is the checkpoint complete?"
        )
    words, height = codes.shape
    fitting = set()
    for scheme in schemes:
        bits = scheme["bits"]
        width = 32 * words // bits
        size = scheme["group_size"] if 0 < scheme["group_size"] < width else width
        if zeros.shape == (-(-width // size), height * bits // 32):
            fitting.add((bits, width, size))
    if len(fitting) != 1:
        raise InputError(
            f"the qweight and qzeros of {stem} have the shapes {codes.shape} and {zeros.shape}, which fit "
            f"{len(fitting)} of the bits and group sizes in its quantization_config, and must fit one"
        )
    ((bits, width, size),) = fitting
    return bits, np.arange(width) // size
