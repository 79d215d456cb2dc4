"""Padding: taking it out of prompts, and adding it so that calls of nearby sizes share one compiled program."""

import dataclasses
import functools
from types import ModuleType

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from mcsd_jax.core.arrays import AnyArray, ArrayInput, as_array, is_concrete, padded_size
from mcsd_jax.core.sharding import Placement
from mcsd_jax.decode.result import Result
from mcsd_jax.decode.state import Rows
from mcsd_jax.models.protocol import Model, backbone, placement_of
from mcsd_jax.system.errors import InputError

_LEAST_WIDTH = 64


def without_padding(
    model: Model, tokens: ArrayInput, lengths: ArrayInput | None, attention_mask: ArrayInput | None
) -> tuple[AnyArray, ArrayInput | None]:
    """Returns the tokens with each row's real tokens first, and the rows' lengths."""
    tokens = as_array(tokens, "tokens", np.int32)
    if attention_mask is None:
        _refuse_left_padding(model, tokens, lengths)
        return tokens, lengths
    if lengths is not None:
        raise InputError("attention_mask takes the place of lengths; give one of the two")
    mask = as_array(jax.tree.map(lambda flag: 1 * flag, attention_mask), "attention_mask", np.float32)
    if tokens.ndim != 2 or mask.shape != tokens.shape:
        raise InputError(f"tokens and attention_mask must both be [batch, width]; got {tokens.shape} and {mask.shape}")
    if is_concrete(mask) and not (np.isin(mask, (0, 1)).all() and np.any(np.asarray(mask), axis=1).all()):
        raise InputError("attention_mask must hold 1 at real tokens and 0 at padding, and a real token in every row")
    if is_concrete(tokens) and is_concrete(mask):  # On the host, no width compiles anything.
        return _real_first(np, np.asarray(tokens), np.asarray(mask) != 0)
    return _packed(placement_of(model), tokens, mask)


@functools.partial(jax.jit, static_argnums=0)
def _packed(placement: Placement, tokens: Array, mask: Array) -> tuple[Array, Array]:
    return placement.run(functools.partial(_real_first, jnp), tokens, mask != 0, batch=len(tokens))


def _real_first(numpy: ModuleType, tokens: AnyArray, real: AnyArray) -> tuple[AnyArray, AnyArray]:
    order = numpy.argsort(~real, axis=1, stable=True)
    return numpy.take_along_axis(tokens, order, axis=1), real.sum(1, dtype=np.int32)


def _refuse_left_padding(model: Model, tokens: AnyArray, lengths: ArrayInput | None) -> None:
    """Raises if a row begins with the padding token, or with two if that token is also a first or an end token.

    With `lengths`, such a row is refused only if it also ends with a token that its length would leave out.
    """
    config = backbone(model).source.config
    if not (isinstance(pad := config.get("pad_token_id"), int) and is_concrete(tokens) and tokens.ndim == 2):
        return
    count, width = 2 if pad in (config.get("bos_token_id"), *model.eos_ids) else 1, tokens.shape[1]
    is_padded = (np.asarray(tokens)[:, :count] == pad).all(1) & (width > count)
    if lengths is not None:
        lengths = as_array(lengths, "lengths", np.int32)
        if not is_concrete(lengths) or lengths.shape not in ((), is_padded.shape):
            return
        is_padded &= (np.asarray(lengths) < width) & (np.asarray(tokens)[:, -1:] != pad).all(1)
    for [row] in np.argwhere(is_padded)[:1]:
        raise InputError(
            f"row {row} of tokens begins with padding (id {pad}); pass attention_mask, with 1 at any real token"
        )


def with_padded_prompts(rows: Rows, context_length: int) -> Rows:
    width = rows.prompts.shape[1]
    extra = max(min(padded_size(width, _LEAST_WIDTH), context_length) - width, 0)
    return dataclasses.replace(rows, prompts=np.pad(rows.prompts, [(0, 0), (0, extra)]))  # type: ignore[arg-type]


def cropped(result: Result, width: int, new_tokens: int) -> Result:
    """Returns the result in the shapes of a call with prompts of `width` and that many `new_tokens`."""

    def crop(array: Array, size: int = new_tokens) -> Array:
        if array.ndim == 1 or array.shape[1] == size:
            return array
        if not is_concrete(array) or len(array.devices()) > 1:
            return array[:, :size]
        # A slice by JAX would compile a small program for every size, and keep it.
        return jax.device_put(np.asarray(array)[:, :size], array.sharding if array.committed else None)

    whole = {name: crop(getattr(result, name), width + new_tokens) for name in ("sequences", "answer_mask")}
    rest = dataclasses.replace(result, sequences=None, answer_mask=None)  # type: ignore[arg-type]
    return dataclasses.replace(jax.tree.map(crop, rest), **whole)
