"""The noise that the target and the drafter share under the `coupled` rule.

Give each token a waiting time from the exponential distribution, and divide its probability by that time. The token
with the greatest quotient is then a draw from the distribution: this is the Gumbel-max trick, without its logarithms.
The times depend only on a row's key and on the place in its answer. So plain decoding and every tree pick the same
token there, and a drafter that uses the same times tends to pick that token too.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, Key, UInt32

# The numbers of `core.keys.uniforms` count up from 0, and never get this far.
_STREAM = np.uint32(2**32 - 1)


def waiting_times(
    keys: Key[Array, "batch"],
    is_sampled: Bool[Array, "batch"],
    places: Int[Array, "batch nodes"],
    ids: Int[Array, "*each covered"],
) -> Float[Array, "batch nodes covered"]:
    """Returns the time of each token in `ids`, at each of some places in the answers. A greedy row gets 1 for all."""

    def words_of(key: Key[Array, ""], places: Int[Array, "nodes"]) -> UInt32[Array, "nodes 2"]:
        return jax.random.key_data(
            jax.vmap(jax.random.fold_in, (None, 0))(jax.random.fold_in(key, _STREAM), places)
        )

    # Threefry gives each place 64 bits, which key a cheaper hash of the ids. Threefry for every id took five times as
    # long on a CPU.
    words = jax.vmap(words_of)(keys, places.clip(0))
    bits = _mixed(_mixed(ids.astype(jnp.uint32) ^ words[..., :1]) + words[..., 1:])
    # A short time lets an unlikely token win. Small floats keep all 32 bits, so chances down to 1e-9 come out right.
    uniforms = jnp.minimum((bits.astype(jnp.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)
    return jnp.where(is_sampled[:, None, None], -jnp.log1p(-uniforms), 1.0)


def first_greatest(values: Float[Array, "*nodes vocab"]) -> Int[Array, "*nodes"]:
    """Returns the argmax, or 0 if there is a NaN. XLA's own argmax is seven times slower on a CPU, once it is fused."""
    size = values.shape[-1]
    return (
        jnp.where(
            values == values.max(-1, keepdims=True), jnp.arange(size, dtype=jnp.int32), size
        ).min(-1)
        % size
    )


def _mixed(bits: UInt32[Array, "*shape"]) -> UInt32[Array, "*shape"]:
    """A permutation of 32-bit numbers in which every bit affects every other, with the constants of MurmurHash3."""
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        bits = (bits ^ (bits >> shift)) * np.uint32(factor)
    return bits ^ (bits >> 16)
