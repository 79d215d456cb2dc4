"""Grouped matmuls, in which each input row is multiplied by the matrix of its own expert or attention head."""

import functools
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from mcsd_jax.kernels import trials
from mcsd_jax.kernels.dispatch import native_or
from mcsd_jax.kernels.fused import WEIGHT_SCALE, group_sums, is_fusable
from mcsd_jax.kernels.products import (
    Matrices,
    has_native_product,
    native_product,
    precision,
    widened,
)
from mcsd_jax.kernels.quantized import Quantized


@functools.partial(jax.jit, inline=True)
def grouped_linear(
    inputs: Float[Array, "rows in"], experts: Int[Array, "rows"], weight: Matrices
) -> Float[Array, "rows out"]:
    """Multiplies each row by its expert's matrix in `weight`, `[experts, out, in]`. Rows must be sorted by expert."""
    if isinstance(weight, Quantized) and weight.order is not None:
        inputs = jnp.take_along_axis(inputs, weight.order[experts, 0], axis=1)
    native = _native if has_native_product(weight) else _by_blocks
    kernel = trials.Kernel(
        name="experts",
        platform="gpu",
        run=_gpu_grouped,
        twin=_by_blocks,
        examples=_examples,
        runs_on=trials.suits_library,
    )
    kernels = [kernel] if _suits_gpu_kernel(inputs, weight) else []
    return native_or(_by_blocks, native, inputs, experts, weight, on_tpu=_ragged, on_trial=kernels)


@functools.partial(jax.jit, inline=True)
def linear_by_head(
    inputs: Float[Array, "batch heads tokens in"], weight: Float[Array, "heads out in"]
) -> Float[Array, "batch heads tokens out"]:
    """Multiplies each head's vectors by that head's matrix."""

    def portable(inputs: Array, weight: Array) -> Array:
        return _batched("bhti,hoi->bhto", inputs.astype(weight.dtype), weight)

    def as_experts(inputs: Array, weight: Array) -> Array:
        batch, heads, tokens, width = inputs.shape
        rows = _native(
            inputs.swapaxes(0, 1).reshape(-1, width),
            jnp.arange(heads).repeat(batch * tokens),
            weight,
        )
        return rows.reshape(heads, batch, tokens, -1).swapaxes(0, 1)

    return native_or(
        portable, as_experts if has_native_product(weight) else portable, inputs, weight
    )


def _native(inputs: Array, experts: Array, weight: Matrices) -> Array:
    return native_product(inputs, experts, weight, weight.shape[1])


def _ragged(inputs: Array, experts: Array, weight: Matrices) -> Array:
    if isinstance(weight, Quantized):  # `ragged_dot` would widen every expert.
        return _by_blocks(inputs, experts, weight)
    over = jax.lax.RaggedDotDimensionNumbers((((1,), (2,)), ((), ())), [0], [0])
    operands = inputs.astype(weight.dtype), weight, _counts(experts, len(weight))
    return jax.lax.ragged_dot_general(
        *operands, over, precision(weight), preferred_element_type=jnp.float32
    )


def _suits_gpu_kernel(inputs: Array, weight: Matrices) -> bool:
    if isinstance(weight, Quantized):
        return is_fusable(weight) and weight.shape[-1] // weight.groups % 128 == 0
    # The GPU kernel, from tokamax, transposes the matrices of all experts. With fewer rows than experts, plain JAX is
    # cheaper, since it gathers only the chosen ones.
    return (
        weight.dtype.itemsize == 2
        and isinstance(inputs.shape[0], int)
        and len(inputs) >= len(weight)
    )


def _gpu_grouped(inputs: Array, experts: Array, weight: Matrices) -> Array:
    from mcsd_jax.kernels import gpu

    # Without the barrier, XLA would hoist the transpose out of the decoding loop, and keep a copy of every layer's
    # experts.
    inputs, weight = jax.lax.optimization_barrier((inputs.astype(weight.dtype), weight))
    counts = _counts(experts, weight.shape[0])
    if not isinstance(weight, Quantized):
        return gpu.grouped_product(inputs, counts, weight)
    scales, offsets = weight.by_group()
    outputs = gpu.grouped_product(inputs, counts, weight.codes, scales.astype(inputs.dtype))
    if offsets is None:
        return outputs
    return outputs - _by_blocks(
        group_sums(inputs, weight.groups), experts, offsets.astype(inputs.dtype)
    )


def _examples(inputs: Array, experts: Array, weight: Matrices) -> Iterator[trials.Operands]:
    """Yields random operands to test the GPU kernel on: rows routed to all experts, to two, and only to the last."""
    count = weight.shape[0]
    random = np.random.default_rng(0)
    inputs = trials.noise(inputs)
    weight = trials.noise(weight, WEIGHT_SCALE)
    for chosen in (range(count), (0, count // 2), (count - 1,)):
        yield inputs, np.sort(random.choice(chosen, experts.shape)).astype(experts.dtype), weight


def _by_blocks(inputs: Array, experts: Array, weight: Matrices) -> Array:
    """The grouped matmul in plain JAX: pads each expert's rows to whole blocks, then does one batched matmul.

    We avoid `ragged_dot`, since anywhere but on a TPU it multiplies every row by every expert.
    """
    rows = len(inputs)
    count = weight.shape[0]
    dtype = weight.dtype
    size = -(-rows // count)
    blocks = (rows + min(rows, count) * (size - 1)) // size
    counts = _counts(experts, count)
    padding = -counts % size
    places = jnp.arange(rows) + (jnp.cumsum(padding) - padding)[experts]
    laid_out = (
        jnp.zeros((blocks * size, inputs.shape[1]), dtype).at[places].set(inputs.astype(dtype))
    )
    owners = jnp.zeros(blocks, experts.dtype).at[places // size].set(experts)

    chosen = jax.tree.map(lambda array: array[owners], weight)
    matrices, factor = widened(chosen) if isinstance(chosen, Quantized) else (chosen, None)
    outputs = _batched("bri,boi->bro", laid_out.reshape(blocks, size, -1), matrices)
    if factor is not None:
        outputs *= factor[:, None]
    return outputs.reshape(blocks * size, -1)[places]


def _batched(subscripts: str, inputs: Array, matrices: Array) -> Array:
    def product(inputs: Array, matrices: Array) -> Array:
        return jnp.einsum(
            subscripts,
            inputs,
            matrices,
            precision=precision(matrices),
            preferred_element_type=jnp.float32,
        )

    # XLA's CPU backend has no fast batched matmul for 16-bit floats.
    def in_float32(*operands: Array) -> Array:
        return product(*(operand.astype(jnp.float32) for operand in operands))

    return jax.lax.platform_dependent(inputs, matrices, cpu=in_float32, default=product)


def _counts(experts: Int[Array, "rows"], count: int) -> Int[Array, "count"]:
    return (experts == jnp.arange(count)[:, None]).sum(1, dtype=jnp.int32)
