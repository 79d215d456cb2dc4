"""Products in which each row of the inputs meets only its own expert's matrix, or its own head's."""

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
    """Multiplies each row by its expert's matrix in `weight`, `[experts, out, in]`. Rows must be sorted by expert."""
    if isinstance(weight, Quantized) and weight.order is not None:
        inputs = jnp.take_along_axis(inputs, weight.order[experts, 0], axis=1)
    native = _native if has_native_product(weight) else _by_blocks
    return native_or(_by_blocks, native, inputs, experts, weight, on_tpu=_ragged)


@functools.partial(jax.jit, inline=True)
def linear_by_head(
    inputs: Float[Array, "batch heads tokens in"], weight: Float[Array, "heads out in"]
) -> Float[Array, "batch heads tokens out"]:
    """Multiplies each head's vectors by that head's matrix."""

    def portable(inputs: Array, weight: Array) -> Array:
        return _batched("bhti,hoi->bhto", inputs.astype(weight.dtype), weight)

    def as_experts(inputs: Array, weight: Array) -> Array:
        batch, heads, tokens, width = inputs.shape
        rows = _native(inputs.swapaxes(0, 1).reshape(-1, width), jnp.arange(heads).repeat(batch * tokens), weight)
        return rows.reshape(heads, batch, tokens, -1).swapaxes(0, 1)

    return native_or(portable, as_experts if has_native_product(weight) else portable, inputs, weight)


def _native(inputs: Array, experts: Array, weight: Matrices) -> Array:
    return native_product(inputs, experts, weight, weight.shape[1])


def _ragged(inputs: Array, experts: Array, weight: Matrices) -> Array:
    if isinstance(weight, Quantized):  # `ragged_dot` would widen every expert.
        return _by_blocks(inputs, experts, weight)
    over = jax.lax.RaggedDotDimensionNumbers((((1,), (2,)), ((), ())), [0], [0])
    operands = inputs.astype(weight.dtype), weight, _counts(experts, len(weight))
    return jax.lax.ragged_dot_general(*operands, over, precision(weight), preferred_element_type=jnp.float32)


def _by_blocks(inputs: Array, experts: Array, weight: Matrices) -> Array:
    """Pads each expert's rows to equal blocks, since off a TPU `ragged_dot` gives every row to every expert."""
    rows, count, dtype = len(inputs), weight.shape[0], weight.dtype
    size = -(-rows // count)
    blocks, counts = (rows + min(rows, count) * (size - 1)) // size, _counts(experts, count)
    padding = -counts % size
    places = jnp.arange(rows) + (jnp.cumsum(padding) - padding)[experts]
    laid_out = jnp.zeros((blocks * size, inputs.shape[1]), dtype).at[places].set(inputs.astype(dtype))
    owners = jnp.zeros(blocks, experts.dtype).at[places // size].set(experts)

    chosen = jax.tree.map(lambda array: array[owners], weight)
    matrices, factor = widened(chosen) if isinstance(chosen, Quantized) else (chosen, None)
    outputs = _batched("bri,boi->bro", laid_out.reshape(blocks, size, -1), matrices)
    return (outputs if factor is None else outputs * factor[:, None]).reshape(blocks * size, -1)[places]


def _batched(subscripts: str, inputs: Array, matrices: Array) -> Array:
    def product(inputs: Array, matrices: Array) -> Array:
        return jnp.einsum(
            subscripts, inputs, matrices, precision=precision(matrices), preferred_element_type=jnp.float32
        )

    def in_float32(*operands: Array) -> Array:  # A CPU has no fast batched product of 16-bit floats.
        return product(*(operand.astype(jnp.float32) for operand in operands))

    return jax.lax.platform_dependent(inputs, matrices, cpu=in_float32, default=product)


def _counts(experts: Int[Array, "rows"], count: int) -> Int[Array, "count"]:
    return (experts == jnp.arange(count)[:, None]).sum(1, dtype=jnp.int32)
