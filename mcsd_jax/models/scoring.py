"""Scoring given text in one causal pass, without a cache, so that it has a gradient."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from mcsd_jax.core.arrays import (
    AnyArray,
    ArrayInput,
    as_array,
    checked_tokens,
    in_vocabulary,
    is_concrete,
    per_row,
    standard_promotion,
)
from mcsd_jax.core.filters import Scored
from mcsd_jax.core.sampling import Prefix, Sampling, log_probability, policy_logits
from mcsd_jax.kernels.options import jit_with_options
from mcsd_jax.models.protocol import Model, causal, feed, placement_of, require_model
from mcsd_jax.system.errors import InputError, InputTypeError

_POSITIONS_AT_ONCE = 32
_DEFAULT_TOLERANCE = 1.0


def logits(model: Model, tokens: ArrayInput) -> Float[Array, "batch width vocab"]:
    """Returns float32 logits for the token after each of `tokens`, an integer array `[batch, width]`.

    A traced id outside the vocabulary cannot raise, so it makes the logits NaN from its position on.
    """
    require_model(model, "model")
    tokens, _ = checked_tokens(tokens, None, model.vocab_size, model.context_length)
    return _logits(model, tokens)


@standard_promotion()
def logprobs(
    model: Model,
    tokens: ArrayInput,
    *,
    lengths: ArrayInput | None = None,
    sampling: Sampling | None = None,
    prompt_lengths: ArrayInput | None = None,
    tolerance: ArrayInput | None = None,
    eos_ids: Sequence[int] | None = None,
) -> Float[Array, "batch width"]:
    """Returns the log-probability of each token given those before it. The first token and padding get 0.

    It is differentiable, and holds the logits of only a few positions at a time, in the backward pass too. A
    traced argument that is out of range cannot raise, so it makes its row's scores NaN.

    Args:
        lengths: by default a row ends where its padding of -1 starts, as in `Result.sequences`.
        sampling: take it after bias, penalties, temperature and filters. A token that they drop gets -inf.
        prompt_lengths: where presence and frequency penalties, and `min_new_tokens`, begin to count. They need it.
        tolerance: rounding can move a token that was sampled to just outside a filter. So a token counts as inside if
            it would be once the likelier tokens' logits fell by this much. The default of 1 covers a 16-bit rollout.
        eos_ids: those that `min_new_tokens` holds back; by default the model's own.
    """
    require_model(model, "model")
    tokens = as_array(tokens, "tokens", np.int32)
    if lengths is None and tokens.ndim == 2 and tokens.size:
        lengths = ((tokens != -1) * np.arange(tokens.shape[1])).max(1) + 1
    tokens, lengths = checked_tokens(tokens, lengths, model.vocab_size, model.context_length)
    if not isinstance(sampling, Sampling | None):
        raise InputTypeError(f"sampling must be a mcsd.Sampling, got {sampling!r}")
    needs_prompts = np.zeros(len(tokens), bool)
    if sampling is not None and prompt_lengths is None:
        needs_prompts = _counts_the_answer(sampling.for_batch(len(tokens)))
        if is_concrete(needs_prompts) and np.any(needs_prompts):
            raise InputError(
                "presence and frequency penalties, and min_new_tokens, count only the answer; pass prompt_lengths"
            )
    prompt_lengths = as_array(0 if prompt_lengths is None else prompt_lengths, "prompt_lengths", np.int32)
    prompt_lengths = per_row(prompt_lengths, len(tokens), "prompt_lengths")
    if sampling is not None:
        ends = as_array(model.eos_ids if eos_ids is None else eos_ids, "eos_ids", np.int32).reshape(-1)
        sampling = sampling.for_batch(len(tokens))
        sampling.check_fits(model.vocab_size)
        sampling = sampling.holding_back(ends)
    tolerance = as_array(_DEFAULT_TOLERANCE if tolerance is None else tolerance, "tolerance", np.float32)
    return _logprobs(model, tokens, lengths, prompt_lengths, sampling, tolerance, needs_prompts)


def _counts_the_answer(sampling: Sampling) -> Bool[AnyArray, "batch"]:
    """Returns for each row whether its settings depend on where its prompt ends."""
    held_back = False if sampling.min_new_tokens is None else sampling.min_new_tokens > 0
    return (sampling.presence_penalty != 0) | (sampling.frequency_penalty != 0) | held_back


def hidden_states(model: Model, tokens: Int[Array, "batch width"]) -> Float[Array, "batch width hidden"]:
    return feed(model, placement_of(model).constrain(tokens, "batch"), causal(*tokens.shape)[0], None, None).hidden


def hidden_width(model: Model) -> int:
    token = np.zeros((1, 1), np.int32)
    return jax.eval_shape(lambda model: placement_of(model).run(hidden_states, model, token, batch=1), model).shape[-1]


def shape_of(target: Any) -> dict[str, int]:
    """Returns the sizes of a target whose hidden states a drafter reads. A user's own model has to give its `depth`."""
    require_model(target, "target")
    if missing := [name for name in ("with_states", "embed", "depth") if not hasattr(target, name)]:
        raise InputTypeError(f"the drafter reads the target's layers, but {type(target).__name__} has no {missing[0]}")
    return {"depth": target.depth, "width": hidden_width(target), "vocab_size": target.vocab_size}


