"""Randomness: every draw comes from its row's key, its round, its purpose and its node."""

import enum

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, Key


class Purpose(enum.IntEnum):
    """Keeps apart the draws of one round, since sharing one would bias the output."""

    DRAFT = 0
    COIN = 1
    EMIT = 2


def row_keys(key: Key[Array, "*batch"], batch: int) -> Key[Array, "batch"]:
    """One threefry key per row, from one key of any type or one per row."""
    if key.ndim == 0:
        return jax.vmap(jax.random.fold_in, (None, 0))(_threefry(key), jnp.arange(batch))
    return jax.vmap(_threefry)(key)


def uniforms(
    key: Key[Array, ""], round_: Int[Array, ""], purpose: Purpose, nodes: int, first: Int[Array, ""] | int = 0
) -> Float[Array, "nodes 2"]:
    """Two numbers in [0, 1) for each node from `first` on, which do not depend on how many nodes there are."""
    key = jax.random.fold_in(key, round_ * len(Purpose) + purpose)
    keys = jax.vmap(jax.random.fold_in, (None, 0))(key, first + jnp.arange(nodes))
    return jax.vmap(lambda key: jax.random.uniform(key, (2,), jnp.float32))(keys)


def _threefry(key: Key[Array, ""]) -> Key[Array, ""]:
    # Under vmap, an rbg key draws every row from the first row's key.
    words = jax.random.key_data(key)
    converted = jax.random.wrap_key_data(words[:2], impl="threefry2x32")
    for word in words[2:]:
        converted = jax.random.fold_in(converted, word)
    return converted
