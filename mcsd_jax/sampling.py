"""From logits to the distribution that is sampled."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from mcsd_jax.arrays import as_array, is_concrete, per_row
from mcsd_jax.kernels.threshold import ALL_BITS, threshold

_ROUGH_BITS = 16  # a float's exponent and 9 bits more

Setting = Any  # a number, or an array with one per row; traced values are welcome


class Prefix(NamedTuple):
    """The text whose next token is being chosen. At a node of a tree it ends with that node's own path.

    Attributes:
        tokens: the prompt and the answer so far, then -1.
        length: how many tokens that is.
        prompt_length: how many of them are the prompt.
    """

    tokens: Int[Array, "*nodes capacity"]
    length: Int[Array, "*nodes"]
    prompt_length: Int[Array, "*nodes"]


Processor = Callable[[Float[Array, "vocab"], Prefix], Float[Array, "vocab"]]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class Sampling:
    """How to sample. Each value is one number or one per row, and changing it never recompiles.

    The steps apply in the order of `transformers`: penalties, `processor`, temperature, top-k, top-p, min-p.

    Attributes:
        temperature: 0 is greedy decoding.
        top_k: keep the k likeliest tokens; 0 keeps all. Tokens that tie with the last one stay too.
        top_p: keep the fewest likeliest tokens that hold this much probability; 1 keeps all.
        min_p: drop tokens under this share of the likeliest one's probability; 0 keeps all.
        repetition_penalty: shrinks the logits of tokens in the prompt or the answer, as in `transformers`; 1 is off.
        presence_penalty: is taken once from the logit of each token in the answer.
        frequency_penalty: is taken from it once for each time that it is there.
        processor: a pure function from one node's logits and `Prefix` to new logits. It alone is static.
    """

    temperature: Setting = 1.0
    top_k: Setting = 0
    top_p: Setting = 1.0
    min_p: Setting = 0.0
    repetition_penalty: Setting = 1.0
    presence_penalty: Setting = 0.0
    frequency_penalty: Setting = 0.0
    processor: Processor | None = dataclasses.field(default=None, metadata={"static": True})

    def for_batch(self, batch: int, name: str = "sampling") -> "Sampling":
        """The same settings with one value per row. Raises on a concrete value out of range."""
        values = {}
        for field, (is_valid, expected) in _RANGES.items():
            label = f"{name}.{field}"
            value = as_array(getattr(self, field), label, np.int32 if field == "top_k" else np.float32)
            if is_concrete(value) and not np.all(is_valid(np.asarray(value))):
                raise ValueError(f"{label} must be {expected}, got {getattr(self, field)}")
            values[field] = per_row(value, batch, label)
        if self.processor is not None and not callable(self.processor):
            raise TypeError(f"{name}.processor must be a function of logits and a Prefix, got {self.processor!r}")
        return dataclasses.replace(self, **values)

    def numbers(self) -> dict[str, Setting]:
        """Every setting but `processor`, by name."""
        return {field: getattr(self, field) for field in _RANGES}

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
    "repetition_penalty": (lambda value: (value > 0) & (value < np.inf), "a finite number over 0 (1 is off)"),
    "presence_penalty": (lambda value: abs(value) < np.inf, "a finite number"),
    "frequency_penalty": (lambda value: abs(value) < np.inf, "a finite number"),
}


def policy_logits(
    logits: Float[Array, "batch nodes vocab"],
    sampling: Sampling,
    prefixes: Callable[[], Prefix],
    *,
    rough: bool = False,
) -> Float[Array, "batch nodes vocab"]:
    """The logits that are sampled: a dropped token has -inf.

    `sampling` has one value per row. `prefixes` gives each node's text, and runs only if something reads it.
    With `rough`, top-k and top-p take half the time, and also keep tokens within 0.2% of the last one's probability.
    """
    # Each cond is outside any vmap, so a step that no row uses costs nothing.
    penalised = (
        (sampling.repetition_penalty != 1) | (sampling.presence_penalty != 0) | (sampling.frequency_penalty != 0)
    )
    penalise = jax.vmap(jax.vmap(_penalise, (0, 0, None)))
    logits = jax.lax.cond(penalised.any(), lambda x: penalise(x, prefixes(), sampling), lambda x: x, logits)
    if sampling.processor is not None:
        processed = jax.vmap(jax.vmap(sampling.processor))(logits, prefixes())
        if jnp.shape(processed) != logits.shape:
            raise ValueError(f"processor must return logits of the shape that it is given, {logits.shape[2:]}")
        logits = processed.astype(jnp.float32)
    settings = jax.tree.map(lambda value: value[:, None, None], sampling)
    shifted = logits - jax.lax.stop_gradient(logits.max(-1, keepdims=True))
    scaled = shifted / jnp.where(settings.greedy, 1.0, settings.temperature)
    filtered = ~sampling.greedy & ((sampling.top_k > 0) | (sampling.top_p < 1) | (sampling.min_p > 0))
    search = functools.partial(_filter, _ROUGH_BITS if rough else ALL_BITS)
    kept = jax.lax.cond(filtered.any(), search, lambda x, _: x != -jnp.inf, jax.lax.stop_gradient(scaled), settings)
    kept = jax.lax.cond(
        sampling.greedy.any(),
        lambda: jnp.where(settings.greedy, jnp.arange(logits.shape[-1]) == logits.argmax(-1, keepdims=True), kept),
        lambda: kept,
    )
    return jnp.where(kept, scaled, -jnp.inf)


def node_prefixes(
    history: Prefix,
    tokens: Int[Array, "batch all_nodes"],
    positions: Int[Array, "batch all_nodes"],
    ancestors: Bool[Array, "batch nodes all_nodes"],
) -> Prefix:
    """Each row's `history`, continued by the path to each of some nodes."""

    def continued(history: Prefix, tokens: Array, positions: Array, path: Array) -> Prefix:
        places = jnp.where(path, positions, len(history.tokens))
        length = jnp.where(path, positions, 0).max() + 1
        return Prefix(history.tokens.at[places].set(tokens, mode="drop"), length, history.prompt_length)

    return jax.vmap(jax.vmap(continued, (None, None, None, 0)))(history, tokens, positions, ancestors)


