"""Arithmetic that gives the same bits in every compiled program."""

import jax
from jaxtyping import Array, Float


def add_products(
    first: Float[Array, "*shape"], second: Float[Array, "*shape"]
) -> Float[Array, "*shape"]:
    """Adds two float32 arrays that are each the result of a multiplication, with the same rounding in every program.

    For `a * b + c * d`, the compiler may turn either product and the sum into one fused multiply-add, which rounds
    differently, and it chooses anew in each program. Rounding off each product's last bit prevents that fusion, so a
    token gets the same bits in a prefill as in a draft tree.
    """
    first = jax.lax.reduce_precision(first, exponent_bits=8, mantissa_bits=22)
    second = jax.lax.reduce_precision(second, exponent_bits=8, mantissa_bits=22)
    return first + second
