"""Top-k, top-p, min-p and greedy decoding. Each keeps the logits above a cutoff, which is found without sorting."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from mcsd_jax.kernels.argmax import first_argmax
from mcsd_jax.kernels.threshold import ALL_BITS, threshold

_ROUGH_BITS = 16  # These are a float's sign, its exponent and 7 bits more.

Logits = Float[Array, "batch nodes vocab"]
PerNode = Float[Array, "batch nodes 1"]
# This names the conditionals of top-k and top-p in a compiled program, so that its cost can be predicted with them on.
FILTER_SCOPE = "filters"


class Filters(NamedTuple):
    """Each row's temperature and filters, as in `Sampling`. A greedy row has the temperature 1, a safe divisor."""

    is_greedy: Bool[Array, "batch 1 1"]
    temperature: Float[Array, "batch 1 1"]
    top_k: Int[Array, "batch 1 1"]
    top_p: Float[Array, "batch 1 1"]
    min_p: Float[Array, "batch 1 1"]


class Scored(NamedTuple):
    """Tokens that were sampled earlier, and whose log-probabilities are now being recomputed.

    The new logits may be rounded differently, so top-k or top-p could drop a token that was really sampled, and give it
    -inf. To prevent that, a token is kept if it misses by no more than `tolerance`.

    `tolerance` is the most by which rounding can change the difference between two logits.
    """

    tokens: Int[Array, "batch nodes"]
    tolerance: Float[Array, ""]


class _Cutoff(NamedTuple):
    """Tokens under this `logit` are dropped, and so are those that tie with it and have an id over `last_id`."""

    logit: PerNode
    last_id: Int[Array, "batch nodes 1"]


def dropped_tokens(
    logits: Logits, peak: PerNode, filters: Filters, *, rough: bool
) -> Bool[Array, "batch nodes vocab"]:
    """Returns the tokens that the filters drop. A NaN is never dropped, so that the decoder notices it.

    Args:
        logits: not yet divided by the temperature, since that could round close logits to one value. `peak` is their
            maximum.
        rough: if true, top-k and top-p take half the time, and also keep tokens that nearly tie with the last one.
    """
    # With `rough`, the search for the cutoff compares only each logit's leading bits. Floats are denser near 0, so
    # subtracting the maximum lets those bits tell the likeliest tokens apart.
    if rough:
        logits = logits - peak
        peak = jnp.zeros_like(peak)
    keep_all = _Cutoff(
        jnp.full_like(peak, -jnp.inf), jnp.full_like(peak, logits.shape[-1], jnp.int32)
    )

    def with_greedy_rows(cutoff: _Cutoff) -> _Cutoff:
        greedy = _Cutoff(peak, first_argmax(logits)[..., None])
        return jax.tree.map(
            lambda own, other: jnp.where(filters.is_greedy, own, other), greedy, cutoff
        )

    filtered = ~filters.is_greedy & (
        (filters.top_k > 0) | (filters.top_p < 1) | (filters.min_p > 0)
    )
    # These conds are outside any vmap, where both branches would run. So filtering, or the greedy argmax, costs nothing
    # when no row uses it.
    with jax.named_scope(FILTER_SCOPE):
        cutoff = jax.lax.cond(
            filtered.any(),
            lambda: _cutoff(logits, peak, filters, keep_all, rough),
            lambda: keep_all,
        )
    cutoff = jax.lax.cond(filters.is_greedy.any(), with_greedy_rows, lambda cutoff: cutoff, cutoff)
    is_late = jnp.arange(logits.shape[-1]) > cutoff.last_id
    return (logits < cutoff.logit) | ((logits == cutoff.logit) & is_late)


