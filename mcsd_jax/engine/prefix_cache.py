"""Texts that the models have read, kept so that a prompt which begins alike is not read again."""

import dataclasses
import math
import weakref
from typing import Any, NamedTuple

import jax
import numpy as np

from mcsd_jax.models.prefill import Caches

_LEAST_TEXTS = 16


def shared_length(first: np.ndarray, second: np.ndarray) -> int:
    length = min(len(first), len(second))
    return int(np.append(first[:length] != second[:length], True).argmax())


def reusable(known: np.ndarray, prompt: np.ndarray, rewinds: bool) -> int:
    """The tokens of `prompt` that a reading of `known` spares. A reading holds all of a text but its last token."""
    shared = shared_length(known, prompt)
    if shared == len(known):
        return shared - 1
    # A drafter pairs a token with the next, and needs one more to follow the cut.
    return max(min(shared, len(prompt) - 1, len(known) - 1) - 1, 0) if rewinds else 0


class Weights:
    """Tells whether some models still have the very same arrays, without keeping those alive."""

    def __init__(self, models: Any) -> None:
        leaves, self._structure = jax.tree.flatten(models)
        self._leaves = [weakref.ref(leaf) if isinstance(leaf, jax.Array | np.ndarray) else leaf for leaf in leaves]

    def are_those_of(self, models: Any) -> bool:
        structure: Any
        leaves, structure = jax.tree.flatten(models)
        pairs = zip(self._leaves, leaves, strict=True)
        return structure == self._structure and all(
            (held() if isinstance(held, weakref.ref) else held) is leaf for held, leaf in pairs
        )


class Hit(NamedTuple):
    reading: Caches | None
    tokens: int


@dataclasses.dataclass(frozen=True, eq=False)
class _Entry:
    weights: Weights
    text: np.ndarray
    reading: Caches
    nbytes: int


class PrefixCache:
    """Keeps at most 16 texts, or two for each slot if that is more. The least recently used goes first.

    Attributes:
        most_bytes: on each device. Unless you set it, an eighth of the memory that is free at its first use.
    """

    def __init__(self, most_bytes: int | None = None) -> None:
        self.most_bytes = most_bytes
        self._entries: list[_Entry] = []  # the latest used is last

    def __len__(self) -> int:
        return len(self._entries)

    @property
    def nbytes(self) -> int:
        return sum(entry.nbytes for entry in self._entries)

    def clear(self) -> None:
        self._entries = []

    def weights_of(self, models: Any) -> Weights:
        """What its texts are filed under, so that none is ever used with other weights than those that read it."""
        known = dict.fromkeys(entry.weights for entry in self._entries)
        return next((each for each in known if each.are_those_of(models)), None) or Weights(models)

    def texts(self, weights: Weights) -> list[np.ndarray]:
        return [entry.text for entry in self._entries if entry.weights is weights]

    def find(self, weights: Weights, prompt: np.ndarray, *, rewinds: bool) -> Hit:
        """The reading that spares the most of `prompt`."""
        spared = {entry: reusable(entry.text, prompt, rewinds) for entry in self._entries if entry.weights is weights}
        best = max(reversed(spared), key=spared.__getitem__, default=None)
        if best is None or not spared[best]:
            return Hit(None, 0)
        self._entries = [*(entry for entry in self._entries if entry is not best), best]
        return Hit(best.reading, spared[best])

    def keep(self, weights: Weights, text: np.ndarray, reading: Caches, *, slots: int, rewinds: bool) -> None:
        """If it `rewinds`, it replaces the texts that it extends, since those can be cut from it."""
        shards = ((array.sharding.shard_shape(array.shape), array.dtype.itemsize) for array in jax.tree.leaves(reading))
        new = _Entry(weights, text, reading, sum(math.prod(shape) * size for shape, size in shards))
        if new.nbytes > (self.most_bytes or 0):
            return

        def is_replaced(old: _Entry) -> bool:
            return old.weights is weights and np.array_equal(old.text, text[: len(old.text)] if rewinds else text)

        others = (each for each in self._entries if not is_replaced(each))
        self._entries = [*others, new][-max(_LEAST_TEXTS, 2 * slots) :]
        while self.nbytes > (self.most_bytes or 0):
            self._entries = self._entries[1:]
