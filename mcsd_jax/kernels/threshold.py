"""The search behind top-k and top-p, which needs no sort."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, UInt32

from mcsd_jax.kernels.platforms import by_platform

ALL_BITS = 32
_SIGN = np.uint32(1 << 31)

Scores = Float[Array, "*nodes vocab"]


def threshold(
    scores: Scores, worth: Callable[[Scores], Array], needed: Array, bits: int
) -> Float[Array, "*nodes 1"]:
    """Returns the greatest score such that the tokens at or over it are together worth `needed`, or else -inf.

    For top-k each token is worth 1, and for top-p its probability. Each pass settles a few more of the result's leading
    `bits`. With fewer than `ALL_BITS`, the result is rounded down.
    """

    def refine(at_once: int, scores: Scores, worths: Array, unit: Array, found: Array) -> Array:
        kept = [
            jnp.where(scores >= _float_at(found + units * unit), worths, 0)
            for units in range(1, 2**at_once)
        ]
        # One reduction with many sums reads the scores once.
        zeros = [jnp.zeros((), worths.dtype)] * len(kept)
        totals = jax.lax.reduce(
            kept, zeros, lambda a, b: list(map(jax.lax.add, a, b)), [scores.ndim - 1]
        )
        return found + unit * sum(
            (total[..., None] >= needed).astype(jnp.uint32) for total in totals
        )

    def search(choice: tuple[int, bool]) -> Array:
        at_once, is_loop = choice
        worths = worth(scores)

        def step(passes: Array, found: Array) -> Array:
            unit = np.uint32(1) << jnp.asarray(ALL_BITS - at_once * (passes + 1)).astype(jnp.uint32)
            if is_loop:
                return refine(at_once, scores, worths, unit, found)
            # Behind the barrier all passes share one kernel, which computes the worths and need not read them. It also
            # keeps a branch around the search, which XLA would otherwise turn into a select that runs it always.
            own, unit, found = jax.lax.optimization_barrier((scores, unit, found))
            return refine(at_once, own, worth(own), unit, found)

        start = jnp.zeros_like(scores[..., :1], jnp.uint32)
        return jax.lax.fori_loop(0, bits // at_once, step, start, unroll=not is_loop)

    # A GPU waits for the host at every branch that holds a loop, even if the branch is not taken.
    return _float_at(
        by_platform(lambda platform: (platform.threshold_bits, platform.cheap_loops), search)
    )


def _float_at(ranks: UInt32[Array, "*shape"]) -> Float[Array, "*shape"]:
    """Returns the float32 at each place in the order of all floats. Places before -inf give -inf."""
    is_negative = ranks < _SIGN
    floats = jax.lax.bitcast_convert_type(
        jnp.where(is_negative, ~ranks, ranks ^ _SIGN), jnp.float32
    )
    return jnp.where(is_negative & jnp.isnan(floats), -jnp.inf, floats)
