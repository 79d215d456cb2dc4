"""Products in which each row of the inputs meets only its own expert's matrix."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, Shaped

from mcsd_jax.kernels.dispatch import NATIVE_FLOATS, native_or
from mcsd_jax.kernels.products import precision


@functools.partial(jax.jit, inline=True)
def grouped_linear(
    inputs: Float[Array, "rows in"],
    experts: Int[Array, "rows"],
    weight: Shaped[Array, "experts out in"],
    gain: Float[Array, "experts out"] | None = None,
) -> Float[Array, "rows out"]:
    """The rows are sorted by their `experts`. An int8 weight has a `gain`, as in `widened_linear`."""
    native = _native if weight.dtype.name in (*NATIVE_FLOATS, "int8") else _by_blocks
    return native_or(_by_blocks, native, inputs, experts, weight, gain, on_tpu=_ragged)


def _native(inputs: Array, experts: Array, weight: Array, gain: Array | None) -> Array:
    call = jax.ffi.ffi_call("mcsd_grouped", jax.ShapeDtypeStruct((len(inputs), weight.shape[1]), jnp.float32))
    gain = jnp.zeros(0) if gain is None else gain
    return call(inputs.astype(jnp.float32), experts.astype(jnp.int32), weight, gain.astype(jnp.float32))


def _ragged(inputs: Array, experts: Array, weight: Array, gain: Array | None) -> Array:
    if gain is not None:  # it would widen every expert
        return _by_blocks(inputs, experts, weight, gain)
    over = jax.lax.RaggedDotDimensionNumbers((((1,), (2,)), ((), ())), [0], [0])
    operands = inputs.astype(weight.dtype), weight, _counts(experts, len(weight))
    return jax.lax.ragged_dot_general(*operands, over, precision(weight), preferred_element_type=jnp.float32)


def _by_blocks(inputs: Array, experts: Array, weight: Array, gain: Array | None) -> Array:
    """Off a TPU, `ragged_dot` gives every row to every expert. Here each expert's rows fill a few equal blocks."""
    rows, dtype = len(inputs), (weight if gain is None else gain).dtype
    size = -(-rows // len(weight))
    blocks, counts = (rows + min(rows, len(weight)) * (size - 1)) // size, _counts(experts, len(weight))
    padding = -counts % size
    places = jnp.arange(rows) + (jnp.cumsum(padding) - padding)[experts]
    laid_out = jnp.zeros((blocks * size, inputs.shape[1]), dtype).at[places].set(inputs.astype(dtype))
    owners = jnp.zeros(blocks, experts.dtype).at[places // size].set(experts)

    def product(laid_out: Array, matrices: Array) -> Array:
        options = {"precision": precision(matrices), "preferred_element_type": jnp.float32}
        return jnp.einsum("bri,boi->bro", laid_out, matrices, **options)  # type: ignore[call-overload]

    def widened(*operands: Array) -> Array:  # a CPU has no fast batched product of 16-bit floats
        return product(*(operand.astype(jnp.float32) for operand in operands))

    operands = laid_out.reshape(blocks, size, -1), weight[owners].astype(dtype)
    outputs = jax.lax.platform_dependent(*operands, cpu=widened, default=product).reshape(blocks * size, -1)[places]
    return outputs if gain is None else outputs * gain[experts].astype(jnp.float32)


def _counts(experts: Int[Array, "rows"], count: int) -> Int[Array, "count"]:
    return (experts == jnp.arange(count)[:, None]).sum(1, dtype=jnp.int32)
