"""Quantising a matrix of floats by round-to-nearest."""

import functools
import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from mcsd_jax.kernels.cached_jit import CachedJit
from mcsd_jax.kernels.quantized import Coding, Quantized

BITS = (4, 8)
_GROUP = 32


@functools.partial(CachedJit, static=("bits", "panel"))
def rounded(weight: Float[Array, "*stack rows columns"], *, bits: int, panel: int = 1) -> Quantized:
    """Rounds a matrix to 8 bits with a scale for each row, or to 4 with a scale and an offset for each 32 columns.

    The scales and the arithmetic are in the weight's dtype.
    """
    dtype = weight.dtype
    weight = weight.astype(jnp.float32)
    if bits == 8:
        scale = _scale(jnp.abs(weight).max(-1, keepdims=True) / 127, dtype)
        codes = jnp.round(weight / scale).clip(-127, 127).astype(jnp.int8)
        return Quantized(
            (scale.astype(dtype),), codes, Coding(8), dtype=dtype, rounded_here=True
        ).arranged(panel)
    groups = weight.reshape(*weight.shape[:-1], -1, math.gcd(weight.shape[-1], _GROUP))
    offset = _held_as(-groups.min(-1), dtype)
    scale = _scale((groups.max(-1) + offset) / 15, dtype)
    codes = jnp.round((groups + offset[..., None]) / scale[..., None]).clip(0, 15).astype(jnp.uint8)
    scales = (scale.astype(dtype),)
    offsets = (offset.astype(dtype),)
    nibbles = Quantized.of(
        codes.reshape(weight.shape),
        Coding(4),
        scales,
        offsets=offsets,
        dtype=dtype,
        rounded_here=True,
    )
    return nibbles.arranged(panel)


def _scale(exact: Array, dtype: jnp.dtype) -> Array:
    return _held_as(jnp.maximum(exact, float(jnp.finfo(dtype).tiny)), dtype)


def _held_as(array: Array, dtype: jnp.dtype) -> Array:
    """Rounds to the precision of `dtype`, but stays in float32. XLA might optimise away a cast there and back."""
    return jax.lax.reduce_precision(array, jnp.finfo(dtype).nexp, jnp.finfo(dtype).nmant)
