"""Turns a `transformers` config into an `Architecture`. To add a model family, add a file here and a line in
`FAMILIES`.
"""

import dataclasses
import functools
import json
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from mcsd_jax.models.architecture import Architecture
from mcsd_jax.models.families import (
    deepseek_v3,
    gemma2,
    gemma3,
    gemma4,
    glm4_moe,
    gpt2,
    gpt_neox,
    gpt_oss,
    llama,
    ministral,
    ministral3,
    mistral,
    mixtral,
    olmo2,
    olmo3,
    opt,
    phi3,
    qwen2,
    qwen3,
    qwen3_5,
    qwen3_5_moe,
    qwen3_moe,
    qwen3_next,
    smollm3,
)
from mcsd_jax.models.families.base import Config, Family
from mcsd_jax.models.families.settings import check_supported, check_windows, usable_length
from mcsd_jax.models.families.spellings import respelled
from mcsd_jax.models.families.wrappers import QUANTIZATION, text_config
from mcsd_jax.system import lazy
from mcsd_jax.system.errors import InputError, one_line

FAMILIES = {
    "llama": llama.FAMILY,
    "mistral": mistral.FAMILY,
    "ministral": ministral.FAMILY,
    "ministral3": ministral3.FAMILY,
    "mixtral": mixtral.FAMILY,
    "smollm3": smollm3.FAMILY,
    "qwen2": qwen2.FAMILY,
    "qwen3": qwen3.FAMILY,
    "qwen3_moe": qwen3_moe.FAMILY,
    "qwen3_5_text": qwen3_5.FAMILY,
    "qwen3_5_moe_text": qwen3_5_moe.FAMILY,
    "gemma2": gemma2.FAMILY,
    "gemma3_text": gemma3.FAMILY,
    "gemma4_text": gemma4.FAMILY,
    "gemma4_unified_text": gemma4.FAMILY,
    "qwen3_next": qwen3_next.FAMILY,
    "gpt_oss": gpt_oss.FAMILY,
    "deepseek_v3": deepseek_v3.FAMILY,
    "glm4_moe": glm4_moe.FAMILY,
    "phi3": phi3.FAMILY,
    "olmo2": olmo2.FAMILY,
    "olmo3": olmo3.FAMILY,
    "gpt_neox": gpt_neox.FAMILY,
    "opt": opt.FAMILY,
    "gpt2": gpt2.FAMILY,
}


def describe(config: Mapping[str, Any]) -> Architecture:
    """Returns the architecture that the contents of a `config.json` describe."""
    config = text_config(config)
    kind = config.get("model_type")
    if not isinstance(kind, str) or kind not in FAMILIES:
        raise InputError(
            f"the architecture {kind!r} is not supported; use one of {', '.join(FAMILIES)}, or implement mcsd.Model"
        )
    check_supported(config)
    if _needs_own_code(config.get("auto_map"), FAMILIES[kind]):
        raise InputError(
            "the config's auto_map asks for the checkpoint's own code, which never runs; implement mcsd.Model"
        )
    try:
        full = _with_defaults(config)
        architecture = FAMILIES[full.model_type].describe(full)
        check_windows(full, architecture)
        return dataclasses.replace(
            architecture, family=kind, context_length=usable_length(config, architecture)
        )
    except Exception as error:  # `transformers` has many kinds of error for a bad value.
        raise InputError(f"cannot use this {kind} config: {one_line(error)}") from error


def with_layers(config: Mapping[str, Any], kept: Sequence[int]) -> dict[str, Any]:
    """Returns the config of a model that has only some of these layers."""
    full = _with_defaults(config)
    depth = dict.fromkeys(
        ("num_hidden_layers", full.attribute_map.get("num_hidden_layers", "num_hidden_layers")),
        len(kept),
    )
    by_layer = {
        name: [values[layer] for layer in kept]
        for name, values in full.to_dict().items()
        if "layer" in name and isinstance(values, list) and len(values) == full.num_hidden_layers
    }
    return {**config, **depth, **by_layer}


def _needs_own_code(auto_map: object, family: Family) -> bool:
    """Returns whether a config's `auto_map` asks for remote code that `transformers` has not adopted.

    Only the entries for the config and the causal language model matter, since generation uses no other class.
    """
    classes = auto_map if isinstance(auto_map, Mapping) else {}
    named = (
        str(classes[name]) for name in ("AutoConfig", "AutoModelForCausalLM") if name in classes
    )
    return any(each.rpartition(".")[2] not in family.adopted_code for each in named)


def _with_defaults(config: Mapping[str, Any]) -> Config:
    unread = ("auto_map", "generation_config", *QUANTIZATION)
    settings = {name: value for name, value in respelled(config).items() if name not in unread}
    return _loaded(
        json.dumps(
            settings,
            default=lambda value: value.tolist() if hasattr(value, "tolist") else str(value),
        )
    )


@functools.lru_cache
def _loaded(text: str) -> Config:
    """Returns the `transformers` config for this JSON.

    We write the JSON to a file, since only `from_pretrained` applies all of that library's rules for reading a config.
    """
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(text)
        return lazy.transformers().AutoConfig.from_pretrained(folder, trust_remote_code=False)
