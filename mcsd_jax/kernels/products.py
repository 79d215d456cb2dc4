"""Matmuls and embedding look-ups, for weights that are plain arrays or quantised. Results are float32."""

import dataclasses
import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from mcsd_jax.kernels import fused
from mcsd_jax.kernels.dispatch import NATIVE_FLOATS, native_or
from mcsd_jax.kernels.kv_cache import pick
from mcsd_jax.kernels.quantized import Quantized

Matrices = Float[Array, "*out in"] | Quantized

# A quantised matrix with more numbers than this is dequantised in `_PARTS` parts. As floats, a whole output layer can
# take a gigabyte.
_MAX_DEQUANTIZED = 2**27
_PARTS = 8
# For up to this many tokens, a GPU multiplies and sums without its tensor cores, which needs no `compiler_options`.
_FEW_TOKENS = 4


@functools.partial(jax.jit, inline=True)
def linear(
    inputs: Float[Array, "batch tokens in"], weight: Matrices
) -> Float[Array, "batch tokens *out"]:
    """Returns `inputs @ weight.T`. Each token's inputs may be rounded to the weight's `dtype`.

    On a CPU, if the weight is quantised and its `dtype` has 16 bits, the inputs are quantised too: to int8, with a
    scale for each 32 of them.
    """
    if isinstance(weight, Quantized) and weight.order is not None:
        inputs = inputs[..., weight.order[0]]
    if isinstance(weight, Quantized) and (
        kernels := fused.kernels_on_trial(inputs, weight, _portable_linear)
    ):
        return native_or(_portable_linear, _portable_linear, inputs, weight, on_trial=kernels)
    if not has_native_product(weight):
        return _portable_linear(inputs, weight)
    # Only bfloat16 gets our own backward pass. In float16, a small gradient would underflow to 0.
    transposed = _transposed_linear if weight.dtype == jnp.bfloat16 else None
    return native_or(_portable_linear, _native_linear, inputs, weight, transposed=transposed)


@functools.partial(jax.jit, inline=True)
def look_up(table: Matrices, indices: Int[Array, "*shape"]) -> Float[Array, "*shape in"]:
    """Returns the rows of an embedding table at `indices`, in float32."""
    if isinstance(table, Quantized):
        return table.take(indices).dequantized()
    return _look_up(table, indices)


def precision(operand: Array) -> jax.lax.Precision | None:
    """Returns a matmul's `precision`: the highest for float32, which accelerators otherwise round to fewer bits."""
    return jax.lax.Precision.HIGHEST if operand.dtype == jnp.float32 else None


def has_native_product(weight: Matrices) -> bool:
    return weight.panel > 1 if isinstance(weight, Quantized) else weight.dtype.name in NATIVE_FLOATS


def native_product(
    inputs: Float[Array, "tokens in"], experts: Int[Array, "_tokens"], weight: Matrices, rows: int
) -> Float[Array, "tokens rows"]:
    """Calls the native CPU matmul. `experts` gives each token's matrix in `weight`, or is empty if there is only one.

    Each matrix has `rows` output rows.
    """
    outputs = jax.ShapeDtypeStruct((len(inputs), rows), jnp.float32)
    operands = inputs.astype(jnp.float32), experts.astype(jnp.int32)
    if not isinstance(weight, Quantized):
        return jax.ffi.ffi_call("mcsd_linear", outputs)(*operands, weight)
    # The kernel always takes two arrays of scales and two of offsets, so we pass an empty array for any that is
    # missing.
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
    """Dequantises a weight to its `dtype`. Returns the floats, and a factor for each output of the matmul, or None.

    If each row has a single scale, the floats are left unscaled and those scales are the factors, since scaling the
    outputs is cheaper.
    """
    if not weight.scales_whole_rows:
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

    # XLA for a GPU always fuses the dequantisation into an elementwise multiply and sum, which is fast for a few
    # tokens. Fusing it into a real matmul, on the tensor cores, needs `compiler_options`.
    is_few = math.prod(inputs.shape[:-1]) <= _FEW_TOKENS and not weight.scales_whole_rows
    on_gpu: Callable[[Array, Quantized], Array]
    if is_few:
        on_gpu = fused.summed_products
    elif fused.is_fusable(weight):
        on_gpu = fused.fusable_product
    else:
        on_gpu = _widened_product
    # Without the barrier, XLA would dequantise before the decoding loop, and so keep the whole model as floats.
    operands = jax.lax.optimization_barrier((inputs.astype(weight.dtype), weight))
    return jax.lax.platform_dependent(
        *operands, cpu=on_cpu, cuda=on_gpu, rocm=on_gpu, default=_widened_product
    )


def _transposed_linear(cotangent: Float[Array, "batch tokens *out"], weight: Matrices) -> Array:
    """The gradient of `linear` for its inputs, as a matmul in the weight's dtype. JAX's own would use slower
    float32.
    """
    if isinstance(weight, Quantized):
        codes = _after(cotangent.reshape(1, 1, -1), weight.codes)
        weight, factor = widened(dataclasses.replace(weight, codes=codes))
        cotangent = cotangent if factor is None else cotangent * factor
    weight_axes = tuple(range(weight.ndim - 1))
    output_axes = tuple(range(cotangent.ndim))[1 - weight.ndim :]
    over = (output_axes, weight_axes), ((), ())
    return jax.lax.dot_general(
        cotangent.astype(weight.dtype), weight, over, preferred_element_type=jnp.float32
    )


def _widened_product(
    inputs: Array, weight: Quantized, product: Callable[[Array, Array], Array] | None = None
) -> Array:
    """Dequantises the weight and multiplies by it. A very large weight goes in parts, to bound the memory."""
    multiply = product or _product
    parts = math.gcd(weight.shape[0], _PARTS) if math.prod(weight.shape) > _MAX_DEQUANTIZED else 1
    if parts > 1 and weight.ndim == 2 and weight.panel == 1 and not weight.scales_whole_rows:
        # Part `i` takes the rows `i`, `i + parts`, and so on. If a mesh shards the rows, every device then works on
        # every part.
        by_part = jax.tree.map(
            lambda array: array.reshape(-1, parts, array.shape[-1]),
            dataclasses.replace(weight, order=None),
        )

        def of_part(part: Array) -> Array:
            matrix, _ = widened(jax.tree.map(lambda array: array[:, part], by_part))
            return multiply(inputs, matrix)

        by_output = jnp.moveaxis(jax.lax.map(of_part, jnp.arange(parts)), 0, -1)
        return by_output.reshape(*inputs.shape[:-1], -1)
    matrices, factor = widened(weight)
    outputs = multiply(inputs, matrices)
    return outputs if factor is None else outputs * factor


def _after(inputs: Array, codes: Array) -> Array:
    """Returns a quantised weight's `codes` unchanged, but with a false data dependency on `inputs`.

    That makes XLA dequantise each layer only when it runs. Its CPU backend ignores an optimisation barrier here, and
    would dequantise all layers at once.
    """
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
    """Computes `inputs @ weight.T` as `(weight @ inputs.T).T`.

    XLA's CPU matmul reads its left operand in place, but repacks or copies its right one, so the large weight goes on
    the left.
    """
    # With one token, XLA would convert the whole 16-bit weight to float32, so we pad the inputs to two tokens.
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
