"""Rotary position embeddings (RoPE), and the published scalings that extend their context length."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from mcsd_jax.kernels.reproducible import add_products
from mcsd_jax.system.errors import InputError

Settings = Mapping[str, Any]
Angles = tuple[Float[Array, "batch 1 tokens 2 half"], Float[Array, "batch 1 tokens 2 half"]]

# We implement these keys of `rope_parameters`, each for the kinds of scaling that use it.
_APPLIED = """rope_type type rope_theta factor original_max_position_embeddings partial_rotary_factor low_freq_factor
    high_freq_factor beta_fast beta_slow mscale mscale_all_dim attention_factor attn_factor truncate short_factor
    long_factor short_mscale long_mscale"""
# These keys change nothing for text. For example, multimodal RoPE gives a text token the same position on every axis.
_HARMLESS = "mrope_section mrope_interleaved finetuned max_position_embeddings"
_KNOWN = frozenset(_APPLIED.split() + _HARMLESS.split())
# We accept these keys only with the values here, which change nothing.
_NEUTRAL = {"extrapolation_factor": 1, "apply_yarn_scaling": True, "llama_4_scaling_beta": 0}


@dataclasses.dataclass(frozen=True)
class Rotary:
    """A rotary embedding. Each pair of channels rotates by `position * frequency`, and is then multiplied by `gain`."""

    frequencies: tuple[float, ...]
    gain: float = 1.0

    @classmethod
    def from_settings(cls, settings: Settings, head_dim: int, context_length: int) -> "Rotary":
        """Builds the embedding that a config's `rope_parameters` describe."""
        kind = settings.get("rope_type", "default")
        if kind not in _SCALINGS:
            raise InputError(
                f"the rotary scaling {kind!r} is not supported; these are: {', '.join(_SCALINGS)}"
            )
        if settings.get("partial_rotary_factor") not in (None, 1) and kind != "proportional":
            raise InputError(
                "the config sets partial_rotary_factor, which is not supported; use a model without it"
            )
        base = settings["rope_theta"] ** -(np.arange(0, head_dim, 2) / head_dim)
        given = {name: value for name, value in settings.items() if value is not None}
        for name, value in given.items():
            if name not in _KNOWN and value != _NEUTRAL.get(name):
                raise InputError(
                    f"the config sets rope_parameters.{name} to {value!r}, which is not supported; "
                    "if you know that it changes nothing, delete it from a copy of config.json"
                )
        original = given.setdefault("original_max_position_embeddings", context_length)
        given.setdefault("factor", context_length / original)
        frequencies, gain = _SCALINGS[kind](base, given)
        return cls(tuple(frequencies.tolist()), gain)

    def angles(self, positions: Int[Array, "batch tokens"]) -> Angles:
        """Returns `(cos, sin)` and `(-sin, cos)` for each position and frequency, which `rotate` applies."""
        radians = positions[:, None, :, None].astype(jnp.float32) * np.array(
            self.frequencies, np.float32
        )
        cos = self.gain * jnp.cos(radians)
        sin = self.gain * jnp.sin(radians)
        return jnp.stack([cos, sin], axis=-2), jnp.stack([-sin, cos], axis=-2)


def stretched_length(settings: Settings, trained_length: int) -> int:
    """Returns the context length, stretched by any linear or YaRN scaling.

    We compute this because Qwen's model cards tell users to add such scaling without raising `max_position_embeddings`.
    The configs of Llama 3 and Gemma 3 state the final length already.
    """
    if settings.get("rope_type") not in ("yarn", "linear") or settings.get("factor") is None:
        return trained_length
    original = settings.get("original_max_position_embeddings") or trained_length
    return max(trained_length, int(original * settings["factor"]))


