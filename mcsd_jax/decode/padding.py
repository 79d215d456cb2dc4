"""Prompts that are padded on either side."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from mcsd_jax.core.arrays import as_array, is_concrete
from mcsd_jax.core.sharding import Placement
from mcsd_jax.models.protocol import Model, placement_of
from mcsd_jax.system.errors import InputError


def without_padding(model: Model, tokens: Any, lengths: Any, attention_mask: Any) -> tuple[Any, Any]:
    """Tokens and lengths, with each row's real tokens first."""
    tokens = as_array(tokens, "tokens", np.int32)
    if attention_mask is None:
        if lengths is None:  # which would say that each row begins with real tokens
            _refuse_left_padding(model, tokens)
        return tokens, lengths
    if lengths is not None:
        raise InputError("attention_mask takes the place of lengths; give one of the two")
    mask = as_array(jax.tree.map(lambda flag: 1 * flag, attention_mask), "attention_mask", np.float32)
    if tokens.ndim != 2 or mask.shape != tokens.shape:
        raise InputError(f"tokens and attention_mask must both be [batch, width]; got {tokens.shape} and {mask.shape}")
    if is_concrete(mask) and not (np.isin(mask, (0, 1)).all() and np.any(np.asarray(mask), axis=1).all()):
        raise InputError("attention_mask must hold 1 at real tokens and 0 at padding, and a real token in every row")
    return _packed(placement_of(model), tokens, mask)


@functools.partial(jax.jit, static_argnums=0)
def _packed(placement: Placement, tokens: Array, mask: Array) -> tuple[Array, Array]:
    def pack(tokens: Int[Array, "batch width"], real: Bool[Array, "batch width"]) -> tuple[Array, Array]:
        return jnp.take_along_axis(tokens, jnp.argsort(~real, axis=1), axis=1), real.sum(1, dtype=jnp.int32)

    return placement.run(pack, tokens, mask != 0, batch=len(tokens))


def _refuse_left_padding(model: Model, tokens: Any) -> None:
    """One such token may begin a text where it is also a first or an end token. Two hardly do."""
    config = getattr(getattr(model, "source", None), "config", {})
    if isinstance(pad := config.get("pad_token_id"), int) and is_concrete(tokens) and tokens.ndim == 2:
        count = 2 if pad in (config.get("bos_token_id"), *model.eos_ids) else 1
        for [row] in np.argwhere((np.asarray(tokens)[:, :count] == pad).all(1) & (tokens.shape[1] > count))[:1]:
            raise InputError(
                f"row {row} of tokens begins with padding (id {pad}); pass attention_mask, with 1 at any real token"
            )
