"""Quantised matmuls for accelerators that read only a weight's codes and scales, and never write it out as floats."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from mcsd_jax.kernels import hardware, trials
from mcsd_jax.kernels.quantized import Quantized

Inputs = Float[Array, "batch tokens in"]
Outputs = Float[Array, "batch tokens *out"]

# Kernels are tested on random weights of this standard deviation. It is small so that a quantised weight, which may be
# an integer times two such random scales, still fits float16.
WEIGHT_SCALE = 0.02
_LANES = 128  # This is the width of a TPU's vector registers.
# The TPU's quantised matmul copies each token's inputs once for each quantisation group in 128 columns. We use that
# kernel only if the copies come to at most this many rows.
_MAX_ROWS_ON_TPU = 1024
# Our kernel for Hopper keeps a block of every token's inputs in shared memory, which has no room for more than this.
_MAX_TOKENS_ON_HOPPER = 128
# That kernel beat XLA on an H100 with few tokens and with many, so one trial of this size stands for every size.
_TRIAL_TOKENS = 32
_TRIAL_WEIGHTS = 2**25


def is_fusable(weight: Quantized) -> bool:
    """Returns whether XLA for a GPU, given our `compiler_options`, can dequantise this weight inside its matmul."""
    has_plain_codes = not weight.has_nibbles and not weight.coding.table and weight.panel == 1
    return has_plain_codes and weight.dtype.itemsize == 2 and not weight.scales_whole_rows


def fusable_product(inputs: Inputs, weight: Quantized) -> Outputs:
    """A quantised matmul, written in the only pattern that XLA for a GPU fuses into one kernel.

    That pattern is signed quantised values (codes) times scales of the inputs' dtype. Any offsets are subtracted
    afterwards.
    """
    scales, offsets = weight.by_group()
    stored = weight.scales[0]
    if len(weight.scales) == 1 and stored.dtype == inputs.dtype and stored.shape == scales.shape:
        scales = stored
    else:  # The barrier keeps the arithmetic on the scales out of the matmul, where it would break the pattern.
        scales = jax.lax.optimization_barrier(scales.astype(inputs.dtype))
    grouped = weight.codes.astype(inputs.dtype).reshape(*scales.shape, -1)
    outputs = _product(inputs, (grouped * scales[..., None]).reshape(weight.codes.shape))
    return _less_offsets(outputs, inputs, offsets)


def summed_products(inputs: Inputs, weight: Quantized) -> Outputs:
    """The matmul of a few tokens as elementwise multiplies and sums, into which XLA always fuses the dequantisation."""
    floats = weight.floats()
    tokens = inputs.reshape(-1, inputs.shape[-1]).astype(jnp.float32)
    # One reduction with a result for each token dequantises the weight once. A sum over a broadcast would repeat that.
    sums = jax.lax.reduce(
        [jnp.broadcast_to(token, floats.shape) * floats for token in tokens],
        [jnp.float32(0)] * len(tokens),
        lambda left, right: list(map(jnp.add, left, right)),
        [floats.ndim - 1],
    )
    return jnp.stack(sums).reshape(*inputs.shape[:-1], *weight.shape[:-1])


def group_sums(inputs: Float[Array, "*tokens in"], groups: int) -> Float[Array, "*tokens groups"]:
    """Sums the inputs within each quantisation group, so that a matmul can subtract `offset * sum` for each group."""
    by_group = inputs.reshape(*inputs.shape[:-1], groups, -1)
    return by_group.sum(-1, dtype=jnp.float32).astype(inputs.dtype)


def kernels_on_trial(
    inputs: Inputs, weight: Quantized, twin: Callable[[Inputs, Quantized], Outputs]
) -> list[trials.Kernel]:
    """Returns the kernels that take a matmul of these shapes, to be tested against `twin`, which is plain JAX's."""
    tokens = math.prod(inputs.shape[:-1])
    if not is_fusable(weight) or not isinstance(tokens, int):
        return []
    kernel = functools.partial(
        trials.Kernel, name="quantised products", twin=twin, examples=_examples
    )
    kernels = []
    if _suits_tpu(tokens, weight):
        kernels.append(kernel(platform="tpu", run=_on_tpu))
    if _suits_hopper(tokens, weight):
        shapes = _trial_shapes(inputs, weight)
        kernels.append(
            kernel(platform="gpu", run=_on_hopper, runs_on=hardware.is_hopper, trial_shapes=shapes)
        )
    return kernels


