"""Matrix products and look-ups, for weights that are arrays or quantised. Results are float32."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from mcsd_jax.kernels import trials
from mcsd_jax.kernels.dispatch import NATIVE_FLOATS, native_or
from mcsd_jax.kernels.quantized import Quantized
from mcsd_jax.kernels.slots import pick

Matrices = Float[Array, "*out in"] | Quantized

# An output layer is widened in parts, since as floats it can take a gigabyte.
_MOST_WIDENED, _PARTS = 2**27, 8
# Up to this many, widening the weight for each token should cost less than writing it out as floats.
_FEW_TOKENS = 4
# Random weights of this scale stay within float16, even times a code and a second factor.
WEIGHT_SCALE = 0.02
_LANES = 128
_MAX_ROWS_ON_TPU = 1024  # Its kernel multiplies a row for each token and each group in 128 columns.


@functools.partial(jax.jit, inline=True)
def linear(
    inputs: Float[Array, "batch tokens in"], weight: Matrices
) -> Float[Array, "batch tokens *out"]:
    """Returns `inputs @ weight.T`. Each token's inputs may be rounded to the weight's `dtype`.

    On a CPU, a quantised weight whose `dtype` has 16 bits meets inputs that are rounded to 8 bits, 32 at a time.
    """
    if isinstance(weight, Quantized) and weight.order is not None:
        inputs = inputs[..., weight.order[0]]
    if isinstance(weight, Quantized) and _suits_tpu_kernel(inputs, weight):
        kernel = trials.Kernel(
            name="quantised products",
            platform="tpu",
            run=_tpu_linear,
            twin=_portable_linear,
            examples=_examples,
        )
        return native_or(_portable_linear, _portable_linear, inputs, weight, on_trial=[kernel])
    if not has_native_product(weight):
        return _portable_linear(inputs, weight)
    # In float16 a small cotangent would round to 0.
    transposed = _transposed_linear if weight.dtype == jnp.bfloat16 else None
    return native_or(_portable_linear, _native_linear, inputs, weight, transposed=transposed)


@functools.partial(jax.jit, inline=True)
def look_up(table: Matrices, indices: Int[Array, "*shape"]) -> Float[Array, "*shape in"]:
    """Returns some rows of a single matrix."""
    return (
        table.take(indices).dequantized()
        if isinstance(table, Quantized)
        else _look_up(table, indices)
    )


def precision(operand: Array) -> jax.lax.Precision | None:
    """Asks for full precision in float32, since accelerators otherwise round the operands to fewer bits."""
    return jax.lax.Precision.HIGHEST if operand.dtype == jnp.float32 else None


def has_native_product(weight: Matrices) -> bool:
    return weight.panel > 1 if isinstance(weight, Quantized) else weight.dtype.name in NATIVE_FLOATS


def native_product(
    inputs: Float[Array, "tokens in"], experts: Int[Array, "_tokens"], weight: Matrices, rows: int
) -> Float[Array, "tokens rows"]:
    """Calls the native kernel. `weight` has a matrix of `rows` rows for each expert, or one if `experts` is empty."""
    outputs = jax.ShapeDtypeStruct((len(inputs), rows), jnp.float32)
    operands = inputs.astype(jnp.float32), experts.astype(jnp.int32)
    if not isinstance(weight, Quantized):
        return jax.ffi.ffi_call("mcsd_linear", outputs)(*operands, weight)
    absent = [jnp.zeros(0, jnp.float32)] * 2
    coding = weight.coding
    return jax.ffi.ffi_call("mcsd_quantized_linear", outputs)(
        *operands,
        weight.codes,
        *[*weight.scales, *absent][:2],
        *[*weight.offsets, *absent][:2],
        table=np.array(coding.table, np.int8),
        bits=np.int32(coding.bits),
        zero=np.int32(coding.zero),
        largest=np.int32(coding.largest),
        in_floats=weight.dtype == jnp.float32 or jnp.issubdtype(weight.codes.dtype, jnp.floating),
    )


def widened(weight: Quantized) -> tuple[Float[Array, "*out in"], Float[Array, "*out"] | None]:
    """Returns the weight as floats of its `dtype`, and a factor that each output must still be multiplied by, or None.

    A scale for a whole row is left out of the floats, since it costs less to apply after the product.
    """
    if not _scales_whole_rows(weight):
        return weight.floats().astype(weight.dtype), None
    return weight.values(weight.dtype), weight.arranged(1).scales[0][..., 0].astype(jnp.float32)


def _native_linear(inputs: Array, weight: Matrices) -> Array:
    *stack, rows, width = weight.shape
    padded = rows + (weight.padding if isinstance(weight, Quantized) and stack else 0)
    outputs = native_product(
        inputs.reshape(-1, width), jnp.zeros(0), weight, math.prod(stack) * padded
    )
    return outputs.reshape(*inputs.shape[:-1], *stack, padded)[..., :rows]


def _portable_linear(inputs: Array, weight: Matrices) -> Array:
    if not isinstance(weight, Quantized):
        return jax.lax.platform_dependent(
            inputs.astype(weight.dtype), weight, cpu=_weight_first, default=_product
        )

    def on_cpu(inputs: Array, weight: Quantized) -> Array:
        return _widened_product(
            inputs, dataclasses.replace(weight, codes=_after(inputs, weight.codes)), _weight_first
        )

    # Any GPU fuses groups' scales into a sum of products. A product on its tensor cores needs `compiler_options`.
    is_few = math.prod(inputs.shape[:-1]) <= _FEW_TOKENS and not _scales_whole_rows(weight)
    on_gpu = (
        _summed_products if is_few else _fusable_product if is_fusable(weight) else _widened_product
    )
    # The barrier keeps the widening inside a loop. Hoisted, it would keep a copy of the whole model as floats.
    operands = jax.lax.optimization_barrier((inputs.astype(weight.dtype), weight))
    return jax.lax.platform_dependent(
        *operands, cpu=on_cpu, cuda=on_gpu, rocm=on_gpu, default=_widened_product
    )


def _transposed_linear(cotangent: Float[Array, "batch tokens *out"], weight: Matrices) -> Array:
    """The backward pass through a frozen weight, in its own dtype. JAX's would multiply in float32, which is slower."""
    if isinstance(weight, Quantized):
        codes = _after(cotangent.reshape(1, 1, -1), weight.codes)
        weight, factor = widened(dataclasses.replace(weight, codes=codes))
        cotangent = cotangent if factor is None else cotangent * factor
    over = (
        (tuple(range(cotangent.ndim))[1 - weight.ndim :], tuple(range(weight.ndim - 1))),
        ((), ()),
    )
    return jax.lax.dot_general(
        cotangent.astype(weight.dtype), weight, over, preferred_element_type=jnp.float32
    )


