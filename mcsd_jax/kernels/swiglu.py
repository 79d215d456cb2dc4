"""The gated activation of Llama's feed-forward layer."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from mcsd_jax.kernels.dispatch import native_or


@functools.partial(jax.jit, inline=True)
def swiglu(gate_and_up: Float[Array, "*leading 2 width"]) -> Float[Array, "*leading width"]:
    """Returns `silu(gate) * up` in float32, from the outputs of the two projections."""

    def portable(both: Array) -> Array:
        return jax.nn.silu(both[..., 0, :]) * both[..., 1, :]

    def custom_call(both: Array) -> Array:
        *leading, _, width = both.shape
        outputs = jax.ShapeDtypeStruct((*leading, width), both.dtype)
        return jax.ffi.ffi_call("mcsd_swiglu", outputs)(both)

    return native_or(portable, custom_call, gate_and_up.astype(jnp.float32))