def log_probability(logits: Float[Array, "*nodes vocab"], tokens: Int[Array, "*nodes"]) -> Float[Array, "*nodes"]:
    """The log-softmax of `logits` at `tokens`."""
    chosen = jnp.take_along_axis(logits, tokens[..., None], axis=-1, mode="clip")[..., 0]
    return chosen - jax.nn.logsumexp(logits, axis=-1)


def fit_vocabulary(logits: Float[Array, "*nodes draft_vocab"], size: int) -> Float[Array, "*nodes vocab"]:
    """A draft's logits over the target's vocabulary, since models pad their tables to different sizes."""
    if logits.shape[-1] == size:
        return logits
    missing = max(size - logits.shape[-1], 0)
    return jnp.pad(logits[..., :size], [(0, 0)] * (logits.ndim - 1) + [(0, missing)], constant_values=-jnp.inf)


def _penalise(logits: Float[Array, "vocab"], prefix: Prefix, sampling: Sampling) -> Float[Array, "vocab"]:
    places = jnp.arange(len(prefix.tokens))

    def counts(start: Array | int) -> Array:
        counted = (places >= start) & (places < prefix.length)
        return jnp.zeros_like(logits).at[prefix.tokens].add(counted.astype(logits.dtype), mode="drop")

    shrunk = jnp.where(logits > 0, logits / sampling.repetition_penalty, logits * sampling.repetition_penalty)
    answered = counts(prefix.prompt_length)
    penalty = sampling.presence_penalty * (answered > 0) + sampling.frequency_penalty * answered
    return jnp.where(counts(0) > 0, shrunk, logits) - penalty


def _filter(
    bits: int, scaled: Float[Array, "batch nodes vocab"], settings: Sampling
) -> Bool[Array, "batch nodes vocab"]:
    weights = jnp.exp(scaled)  # the likeliest token has 1

    def floor(used: Array, worth: Callable[[], tuple[Array, Array]]) -> Array:
        off = jnp.zeros((*weights.shape[:-1], 1), weights.dtype)
        return jax.lax.cond(used.any(), lambda: jnp.where(used, threshold(weights, *worth(), bits), off), lambda: off)

    top_k = floor(settings.top_k > 0, lambda: (jnp.ones((), jnp.int32), settings.top_k))

    def nucleus() -> tuple[Array, Array]:
        left = jnp.where(weights >= top_k, weights, 0)
        return left, settings.top_p * left.sum(-1, keepdims=True)

    top_p = floor(settings.top_p < 1, nucleus)
    return ~(weights < jnp.maximum(jnp.maximum(top_k, top_p), settings.min_p))  # keeps a NaN, so that it is noticed
