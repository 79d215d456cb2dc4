"""The caches of recent texts, kept so that a prompt which begins alike is not prefilled again."""

import bisect
import collections
import dataclasses
import math
import operator
import weakref
from collections.abc import Hashable, Iterator
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import PyTree

from mcsd_jax.engine.sharing import ONE_USER, Sharing, Text, shared_length
from mcsd_jax.models.prefill import Caches
from mcsd_jax.system.structures import Structure


class Weights:
    """Identifies a set of weights by weak references, so that a cached prefix is never used with other weights."""

    def __init__(self, models: PyTree) -> None:
        leaves, structure = jax.tree.flatten(models)
        self._structure = Structure(structure)
        self._leaves = [
            weakref.ref(leaf) if isinstance(leaf, jax.Array | np.ndarray) else leaf
            for leaf in leaves
        ]

    def are_those_of(self, models: PyTree) -> bool:
        leaves, structure = jax.tree.flatten(models)
        pairs = zip(self._leaves, leaves, strict=True)
        return self._structure == Structure(structure) and all(
            (held() if isinstance(held, weakref.ref) else held) is leaf for held, leaf in pairs
        )


class Hit(NamedTuple):
    """A look-up in the prefix cache: the best KV caches for a prompt, if any, and the tokens of prefill they save."""

    caches: Caches | None
    tokens: int


@dataclasses.dataclass(frozen=True, eq=False)
class _Entry:
    """One cached text. `caches` hold all of it but its last token. If `rewinds`, they can be cut back to any prefix."""

    weights: Weights
    packed: bytes
    sharing: Sharing
    caches: Caches
    rewinds: bool
    nbytes: int

    @property
    def text(self) -> Text:
        return np.frombuffer(self.packed, np.int32)

    def reusable(self, shared: int, prompt_length: int) -> int:
        """Returns how many tokens of prefill this entry saves a prompt that shares its first `shared` tokens."""
        if shared == len(self.text):
            return shared - 1
        # Caches that are cut short give one token fewer than is shared. An EAGLE drafter's KV entry at position i
        # depends on token i+1, and a drafter has to observe one more token after the cut.
        return max(min(shared, prompt_length - 1) - 1, 0) if self.rewinds else 0


class _Match(NamedTuple):
    """A cached text, and the length of the prefix that a prompt has in common with it and may reuse."""

    entry: _Entry
    shared: int


# Texts with the same weights, `prompt_cache_key` and owner (their sender) may share any prefix.
_Bucket = tuple[Weights, str | None, Hashable]
# A break is a point, such as a message's end, up to which other clients may reuse a text. Its key has the weights, the
# `prompt_cache_key` and a digest of the tokens before it.
_Break = tuple[Weights, str | None, bytes]
_PACKED = operator.attrgetter("packed")


class _Index:
    """Finds the entries that share a prefix with a text, without scanning the others.

    The texts of one owner (a sender) are sorted, which puts those that begin alike side by side. Other owners' texts
    are found only by digests of their prefixes up to a break, such as a message's end. So a look-up cannot reveal
    where two owners' texts differ between breaks.
    """

    def __init__(self) -> None:
        self._sorted: dict[_Bucket, list[_Entry]] = {}
        self._with_break: dict[_Break, dict[_Entry, None]] = {}
        self._ending_at: dict[_Break, _Entry] = {}

    def add(self, entry: _Entry) -> None:
        bisect.insort(
            self._sorted.setdefault(_bucket(entry.weights, entry.sharing), []), entry, key=_PACKED
        )
        for length, name in _breaks(entry.weights, entry.sharing):
            self._with_break.setdefault(name, {})[entry] = None
            if length == len(entry.text):
                self._ending_at[name] = entry

    def remove(self, entry: _Entry) -> None:
        bucket = _bucket(entry.weights, entry.sharing)
        entries = self._sorted[bucket]
        del entries[bisect.bisect_left(entries, entry.packed, key=_PACKED)]
        if not entries:
            del self._sorted[bucket]
        for length, name in _breaks(entry.weights, entry.sharing):
            del self._with_break[name][entry]
            if not self._with_break[name]:
                del self._with_break[name]
            if length == len(entry.text):
                del self._ending_at[name]

    def matches(self, weights: Weights, text: Text, sharing: Sharing) -> Iterator[_Match]:
        """Yields candidates for `text`: the entry with the longest shared prefix, and every entry that is a prefix
        of `text`.

        It may yield a few others too.
        """
        entries = self._sorted.get(_bucket(weights, sharing), [])
        place = bisect.bisect_right(entries, _packed(text), key=_PACKED)
        if place < len(entries):
            yield _Match(entries[place], shared_length(entries[place].text, text))
        while place:
            entry = entries[place - 1]
            shared = shared_length(entry.text, text)
            yield _Match(entry, shared)
            # An earlier entry can be a prefix of `text` only if it is a prefix of these shared tokens, so skip to
            # those.
            place = bisect.bisect_right(entries, _packed(text[:shared]), hi=place - 1, key=_PACKED)
        for length, name in _breaks(weights, sharing):
            if name in self._with_break:
                yield _Match(
                    self._ending_at.get(name) or next(reversed(self._with_break[name])), length
                )


