"""Rewrites a config's older spellings in the one that every supported release of `transformers` reads in full.

That library converts most of them itself, but it drops some in silence. For example, a `rope_scaling` that a user adds
beside `rope_parameters`, as model cards advise, makes it forget the `rope_theta` in there.
"""

from collections.abc import Mapping
from typing import Any

from mcsd_jax.models.layers.rotary import Settings
from mcsd_jax.system.errors import InputError

_FULL = "full_attention"
_SLIDING = "sliding_attention"
# In these families a scaling applies only to the full layers. Each has a default base for those, and one for the rest.
_DEFAULT_BASES = {"gemma3_text": (1e6, 1e4), "olmo3": (5e5, 5e5)}
_SCALING_FACTORS = ("factor", "short_factor", "long_factor")


def respelled(config: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the config with all of its rotary settings under `rope_parameters`."""
    result = {
        name: value
        for name, value in config.items()
        if name not in ("rope_parameters", "rope_scaling")
    }
    # Gemma 3 is saved with this spelling, and read with the other.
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
    # A null meant no scaling, and now means the default YaRN.
    elif family == "gpt_oss" and "rope_scaling" in config:
        rotary = {"rope_type": "default"} | shared
    return result | {"rope_parameters": rotary} if rotary else result


def _is_nested(rotary: Settings) -> bool:
    """Whether there is a set of settings for each type of layer."""
    return any(isinstance(value, Mapping) for value in rotary.values())


def _typed(rotary: Settings) -> dict[str, Any]:
    """Returns the settings with their kind of scaling, if they name one, under `rope_type` alone."""
    if _is_nested(rotary):
        nested = {kind: _typed(own) for kind, own in rotary.items() if isinstance(own, Mapping)}
        # Releases that know only one of the two forms add the other's defaults beside it, so the two can be mixed.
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
    """Returns `parameters` with a `scaling` laid over it."""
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
    """Returns the settings of Gemma 3 or OLMo 3 for each type of layer. Flat ones belong to the full layers."""
    full_base, sliding_base = _DEFAULT_BASES[config["model_type"]]
    nested = rotary if _is_nested(rotary) else {_FULL: rotary}
    full = {"rope_type": "default", "rope_theta": full_base, **shared, **nested.get(_FULL, {})}
    # Its layers share a base that is stated for the whole model.
    if config["model_type"] == "olmo3":
        sliding_base = {**shared, **(config.get("rope_parameters") or {})}.get(
            "rope_theta"
        ) or sliding_base
    sliding = {
        "rope_type": "default",
        **shared,
        "rope_theta": config.get("rope_local_base_freq") or sliding_base,
    }
    return {_FULL: full, _SLIDING: {**sliding, **nested.get(_SLIDING, {})}}
