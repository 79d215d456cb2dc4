"""A GGUF file's rotary settings, as the `rope_parameters` of `transformers`.

llama.cpp can combine three things: a linear or YaRN scaling, a tensor with a divisor for each frequency, and a gain on
the rotated vectors. A config has only one `rope_type`, so we express any mix as LongRoPE, which has divisors and a
gain.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
from jaxtyping import Float

from mcsd_jax.loading.gguf.keys import Hyperparameters
from mcsd_jax.models.layers.rotary import Rotary

Rope = dict[str, Any]

DIVISORS = "rope_freqs.weight"
# Phi-3's LongRoPE has one tensor of divisors of the rotary frequencies for short texts, and one for long texts.
PHI3_DIVISORS = {
    "short_factor": "rope_factors_short.weight",
    "long_factor": "rope_factors_long.weight",
}
_YARN = {"yarn_truncate": "truncate", "yarn_beta_fast": "beta_fast", "yarn_beta_slow": "beta_slow"}
# Gemma 4's file marks a pair of channels that does not rotate by giving it a divisor above this.
_NO_ROTATION = 1e9


def rope_of(
    keys: Hyperparameters, rotary_dim: int, yarn: Mapping[str, float] | None = None
) -> Rope:
    """Returns the rotary settings of the layers with full attention, which rotate `rotary_dim` channels of each head.

    Args:
        yarn: the model family's defaults for YaRN, which the file may override.
    """
    scaling = _scaling(keys)
    if yarn and scaling["rope_type"] == "yarn":
        scaling = {**yarn, **scaling}
    divisors = _divisors(keys, rotary_dim)
    gain = keys.get("rope.scaling.attn_factor", 1.0)
    if gain == 1 and (divisors == 1).all():
        return scaling
    context_length = keys.get("context_length")
    plain = Rotary.from_settings({"rope_theta": scaling["rope_theta"]}, rotary_dim, context_length)
    scaled = Rotary.from_settings(scaling, rotary_dim, context_length)
    divisors = divisors * np.divide(plain.frequencies, scaled.frequencies)
    return _as_longrope(keys, scaling["rope_theta"], divisors, gain * scaled.gain)


def original_length(keys: Hyperparameters) -> int:
    """Returns the context length that the model had before any rotary scaling."""
    return keys.get("rope.scaling.original_context_length", 0) or keys.get("context_length")


def scaling_alone(keys: Hyperparameters) -> Rope:
    """Returns the linear or YaRN rotary scaling, for a family whose config can express nothing else.

    Raises if the file also has an attention factor, or a divisor for each frequency.
    """
    keys.expect("rope.scaling.attn_factor", 1)
    _refuse_divisors(keys)
    return _scaling(keys)


def phi3_rope_of(keys: Hyperparameters, rotary_dim: int) -> Rope:
    """Returns Phi-3's LongRoPE if the file has its tensors, and otherwise the usual settings."""
    missing = [name for name in PHI3_DIVISORS.values() if name not in keys.file.tensors]
    if len(missing) == len(PHI3_DIVISORS):
        return rope_of(keys, rotary_dim)
    if missing:
        raise ValueError(f"LongRoPE also needs {missing[0]}")
    _refuse_divisors(keys)
    keys.expect("rope.scaling.type", "longrope")
    return {
        "rope_type": "longrope",
        "rope_theta": keys.get("rope.freq_base", 10000.0),
        "factor": keys.get("context_length") / original_length(keys),
        "original_max_position_embeddings": original_length(keys),
        "attention_factor": keys.get("rope.scaling.attn_factor", 1.0),
        **{
            setting: _divisors(keys, rotary_dim, name).tolist()
            for setting, name in PHI3_DIVISORS.items()
        },
    }


def proportional_rope_of(keys: Hyperparameters, rotary_dim: int) -> Rope:
    """Returns the rotary settings of Gemma 4's full-attention layers, in which only the first frequencies rotate.

    Raises if the file has YaRN, an attention factor, or divisors that rescale the rotating frequencies, since Gemma 4's
    config cannot express those.
    """
    keys.expect("rope.scaling.attn_factor", 1)
    scaling = _scaling(keys)
    if scaling["rope_type"] == "yarn":
        raise keys.unsupported("rope.scaling.type")
    divisors = _divisors(keys, rotary_dim)
    rotating = np.count_nonzero(divisors < _NO_ROTATION)
    if (divisors[:rotating] != 1).any():
        raise ValueError(
            f"{DIVISORS} must begin with ones, and leave the other frequencies unrotated"
        )
    return {
        "rope_type": "proportional",
        "rope_theta": scaling["rope_theta"],
        "partial_rotary_factor": float(rotating / len(divisors)),
        **({"factor": scaling["factor"]} if "factor" in scaling else {}),
    }


def sliding_rope_of(keys: Hyperparameters, rotary_dim: int) -> Rope:
    """Returns the rotary settings of the sliding layers of Gemma 3 and 4, which use the file's `attn_factor` but not
    its scaling of the frequencies.
    """
    base = keys.get("rope.freq_base_swa", 10000.0)
    gain = keys.get("rope.scaling.attn_factor", 1.0)
    if gain == 1:
        return {"rope_type": "default", "rope_theta": base}
    return _as_longrope(keys, base, np.ones(rotary_dim // 2), gain)


def _scaling(keys: Hyperparameters) -> Rope:
    base = keys.get("rope.freq_base", 10000.0)
    # The oldest files give the factor as `scale_linear`, and name no type of scaling.
    factor = keys.get("rope.scaling.factor", keys.get("rope.scale_linear", 0))
    kind = keys.get("rope.scaling.type", "linear")
    if kind not in ("none", "linear", "yarn"):
        raise keys.unsupported("rope.scaling.type")
    if kind == "none" or factor in (0, 1):
        return {"rope_type": "default", "rope_theta": base}
    rope = {"rope_type": kind, "rope_theta": base, "factor": factor}
    if stated_length := keys.get("rope.scaling.original_context_length", 0):
        rope["original_max_position_embeddings"] = stated_length
    if kind == "yarn":
        given = {ours: keys.get(f"rope.scaling.{theirs}", None) for theirs, ours in _YARN.items()}
        rope |= {name: value for name, value in given.items() if value is not None}
    return rope


def _refuse_divisors(keys: Hyperparameters) -> None:
    if DIVISORS in keys.file.tensors:
        raise ValueError(f"{DIVISORS} cannot be applied in this family")


def _divisors(
    keys: Hyperparameters, rotary_dim: int, name: str = DIVISORS
) -> Float[np.ndarray, " pairs"]:
    stored = keys.file.tensors.get(name)
    if stored is None:
        return np.ones(rotary_dim // 2)
    if stored.type.name != "F32" or stored.shape != (rotary_dim // 2,):
        raise ValueError(f"{name} must be {rotary_dim // 2} numbers of the type F32")
    return stored.octets().view(np.float32).astype(np.float64)


def _as_longrope(
    keys: Hyperparameters, base: float, divisors: Float[np.ndarray, " pairs"], gain: float
) -> Rope:
    return {
        "rope_type": "longrope",
        "rope_theta": base,
        "short_factor": divisors.tolist(),
        "long_factor": divisors.tolist(),
        "factor": 1.0,
        "original_max_position_embeddings": keys.get("context_length"),
        "attention_factor": gain,
    }