def is_fusable(weight: Quantized) -> bool:
    """Returns whether `compiler_options` let XLA for a GPU multiply by the weight without writing it out as floats."""
    has_plain_codes = not weight.has_nibbles and not weight.coding.table and weight.panel == 1
    return has_plain_codes and weight.dtype.itemsize == 2 and not _scales_whole_rows(weight)


def _fusable_product(inputs: Array, weight: Quantized) -> Array:
    """Keeps to the one pattern that XLA fuses: signed codes times scales of the inputs' dtype, and no offset."""
    scales, offsets = weight.by_group()
    if len(weight.scales) == 1 and (weight.scales[0].dtype, weight.scales[0].shape) == (
        inputs.dtype,
        scales.shape,
    ):
        scales = weight.scales[0]
    else:  # The barrier keeps this arithmetic out of the product.
        scales = jax.lax.optimization_barrier(scales.astype(inputs.dtype))
    grouped = weight.codes.astype(inputs.dtype).reshape(*scales.shape, -1)
    outputs = _product(inputs, (grouped * scales[..., None]).reshape(weight.codes.shape))
    return _less_offsets(outputs, inputs, offsets)


def _less_offsets(outputs: Array, inputs: Array, offsets: Array | None) -> Array:
    if offsets is None:
        return outputs
    return outputs - _product(group_sums(inputs, offsets.shape[-1]), offsets.astype(inputs.dtype))


def group_sums(inputs: Float[Array, "*tokens in"], groups: int) -> Float[Array, "*tokens groups"]:
    """Returns what each group's offset is multiplied by: the sum of the group's inputs."""
    return (
        inputs.reshape(*inputs.shape[:-1], groups, -1)
        .sum(-1, dtype=jnp.float32)
        .astype(inputs.dtype)
    )


