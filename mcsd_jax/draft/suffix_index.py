"""An index of earlier texts, in arrays of a fixed shape, for finding where a text's last tokens occurred before."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int, UInt32

from mcsd_jax.core.arrays import AnyArray
from mcsd_jax.draft.matching import GAP, Matches, matches_at

# A position's 32-bit sort key packs hashes of the tokens before it. These are the bits given to each of those tokens,
# nearest first.
_KEY_BITS = (12, 6, 4, 2, 2, 1, 1, 1, 1, 1, 1)


class SuffixIndex(NamedTuple):
    """A searchable store of the latest tokens of earlier texts, which takes 12 bytes a token.

    Each position has a key that packs hashes of the tokens before it, with the nearest token in the highest bits. So
    positions that follow the same tokens are adjacent once the keys are sorted, as in a suffix array.

    Attributes:
        tokens: the texts, oldest first, each followed by a `GAP`.
        keys, places: every key in rising order, and the index in `tokens` that each belongs to.
    """

    tokens: Int[Array, "capacity"]
    keys: UInt32[Array, "capacity"]
    places: Int[Array, "capacity"]

    @classmethod
    def empty(cls, capacity: int) -> "SuffixIndex":
        gaps = np.full(capacity, GAP, np.int32)
        return _shifted_in(gaps, gaps, np.int32(0))

    def extended(self, texts: Int[AnyArray, "texts width"]) -> "SuffixIndex":
        """Returns the index with `texts` added, and its oldest tokens dropped for room. Negative ids are padding."""
        # Concrete texts are padded in NumPy, so that one compiled program serves texts of every length.
        xp = np if isinstance(texts, np.ndarray) else jnp
        capacity = len(self.tokens)
        flat = xp.pad(xp.maximum(texts, GAP), ((0, 0), (0, 1)), constant_values=GAP).ravel()
        is_kept = (flat != GAP) | (xp.roll(flat, 1) != GAP)
        latest = flat[xp.argsort(is_kept, stable=True)][-capacity:]
        return _shifted_in(
            self.tokens, xp.pad(latest, (capacity - len(latest), 0)), is_kept.sum(dtype=np.int32)
        )

    def matches(self, context: Int[Array, "context"], count: int) -> Matches:
        """Returns `count` stored positions that follow tokens like `context`, by binary search of the sorted keys.

        Of positions with the very same key, the latest are taken.
        """
        middle = jnp.searchsorted(
            self.keys, _key(list(context[: len(_KEY_BITS)])), "right", method="scan_unrolled"
        )
        places = jax.lax.dynamic_slice_in_dim(self.places, (middle - count // 2).clip(0), count)
        return matches_at(self.tokens, places)


def _key(context: list[Int[Array, "*places"]]) -> UInt32[Array, "*places"]:
    key = jnp.zeros(context[0].shape, jnp.uint32)
    for tokens, bits in zip(context, _KEY_BITS, strict=True):
        key = (key << bits) | ((tokens.astype(jnp.uint32) * np.uint32(0x9E3779B1)) >> (32 - bits))
    return key


@jax.jit
def _shifted_in(
    old: Int[Array, "capacity"], new: Int[Array, "capacity"], count: Int[Array, ""]
) -> SuffixIndex:
    """Appends the last `count` tokens of `new` to `old`, drops as many of the oldest, and builds the index anew."""
    places = jnp.arange(len(old), dtype=jnp.int32)
    tokens = jnp.where(places >= len(old) - count, new, jnp.roll(old, -count))
    keys = _key([jnp.roll(tokens, 1 + back) for back in range(len(_KEY_BITS))])
    return SuffixIndex(
        tokens, *jax.lax.sort_key_val(jnp.where(tokens == GAP, np.uint32(0), keys), places)
    )
