"""RMS and layer normalisation."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from mcsd_jax.kernels.dispatch import NATIVE_FLOATS, native_or


@functools.partial(jax.jit, static_argnames=("epsilon", "offset", "centred"), inline=True)
def rms_norm(
    x: Float[Array, "*leading width"],
    weight: Float[Array, "width"] | None,
    *,
    epsilon: float,
    offset: float,
    centred: bool = False,
) -> Float[Array, "*leading width"]:
    """Divides `x` by its root mean square, and multiplies by `weight + offset`, in float32.

    If `centred`, the mean is subtracted first, which makes this a layer norm without its bias.
    """

    def portable(x: Array, weight: Array) -> Array:
        if centred:
            x -= x.mean(-1, keepdims=True)
        x *= jax.lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + epsilon)
        return x * (weight.astype(jnp.float32) + offset)

    def custom_call(x: Array, weight: Array) -> Array:
        call = jax.ffi.ffi_call("mcsd_norm", jax.ShapeDtypeStruct(x.shape, x.dtype))
        return call(
            x, weight, epsilon=np.float32(epsilon), offset=np.float32(offset), centred=centred
        )

    x = x.astype(jnp.float32)
    if weight is None:
        # Our C++ kernel needs a weight, so we pass ones. We want that kernel because only it gives a token a
        # bit-identical result however many tokens are in the call.
        weight = jnp.ones(x.shape[-1], jnp.bfloat16)
        offset = 0.0
    if weight.dtype.name not in NATIVE_FLOATS or weight.shape != x.shape[-1:]:
        return portable(x, weight)
    return native_or(portable, custom_call, x, weight)
