"""Drawing tokens from a distribution over the vocabulary.

A draw first chooses a block of tokens and then a token inside it. So it needs two random numbers rather than one
per token, and only the first of several draws reads the whole vocabulary.
"""

import math

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from mcsd_jax.kernels.platforms import repeat

# This is the weight given to a token once it has been drawn, so that an argmax prefers any token that is left, even one
# of weight 0.
_TAKEN = -1.0


def draw(weights: Float[Array, "vocab"], uniforms: Float[Array, "2"]) -> Int[Array, ""]:
    """Draws one token, with a chance in proportion to its weight."""
    blocks = _blocks(weights)
    block = _invert(_mass(blocks), uniforms[0])
    return block * blocks.shape[1] + _invert(blocks[block], uniforms[1])


def draw_several(
    weights: Float[Array, "vocab"],
    uniforms: Float[Array, "draws 2"],
    picks: Bool[Array, "draws"],
    *,
    replace: bool,
) -> tuple[Int[Array, "draws"], Bool[Array, "draws"]]:
    """Draws several tokens in turn. Returns them, and for each draw whether any token was left to take.

    Where `picks` is true, the token is not random: it is the one of highest weight that is left. Such a token is never
    drawn again, even with `replace`.
    """

    blocks = _blocks(weights)
    draws = jnp.arange(len(picks))
    size = blocks.shape[1]
    picks = jnp.asarray(picks)
    kept_out = picks | (not replace)

    def step(number: Array, state: tuple[Array, ...]) -> tuple[Array, ...]:
        masses, peaks, tokens, found = state
        uniform = jnp.asarray(uniforms)[number]
        pick = picks[number]
        block = jnp.where(pick, peaks.argmax(), _invert(masses, uniform[0]))
        ids = block * size + jnp.arange(size)
        is_taken = ((ids[:, None] == tokens) & found & kept_out).any(1)
        row = jnp.where(is_taken, _TAKEN, blocks[block])
        index = jnp.where(pick, row.argmax(), _invert(row, uniform[1]))
        exists = jnp.where(pick, row[index] >= 0, row[index] > 0)
        row = jnp.where((jnp.arange(size) == index) & kept_out[number], _TAKEN, row)
        here = jnp.arange(len(blocks)) == block
        now = (draws == number) & exists
        masses = jnp.where(here, _mass(row), masses)
        peaks = jnp.where(here, row.max(), peaks)
        return (
            masses,
            peaks,
            jnp.where(now, block * size + index, tokens).astype(jnp.int32),
            found | now,
        )

    start: tuple[Array, ...] = (
        _mass(blocks),
        blocks.max(-1),
        jnp.zeros(len(picks), jnp.int32),
        jnp.zeros_like(picks),
    )
    *_, tokens, found = repeat(step, start, most=len(picks))
    return tokens, found


def without_picks(
    q: Float[Array, "vocab"], tokens: Int[Array, "children"], picks: Bool[Array, "children"]
) -> Array:
    """Returns the draft's distribution `q`, renormalised without the `tokens` that `picks` marks.

    Those children were chosen as the most likely tokens, and their sampled sibling is drawn from the rest.
    """
    rest = jnp.asarray(q).at[jnp.where(picks, tokens, len(q))].set(0.0, mode="drop")
    return rest / jnp.maximum(rest.sum(), jnp.finfo(rest.dtype).tiny)


def _blocks(weights: Float[Array, "vocab"]) -> Float[Array, "blocks size"]:
    size = 2 ** math.ceil(math.log2(weights.size) / 2)
    return jnp.pad(weights, (0, -weights.size % size), constant_values=_TAKEN).reshape(-1, size)


def _mass(weights: Float[Array, "*blocks size"]) -> Float[Array, "*blocks"]:
    return jnp.maximum(weights, 0).sum(-1)


def _invert(weights: Float[Array, "size"], uniform: Float[Array, ""]) -> Int[Array, ""]:
    """Returns the index at which the weights' CDF passes `uniform`. Rounding never makes it land on a weight of 0."""
    weights = jnp.maximum(weights, 0)
    totals = jnp.cumsum(weights)
    numbers = jnp.arange(weights.size, dtype=jnp.int32)
    some = weights > 0
    first_beyond = jnp.where(some & (totals > uniform * totals[-1]), numbers, weights.size).min()
    return jnp.minimum(first_beyond, jnp.where(some, numbers, 0).max())
