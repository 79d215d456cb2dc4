"""Checks of config settings that any family may have, and that no family's `describe` reads."""

from collections.abc import Mapping
from typing import Any

from mcsd_jax.models.architecture import Architecture
from mcsd_jax.models.families.base import Config
from mcsd_jax.system.errors import InputError

# `transformers`, vLLM, SGLang or mlx-lm would change the output for these settings. We accept only None and the values
# listed here, which change nothing.
_NEUTRAL: dict[str, tuple[object, ...]] = {
    "add_cross_attention": (False,),
    # "vision" makes attention bidirectional only among image tokens, so text is unaffected.
    "use_bidirectional_attention": (False, "vision"),
    "is_causal": (True,),
    "pruned_heads": ({}, []),
    "attention_chunk_size": (),
    "logit_scale": (1,),
    "llama_4_scaling": (),
    "rope_traditional": (False,),
    "rope_is_neox_style": (True,),
    "output_gate_type": ("silu", "swish"),
    "model_file": (),  # This names the checkpoint's own code, for mlx-lm.
}
_GEMMA4_BY_LAYER = {"head_dim", "num_key_value_heads"}


def check_supported(config: Mapping[str, Any]) -> None:
    """Raises if the config has a setting that changes the output in a way that we do not implement."""
    for name, neutral in _NEUTRAL.items():
        if config.get(name) is not None and config[name] not in neutral:
            raise InputError(
                f"the config sets {name} to {config[name]!r:.60}, which is not supported; use a checkpoint without it"
            )
    by_layer = config.get("per_layer_config")
    followed = _GEMMA4_BY_LAYER if config["model_type"].startswith("gemma4") else set()
    for overrides in by_layer.values() if isinstance(by_layer, Mapping) else ():
        for name, value in overrides.items() if isinstance(overrides, Mapping) else ():
            if name not in followed and value != config.get(name):
                raise InputError(
                    f"the config's per_layer_config sets {name} for some layers, which is not supported"
                )


def check_windows(config: Config, architecture: Architecture) -> None:
    """Raises if the config's `layer_types` asks for sliding or full attention in a layer where this family would
    ignore it.
    """
    window = getattr(config, "sliding_window", None)
    if not window or window >= architecture.context_length:
        return
    kinds = getattr(config, "layer_types", None) or ()
    for number, (kind, layer) in enumerate(zip(kinds, architecture.layers, strict=False)):
        is_sliding = getattr(layer.mixer, "window", None) is not None
        if is_sliding != (kind == "sliding_attention"):
            raise InputError(
                f"its layer_types makes layer {number} {kind}, which this family does not follow"
            )


def usable_length(config: Mapping[str, Any], architecture: Architecture) -> int:
    """Returns the context length that we can serve.

    We do not implement Qwen's dual chunk attention. It equals ordinary attention within its first chunk, so we stop
    there.
    """
    if not (chunks := config.get("dual_chunk_attention_config")):
        return architecture.context_length
    return min(architecture.context_length, chunks["chunk_size"] - chunks["local_size"])
