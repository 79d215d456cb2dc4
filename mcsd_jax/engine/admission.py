"""Reading the prompts that wait, in order, and each shared beginning only once."""

import collections
import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from mcsd_jax.draft.plain import NoDrafter
from mcsd_jax.engine.prefix_cache import Hit, PrefixCache, shared_length
from mcsd_jax.engine.programs import Reader
from mcsd_jax.models.prefill import Caches

_LOOK_AHEAD = 64  # prompts that are searched for a shared beginning


class Ready(NamedTuple):
    """A request whose prompt is read. `cached` of its tokens did not have to be."""

    request: int
    reading: Caches
    cached: int


class Admission:
    """The requests that have no slot yet.

    Args:
        prompts: by request.
        prefixes: without it, every prompt is read whole, even one that repeats.
    """

    def __init__(
        self,
        reader: Reader,
        requests: Iterable[int],
        prompts: Sequence[Sequence[int]],
        prefixes: PrefixCache | None,
        slots: int,
    ) -> None:
        self._reader, self._prompts, self._slots, self.shares = reader, prompts, slots, prefixes is not None
        self._prefixes = PrefixCache(0) if prefixes is None else prefixes
        self._weights = self._prefixes.weights_of(reader.models)
        self._waiting = collections.deque(requests)
        self._ready: collections.deque[Ready] = collections.deque()

    def __len__(self) -> int:
        return len(self._waiting) + len(self._ready)

    def pop(self) -> Ready:
        if not self._ready:
            self._read_next()
        return self._ready.popleft()

    def keep(self, text: np.ndarray, reading: Caches) -> None:
        if isinstance(self._reader.models.state_owner, NoDrafter):  # a draft model may have joined for the tail
            reading = reading._replace(draft=None)
        self._prefixes.keep(self._weights, text, reading, slots=self._slots, rewinds=self._reader.rewinds)

    def _read_next(self) -> None:
        """As many prompts as the reader takes, up to one that gains from waiting for an earlier one's reading."""
        texts: list[np.ndarray] = []
        hits: list[Hit] = []
        taken = []
        while self._waiting:
            text = self._text(self._waiting[0])
            if self.shares and texts and np.array_equal(text, texts[-1]):
                taken.append((self._waiting.popleft(), len(texts) - 1, len(text) - 1))
                continue
            if len(texts) == self._reader.lanes:
                break
            hit = self._find(text)
            if self.shares and self._fork(text, texts) > hit.tokens + self._reader.chunk:
                break
            taken.append((self._waiting.popleft(), len(texts), hit.tokens))
            texts.append(text)
            hits.append(self._up_to_fork(text, hit) if self.shares and not self._reader.rewinds else hit)
        readings = self._read(texts, hits)
        self._ready.extend(Ready(request, readings[lane], cached) for request, lane, cached in taken)

    def _up_to_fork(self, text: np.ndarray, hit: Hit) -> Hit:
        """A state that cannot be cut short has to be kept at the very token where other texts part from this one."""
        later = map(self._text, itertools.islice(self._waiting, _LOOK_AHEAD))
        others = [other for other in (*later, *self._prefixes.texts(self._weights)) if not np.array_equal(other, text)]
        if (fork := self._fork(text, others)) <= hit.tokens + self._reader.chunk:
            return hit
        return Hit(self._read([text[:fork]], [hit])[0], fork - 1)

    def _read(self, texts: Sequence[np.ndarray], hits: Sequence[Hit]) -> list[Caches]:
        readings = self._reader.read([self._reader.resumed(*hit) for hit in hits], texts)
        for text, reading in zip(texts, readings, strict=True):
            self.keep(text, reading)
        return readings

    def _find(self, text: np.ndarray) -> Hit:
        return self._prefixes.find(self._weights, text, rewinds=self._reader.rewinds)

    def _text(self, request: int) -> np.ndarray:
        return np.array(self._prompts[request], np.int32)

    @staticmethod
    def _fork(text: np.ndarray, others: Sequence[np.ndarray]) -> int:
        return max((shared_length(text, other) for other in others), default=0)
