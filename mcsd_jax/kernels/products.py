"""Matrix products and look-ups, for weights that are arrays or quantised. Results are float32."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from mcsd_jax.kernels.dispatch import NATIVE_FLOATS, native_or
from mcsd_jax.kernels.quantized import Quantized
from mcsd_jax.kernels.slots import pick

Matrices = Float[Array, "*out in"] | Quantized


@functools.partial(jax.jit, inline=True)
def linear(inputs: Float[Array, "batch tokens in"], weight: Matrices) -> Float[Array, "batch tokens *out"]:
    """`inputs @ weight.T`. Each token's inputs may be rounded to the weight's `dtype`.

    On a CPU, a quantised weight whose `dtype` has 16 bits meets inputs that are rounded to 8 bits, 32 at a time.
    """
    if isinstance(weight, Quantized) and weight.order is not None:
        inputs = inputs[..., weight.order[0]]
    if not has_native_product(weight):
        return _portable_linear(inputs, weight)
    return native_or(_portable_linear, _native_linear, inputs, weight)


@functools.partial(jax.jit, inline=True)
def look_up(table: Matrices, indices: Int[Array, "*shape"]) -> Float[Array, "*shape in"]:
    """Rows of a single matrix."""
    return table.take(indices).dequantized() if isinstance(table, Quantized) else _look_up(table, indices)


def precision(operand: Array) -> jax.lax.Precision | None:
    """Accelerators round float32 operands to fewer bits unless told not to."""
    return jax.lax.Precision.HIGHEST if operand.dtype == jnp.float32 else None


def has_native_product(weight: Matrices) -> bool:
    return weight.panel > 1 if isinstance(weight, Quantized) else weight.dtype.name in NATIVE_FLOATS


def native_product(
    inputs: Float[Array, "tokens in"], experts: Int[Array, "_tokens"], weight: Matrices, rows: int
) -> Float[Array, "tokens rows"]:
    """The custom call. The weight holds a matrix of that many `rows` for each expert; with no `experts`, only one."""
    outputs = jax.ShapeDtypeStruct((len(inputs), rows), jnp.float32)
    operands = inputs.astype(jnp.float32), experts.astype(jnp.int32)
    if not isinstance(weight, Quantized):
        return jax.ffi.ffi_call("mcsd_linear", outputs)(*operands, weight)
    absent, coding = [jnp.zeros(0, jnp.float32)] * 2, weight.coding
    return jax.ffi.ffi_call("mcsd_quantized_linear", outputs)(
        *operands,
        weight.codes,
        *[*weight.scales, *absent][:2],
        *[*weight.offsets, *absent][:2],
        table=np.array(coding.table, np.int8),
        zero=np.int32(coding.zero),
        largest=np.int32(coding.largest),
        in_floats=weight.dtype == jnp.float32 or jnp.issubdtype(weight.codes.dtype, jnp.floating),
    )


def widened(weight: Quantized) -> tuple[Float[Array, "*out in"], Float[Array, "*out"] | None]:
    """In its `dtype`, and any factor that each output then lacks: a whole row's scale costs less after the product."""
    if weight.groups > 1 or weight.offsets or len(weight.scales) > 1:
        return weight.floats().astype(weight.dtype), None
    return weight.values().astype(weight.dtype), weight.arranged(1).scales[0][..., 0].astype(jnp.float32)


def _native_linear(inputs: Array, weight: Matrices) -> Array:
    *stack, rows, width = weight.shape
    padded = rows + (weight.padding if isinstance(weight, Quantized) and stack else 0)
    outputs = native_product(inputs.reshape(-1, width), jnp.zeros(0), weight, int(np.prod(stack)) * padded)
    return outputs.reshape(*inputs.shape[:-1], *stack, padded)[..., :rows]


def _portable_linear(inputs: Array, weight: Matrices) -> Array:
    factor = None
    if isinstance(weight, Quantized):
        # The barrier keeps the widening inside a loop. Hoisted, it would keep a copy of the whole model as floats.
        inputs, weight = jax.lax.optimization_barrier((inputs, weight))
        codes = jax.lax.platform_dependent(inputs, weight.codes, cpu=_after, default=lambda _, codes: codes)  # type: ignore[union-attr]
        weight, factor = widened(dataclasses.replace(weight, codes=codes))  # type: ignore[arg-type]
    outputs = jax.lax.platform_dependent(inputs.astype(weight.dtype), weight, cpu=_weight_first, default=_product)
    return outputs if factor is None else outputs * factor


def _after(inputs: Array, codes: Array) -> Array:
    """The same codes. XLA's CPU backend sees through a barrier, and would widen all layers before one product."""
    never = (inputs[0, 0, 0] > jnp.inf).astype(jnp.uint8)
    return (codes.view(jnp.uint8) | never).view(codes.dtype)


def _product(left: Array, right: Array) -> Array:
    over = ((left.ndim - 1,), (right.ndim - 1,)), ((), ())
    return jax.lax.dot_general(left, right, over, precision=precision(right), preferred_element_type=jnp.float32)


def _weight_first(inputs: Array, weight: Array) -> Array:
    """XLA's CPU product streams its left operand. It repacks the right one, or with 16 bits keeps a copy."""
    if weight.dtype != jnp.float32 and inputs.shape[:2] == (1, 1):  # for a single row it converts the whole weight
        return _weight_first(jnp.concatenate([inputs, inputs], axis=1), weight)[:, :1]
    # The barrier stops XLA from swapping the operands back.
    return jnp.moveaxis(jax.lax.optimization_barrier(_product(weight, inputs)), (-2, -1), (0, 1))


@jax.custom_jvp
def _look_up(table: Array, indices: Array) -> Array:
    return pick(functools.partial(jnp.take, axis=0, mode="clip"), table, indices).astype(jnp.float32)


@_look_up.defjvp
def _look_up_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    return _look_up(*primals), jnp.take(tangents[0], primals[1], axis=0, mode="clip").astype(jnp.float32)
