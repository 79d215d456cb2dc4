"""Matrix products and look-ups, each in the form that its platform runs fastest. Results are float32."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from mcsd_jax import hardware


def linear(
    inputs: Float[Array, "batch tokens in"], weight: Float[Array, "*out in"]
) -> Float[Array, "batch tokens *out"]:
    """`inputs @ weight.T`, with the inputs rounded to the weight's type."""
    return jax.lax.platform_dependent(inputs.astype(weight.dtype), weight, cpu=_linear_on_cpu, default=_product)


def quantize(array: Float[Array, "*rows in"]) -> tuple[Int[Array, "*rows in"], Float[Array, "*rows"]]:
    """Each row as int8, and the scale that restores it."""
    array = array.astype(jnp.float32)
    scale = jnp.maximum(jnp.abs(array).max(-1) / 127, jnp.finfo(jnp.float32).tiny)
    return jnp.round(array / scale[..., None]).astype(jnp.int8), scale


def int8_linear(
    inputs: Float[Array, "batch tokens in"], weight: Int[Array, "*out in"], scale: Float[Array, "*out"]
) -> Float[Array, "batch tokens *out"]:
    """`linear` for a quantised weight, with each token's inputs quantised too."""
    inputs, input_scale = quantize(inputs)
    return linear(inputs, weight) * jnp.expand_dims(input_scale, range(2, 1 + weight.ndim)) * scale


def match(
    queries: Float[Array, "batch heads queries dim"], keys: Float[Array, "batch heads keys dim"]
) -> Float[Array, "batch heads queries keys"]:
    """Every query's product with every key."""

    def on_cpu(queries: Array, keys: Array) -> Array:
        over = ((3,), (3,)), ((0, 1), (0, 1))
        return jax.lax.optimization_barrier(jax.lax.dot_general(keys.astype(jnp.float32), queries, over)).swapaxes(2, 3)

    return jax.lax.platform_dependent(queries, keys, cpu=on_cpu, default=functools.partial(_einsum, "bhqd,bhkd->bhqk"))


def mix(
    weights: Float[Array, "batch heads queries keys"], values: Float[Array, "batch heads keys dim"]
) -> Float[Array, "batch heads queries dim"]:
    """Weighted sums of values. A CPU has no fast batched product of 16-bit floats, so it widens them."""
    product = functools.partial(_einsum, "bhqk,bhkd->bhqd")
    return jax.lax.platform_dependent(
        weights, values, cpu=lambda w, v: product(w, v.astype(jnp.float32)), default=product
    )


@jax.custom_jvp
def look_up(table: Float[Array, "rows width"], indices: Int[Array, "*shape"]) -> Float[Array, "*shape width"]:
    """Rows of `table`."""
    take = functools.partial(jnp.take, axis=0, mode="clip")

    def as_bits(table: Array, indices: Array) -> Array:
        # Or a CPU converts the whole table first. The barrier keeps the view in the loop; hoisted, it would be a copy.
        table, indices = jax.lax.optimization_barrier((table, indices))
        return take(table.view(jnp.uint16), indices).view(table.dtype)

    on_cpu = as_bits if table.dtype.itemsize == 2 else take
    return jax.lax.platform_dependent(table, indices, cpu=on_cpu, default=take).astype(jnp.float32)


@look_up.defjvp
def _look_up_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    return look_up(*primals), jnp.take(tangents[0], primals[1], axis=0, mode="clip").astype(jnp.float32)


def _precision(operand: Array) -> jax.lax.Precision | None:
    # Accelerators round float32 operands to fewer bits unless told not to.
    return jax.lax.Precision.HIGHEST if operand.dtype == jnp.float32 else None


def _einsum(subscripts: str, left: Array, right: Array) -> Array:
    left = left.astype(right.dtype)
    return jnp.einsum(subscripts, left, right, precision=_precision(right), preferred_element_type=jnp.float32)


def _product(left: Array, right: Array) -> Array:
    summed_in = jnp.int32 if right.dtype == jnp.int8 else jnp.float32
    over = ((left.ndim - 1,), (right.ndim - 1,)), ((), ())
    return jax.lax.dot_general(left, right, over, precision=_precision(right), preferred_element_type=summed_in)


def _linear_on_cpu(inputs: Array, weight: Array) -> Array:
    batch, tokens = inputs.shape[:2]
    rows, spare = batch * tokens, -batch * tokens % 8
    if weight.dtype == jnp.int8 and rows <= hardware.streamed_int8_rows() and len(weight) % 2 == 0:
        return _streamed_int8(inputs, weight)
    if weight.dtype != jnp.float32 and rows == 1:  # XLA would convert the whole weight for a single row
        return _linear_on_cpu(jnp.concatenate([inputs, inputs], axis=1), weight)[:, :1]
    if weight.dtype == jnp.float32 and rows > 4 and spare and spare % batch == 0:
        # 5 to 7 rows take a third longer than 8, and so on up.
        return _linear_on_cpu(jnp.pad(inputs, ((0, 0), (0, spare // batch), (0, 0))), weight)[:, :tokens]
    if weight.dtype != jnp.int8:
        # On the left the weight is streamed, so 8 rows cost little more than 1. On the right it is repacked, and a loop
        # keeps a transposed copy of a 16-bit one. The barrier stops XLA from swapping the operands back.
        return jnp.moveaxis(jax.lax.optimization_barrier(_product(weight, inputs)), (-2, -1), (0, 1))
    if weight.ndim == 2:
        return _product(inputs, weight)
    # As a batch of products, since XLA would otherwise copy a stacked weight to flatten it.
    return jnp.moveaxis(jax.vmap(_product)(jnp.stack([inputs] * len(weight)), weight), 0, 2)


def _streamed_int8(inputs: Int[Array, "batch tokens in"], weight: Int[Array, "*out in"]) -> Array:
    """XLA's own int8 product repacks the weight at every call. One reduction with several sums reads it in place."""
    rows = inputs.reshape(-1, inputs.shape[-1]).astype(jnp.int32)
    # A 1 that XLA cannot foresee. Or it would quantise the inputs again for every output, and hoist a 32-bit copy of
    # the weight out of the decoding loop.
    one, size = jnp.maximum(rows[0, 0] >> 8, 1), len(weight) // 2
    rows = jax.lax.div(rows, one)
    halves = [jax.lax.dynamic_slice_in_dim(weight, one + start - 1, size).astype(jnp.int32) for start in (0, size)]
    terms = [row * half for row in rows for half in halves]
    sums = jax.lax.reduce(
        terms, [jnp.int32(0)] * len(terms), lambda a, b: list(map(jax.lax.add, a, b)), [weight.ndim - 1]
    )
    return jnp.stack(sums).reshape(*inputs.shape[:-1], *weight.shape[:-1])
