"""Randomness: every draw comes from its row's key, its round, its purpose and its node."""

import enum

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, Key


class Purpose(enum.IntEnum):
    """What a random number is for. Two uses of one number would bias the output, so each purpose has its own."""

    DRAFT = 0
    COIN = 1
    EMIT = 2


def row_keys(key: Key[Array, "*batch"], batch: int) -> Key[Array, "batch"]:
    """Returns a threefry key for each row, from one key of any type or from one key per row."""
    if key.ndim == 0:
        return jax.vmap(jax.random.fold_in, (None, 0))(_threefry(key), jnp.arange(batch))
    return jax.vmap(_threefry)(key)


def uniforms(
    key: Key[Array, ""],
    round_: Int[Array, ""],
    purpose: Purpose,
    nodes: int,
    first: Int[Array, ""] | int = 0,
) -> Float[Array, "nodes 2"]:
    """Returns two uniform numbers in [0, 1) for each of `nodes` nodes, whose indices start at `first`.

    A tree node's numbers depend only on the key, the decoding round, the purpose and the node's index, and not on how
    many nodes there are.
    """
    key = jax.random.fold_in(key, round_ * len(Purpose) + purpose)
    keys = jax.vmap(jax.random.fold_in, (None, 0))(key, first + jnp.arange(nodes))
    return jax.vmap(lambda key: jax.random.uniform(key, (2,), jnp.float32))(keys)


def _threefry(key: Key[Array, ""]) -> Key[Array, ""]:
    """Converts a key of any implementation to Threefry."""
    # This is needed because under `vmap` an rbg key draws every row's numbers from the first row's key.
    words = jax.random.key_data(key)
    converted = jax.random.wrap_key_data(words[:2], impl="threefry2x32")
    for word in words[2:]:
        converted = jax.random.fold_in(converted, word)
    return converted
