"""The random noise that the target and the drafter share under the `coupled` rule.

Give each token a "waiting time" from the exponential distribution, and divide its probability by that time. The token
with the greatest quotient is a draw from the distribution: this is the Gumbel-max trick, without logarithms. The times
depend only on a row's key and on the token's index in the answer. So plain decoding and every tree pick the same token
at that index, and a drafter that uses the same times tends to pick that token too.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, Key, UInt32

# This is folded into a row's key to keep the noise apart from `core.keys.uniforms`, which folds in numbers that count
# up from 0 and never get this far.
_STREAM = np.uint32(2**32 - 1)


def waiting_times(
    keys: Key[Array, "batch"],
    is_sampled: Bool[Array, "batch"],
    places: Int[Array, "batch nodes"],
    ids: Int[Array, "*each covered"],
) -> Float[Array, "batch nodes covered"]:
    """Returns the Gumbel-max noise, as an Exp(1) "waiting time" for each token in `ids` at each of `places`.

    The argmax of probability divided by time is a sample from the distribution.

    `places` are indices into the answers: 0 is an answer's first new token. A greedy row, whose `is_sampled` is false,
    gets 1 for every token, so that dividing by the times leaves its argmax unchanged.
    """

    def words_of(key: Key[Array, ""], places: Int[Array, "nodes"]) -> UInt32[Array, "nodes 2"]:
        return jax.random.key_data(
            jax.vmap(jax.random.fold_in, (None, 0))(jax.random.fold_in(key, _STREAM), places)
        )

    # Threefry runs once for each position in the answer, and its 64 bits seed a cheaper hash of the token ids. Running
    # Threefry for every token id is five times as slow on a CPU.
    words = jax.vmap(words_of)(keys, places.clip(0))
    bits = _mixed(_mixed(ids.astype(jnp.uint32) ^ words[..., :1]) + words[..., 1:])
    # An unlikely token is sampled only when its random number is tiny, so precision matters most near 0. There a
    # float32 keeps all 32 random bits, so tokens with probabilities down to 1e-9 are sampled at the right rate.
    uniforms = jnp.minimum((bits.astype(jnp.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)
    return jnp.where(is_sampled[:, None, None], -jnp.log1p(-uniforms), 1.0)


def _mixed(bits: UInt32[Array, "*shape"]) -> UInt32[Array, "*shape"]:
    """A permutation of 32-bit numbers in which every bit affects every other, with the constants of MurmurHash3."""
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        bits = (bits ^ (bits >> shift)) * np.uint32(factor)
    return bits ^ (bits >> 16)