def _suits_tpu_kernel(inputs: Array, weight: Quantized) -> bool:
    tokens = math.prod(inputs.shape[:-1])
    group = weight.shape[-1] // weight.groups
    fills_lanes = weight.shape[-1] % _LANES == 0 and math.lcm(group, _LANES) == max(group, _LANES)
    is_few = isinstance(tokens, int) and tokens * max(_LANES // group, 4) <= _MAX_ROWS_ON_TPU
    return is_fusable(weight) and fills_lanes and is_few


def _tpu_linear(inputs: Array, weight: Quantized) -> Array:
    from mcsd_jax.kernels import tpu

    # The barrier keeps the scales' arithmetic inside a loop. Hoisted, it would keep a copy of all the model's scales.
    inputs, weight = jax.lax.optimization_barrier((inputs.astype(weight.dtype), weight))
    scales, offsets = weight.by_group()
    matrices = (
        array.reshape(-1, array.shape[-1])
        for array in (inputs, weight.codes, scales.astype(inputs.dtype))
    )
    outputs = tpu.scaled_product(*matrices).reshape(*inputs.shape[:-1], *weight.shape[:-1])
    return _less_offsets(outputs, inputs, offsets)


def _examples(inputs: Array, weight: Matrices) -> Iterator[trials.Operands]:
    yield trials.noise(inputs), trials.noise(weight, WEIGHT_SCALE)


def _scales_whole_rows(weight: Quantized) -> bool:
    return weight.groups == 1 and not weight.offsets and len(weight.scales) == 1


def _widened_product(
    inputs: Array, weight: Quantized, product: Callable[[Array, Array], Array] | None = None
) -> Array:
    parts = math.gcd(weight.shape[0], _PARTS) if math.prod(weight.shape) > _MOST_WIDENED else 1
    if parts > 1 and weight.ndim == 2 and weight.panel == 1 and not _scales_whole_rows(weight):
        # Each part has every few rows, so that a mesh which splits the rows splits every part alike.
        by_part = jax.tree.map(
            lambda array: array.reshape(-1, parts, array.shape[-1]),
            dataclasses.replace(weight, order=None),
        )

        def of_part(part: Array) -> Array:
            return (product or _product)(
                inputs, widened(jax.tree.map(lambda array: array[:, part], by_part))[0]
            )

        return jnp.moveaxis(jax.lax.map(of_part, jnp.arange(parts)), 0, -1).reshape(
            *inputs.shape[:-1], -1
        )
    matrices, factor = widened(weight)
    outputs = (product or _product)(inputs, matrices)
    return outputs if factor is None else outputs * factor


def _summed_products(inputs: Array, weight: Quantized) -> Array:
    return (
        jnp.expand_dims(inputs.astype(jnp.float32), range(2, 1 + weight.ndim)) * weight.floats()
    ).sum(-1)


def _after(inputs: Array, codes: Array) -> Array:
    """Makes the codes depend on `inputs`. XLA's CPU backend ignores a barrier, and would widen all layers at once."""
    never = (inputs[0, 0, 0] > jnp.inf).astype(jnp.uint8)
    if codes.dtype == jnp.int4:  # A bitcast of int4 can abort the compiler.
        return (codes.astype(jnp.int8) | never.astype(jnp.int8)).astype(jnp.int4)
    return (codes.view(jnp.uint8) | never).view(codes.dtype)


def _product(left: Array, right: Array) -> Array:
    over = ((left.ndim - 1,), (right.ndim - 1,)), ((), ())
    return jax.lax.dot_general(
        left, right, over, precision=precision(right), preferred_element_type=jnp.float32
    )


def _weight_first(inputs: Array, weight: Array) -> Array:
    """Puts the weight on the left, since XLA's CPU product streams that operand but repacks or copies the right one."""
    # For a single row, XLA would convert the whole weight.
    if weight.dtype != jnp.float32 and inputs.shape[:2] == (1, 1):
        return _weight_first(jnp.concatenate([inputs, inputs], axis=1), weight)[:, :1]
    # The barrier stops XLA from swapping the operands back.
    return jnp.moveaxis(jax.lax.optimization_barrier(_product(weight, inputs)), (-2, -1), (0, 1))


@jax.custom_jvp
def _look_up(table: Array, indices: Array) -> Array:
    return pick(functools.partial(jnp.take, axis=0, mode="clip"), table, indices).astype(
        jnp.float32
    )


@_look_up.defjvp
def _look_up_jvp(
    primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    return _look_up(*primals), jnp.take(tangents[0], primals[1], axis=0, mode="clip").astype(
        jnp.float32
    )
