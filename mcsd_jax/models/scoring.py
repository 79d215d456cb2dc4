"""Logits and log-probabilities of given text. These use one causal pass with no KV cache, so they can be
differentiated.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal, TypedDict, Unpack, overload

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
from mcsd_jax.models.masks import checked_mask, in_place, is_binary, real_first
from mcsd_jax.models.protocol import Model, causal, feed, placement_of, require_model
from mcsd_jax.system.errors import InputError, InputTypeError

PerToken = Float[Array, "batch width"]

_POSITIONS_AT_ONCE = 32
_DEFAULT_TOLERANCE = 1.0


@standard_promotion()
def logits(
    model: Model, tokens: ArrayInput, *, attention_mask: ArrayInput | None = None
) -> Float[Array, "batch width vocab"]:
    """Returns float32 logits for the token after each of `tokens`, an integer array `[batch, width]`.

    A traced id outside the vocabulary cannot raise, so it makes the logits NaN from its position on.

    Args:
        attention_mask: 1 at real tokens, and 0 at padding, which may be anywhere in a row. The model reads each row
            as if its padding were not there. The logits of padding are 0.
    """
    require_model(model, "model")
    if attention_mask is not None:
        return _logits(model, *_checked_with_mask(model, tokens, attention_mask, None))
    tokens, _ = checked_tokens(tokens, None, model.vocab_size, model.context_length)
    return _logits(model, tokens, None)


class _Options(TypedDict, total=False):
    """The options of `logprobs` that do not change the type of its result."""

    lengths: ArrayInput | None
    attention_mask: ArrayInput | None
    sampling: Sampling | None
    prompt_lengths: ArrayInput | None
    tolerance: ArrayInput | None
    eos_ids: Sequence[int] | None


@overload
def logprobs(
    model: Model,
    tokens: ArrayInput,
    *,
    with_entropy: Literal[False] = False,
    **options: Unpack[_Options],
) -> PerToken: ...


@overload
def logprobs(
    model: Model, tokens: ArrayInput, *, with_entropy: Literal[True], **options: Unpack[_Options]
) -> tuple[PerToken, PerToken]: ...


@standard_promotion()
def logprobs(
    model: Model,
    tokens: ArrayInput,
    *,
    lengths: ArrayInput | None = None,
    attention_mask: ArrayInput | None = None,
    sampling: Sampling | None = None,
    prompt_lengths: ArrayInput | None = None,
    tolerance: ArrayInput | None = None,
    eos_ids: Sequence[int] | None = None,
    with_entropy: bool = False,
) -> PerToken | tuple[PerToken, PerToken]:
    """Returns the log-probability of each token given those before it. The first token and padding get 0.

    It is differentiable, and holds the logits of only a few positions at a time, in the backward pass too. A
    traced argument that is out of range cannot raise, so it makes its row's scores NaN.

    Args:
        lengths: by default a row ends where its padding of -1 starts, as in `Result.sequences`.
        attention_mask: in place of `lengths`, 1 at real tokens and 0 at padding. Padding may be anywhere, such as
            between two turns. The model reads each row as if its padding were not there.
        sampling: scores tokens after its bias, penalties, temperature and filters. A token that they drop gets -inf.
        prompt_lengths: where presence and frequency penalties, and `min_new_tokens`, begin to count. They need it.
            It is a number of real tokens, so padding is not included.
        tolerance: rounding can move a sampled token to just outside a filter such as top-k, and so score it -inf. To
            prevent that, a token counts as inside if it would be once the likelier tokens' logits fell by this much.
            The default of 1 covers a 16-bit rollout.
        eos_ids: the end tokens that `min_new_tokens` suppresses; by default the model's own.
        with_entropy: also return, in nats, the entropy of the distribution that each token is scored under.
    """
    require_model(model, "model")
    mask = None
    if attention_mask is not None:
        tokens, mask = _checked_with_mask(model, tokens, attention_mask, lengths)
    else:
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
    prompt_lengths = as_array(
        0 if prompt_lengths is None else prompt_lengths, "prompt_lengths", np.int32
    )
    prompt_lengths = per_row(prompt_lengths, len(tokens), "prompt_lengths")
    if sampling is not None:
        ends = as_array(model.eos_ids if eos_ids is None else eos_ids, "eos_ids", np.int32)
        sampling = sampling.for_batch(len(tokens))
        sampling.check_fits(model.vocab_size)
        sampling = sampling.holding_back(ends.reshape(-1))
    tolerance = as_array(
        _DEFAULT_TOLERANCE if tolerance is None else tolerance, "tolerance", np.float32
    )
    score = _logprobs_and_entropy if with_entropy else _logprobs
    return score(model, tokens, lengths, mask, prompt_lengths, sampling, tolerance, needs_prompts)


def _checked_with_mask(
    model: Model, tokens: ArrayInput, attention_mask: ArrayInput, lengths: ArrayInput | None
) -> tuple[Int[AnyArray, "batch width"], Float[AnyArray, "batch width"]]:
    """Returns the tokens and their mask as arrays. Only real tokens must be in the vocabulary, and fit the context."""
    tokens = as_array(tokens, "tokens", np.int32)
    mask = checked_mask(attention_mask, tokens, lengths)
    known_ids = np.zeros(tokens.shape, np.int32)
    counts = np.ones(len(tokens), np.int32)
    if is_concrete(mask):
        real = np.asarray(mask) == 1
        counts = real.sum(1).clip(1)
        if is_concrete(tokens):
            known_ids = np.where(real, np.asarray(tokens), 0)
    checked_tokens(known_ids, None, model.vocab_size, context_length=tokens.shape[1])
    checked_tokens(known_ids, counts, model.vocab_size, model.context_length)
    return tokens, mask


def _counts_the_answer(sampling: Sampling) -> Bool[AnyArray, "batch"]:
    """Returns, for each row, whether it has a setting that counts only generated tokens, such as a presence penalty."""
    held_back = False if sampling.min_new_tokens is None else sampling.min_new_tokens > 0
    return (sampling.presence_penalty != 0) | (sampling.frequency_penalty != 0) | held_back


def hidden_states(
    model: Model, tokens: Int[Array, "batch width"]
) -> Float[Array, "batch width hidden"]:
    tokens = placement_of(model).constrain(tokens, "batch")
    positions, _ = causal(*tokens.shape)
    return feed(model, tokens, positions, mask=None, cache=None).hidden


def hidden_width(model: Model) -> int:
    token = np.zeros((1, 1), np.int32)
    return jax.eval_shape(
        lambda model: placement_of(model).run(hidden_states, model, token, batch=1), model
    ).shape[-1]


def shape_of(target: Any) -> dict[str, int]:
    """Returns the target's depth, width and vocabulary size, for a drafter that reads its hidden states.

    Raises if the target, such as a user's own model, lacks `with_states`, `embed` or `depth`.
    """
    require_model(target, "target")
    if missing := [name for name in ("with_states", "embed", "depth") if not hasattr(target, name)]:
        raise InputTypeError(
            f"the drafter reads the target's layers, but {type(target).__name__} has no {missing[0]}"
        )
    return {"depth": target.depth, "width": hidden_width(target), "vocab_size": target.vocab_size}


def text_prefixes(
    tokens: Int[Array, "batch width"],
    lengths: Int[Array, "batch prefixes"],
    prompt_lengths: Int[Array, "batch"],
) -> Prefix:
    """Returns each row's tokens cut to each of several `lengths`, which is the history that penalties need at each
    position.
    """
    cut = jnp.where(jnp.arange(tokens.shape[1]) < lengths[..., None], tokens[:, None], -1)
    return Prefix(cut, lengths, jnp.broadcast_to(prompt_lengths[:, None], lengths.shape))


def map_positions(function: Callable[..., Any], *arrays: Array) -> Any:
    """Applies `function` to a few positions (axis 1) at a time, to bound memory. The backward pass recomputes each
    chunk.
    """
    batch, width = arrays[0].shape[:2]
    size = min(_POSITIONS_AT_ONCE, width)

    def split(array: Array) -> Array:
        padded = jnp.pad(array, [(0, 0), (0, -width % size)] + [(0, 0)] * (array.ndim - 2))
        return padded.reshape(batch, -1, size, *array.shape[2:]).swapaxes(0, 1)

    chunks = jax.lax.map(jax.checkpoint(lambda chunk: function(*chunk)), tuple(map(split, arrays)))
    return jax.tree.map(
        lambda array: array.swapaxes(0, 1).reshape(batch, -1, *array.shape[3:])[:, :width], chunks
    )


@jit_with_options
def _logits(model: Model, tokens: Array, mask: Array | None) -> Array:
    def score(model: Model, tokens: Array, mask: Array | None) -> Array:
        is_unknown = ~in_vocabulary(tokens, model.vocab_size)
        if mask is None:
            scores = model.logits(hidden_states(model, tokens)).astype(jnp.float32)
            return _nan_where(jnp.cumsum(is_unknown, axis=1)[..., None] > 0, scores)
        real = mask == 1
        packed, lengths = real_first(jnp, tokens, real)
        # We put the padding back in the hidden states and not in the logits, since the states are far smaller.
        scores = model.logits(in_place(hidden_states(model, packed), real)).astype(jnp.float32)
        is_valid = is_binary(mask) & (lengths <= model.context_length)
        is_wrong = (jnp.cumsum(is_unknown & real, axis=1) > 0) | ~is_valid[:, None]
        return _nan_where(is_wrong[..., None], jnp.where(real[..., None], scores, 0.0))

    return placement_of(model).run(score, model, tokens, mask, batch=len(tokens))


def _score_rows(
    model: Model,
    tokens: Array,
    lengths: Array,
    mask: Array | None,
    prompt_lengths: Array,
    sampling: Sampling | None,
    tolerance: Array,
    needs_prompts: Array,
    *,
    with_entropy: bool,
) -> PerToken | tuple[PerToken, PerToken]:
    """The traced part of `logprobs`. If there is a `mask`, it decides the `lengths`."""
    if mask is not None:
        tokens, lengths = real_first(jnp, tokens, mask == 1)

    def score_chunk(
        hidden: Array, following: Array, positions: Array
    ) -> Array | tuple[Array, Array]:
        scores = model.logits(hidden).astype(jnp.float32)
        if sampling is not None:
            prefixes = functools.partial(text_prefixes, tokens, positions, prompt_lengths)
            scores = policy_logits(scores, sampling, prefixes, scored=Scored(following, tolerance))
        chosen = log_probability(scores, following)
        return (chosen, _entropy(scores)) if with_entropy else chosen

    positions, _ = causal(*tokens.shape)
    results = map_positions(
        score_chunk, jnp.roll(hidden_states(model, tokens), 1, axis=1), tokens, positions
    )
    is_text = positions < lengths[:, None]
    is_valid = (in_vocabulary(tokens, model.vocab_size) | ~is_text).all(1)
    if mask is None:
        # `logprobs` gives a row that is all padding (-1) the length 1. It has nothing to score, so it is valid.
        is_valid |= lengths == 1
        is_valid &= (lengths >= 1) & (lengths <= tokens.shape[1])
    else:
        is_valid &= is_binary(mask)
    is_valid &= (lengths <= model.context_length) & ~needs_prompts
    if sampling is not None:
        is_valid &= sampling.valid

    def finished(values: PerToken) -> PerToken:
        values = jnp.where(is_text & (positions > 0), values, 0.0)
        return _nan_where(
            ~is_valid[:, None], values if mask is None else in_place(values, mask == 1)
        )

    return jax.tree.map(finished, results)


@jit_with_options
def _logprobs(model: Model, tokens: Array, *settings: Any) -> PerToken | tuple[PerToken, PerToken]:
    score = functools.partial(_score_rows, with_entropy=False)
    return placement_of(model).run(score, model, tokens, *settings, batch=len(tokens))


@jit_with_options
def _logprobs_and_entropy(
    model: Model, tokens: Array, *settings: Any
) -> PerToken | tuple[PerToken, PerToken]:
    score = functools.partial(_score_rows, with_entropy=True)
    return placement_of(model).run(score, model, tokens, *settings, batch=len(tokens))


def _entropy(scores: Float[Array, "*positions vocab"]) -> Float[Array, "*positions"]:
    log_p = jax.nn.log_softmax(scores)
    # A token that top-k or another filter dropped adds no entropy. Its -inf would make the sum and the gradient NaN.
    return -(jnp.exp(log_p) * jnp.where(log_p == -jnp.inf, 0.0, log_p)).sum(-1)


def _nan_where(
    is_wrong: Bool[Array, "*shape"], values: Float[Array, "*shape"]
) -> Float[Array, "*shape"]:
    """Sets `values` to NaN where `is_wrong`. We multiply, so that the gradient is NaN too; `where` would give a
    plausible 0.
    """
    return values * jnp.where(is_wrong, jnp.nan, 1.0)
