"""Matrix products and look-ups, each in the form that its platform runs fastest. Results are float32."""

import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int


def linear(
    inputs: Float[Array, "batch tokens in"], weight: Float[Array, "*out in"]
) -> Float[Array, "batch tokens *out"]:
    """`inputs @ weight.T`, with the inputs rounded to the weight's type."""
    return jax.lax.platform_dependent(inputs.astype(weight.dtype), weight, cpu=_linear_on_cpu, default=_product)


def contract(subscripts: str, left: Array, right: Array) -> Array:
    """An einsum in the type of `right`. A CPU has no fast batched product of 16-bit floats, so it widens them."""

    def einsum(left: Array, right: Array) -> Array:
        return jnp.einsum(subscripts, left, right, precision=_precision(right), preferred_element_type=jnp.float32)

    return jax.lax.platform_dependent(
        left,
        right,
        cpu=lambda left, right: einsum(left.astype(jnp.float32), right.astype(jnp.float32)),
        default=lambda left, right: einsum(left.astype(right.dtype), right),
    )


@jax.custom_jvp
def look_up(table: Float[Array, "rows width"], indices: Int[Array, "*shape"]) -> Float[Array, "*shape width"]:
    """Rows of `table`. 16-bit floats are read as bits, or a CPU converts the whole table first."""
    stored = table.view(jnp.uint16) if table.dtype.itemsize == 2 else table
    return jnp.take(stored, indices, axis=0, mode="clip").view(table.dtype).astype(jnp.float32)


@look_up.defjvp
def _look_up_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    return look_up(*primals), jnp.take(tangents[0], primals[1], axis=0, mode="clip").astype(jnp.float32)


def _precision(operand: Array) -> jax.lax.Precision | None:
    # Accelerators round float32 operands to fewer bits unless told not to.
    return jax.lax.Precision.HIGHEST if operand.dtype == jnp.float32 else None


def _product(left: Array, right: Array) -> Array:
    over = ((left.ndim - 1,), (right.ndim - 1,)), ((), ())
    return jax.lax.dot_general(left, right, over, precision=_precision(right), preferred_element_type=jnp.float32)


def _linear_on_cpu(inputs: Array, weight: Array) -> Array:
    rows = math.prod(inputs.shape[:-1])
    if weight.dtype != jnp.float32:
        if rows == 1:  # XLA would convert the whole weight for a single row
            return _product(jnp.concatenate([inputs, inputs], axis=1), weight)[:, :1]
        return _product(inputs, weight)
    if rows == 1 or rows > 64:
        return _product(inputs, weight)
    # With the weight on the left it is streamed rather than repacked, and 8 rows cost as much as 1.
    # The barrier stops XLA from folding the transposition back into the product.
    return jnp.moveaxis(jax.lax.optimization_barrier(_product(weight, inputs)), (-2, -1), (0, 1))
