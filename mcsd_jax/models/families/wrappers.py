"""The text model inside a multimodal checkpoint."""

from collections.abc import Mapping
from typing import Any

from mcsd_jax.system.errors import InputError

# These multimodal `model_type`s wrap a text model. That of "gemma3" has the type "gemma3_text", and so on, except that
# the text config of "mistral3" states its own type.
WRAPPERS = ("gemma3", "gemma4", "gemma4_unified", "qwen3_5", "qwen3_5_moe", "mistral3")
# A config's quantisation settings are under one of these keys. MLX writes the first, most libraries the second, and
# early releases of compressed-tensors the third.
QUANTIZATION = ("quantization", "quantization_config", "compression_config")
# Under this key, `text_config` lists the ids of the placeholder tokens for an image, a video or a sound.
MEDIA = "media_token_ids"


def text_config(config: Mapping[str, Any]) -> Mapping[str, Any]:
    """Returns the text model's config from a multimodal one. Any other config is returned unchanged."""
    if (kind := config.get("model_type")) not in WRAPPERS:
        return config
    # mlx-lm also takes a config that has the text model's settings at its top level.
    text = config.get("text_config") or (config if "num_hidden_layers" in config else None)
    if not isinstance(text, Mapping):
        raise InputError(f"the {kind} config has no text_config")
    shared = ("eos_token_id", *QUANTIZATION, "auto_map", "model_file", "generation_config")
    text = {**text, **{name: config[name] for name in shared if config.get(name) is not None}}
    names = (
        f"{medium}_token_{word}"
        for medium in ("image", "video", "audio", "boi")
        for word in ("id", "index")
    )
    text[MEDIA] = [config[name] for name in names if config.get(name) is not None]
    is_mistral = kind == "mistral3"
    text["model_type"] = text.get("model_type", "mistral") if is_mistral else f"{kind}_text"
    if config.get("tie_word_embeddings", is_mistral):
        text["tie_word_embeddings"] = True
    # In `transformers`, the multimodal Gemma 3 never applies the text config's soft cap to its logits.
    return text | ({"final_logit_softcapping": None} if kind == "gemma3" else {})