def _cutoff(
    logits: Logits, peak: PerNode, filters: Filters, keep_all: _Cutoff, rough: bool
) -> _Cutoff:
    bits = _ROUGH_BITS if rough else ALL_BITS

    def weights(logits: Logits) -> Logits:  # The likeliest token weighs 1.
        return jnp.exp((logits - peak) / filters.temperature)

    def where_used(used: Array, find: Callable[[], _Cutoff]) -> _Cutoff:
        with jax.named_scope(FILTER_SCOPE):
            found = jax.lax.cond(used.any(), find, lambda: keep_all)
        return jax.tree.map(lambda own, other: jnp.where(used, own, other), found, keep_all)

    def by_top_k() -> _Cutoff:
        return keep_all._replace(
            logit=threshold(logits, lambda _: jnp.int32(1), filters.top_k, bits)
        )

    def by_min_p() -> _Cutoff:
        least = jnp.where(weights(logits) >= filters.min_p, logits, jnp.inf).min(-1, keepdims=True)
        return keep_all._replace(logit=least)

    def by_top_p() -> _Cutoff:
        mass = jnp.where(logits >= top_k.logit, weights(logits), 0).sum(-1, keepdims=True)
        needed = jnp.maximum(filters.top_p * mass, 1.0)
        last = threshold(logits, weights, needed, bits)
        if rough:
            return keep_all._replace(logit=last)

        def last_tied_id() -> Array:
            is_tied = logits == last
            earlier = jnp.cumsum(is_tied, axis=-1, dtype=jnp.int32) - 1
            held = jnp.where(logits > last, weights(logits), 0).sum(
                -1, keepdims=True
            ) + earlier * weights(logits)
            is_needed = is_tied & ((earlier == 0) | (held < needed))
            return jnp.where(is_needed, jnp.arange(logits.shape[-1], dtype=jnp.int32), 0).max(
                -1, keepdims=True
            )

        # Breaking a tie costs several passes over the vocabulary, and a tie at the cutoff is rare.
        has_tie = ((logits == last).sum(-1, keepdims=True) > 1) & (filters.top_p < 1)
        return _Cutoff(last, jax.lax.cond(has_tie.any(), last_tied_id, lambda: keep_all.last_id))

    top_k = where_used(filters.top_k > 0, by_top_k)
    top_p = where_used(filters.top_p < 1, by_top_p)
    min_p = where_used(filters.min_p > 0, by_min_p)
    highest = jnp.maximum(jnp.maximum(top_k.logit, min_p.logit), top_p.logit)
    return _Cutoff(highest, jnp.where(highest == top_p.logit, top_p.last_id, keep_all.last_id))


def passes_within_tolerance(
    shifted: Logits, filters: Filters, scored: Scored
) -> Bool[Array, "batch nodes 1"]:
    """Returns whether each already sampled token in `scored` passes the filters, once rounding is allowed for.

    The test lowers the logits of all likelier tokens by `scored.tolerance`. Comparing the token's logit with the
    filters' cutoff would not be enough: a tiny change in probability can make top-p keep one token more, and that
    token's logit may lie far below the cutoff.

    Args:
        shifted: the logits less their maximum.
    """
    own = jnp.take_along_axis(shifted, scored.tokens[..., None], axis=-1, mode="clip")
    is_ahead = shifted - own > scored.tolerance
    ahead = is_ahead.sum(-1, keepdims=True)
    lowered = jnp.where(shifted > own, jnp.maximum(shifted - scored.tolerance, own), shifted)
    mass_ahead = jnp.where(is_ahead, jax.nn.softmax(lowered / filters.temperature), 0).sum(
        -1, keepdims=True
    )
    passes_top_k = (filters.top_k == 0) | (ahead < filters.top_k)
    passes_top_p = (filters.top_p == 1) | (mass_ahead < filters.top_p)
    passes_min_p = jnp.exp((own + scored.tolerance) / filters.temperature) >= filters.min_p
    passes = ~filters.is_greedy & passes_top_k & passes_top_p & passes_min_p
    return (scored.tolerance > 0) & ((ahead == 0) | passes)
