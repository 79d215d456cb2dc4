"""Padding: taking it out of prompts, and adding it so that calls of nearby sizes share one compiled program."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from mcsd_jax.core.arrays import (
    AnyArray,
    ArrayInput,
    as_array,
    checked_tokens,
    is_concrete,
    padded_size,
    per_row,
    standard_promotion,
)
from mcsd_jax.core.sharding import Placement
from mcsd_jax.decode.result import Result
from mcsd_jax.decode.state import Rows
from mcsd_jax.models.masks import checked_mask, is_binary, real_first
from mcsd_jax.models.protocol import Model, backbone, placement_of
from mcsd_jax.system.errors import InputError

_MIN_WIDTH = 64


@standard_promotion()
def without_padding(
    model: Model, tokens: ArrayInput, lengths: ArrayInput | None, attention_mask: ArrayInput | None
) -> tuple[AnyArray, ArrayInput | None]:
    """Returns the tokens with each row's real tokens first, and the rows' lengths."""
    tokens = as_array(tokens, "tokens", np.int32)
    if attention_mask is None:
        return tokens, _unless_padded_on_the_left(model, tokens, lengths)
    mask = checked_mask(attention_mask, tokens, lengths)
    if is_concrete(mask) and not np.any(np.asarray(mask), axis=1).all():
        raise InputError(
            "attention_mask must hold 1 at real tokens and 0 at padding, and a real token in every row"
        )
    # NumPy does this on the host, where JAX would compile a program for each width.
    if is_concrete(tokens) and is_concrete(mask):
        return real_first(np, np.asarray(tokens), np.asarray(mask) != 0)
    return _packed(placement_of(model), tokens, mask)


@functools.partial(jax.jit, static_argnums=0)
def _packed(placement: Placement, tokens: Array, mask: Array) -> tuple[Array, Array]:
    def pack(tokens: Array, mask: Array) -> tuple[Array, Array]:
        # A bad traced mask cannot raise an error. So a row whose mask is not all 0s and 1s gets no real token, which
        # ends it as INVALID.
        return real_first(jnp, tokens, is_binary(mask)[:, None] & (mask == 1))

    return placement.run(pack, tokens, mask, batch=len(tokens))


def _unless_padded_on_the_left(
    model: Model, tokens: AnyArray, lengths: ArrayInput | None
) -> ArrayInput | None:
    """Returns `lengths`, after checking that no row is padded on the left, which would need an `attention_mask`.

    Such a row raises an error. Inside `jit` it gets a length of 0 instead, which ends it as INVALID.

    A row counts as padded if it starts with the pad token, or with two if that token is also BOS or EOS. If `lengths`
    is given, the row must also end with a real token that its length would leave out.
    """
    config = backbone(model).source.config
    pad = config.get("pad_token_id")
    if not isinstance(pad, int) or tokens.ndim != 2 or 0 in tokens.shape:
        return lengths
    batch, width = tokens.shape
    count = 2 if pad in (config.get("bos_token_id"), *model.eos_ids) else 1
    row_lengths = per_row(
        as_array(width if lengths is None else lengths, "lengths", np.int32), batch, "lengths"
    )
    can_raise = is_concrete(tokens) and is_concrete(row_lengths)
    if can_raise:
        tokens = np.asarray(tokens)
        row_lengths = np.asarray(row_lengths)
    is_padded = (tokens[:, :count] == pad).all(1) & (width > count)
    if lengths is not None:
        is_padded = is_padded & (row_lengths < width) & (tokens[:, -1] != pad)
    if not can_raise:
        # The lengths may be concrete even though the tokens are traced, and bad ones should still raise.
        checked_tokens(tokens, row_lengths, model.vocab_size, model.context_length)
        return jnp.where(is_padded, 0, row_lengths)
    for [row] in np.argwhere(is_padded)[:1]:
        raise InputError(
            f"row {row} of tokens begins with padding (id {pad}); pass attention_mask, with 1 at any real token"
        )
    return lengths


def with_padded_prompts(rows: Rows, context_length: int) -> Rows:
    """Pads the prompts on the right to one of a few widths, so that similar calls share a compiled program."""
    width = rows.prompts.shape[1]
    extra = max(min(padded_size(width, _MIN_WIDTH), context_length) - width, 0)
    prompts: AnyArray = np.pad(rows.prompts, [(0, 0), (0, extra)])
    return dataclasses.replace(rows, prompts=prompts)


def cropped(result: Result, width: int, new_tokens: int) -> Result:
    """Crops `result` to the caller's prompt `width` and `new_tokens`, which were rounded up to share compilations."""

    def crop(array: Array, size: int = new_tokens) -> Array:
        if array.ndim == 1 or array.shape[1] == size:
            return array
        if not is_concrete(array) or len(array.devices()) > 1:
            return array[:, :size]
        # Slicing in JAX would compile and cache a small program for every size, so NumPy does it.
        return jax.device_put(
            np.asarray(array)[:, :size], array.sharding if array.committed else None
        )

    whole = {
        name: crop(getattr(result, name), width + new_tokens)
        for name in ("sequences", "answer_mask")
    }
    rest = dataclasses.replace(result, sequences=None, answer_mask=None)  # type: ignore[arg-type]
    return dataclasses.replace(jax.tree.map(crop, rest), **whole)
