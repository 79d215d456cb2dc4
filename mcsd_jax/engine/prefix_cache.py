"""The caches of recent texts, kept so that a prompt which begins alike is not prefilled again."""

import dataclasses
import math
import weakref
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import PyTree

from mcsd_jax.models.prefill import Caches


def shared_length(first: np.ndarray, second: np.ndarray) -> int:
    length = min(len(first), len(second))
    return int(np.append(first[:length] != second[:length], True).argmax())


class Weights:
    """Tells whether some models still have the very same arrays, without keeping those arrays alive."""

    def __init__(self, models: PyTree) -> None:
        leaves, structure = jax.tree.flatten(models)
        self._structure: object = structure
        self._leaves = [weakref.ref(leaf) if isinstance(leaf, jax.Array | np.ndarray) else leaf for leaf in leaves]

    def are_those_of(self, models: PyTree) -> bool:
        leaves, structure = jax.tree.flatten(models)
        pairs = zip(self._leaves, leaves, strict=True)
        return self._structure == structure and all(
            (held() if isinstance(held, weakref.ref) else held) is leaf for held, leaf in pairs
        )


class Hit(NamedTuple):
    """The best caches for a prompt, if there are any, and how many of its tokens they save from the prefill."""

    caches: Caches | None
    tokens: int


@dataclasses.dataclass(frozen=True, eq=False)
class _Entry:
    """`caches` hold all of `text` but its last token. If it `rewinds`, they can be cut short."""

    weights: Weights
    text: np.ndarray
    caches: Caches
    rewinds: bool
    nbytes: int

    def reusable(self, prompt: np.ndarray) -> int:
        shared = shared_length(self.text, prompt)
        if shared == len(self.text):
            return shared - 1
        # A cut reuses one token fewer: an EAGLE entry at position i depends on token i+1, and the drafter has to
        # observe one more token after the cut.
        return max(min(shared, len(prompt) - 1) - 1, 0) if self.rewinds else 0


class PrefixCache:
    """Keeps at most 16 texts, or two for each slot if that is more. The least recently used goes first.

    Attributes:
        most_bytes: the limit on each device. Unless you set it, it is an eighth of the memory free at the first use.
    """

    def __init__(self, most_bytes: int | None = None) -> None:
        self.most_bytes = most_bytes
        self._entries: list[_Entry] = []  # The most recently used is last.

    def __len__(self) -> int:
        return len(self._entries)

    @property
    def nbytes(self) -> int:
        return sum(entry.nbytes for entry in self._entries)

    def clear(self) -> None:
        self._entries = []

    def weights_of(self, models: PyTree) -> Weights:
        """Returns the key under which these models' texts are filed, so that no other weights ever use them."""
        known = dict.fromkeys(entry.weights for entry in self._entries)
        return next((each for each in known if each.are_those_of(models)), None) or Weights(models)

    def texts(self, weights: Weights) -> list[np.ndarray]:
        return [entry.text for entry in self._entries if entry.weights is weights]

    def find(self, weights: Weights, prompt: np.ndarray) -> Hit:
        """Returns the caches that cover the most of `prompt`."""
        reusable = {entry: entry.reusable(prompt) for entry in self._entries if entry.weights is weights}
        best = max(reversed(reusable), key=reusable.__getitem__, default=None)
        if best is None or not reusable[best]:
            return Hit(None, 0)
        self._entries = [*(entry for entry in self._entries if entry is not best), best]
        return Hit(best.caches, reusable[best])

    def keep(self, weights: Weights, text: np.ndarray, caches: Caches, *, most_texts: int, rewinds: bool) -> None:
        """Adds a text. If its caches can be cut short, it replaces the texts that it extends."""
        shards = ((array.sharding.shard_shape(array.shape), array.dtype.itemsize) for array in jax.tree.leaves(caches))
        new = _Entry(weights, text, caches, rewinds, sum(math.prod(shape) * size for shape, size in shards))
        if new.nbytes > (self.most_bytes or 0):
            return

        def is_replaced(old: _Entry) -> bool:
            return old.weights is weights and np.array_equal(old.text, text[: len(old.text)] if rewinds else text)

        self._entries = [*(each for each in self._entries if not is_replaced(each)), new][-most_texts:]
        while self.nbytes > (self.most_bytes or 0):
            self._entries = self._entries[1:]
