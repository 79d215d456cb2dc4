"""Finding the cutoff for top-k and top-p sampling by a binary search, which avoids sorting the vocabulary."""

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
    """Returns the highest cutoff such that the `worth` of all tokens with `score >= cutoff` sums to at least `needed`.

    For top-k each token is worth 1, and for top-p a token is worth its probability. If no cutoff is low enough, the
    result is -inf. Each pass over the scores finds a few more leading bits of the cutoff, up to `bits` in all. With
    fewer than `ALL_BITS`, the result is rounded down.
    """

    def refine(at_once: int, scores: Scores, worths: Array, unit: Array, found: Array) -> Array:
        kept = [
            jnp.where(scores >= _float_at(found + units * unit), worths, 0)
            for units in range(1, 2**at_once)
        ]
        # A single `reduce` computes the sums for all candidate cutoffs, so the scores are read only once.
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
            # The barrier makes all the unrolled passes identical, so they share one kernel, which recomputes `worth`
            # rather than read its result from memory. The barrier also stops XLA from turning a `cond` around this
            # search into a `select`, which would run the search even when top-k or top-p is off.
            own, unit, found = jax.lax.optimization_barrier((scores, unit, found))
            return refine(at_once, own, worth(own), unit, found)

        start = jnp.zeros_like(scores[..., :1], jnp.uint32)
        return jax.lax.fori_loop(0, bits // at_once, step, start, unroll=not is_loop)

    # On an accelerator we unroll the search, since a GPU syncs with the host at any `cond` that contains a loop, even
    # if that branch is not taken.
    return _float_at(
        by_platform(lambda platform: (platform.threshold_bits, platform.cheap_loops), search)
    )


def _float_at(ranks: UInt32[Array, "*shape"]) -> Float[Array, "*shape"]:
    """Maps uint32 to float32 in increasing order, so that a search over an integer's bits is a search over all floats.

    The lowest ranks, which would be NaNs, give -inf.
    """
    is_negative = ranks < _SIGN
    floats = jax.lax.bitcast_convert_type(
        jnp.where(is_negative, ~ranks, ranks ^ _SIGN), jnp.float32
    )
    return jnp.where(is_negative & jnp.isnan(floats), -jnp.inf, floats)
