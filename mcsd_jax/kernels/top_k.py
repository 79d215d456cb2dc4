"""A fast top-k over the vocabulary."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

_BLOCK = 128


def top_k(
    values: Float[Array, "*rows vocab"], k: int
) -> tuple[Float[Array, "*rows k"], Int[Array, "*rows k"]]:
    """Gives the same result as `jax.lax.top_k`, which on an accelerator sorts the whole row unless `k` is small.

    We cut the row into blocks. The k largest values lie in the k blocks with the largest maxima, so only those blocks
    are searched.
    """
    *rows, size = values.shape
    if size <= 2 * k * _BLOCK:
        return jax.lax.top_k(values, k)
    padded = jnp.pad(values, [(0, 0)] * len(rows) + [(0, -size % _BLOCK)], constant_values=-jnp.inf)
    blocks = padded.reshape(*rows, -1, _BLOCK)
    # We keep the chosen blocks in vocabulary order, so that a tie still goes to the lower token id.
    best_blocks = jnp.sort(jax.lax.top_k(blocks.max(-1), k)[1])
    shortlist = jnp.take_along_axis(blocks, best_blocks[..., None], axis=-2, mode="clip")
    best, places = jax.lax.top_k(shortlist.reshape(*rows, -1), k)
    block_of_best = jnp.take_along_axis(best_blocks, places // _BLOCK, axis=-1, mode="clip")
    return best, block_of_best * _BLOCK + places % _BLOCK