class PrefixCache:
    """The KV caches of recent texts, so that a prompt which begins alike is not prefilled again.

    It keeps at most 16 texts, or two for each slot if that is more, and evicts the least recently used.

    Attributes:
        most_bytes: the limit on each device. Unless you set it, it is an eighth of the memory free at the first use.
        nbytes: what the texts' caches take on each device.
    """

    def __init__(self, most_bytes: int | None = None) -> None:
        self.most_bytes = most_bytes
        self.clear()

    def __len__(self) -> int:
        return len(self._entries)

    def clear(self) -> None:
        self.nbytes = 0
        # The entries are in order of use, so the first is the next to be evicted.
        self._entries: collections.OrderedDict[_Entry, None] = collections.OrderedDict()
        self._index = _Index()

    def weights_of(self, models: PyTree) -> Weights:
        """Returns the key under which these models' texts are filed, so that no other weights ever use them."""
        known = dict.fromkeys(entry.weights for entry in self._entries)
        return next((each for each in known if each.are_those_of(models)), None) or Weights(models)

    def longest_shared(self, weights: Weights, prompt: Text, sharing: Sharing) -> int:
        """Returns the longest prefix, in tokens, that `prompt` may share with any cached text.

        Unlike `find`, it also counts a text whose caches cannot be cut back to that prefix.
        """
        return max(
            (match.shared for match in self._index.matches(weights, prompt, sharing)), default=0
        )

    def find(self, weights: Weights, prompt: Text, sharing: Sharing = ONE_USER) -> Hit:
        """Returns the caches that cover the most of `prompt`."""
        matches = self._index.matches(weights, prompt, sharing)
        saved = ((entry.reusable(shared, len(prompt)), entry) for entry, shared in matches)
        tokens, best = max(saved, key=operator.itemgetter(0), default=(0, None))
        if best is None or not tokens:
            return Hit(None, 0)
        self._entries.move_to_end(best)
        return Hit(best.caches, tokens)

    def keep(
        self,
        weights: Weights,
        text: Text,
        caches: Caches,
        sharing: Sharing = ONE_USER,
        *,
        max_texts: int,
        rewinds: bool,
    ) -> None:
        """Adds a text with its KV caches, and evicts entries to stay within the limits.

        With `rewinds`, the caches can be cut back to any prefix, so entries that are prefixes of the text are dropped.
        """
        shards = (
            (array.sharding.shard_shape(array.shape), array.dtype.itemsize)
            for array in jax.tree.leaves(caches)
        )
        nbytes = sum(math.prod(shape) * size for shape, size in shards)
        most_bytes = self.most_bytes or 0
        if nbytes > most_bytes:
            return
        matches = self._index.matches(weights, text, sharing)
        extended = {entry for entry, shared in matches if shared == len(entry.text)}
        for entry in extended:
            if rewinds or len(entry.text) == len(text):
                self._remove(entry)
        new = _Entry(weights, _packed(text), sharing, caches, rewinds, nbytes)
        self._entries[new] = None
        self._index.add(new)
        self.nbytes += nbytes
        # A chat's next turn may need only the shorter prefixes that were saved along this text. Looking them up marks
        # them as more recently used than the text itself, so they are evicted later.
        for fork in sharing.forks:
            self.find(weights, text[:fork], sharing.cut(fork))
        while len(self._entries) > max_texts or self.nbytes > most_bytes:
            self._remove(next(iter(self._entries)))

    def _remove(self, entry: _Entry) -> None:
        del self._entries[entry]
        self._index.remove(entry)
        self.nbytes -= entry.nbytes


def _packed(text: Text) -> bytes:
    return np.asarray(text, np.int32).tobytes()


def _bucket(weights: Weights, sharing: Sharing) -> _Bucket:
    return weights, sharing.key, sharing.owner


def _breaks(weights: Weights, sharing: Sharing) -> Iterator[tuple[int, _Break]]:
    return ((length, (weights, sharing.key, digest)) for length, digest in sharing.breaks.items())