def _suits_tpu(tokens: int, weight: Quantized) -> bool:
    group = weight.shape[-1] // weight.groups
    fills_lanes = weight.shape[-1] % _LANES == 0 and math.lcm(group, _LANES) == max(group, _LANES)
    return fills_lanes and tokens * max(_LANES // group, 4) <= _MAX_ROWS_ON_TPU


def _on_tpu(inputs: Inputs, weight: Quantized) -> Outputs:
    from mcsd_jax.kernels import tpu

    # Without the barrier, XLA would convert the scales before the decoding loop, and so keep a copy of all of them.
    inputs, weight = jax.lax.optimization_barrier((inputs.astype(weight.dtype), weight))
    scales, offsets = weight.by_group()
    outputs = tpu.scaled_product(*map(_matrix, (inputs, weight.codes, scales.astype(inputs.dtype))))
    return _less_offsets(outputs.reshape(*inputs.shape[:-1], *weight.shape[:-1]), inputs, offsets)


def _suits_hopper(tokens: int, weight: Quantized) -> bool:
    """Returns whether the shapes are among those that `hopper.scaled_product` takes."""
    *rows, columns = weight.shape
    group = columns // weight.groups
    fills_blocks = math.prod(rows) % 64 == 0 and columns % 256 == 0
    has_whole_groups = 256 % group == 0 and group >= (32 if weight.has_int4 else 16)
    return fills_blocks and has_whole_groups and 0 < tokens <= _MAX_TOKENS_ON_HOPPER


def _on_hopper(inputs: Inputs, weight: Quantized) -> Outputs:
    from mcsd_jax.kernels import hopper

    # The barrier is there for the same reason as on a TPU.
    inputs, weight = jax.lax.optimization_barrier((inputs.astype(weight.dtype), weight))

    def as_operand(factors: tuple[Array, ...]) -> Array:
        return _matrix(weight.for_each_group(factors).astype(weight.dtype))

    outputs = hopper.scaled_product(
        _matrix(inputs),
        _matrix(weight.codes),
        as_operand(weight.scales),
        as_operand(weight.offsets) if weight.offsets else None,
        zero=weight.stored_zero,
    )
    return outputs.reshape(*inputs.shape[:-1], *weight.shape[:-1])


def _trial_shapes(inputs: Inputs, weight: Quantized) -> trials.Operands:
    """Returns the shapes of a typical matmul with this weight's format and width."""
    rows = 128 * math.ceil(_TRIAL_WEIGHTS / weight.shape[-1] / 128)

    def with_trial_rows(array: Array) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((rows, array.shape[-1]), array.dtype)

    return (
        jax.ShapeDtypeStruct((1, _TRIAL_TOKENS, inputs.shape[-1]), jnp.float32),
        jax.tree.map(with_trial_rows, dataclasses.replace(weight, order=None)),
    )


def _examples(inputs: Inputs, weight: Quantized) -> Iterator[trials.Operands]:
    yield trials.noise(inputs), trials.noise(weight, WEIGHT_SCALE)


def _less_offsets(outputs: Outputs, inputs: Inputs, offsets: Array | None) -> Outputs:
    if offsets is None:
        return outputs
    return outputs - _product(group_sums(inputs, offsets.shape[-1]), offsets.astype(inputs.dtype))


def _product(inputs: Inputs, weight: Float[Array, "*out in"]) -> Outputs:
    return jnp.inner(inputs, weight, preferred_element_type=jnp.float32)


def _matrix(array: Array) -> Array:
    return array.reshape(-1, array.shape[-1])
