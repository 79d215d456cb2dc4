"""The search behind top-k and top-p, which needs no sort."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, UInt32

from mcsd_jax.kernels.platforms import by_platform

ALL_BITS = 32


def ordered(scores: Float[Array, "*shape"]) -> UInt32[Array, "*shape"]:
    """Maps float32 `scores` to unsigned integers that have the same order."""
    bits = jax.lax.bitcast_convert_type(jnp.where(scores == 0, 0.0, scores), jnp.uint32)  # This makes -0 tie with 0.
    return jnp.where(scores < 0, ~bits, bits | np.uint32(1 << 31))


def threshold(
    ranks: UInt32[Array, "*nodes vocab"], worth: Array, needed: Array, bits: int
) -> UInt32[Array, "*nodes 1"]:
    """Returns the greatest rank such that the tokens at or over it are together worth `needed`, or else 0.

    For top-k each token is worth 1, and for top-p its probability. Each pass settles a few more of the result's leading
    `bits`. With fewer than `ALL_BITS`, the result is rounded down.
    """

    def refine(at_once: int, passes: Array, found: Array) -> Array:
        unit = np.uint32(1) << jnp.asarray(ALL_BITS - at_once * (passes + 1)).astype(jnp.uint32)
        kept = [jnp.where(ranks >= found + units * unit, worth, 0) for units in range(1, 2**at_once)]
        # One reduction with many sums reads the ranks once.
        zeros = [jnp.zeros((), worth.dtype)] * len(kept)
        totals = jax.lax.reduce(kept, zeros, lambda a, b: list(map(jax.lax.add, a, b)), [ranks.ndim - 1])
        return found + unit * sum((total[..., None] >= needed).astype(jnp.uint32) for total in totals)

    def search(at_once: int) -> Array:
        step = functools.partial(refine, at_once)
        return jax.lax.fori_loop(0, bits // at_once, step, jnp.zeros_like(ranks[..., :1]))

    return by_platform(lambda platform: platform.threshold_bits, search)