def text_prefixes(
    tokens: Int[Array, "batch width"], lengths: Int[Array, "batch prefixes"], prompt_lengths: Int[Array, "batch"]
) -> Prefix:
    """Returns each row's text, cut to each of several lengths."""
    cut = jnp.where(jnp.arange(tokens.shape[1]) < lengths[..., None], tokens[:, None], -1)
    return Prefix(cut, lengths, jnp.broadcast_to(prompt_lengths[:, None], lengths.shape))


def map_positions(function: Callable[..., Any], *arrays: Array) -> Any:
    """Applies `function` to a few positions (axis 1) at a time, and recomputes it for the gradient."""
    batch, width = arrays[0].shape[:2]
    size = min(_POSITIONS_AT_ONCE, width)

    def split(array: Array) -> Array:
        padded = jnp.pad(array, [(0, 0), (0, -width % size)] + [(0, 0)] * (array.ndim - 2))
        return padded.reshape(batch, -1, size, *array.shape[2:]).swapaxes(0, 1)

    chunks = jax.lax.map(jax.checkpoint(lambda chunk: function(*chunk)), tuple(map(split, arrays)))
    return jax.tree.map(lambda array: array.swapaxes(0, 1).reshape(batch, -1, *array.shape[3:])[:, :width], chunks)


@jit_with_options
def _logits(model: Model, tokens: Array) -> Array:
    def score(model: Model, tokens: Array) -> Array:
        follows_unknown_id = jnp.cumsum(~in_vocabulary(tokens, model.vocab_size), axis=1) > 0
        scores = model.logits(hidden_states(model, tokens)).astype(jnp.float32)
        return _nan_where(follows_unknown_id[..., None], scores)

    return placement_of(model).run(score, model, tokens, batch=len(tokens))


@jit_with_options
def _logprobs(model: Model, tokens: Array, *settings: Any) -> Array:
    def score(
        model: Model,
        tokens: Array,
        lengths: Array,
        prompt_lengths: Array,
        sampling: Sampling | None,
        tolerance: Array,
        needs_prompts: Array,
    ) -> Array:
        def score_chunk(hidden: Array, following: Array, positions: Array) -> Array:
            scores = model.logits(hidden).astype(jnp.float32)
            if sampling is not None:
                prefixes = functools.partial(text_prefixes, tokens, positions, prompt_lengths)
                scores = policy_logits(scores, sampling, prefixes, scored=Scored(following, tolerance))
            return log_probability(scores, following)

        positions, _ = causal(*tokens.shape)
        scores = map_positions(score_chunk, jnp.roll(hidden_states(model, tokens), 1, axis=1), tokens, positions)
        is_text = positions < lengths[:, None]
        # A row of nothing but padding has the length 1, and nothing to score.
        has_valid_ids = (in_vocabulary(tokens, model.vocab_size) | ~is_text).all(1) | (lengths == 1)
        has_valid_length = (lengths >= 1) & (lengths <= min(tokens.shape[1], model.context_length))
        is_valid = has_valid_ids & has_valid_length & ~needs_prompts
        if sampling is not None:
            is_valid &= sampling.valid
        return _nan_where(~is_valid[:, None], jnp.where(is_text & (positions > 0), scores, 0.0))

    return placement_of(model).run(score, model, tokens, *settings, batch=len(tokens))


def _nan_where(is_wrong: Bool[Array, "*shape"], values: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """Multiplies by NaN, so that the gradient is NaN too. A `where` would give it a plausible 0."""
    return values * jnp.where(is_wrong, jnp.nan, 1.0)
