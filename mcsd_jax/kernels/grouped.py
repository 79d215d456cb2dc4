"""Products in which each row of the inputs meets only its own expert's matrix."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from mcsd_jax.kernels.dispatch import native_or
from mcsd_jax.kernels.products import Matrices, has_native_product, native_product, precision, widened
from mcsd_jax.kernels.quantized import Quantized


@functools.partial(jax.jit, inline=True)
def grouped_linear(
    inputs: Float[Array, "rows in"], experts: Int[Array, "rows"], weight: Matrices
) -> Float[Array, "rows out"]:
    """Multiply each row by its expert's matrix in `weight`, `[experts, out, in]`. Rows must be sorted by expert."""
    if isinstance(weight, Quantized) and weight.order is not None:
        inputs = jnp.take_along_axis(inputs, weight.order[experts, 0], axis=1)
    native = _native if has_native_product(weight) else _by_blocks
    return native_or(_by_blocks, native, inputs, experts, weight, on_tpu=_ragged)


def _native(inputs: Array, experts: Array, weight: Matrices) -> Array:
    return native_product(inputs, experts, weight, weight.shape[1])


def _ragged(inputs: Array, experts: Array, weight: Matrices) -> Array:
    if isinstance(weight, Quantized):  # `ragged_dot` would widen every expert
        return _by_blocks(inputs, experts, weight)
    over = jax.lax.RaggedDotDimensionNumbers((((1,), (2,)), ((), ())), [0], [0])
    operands = inputs.astype(weight.dtype), weight, _counts(experts, len(weight))
    return jax.lax.ragged_dot_general(*operands, over, precision(weight), preferred_element_type=jnp.float32)


def _by_blocks(inputs: Array, experts: Array, weight: Matrices) -> Array:
    """Pad each expert's rows to equal blocks, since off a TPU `ragged_dot` gives every row to every expert."""
    rows, count, dtype = len(inputs), weight.shape[0], weight.dtype
    size = -(-rows // count)
    blocks, counts = (rows + min(rows, count) * (size - 1)) // size, _counts(experts, count)
    padding = -counts % size
    places = jnp.arange(rows) + (jnp.cumsum(padding) - padding)[experts]
    laid_out = jnp.zeros((blocks * size, inputs.shape[1]), dtype).at[places].set(inputs.astype(dtype))
    owners = jnp.zeros(blocks, experts.dtype).at[places // size].set(experts)

    def product(laid_out: Array, matrices: Array) -> Array:
        options = {"precision": precision(matrices), "preferred_element_type": jnp.float32}
        return jnp.einsum("bri,boi->bro", laid_out, matrices, **options)  # type: ignore[call-overload]

    def in_float32(*operands: Array) -> Array:  # a CPU has no fast batched product of 16-bit floats
        return product(*(operand.astype(jnp.float32) for operand in operands))

    chosen = jax.tree.map(lambda array: array[owners], weight)
    matrices, factor = widened(chosen) if isinstance(chosen, Quantized) else (chosen, None)
    outputs = jax.lax.platform_dependent(laid_out.reshape(blocks, size, -1), matrices, cpu=in_float32, default=product)
    return (outputs if factor is None else outputs * factor[:, None]).reshape(blocks * size, -1)[places]


def _counts(experts: Int[Array, "rows"], count: int) -> Int[Array, "count"]:
    return (experts == jnp.arange(count)[:, None]).sum(1, dtype=jnp.int32)
