"""From logits to the distribution that is sampled."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from mcsd_jax.arrays import as_array, is_concrete, per_row

Setting = Any  # a number, or an array with one per row; traced values are welcome


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class Sampling:
    """How to sample. Each value is one number or one per row, and changing it never recompiles.

    The steps apply in the order of `transformers`: temperature, top-k, top-p, min-p.

    Attributes:
        temperature: 0 is greedy decoding.
        top_k: keep the k likeliest tokens; 0 keeps all. Tokens that tie with the last one stay too.
        top_p: keep the fewest likeliest tokens that hold this much probability; 1 keeps all.
        min_p: drop tokens under this share of the likeliest one's probability; 0 keeps all.
    """

    temperature: Setting = 1.0
    top_k: Setting = 0
    top_p: Setting = 1.0
    min_p: Setting = 0.0

    def for_batch(self, batch: int, name: str = "sampling") -> "Sampling":
        """The same settings with one value per row. Raises on a concrete value out of range."""
        values = {}
        for field, (is_valid, expected) in _RANGES.items():
            label = f"{name}.{field}"
            value = as_array(getattr(self, field), label, np.int32 if field == "top_k" else np.float32)
            if is_concrete(value) and not np.all(is_valid(np.asarray(value))):
                raise ValueError(f"{label} must be {expected}, got {getattr(self, field)}")
            values[field] = per_row(value, batch, label)
        return Sampling(**values)

    @property
    def valid(self) -> Bool[Array, "batch"]:
        """The rows whose settings are all in range."""
        return jnp.stack([is_valid(getattr(self, field)) for field, (is_valid, _) in _RANGES.items()]).all(0)

    @property
    def greedy(self) -> Bool[Array, "batch"]:
        """The rows at temperature 0, or too near it to divide by."""
        return self.temperature < 1e-30


_RANGES: dict[str, tuple[Callable[[Any], Any], str]] = {
    "temperature": (lambda value: (value >= 0) & (value < np.inf), "a finite number, 0 (greedy) or more"),
    "top_k": (lambda value: value >= 0, "0 (off) or more"),
    "top_p": (lambda value: (value >= 0) & (value <= 1), "between 0 and 1 (off)"),
    "min_p": (lambda value: (value >= 0) & (value <= 1), "between 0 (off) and 1"),
}


def policy_logits(logits: Float[Array, "batch nodes vocab"], sampling: Sampling) -> Float[Array, "batch nodes vocab"]:
    """Logits after temperature and filters: a dropped token has -inf. `sampling` has one value per row."""
    settings = jax.tree.map(lambda value: value[:, None, None], sampling)
    shifted = logits - jax.lax.stop_gradient(logits.max(-1, keepdims=True))
    scaled = shifted / jnp.where(settings.greedy, 1.0, settings.temperature)
    filtered = ~sampling.greedy & ((sampling.top_k > 0) | (sampling.top_p < 1) | (sampling.min_p > 0))
    # Each cond is outside any vmap, so a step that no row uses costs nothing.
    kept = jax.lax.cond(filtered.any(), _filter, lambda x, _: x != -jnp.inf, jax.lax.stop_gradient(scaled), settings)
    kept = jax.lax.cond(
        sampling.greedy.any(),
        lambda: jnp.where(settings.greedy, jnp.arange(logits.shape[-1]) == logits.argmax(-1, keepdims=True), kept),
        lambda: kept,
    )
    return jnp.where(kept, scaled, -jnp.inf)


def log_probability(logits: Float[Array, "*nodes vocab"], tokens: Int[Array, "*nodes"]) -> Float[Array, "*nodes"]:
    """The log-softmax of `logits` at `tokens`."""
    chosen = jnp.take_along_axis(logits, tokens[..., None], axis=-1, mode="clip")[..., 0]
    return chosen - jax.nn.logsumexp(logits, axis=-1)


def fit_vocabulary(logits: Float[Array, "*nodes draft_vocab"], size: int) -> Float[Array, "*nodes vocab"]:
    """A draft's logits over the target's vocabulary, since models pad their tables to different sizes."""
    missing = max(size - logits.shape[-1], 0)
    return jnp.pad(logits[..., :size], [(0, 0)] * (logits.ndim - 1) + [(0, missing)], constant_values=-jnp.inf)


def _filter(scaled: Float[Array, "batch nodes vocab"], settings: Sampling) -> Bool[Array, "batch nodes vocab"]:
    weights = jnp.exp(scaled)  # the likeliest token has 1

    def floor(used: Array, worth: Callable[[], tuple[Array, Array]]) -> Array:
        off = jnp.zeros((*weights.shape[:-1], 1), weights.dtype)
        return jax.lax.cond(used.any(), lambda: jnp.where(used, _threshold(weights, *worth()), off), lambda: off)

    top_k = floor(settings.top_k > 0, lambda: (jnp.ones((), jnp.int32), settings.top_k))

    def nucleus() -> tuple[Array, Array]:
        left = jnp.where(weights >= top_k, weights, 0)
        return left, settings.top_p * left.sum(-1, keepdims=True)

    top_p = floor(settings.top_p < 1, nucleus)
    return ~(weights < jnp.maximum(jnp.maximum(top_k, top_p), settings.min_p))  # keeps a NaN, so that it is noticed


def _threshold(weights: Float[Array, "*nodes vocab"], worth: Array, needed: Array) -> Float[Array, "*nodes 1"]:
    """The greatest weight such that the tokens at or over it are together worth `needed`.

    Floats from 0 to 1 order as their 30 low bits do, so fixing one bit a pass is exact, and needs no sort.
    """
    bits = jax.lax.bitcast_convert_type(weights, jnp.int32)

    def refine(step: Array, found: Array) -> Array:
        trial = found | (1 << (29 - step)).astype(jnp.int32)
        return jnp.where(jnp.where(bits >= trial, worth, 0).sum(-1, keepdims=True) >= needed, trial, found)

    found = jax.lax.fori_loop(0, 30, refine, jnp.zeros_like(bits[..., :1]))
    return jnp.minimum(jax.lax.bitcast_convert_type(found, jnp.float32), 1.0)
