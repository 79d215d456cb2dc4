"""RMS normalisation."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from mcsd_jax.kernels.dispatch import NATIVE_FLOATS, native_or


@functools.partial(jax.jit, static_argnames=("epsilon", "offset"), inline=True)
def rms_norm(
    x: Float[Array, "*leading width"], weight: Float[Array, "width"] | None, *, epsilon: float, offset: float
) -> Float[Array, "*leading width"]:
    """Divides `x` by its root mean square, and multiply by `weight + offset`, in float32."""

    def portable(x: Array, weight: Array | None) -> Array:
        x *= jax.lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + epsilon)
        return x if weight is None else x * (weight.astype(jnp.float32) + offset)

    def custom_call(x: Array, weight: Array) -> Array:
        call = jax.ffi.ffi_call("mcsd_norm", jax.ShapeDtypeStruct(x.shape, x.dtype))
        return call(x, weight, epsilon=np.float32(epsilon), offset=np.float32(offset))

    x = x.astype(jnp.float32)
    if weight is None or weight.dtype.name not in NATIVE_FLOATS or weight.shape != x.shape[-1:]:
        return portable(x, weight)
    return native_or(portable, custom_call, x, weight)
