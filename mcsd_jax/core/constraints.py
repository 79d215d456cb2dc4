"""How a constraint, such as a JSON schema, reaches the device. Its parser runs on the host, and gives bitmasks."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int, UInt32

from mcsd_jax.core.processors import Prefix


class Constraint(Protocol):
    """A restriction on one answer's tokens, such as a JSON schema.

    Each method takes a `path`: the drafted tokens that lead from the answer so far to one node of the tree.
    """

    def allowed(self, path: tuple[int, ...]) -> UInt32[np.ndarray, "words"] | None:
        """Returns a bitmask of the tokens that may follow `path`, or None if `path` itself breaks the constraint."""

    def allows(self, path: tuple[int, ...], token: int) -> bool:
        """Returns whether `token` may follow."""

    def forced(self, path: tuple[int, ...]) -> Sequence[int]:
        """Returns the run of tokens that the constraint forces after `path`, such as the next key of a JSON object."""


class Lookahead(NamedTuple):
    """What each row's constraint is known to allow before drafting starts, so that the drafter avoids illegal tokens.

    Attributes:
        forced: the tokens that the constraint forces right after the root, padded with at least one -1.
        words: a bitmask of the tokens that may follow the forced ones, 32 to a word.
    """

    forced: Int[np.ndarray, "batch steps"]
    words: UInt32[np.ndarray, "batch words"]

    @classmethod
    def of(
        cls, constraints: Mapping[int, Constraint], batch: int, depth: int, vocab_size: int
    ) -> "Lookahead":
        """Asks each row's constraint for the next tokens that it forces (up to `depth`), and which may follow those."""
        forced = np.full((batch, depth + 1), -1, np.int32)
        words = every_token((batch,), vocab_size)
        for row, constraint in constraints.items():
            path = tuple(constraint.forced(())[:depth])
            forced[row, : len(path)] = path
            bits = constraint.allowed(path)
            if bits is not None:
                words[row] = bits[: words.shape[-1]]
        return cls(forced, words)

    def allowed(
        self, text: Prefix, nodes: Prefix, vocab_size: int
    ) -> Bool[Array, "batch nodes vocab"]:
        """Returns which tokens may follow each of `nodes`, given the texts at those nodes and at each row's root.

        The constraint was asked only about the tokens that it forces, and the one after them. So at any deeper node,
        every token is allowed.
        """
        # A node's depth is enough to find what may follow it: while the constraint forces tokens, the drafter can
        # propose no others, so all nodes of one depth have the same path.
        depths = nodes.length - text.length[:, None]
        known = (self.forced >= 0).sum(-1, keepdims=True)
        next_forced = jnp.take_along_axis(self.forced, depths.clip(0), axis=1, mode="clip")
        while_forced = jnp.arange(vocab_size) == next_forced[..., None]
        afterwards = unpacked(self.words, vocab_size)[:, None] | (depths > known)[..., None]
        return jnp.where((depths < known)[..., None], while_forced, afterwards)


def every_token(shape: tuple[int, ...], vocab_size: int) -> UInt32[np.ndarray, "*shape words"]:
    """Returns constraint bitmasks with every bit set, which allow every token."""
    return np.full((*shape, -(-vocab_size // 32)), 2**32 - 1, np.uint32)


def unpacked(
    words: UInt32[Array | np.ndarray, "*shape words"], vocab_size: int
) -> Bool[Array, "*shape vocab"]:
    bits = (words[..., None] >> jnp.arange(32, dtype=jnp.uint32)) & 1
    return bits.reshape(*words.shape[:-1], -1)[..., :vocab_size] == 1
