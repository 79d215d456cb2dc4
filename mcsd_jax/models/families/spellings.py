"""Rewrites a config's older rotary settings in the form that every supported release of `transformers` reads in full.

That library converts most old settings itself, but silently drops some. For example, if a user adds `rope_scaling`
beside `rope_parameters`, as model cards advise, it forgets the `rope_theta` inside `rope_parameters`.
"""

from collections.abc import Mapping
from typing import Any

from mcsd_jax.models.layers.rotary import Settings
from mcsd_jax.system.errors import InputError

_FULL = "full_attention"
_SLIDING = "sliding_attention"
# In these families, a rotary scaling applies only to layers with full attention. Each pair is the default `rope_theta`
# of the full layers, and then that of the sliding layers.
_DEFAULT_BASES = {"gemma3_text": (1e6, 1e4), "olmo3": (5e5, 5e5)}
_SCALING_FACTORS = ("factor", "short_factor", "long_factor")


def respelled(config: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the config with all of its rotary settings under `rope_parameters`."""
    result = {
        name: value
        for name, value in config.items()
        if name not in ("rope_parameters", "rope_scaling")
    }
    # `transformers` saves this setting of Gemma 3 with a leading underscore, but reads it without one.
    if "_sliding_window_pattern" in config:
        result.setdefault("sliding_window_pattern", config["_sliding_window_pattern"])

    family = config.get("model_type")
    rotary = _merged(
        _typed(config.get("rope_parameters") or {}), _typed(config.get("rope_scaling") or {})
    )
    shared = {
        name: config[name]
        for name in ("rope_theta", "partial_rotary_factor")
        if config.get(name) is not None
    }
    if family in _DEFAULT_BASES:
        rotary = _by_layer_type(config, rotary, shared)
    elif _is_nested(rotary):
        rotary = {kind: shared | own for kind, own in rotary.items()}
    elif rotary or family == "gpt_neox":
        rotary = {"rope_type": "default"} | shared | rotary
    # In older gpt-oss configs `"rope_scaling": null` meant no scaling, but `transformers` now reads it as the default
    # YaRN.
    elif family == "gpt_oss" and "rope_scaling" in config:
        rotary = {"rope_type": "default"} | shared
    return result | {"rope_parameters": rotary} if rotary else result


def _is_nested(rotary: Settings) -> bool:
    """Returns whether the rotary settings have a separate entry for each type of layer, such as "sliding_attention"."""
    return any(isinstance(value, Mapping) for value in rotary.values())


def _typed(rotary: Settings) -> dict[str, Any]:
    """Returns the rotary settings with the old key `type` renamed to `rope_type`, and without null values."""
    if _is_nested(rotary):
        nested = {kind: _typed(own) for kind, own in rotary.items() if isinstance(own, Mapping)}
        # A config can have both model-wide (flat) and per-layer-type settings, since a `transformers` release that
        # knows only one form also saves its defaults in that form.
        flat = _typed({name: value for name, value in rotary.items() if name not in nested})
        return _merged(nested, flat) if flat.get("rope_type", "default") != "default" else nested
    settings = {
        name: value for name, value in rotary.items() if name != "type" and value is not None
    }
    if (
        rotary.get("type") not in (None, "mrope")
        and settings.get("rope_type", "default") == "default"
    ):
        settings["rope_type"] = rotary["type"]
    return settings


def _merged(parameters: Settings, scaling: Settings) -> dict[str, Any]:
    """Returns a config's `rope_parameters`, overridden by its `rope_scaling`. Either may be nested by type of layer."""
    if _is_nested(scaling):
        nested = parameters if _is_nested(parameters) else dict.fromkeys(scaling, parameters)
        return {
            kind: _merged(nested.get(kind, {}), scaling.get(kind, {}))
            for kind in (*nested, *scaling)
        }
    if _is_nested(parameters):
        return (
            {**parameters, _FULL: _merged(parameters.get(_FULL, {}), scaling)}
            if scaling
            else dict(parameters)
        )
    merged = {**parameters, **scaling}
    newest = scaling or parameters
    has_factor = any(newest.get(name, 1) != 1 for name in _SCALING_FACTORS)
    if has_factor and "rope_type" not in newest and merged.get("rope_type", "default") == "default":
        raise InputError(
            "its rotary scaling has a factor and no rope_type; add the kind, such as 'yarn' or 'linear'"
        )
    return merged


def _by_layer_type(
    config: Mapping[str, Any], rotary: Settings, shared: Settings
) -> dict[str, Settings]:
    """Returns Gemma 3's or OLMo 3's rotary settings for each type of layer.

    Settings that name no type of layer apply to full attention only.
    """
    full_base, sliding_base = _DEFAULT_BASES[config["model_type"]]
    nested = rotary if _is_nested(rotary) else {_FULL: rotary}
    full = {"rope_type": "default", "rope_theta": full_base, **shared, **nested.get(_FULL, {})}
    # OLMo 3's sliding layers use the model's own `rope_theta`, whereas Gemma 3's have a separate setting.
    if config["model_type"] == "olmo3":
        stated = {**shared, **(config.get("rope_parameters") or {})}
        sliding_base = stated.get("rope_theta") or sliding_base
    sliding = {
        "rope_type": "default",
        **shared,
        "rope_theta": config.get("rope_local_base_freq") or sliding_base,
    }
    return {_FULL: full, _SLIDING: {**sliding, **nested.get(_SLIDING, {})}}
