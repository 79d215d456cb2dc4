"""An argmax that is fast on every platform."""

import jax.numpy as jnp
from jaxtyping import Array, Float, Int


def first_argmax(values: Float[Array, "*nodes vocab"]) -> Int[Array, "*nodes"]:
    """Returns the first index of the maximum along the last axis, or 0 if the values hold a NaN.

    This takes a max and then a min, because `jnp.argmax` is seven times slower on a CPU once XLA has fused it.
    """
    size = values.shape[-1]
    is_max = values == values.max(-1, keepdims=True)
    indices = jnp.where(is_max, jnp.arange(size, dtype=jnp.int32), size)
    # With a NaN, no value equals the maximum. The remainder then turns `size` into 0.
    return indices.min(-1) % size
