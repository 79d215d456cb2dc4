"""Letting the native CPU kernels skip padding tokens, so that a call of a fixed shape pays only for real ones."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float


def mark_padding(
    states: Float[Array, "batch tokens width"], live: Bool[Array, "batch tokens"]
) -> tuple[Float[Array, "batch tokens width"], Bool[Array, "batch tokens"]]:
    """Prepares a model's input embeddings so that its layers spend as little as possible on padding.

    Our C++ matmul for CPUs skips any token whose inputs are all 0, so on a CPU the states of padding are set to 0. An
    accelerator gains nothing from that, so there the returned mask is true for every token.

    Args:
        live: true for real tokens, and false for padding.

    Returns:
        The states, and the mask of live tokens to pass to the layers.
    """
    live = jax.lax.platform_dependent(live, cpu=lambda live: live, default=jnp.ones_like)
    return jnp.where(live[..., None], states, 0), live
