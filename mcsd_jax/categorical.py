"""Drawing tokens from a distribution over the vocabulary.

A draw first chooses a block of tokens and then a token inside it. So it needs two random numbers rather than one
per token, and only the first of several draws reads the whole vocabulary.
"""

import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

_TAKEN = -1.0  # ranks below a token of weight 0


def draw(weights: Float[Array, "vocab"], uniforms: Float[Array, "2"]) -> Int[Array, ""]:
    """One token, with a chance in proportion to its weight."""
    blocks = _blocks(weights)
    block = _invert(_mass(blocks), uniforms[0])
    return block * blocks.shape[1] + _invert(blocks[block], uniforms[1])


def draw_several(
    weights: Float[Array, "vocab"], uniforms: Float[Array, "draws 2"], picks: Bool[Array, "draws"], *, replace: bool
) -> tuple[Int[Array, "draws"], Bool[Array, "draws"]]:
    """Tokens in the order drawn, and whether anything was left for each.

    Where `picks` is set the token is the heaviest one left, and is never put back.
    """

    def step(left: tuple[Array, Array, Array], inputs: tuple[Array, Array]) -> tuple[tuple, tuple[Array, Array]]:
        (blocks, masses, peaks), (uniform, pick) = left, inputs
        block = jnp.where(pick, peaks.argmax(), _invert(masses, uniform[0]))
        row = blocks[block]
        index = jnp.where(pick, row.argmax(), _invert(row, uniform[1]))
        found = jnp.where(pick, row[index] >= 0, row[index] > 0)
        row = jnp.where((jnp.arange(row.size) == index) & (pick | (not replace)), _TAKEN, row)
        left = blocks.at[block].set(row), masses.at[block].set(_mass(row)), peaks.at[block].set(row.max())
        return left, (jnp.where(found, block * row.size + index, 0).astype(jnp.int32), found)

    blocks = _blocks(weights)
    return jax.lax.scan(step, (blocks, _mass(blocks), blocks.max(-1)), (uniforms, picks))[1]


def without_picks(q: Float[Array, "vocab"], tokens: Int[Array, "children"], picks: Bool[Array, "children"]) -> Array:
    """What a draw that follows these top picks is drawn from."""
    rest = jnp.asarray(q).at[jnp.where(picks, tokens, len(q))].set(0.0, mode="drop")
    return rest / jnp.maximum(rest.sum(), jnp.finfo(rest.dtype).tiny)


def _blocks(weights: Float[Array, "vocab"]) -> Float[Array, "blocks size"]:
    size = 2 ** math.ceil(math.log2(weights.size) / 2)
    return jnp.pad(weights, (0, -weights.size % size), constant_values=_TAKEN).reshape(-1, size)


def _mass(weights: Float[Array, "*blocks size"]) -> Float[Array, "*blocks"]:
    return jnp.maximum(weights, 0).sum(-1)


def _invert(weights: Float[Array, "size"], uniform: Float[Array, ""]) -> Int[Array, ""]:
    """The inverse of the cumulative distribution. Rounding never makes it land on a weight of 0."""
    weights = jnp.maximum(weights, 0)
    totals = jnp.cumsum(weights)
    last = jnp.where(weights > 0, jnp.arange(weights.size), 0).max()
    beyond = (totals > uniform * totals[-1]) & (weights > 0)
    return jnp.where(beyond.any(), beyond.argmax(), last).astype(jnp.int32)
