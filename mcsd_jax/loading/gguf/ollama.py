"""Translates the metadata in Ollama's GGUF files, which renames or omits some keys, into llama.cpp's.

The facts come from `convert/` and `llama/compat/` in Ollama's source.
"""

import dataclasses

from mcsd_jax.loading.gguf.file import GGUF

_RENAMED = {
    "norm_top_k_prob": "expert_weights_norm",
    "rope.global.freq_base": "rope.freq_base",
    "rope.local.freq_base": "rope.freq_base_swa",
    "rope.scaling.beta_fast": "rope.scaling.yarn_beta_fast",
    "rope.scaling.beta_slow": "rope.scaling.yarn_beta_slow",
    "rope.scaling.extrapolation_factor": "rope.scaling.yarn_ext_factor",
}
_GEMMA3_MARKS = ("gemma3.vision.", "gemma3.mm.", "gemma3.rope.global.", "gemma3.rope.local.")
_GEMMA3_EPSILON = "gemma3.attention.layer_norm_rms_epsilon"
_SCALED_GEMMA3_DEPTHS = (34, 48, 62)  # These are the 4B, 12B and 27B models.


def with_standard_keys(file: GGUF) -> GGUF:
    """Returns `file` with the metadata that llama.cpp's converter would have written."""
    metadata = dict(file.metadata)
    for theirs, standard in _RENAMED.items():
        value = metadata.pop(f"{file.architecture}.{theirs}", None)
        if value is not None:
            metadata.setdefault(f"{file.architecture}.{standard}", value)
    if _is_ollamas_gemma3(file):
        metadata = _omitted_from_gemma3(file) | metadata
    return dataclasses.replace(file, metadata=metadata)


def _is_ollamas_gemma3(file: GGUF) -> bool:
    if file.architecture != "gemma3":
        return False
    has_marks = any(key.startswith(_GEMMA3_MARKS) for key in file.metadata)
    return has_marks or bool(file.skipped) or _GEMMA3_EPSILON not in file.metadata


def _omitted_from_gemma3(file: GGUF) -> dict[str, object]:
    omitted: dict[str, object] = {_GEMMA3_EPSILON: 1e-6, "gemma3.rope.freq_base": 1e6}
    is_long = file.get("gemma3.context_length") >= 131072
    if is_long or file.get("gemma3.block_count") in _SCALED_GEMMA3_DEPTHS:
        omitted["gemma3.rope.scaling.factor"] = 8.0
    return omitted
