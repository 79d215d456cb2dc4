"""Support for `attention_mask`. We move each row's real tokens to its front, which hides padding from every kind of
layer.
"""

from types import ModuleType

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, Shaped

from mcsd_jax.core.arrays import AnyArray, ArrayInput, as_array, is_concrete, take_by_row
from mcsd_jax.system.errors import InputError


def checked_mask(
    attention_mask: ArrayInput, tokens: Int[AnyArray, "batch width"], lengths: ArrayInput | None
) -> Float[AnyArray, "batch width"]:
    """Checks an `attention_mask`, and returns it as an array.

    A traced mask's values are unknown here, so the caller must check them inside the program, with `is_binary`.
    """
    if lengths is not None:
        raise InputError("attention_mask takes the place of lengths; give one of the two")
    mask = as_array(
        jax.tree.map(lambda flag: 1 * flag, attention_mask), "attention_mask", np.float32
    )
    if tokens.ndim != 2 or mask.shape != tokens.shape:
        raise InputError(
            f"tokens and attention_mask must both be [batch, width]; got {tokens.shape} and {mask.shape}"
        )
    if is_concrete(mask) and not is_binary(np.asarray(mask)).all():
        raise InputError("attention_mask must hold 1 at real tokens and 0 at padding")
    return mask


def is_binary(mask: Float[AnyArray, "batch width"]) -> Bool[AnyArray, "batch"]:
    return ((mask == 0) | (mask == 1)).all(1)


def real_first(
    numpy: ModuleType, tokens: Int[AnyArray, "batch width"], real: Bool[AnyArray, "batch width"]
) -> tuple[Int[AnyArray, "batch width"], Int[AnyArray, "batch"]]:
    """Moves each row's padding to its end. Returns the tokens, and how many in each row are not padding.

    `numpy` is NumPy or `jax.numpy`.
    """
    order = numpy.argsort(~real, axis=1, stable=True)
    return numpy.take_along_axis(tokens, order, axis=1), real.sum(1, dtype=np.int32)


def in_place(
    packed: Shaped[Array, "batch width *rest"], real: Bool[Array, "batch width"]
) -> Shaped[Array, "batch width *rest"]:
    """Moves per-token results back to their positions among the padding, undoing `real_first`. Padding is 0."""
    values = take_by_row(packed, jnp.cumsum(real, axis=1) - 1)
    return jnp.where(jnp.expand_dims(real, range(2, packed.ndim)), values, 0)
