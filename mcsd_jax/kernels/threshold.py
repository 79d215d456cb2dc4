"""The search behind top-k and top-p, which needs no sort."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from mcsd_jax.kernels.platforms import by_platform

ALL_BITS = 30  # floats from 0 to 1 order as their 30 low bits do


def threshold(
    weights: Float[Array, "*nodes vocab"], worth: Array, needed: Array, bits: int
) -> Float[Array, "*nodes 1"]:
    """The greatest weight, from 0 to 1, such that the tokens at or over it are together worth `needed`.

    Each pass settles a few more of its leading `bits`. With fewer than `ALL_BITS`, it is rounded down.
    """
    ordered = jax.lax.bitcast_convert_type(weights, jnp.int32)

    def refine(at_once: int, passes: Array, found: Array) -> Array:
        unit = (1 << jnp.maximum(ALL_BITS - at_once * (passes + 1), ALL_BITS - bits)).astype(jnp.int32)
        kept = [jnp.where(ordered >= found + units * unit, worth, 0) for units in range(1, 2**at_once)]
        # One reduction with many sums reads the weights once.
        zeros = [jnp.zeros((), worth.dtype)] * len(kept)
        totals = jax.lax.reduce(kept, zeros, lambda a, b: list(map(jax.lax.add, a, b)), [weights.ndim - 1])
        return found + unit * sum((total[..., None] >= needed).astype(jnp.int32) for total in totals)

    def search(at_once: int) -> Array:
        step = functools.partial(refine, at_once)
        return jax.lax.fori_loop(0, -(-bits // at_once), step, jnp.zeros_like(ordered[..., :1]))

    found = by_platform(lambda platform: platform.threshold_bits, search)
    return jnp.minimum(jax.lax.bitcast_convert_type(found, jnp.float32), 1.0)
