"""Matrix products and look-ups. Results are float32."""

import functools

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int, Shaped

from mcsd_jax.kernels.dispatch import NATIVE_FLOATS, native_or
from mcsd_jax.kernels.slots import pick


@functools.partial(jax.jit, inline=True)
def linear(
    inputs: Float[Array, "batch tokens in"], weight: Shaped[Array, "*out in"], scale: Float[Array, "*out"] | None = None
) -> Float[Array, "batch tokens *out"]:
    """`inputs @ weight.T`, with each token's inputs rounded to the weight's type. An int8 weight has a `scale`."""
    if weight.dtype.name not in (*NATIVE_FLOATS, "int8"):
        return _portable_linear(inputs, weight, scale)
    return native_or(_portable_linear, _native_linear, inputs, weight, scale)


@functools.partial(jax.jit, inline=True)
def widened_linear(
    inputs: Float[Array, "batch tokens in"], weight: Int[Array, "*out in"], gain: Float[Array, "*out"]
) -> Float[Array, "batch tokens *out"]:
    """`linear` for a weight that is only held as int8: the inputs keep at least the precision of `gain`."""

    def portable(inputs: Array, weight: Array, gain: Array) -> Array:
        # The barrier keeps the widening inside a loop. Hoisted, it would undo the saving.
        inputs, weight = jax.lax.optimization_barrier((inputs, weight))
        return _portable_linear(inputs, weight.astype(gain.dtype), None) * gain.astype(jnp.float32)

    def custom_call(inputs: Array, weight: Array, gain: Array) -> Array:
        flat = inputs.reshape(-1, inputs.shape[-1]).astype(jnp.float32)
        call = jax.ffi.ffi_call("mcsd_grouped", jax.ShapeDtypeStruct((len(flat), gain.size), jnp.float32))
        outputs = call(flat, jnp.zeros(len(flat), jnp.int32), weight, gain.astype(jnp.float32))  # one group
        return outputs.reshape(*inputs.shape[:-1], *gain.shape)

    return native_or(portable, custom_call, inputs, weight, gain)


def quantize(
    array: Float[Array, "*rows in"], dtype: DTypeLike = jnp.float32
) -> tuple[Int[Array, "*rows in"], Float[Array, "*rows"]]:
    """Each row as int8, and the scale in `dtype` that restores it."""
    array = array.astype(jnp.float32)
    scale = jnp.maximum(jnp.abs(array).max(-1) / 127, float(jnp.finfo(dtype).tiny))
    if dtype == jnp.float32:
        return jnp.round(array / scale[..., None]).astype(jnp.int8), scale
    scale = jax.lax.reduce_precision(scale, jnp.finfo(dtype).nexp, jnp.finfo(dtype).nmant)
    return jnp.round(array / scale[..., None]).clip(-127, 127).astype(jnp.int8), scale.astype(dtype)


@jax.custom_jvp
def look_up(table: Float[Array, "rows width"], indices: Int[Array, "*shape"]) -> Float[Array, "*shape width"]:
    """Rows of `table`."""
    return pick(functools.partial(jnp.take, axis=0, mode="clip"), table, indices).astype(jnp.float32)


@look_up.defjvp
def _look_up_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    return look_up(*primals), jnp.take(tangents[0], primals[1], axis=0, mode="clip").astype(jnp.float32)


def precision(operand: Array) -> jax.lax.Precision | None:
    """Accelerators round float32 operands to fewer bits unless told not to."""
    return jax.lax.Precision.HIGHEST if operand.dtype == jnp.float32 else None


def _native_linear(inputs: Array, weight: Array, scale: Array | None) -> Array:
    outputs = jax.ShapeDtypeStruct((*inputs.shape[:-1], *weight.shape[:-1]), jnp.float32)
    scale = jnp.zeros(0) if scale is None else scale
    return jax.ffi.ffi_call("mcsd_linear", outputs)(inputs.astype(jnp.float32), weight, scale.astype(jnp.float32))


def _portable_linear(inputs: Array, weight: Array, scale: Array | None) -> Array:
    product = functools.partial(jax.lax.platform_dependent, cpu=_weight_first, default=_product)
    if scale is None:
        return product(inputs.astype(weight.dtype), weight)
    inputs, input_scale = quantize(inputs)
    return product(inputs, weight) * jnp.expand_dims(input_scale, range(2, 1 + weight.ndim)) * scale


def _product(left: Array, right: Array) -> Array:
    summed_in = jnp.int32 if right.dtype == jnp.int8 else jnp.float32
    over = ((left.ndim - 1,), (right.ndim - 1,)), ((), ())
    return jax.lax.dot_general(left, right, over, precision=precision(right), preferred_element_type=summed_in)


def _weight_first(inputs: Array, weight: Array) -> Array:
    """XLA's CPU product streams its left operand. It repacks the right one, or with 16 bits keeps a copy."""
    if weight.dtype != jnp.float32 and inputs.shape[:2] == (1, 1):  # for a single row it converts the whole weight
        return _weight_first(jnp.concatenate([inputs, inputs], axis=1), weight)[:, :1]
    # The barrier stops XLA from swapping the operands back.
    return jnp.moveaxis(jax.lax.optimization_barrier(_product(weight, inputs)), (-2, -1), (0, 1))