def rotate(
    vectors: Float[Array, "batch heads tokens dim"], angles: Angles | None
) -> Float[Array, "batch heads tokens dim"]:
    """Applies the rotary embedding, in which channels `i` and `i + half` rotate as a pair.

    This avoids the usual `rotate_half`, whose concatenation would stop XLA from fusing it with the next operation.
    """
    if angles is None:
        return vectors
    rotary_dim = 2 * angles[0].shape[-1]
    if rotary_dim < vectors.shape[-1]:
        rotated = rotate(vectors[..., :rotary_dim], angles)
        return jnp.concatenate([rotated, vectors[..., rotary_dim:]], axis=-1)
    from_first, from_second = angles
    halves = vectors.reshape(*vectors.shape[:-1], 2, -1)
    rotated = add_products(halves[..., :1, :] * from_first, halves[..., 1:, :] * from_second)
    return rotated.reshape(vectors.shape)


def _blend(base: np.ndarray, factor: float, stretched: np.ndarray) -> np.ndarray:
    """Interpolates each rotary frequency between `base`, where `stretched` is 0, and `base / factor`, where it is 1."""
    stretched = stretched.clip(0, 1)
    return base * (1 - stretched + stretched / factor)


def _llama3(base: np.ndarray, settings: Settings) -> tuple[np.ndarray, float]:
    turns = base * settings["original_max_position_embeddings"] / (2 * math.pi)
    low = settings["low_freq_factor"]
    high = settings["high_freq_factor"]
    return _blend(base, settings["factor"], (high - turns) / max(high - low, 1e-9)), 1.0


def _yarn(base: np.ndarray, settings: Settings) -> tuple[np.ndarray, float]:
    """Returns the rotary frequencies and the attention factor under YaRN scaling (Peng et al., arXiv 2309.00071)."""
    factor = settings["factor"]
    pairs = len(base)

    def pair_that_makes(turns: float) -> float:
        wavelengths = settings["original_max_position_embeddings"] / (2 * math.pi * turns)
        return pairs * math.log(wavelengths) / math.log(settings["rope_theta"])

    def gain(strength: float) -> float:
        return 1 + 0.1 * strength * math.log(max(factor, 1))

    low = pair_that_makes(settings.get("beta_fast") or 32)
    high = pair_that_makes(settings.get("beta_slow") or 1)
    if settings.get("truncate", True):
        low = math.floor(low)
        high = math.ceil(high)
    low = max(low, 0)
    high = min(high, 2 * pairs - 1)
    frequencies = _blend(base, factor, (np.arange(pairs) - low) / (high - low or 1e-3))
    if "attention_factor" in settings:
        return frequencies, settings["attention_factor"]
    has_strengths = settings.get("mscale") and settings.get("mscale_all_dim")
    usual = (
        gain(settings["mscale"]) / gain(settings["mscale_all_dim"]) if has_strengths else gain(1)
    )
    # `transformers` has no `attn_factor`, but YaRN's original code and SGLang apply it.
    return frequencies, usual * settings.get("attn_factor", 1)


def _proportional(base: np.ndarray, settings: Settings) -> tuple[np.ndarray, float]:
    """Gemma 4's rotary scaling, in which only the pairs of channels with the highest frequencies rotate."""
    turning = int(settings.get("partial_rotary_factor", 1) * len(base))
    return np.where(np.arange(len(base)) < turning, base / settings["factor"], 0), 1.0


def _longrope(base: np.ndarray, settings: Settings) -> tuple[np.ndarray, float]:
    """LongRoPE scaling, which divides each frequency by its own factor. The short and long factors must be equal.

    We also express a GGUF file's rotary scaling in this form.
    """
    if settings["short_factor"] != settings["long_factor"] or settings["factor"] > 1:
        raise InputError(
            "the rotary scaling 'longrope' is not supported where it changes with the text's length"
        )
    return base / np.array(settings["long_factor"]), settings.get("attention_factor", 1.0)


_SCALINGS: dict[str, Callable[[np.ndarray, Settings], tuple[np.ndarray, float]]] = {
    "default": lambda base, _: (base, 1.0),
    "linear": lambda base, settings: (base / settings["factor"], 1.0),
    "llama3": _llama3,
    "yarn": _yarn,
    "proportional": _proportional,
    "longrope": _longrope,
}
