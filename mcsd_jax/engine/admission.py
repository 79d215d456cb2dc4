"""Prefills the prompts that wait for a slot: in order, a few chunks at a time, and each shared beginning only once."""

import collections
import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from mcsd_jax.engine.prefiller import Layout, Prefiller
from mcsd_jax.engine.prefix_cache import Hit, PrefixCache, shared_length
from mcsd_jax.models.prefill import Caches

LOOK_AHEAD = 64  # This many waiting prompts are searched for a shared beginning.
_CHUNKS_PER_STEP = 4

Text = Int[np.ndarray, "length"]


class Ready(NamedTuple):
    """A request whose prompt is prefilled. `cached` of its tokens came from a cached prefix."""

    id: int
    caches: Caches
    cached: int


@dataclasses.dataclass
class _Lane:
    """One text that is being prefilled.

    Attributes:
        ids: the requests that have this text.
        hit: the cached prefix from which its prefill began.
        done: how many tokens `caches` hold.
        fork: the length at which to keep the caches as a prefix too. It is ignored unless it exceeds `done`.
    """

    ids: list[int]
    text: Text
    hit: Hit
    caches: Caches = dataclasses.field(init=False)
    done: int = 0
    fork: int = 0


class Admission:
    """The requests that have no slot yet.

    Args:
        prefix_cache: without one, every prompt is prefilled whole, even one that repeats.
        most_texts: how many texts the prefix cache may hold.

    Attributes:
        ready: the requests that are prefilled, for the caller to take.
    """

    def __init__(self, prefiller: Prefiller, prefix_cache: PrefixCache | None, most_texts: int) -> None:
        self.prefiller, self.shares, self._most_texts = prefiller, prefix_cache is not None, most_texts
        self._prefix_cache = PrefixCache(0) if prefix_cache is None else prefix_cache
        self._weights = self._prefix_cache.weights_of(prefiller.models)
        self._waiting: collections.OrderedDict[int, Sequence[int]] = collections.OrderedDict()
        self._lanes: list[_Lane] = []
        self._layout = Layout(0, 0, 0)
        self.ready: collections.deque[Ready] = collections.deque()

    def ids(self) -> Iterator[int]:
        """Yields the requests in the order in which they should get slots."""
        yield from (ready.id for ready in self.ready)
        yield from (id for lane in self._lanes for id in lane.ids)
        yield from self._waiting

    def add(self, id: int, tokens: Sequence[int]) -> None:
        self._waiting[id] = tokens

    def remove(self, id: int) -> None:
        self._waiting.pop(id, None)
        self.ready = collections.deque(ready for ready in self.ready if ready.id != id)
        for lane in self._lanes:
            lane.ids = [other for other in lane.ids if other != id]
        self._lanes = [lane for lane in self._lanes if lane.ids]

    def advance(self, wanted: int) -> bool:
        """Prefills a bounded number of chunks. Returns false if more are needed before `wanted` requests are ready."""
        chunks = _CHUNKS_PER_STEP
        while len(self.ready) < wanted and (self._lanes or self._waiting):
            if chunks <= 0:
                return False
            if self._lanes:
                chunks -= self._extend(chunks)
            else:
                self._start_lanes()
        return True

    def keep(self, tokens: Sequence[int] | Text, caches: Caches) -> None:
        """Offers the prefix cache a text, whose `caches` hold all of it but its last token."""
        if self.shares:
            rewinds, text = self.prefiller.rewinds(caches), np.array(tokens, np.int32)
            self._prefix_cache.keep(self._weights, text, caches, most_texts=self._most_texts, rewinds=rewinds)

    def _start_lanes(self) -> None:
        """Takes a prompt for each lane, but stops at one that would gain by waiting for an earlier one's caches."""
        lanes: list[_Lane] = []
        while self._waiting:
            id = next(iter(self._waiting))
            text = np.array(self._waiting[id], np.int32)
            if self.shares and lanes and np.array_equal(text, lanes[-1].text):
                lanes[-1].ids.append(id)
            elif len(lanes) == self.prefiller.lanes:
                break
            else:
                hit, chunk = self._prefix_cache.find(self._weights, text), self.prefiller.layout([1, 1]).chunk
                if self.shares and _longest_shared(text, [lane.text for lane in lanes]) > hit.tokens + chunk:
                    break
                lanes.append(_Lane([id], text, hit, done=hit.tokens))
            del self._waiting[id]
        self._layout = self.prefiller.layout([len(lane.text) for lane in lanes])
        for lane in lanes:
            lane.caches = self.prefiller.start(*lane.hit, self._layout.capacity)
            if self.shares and not self.prefiller.rewinds(lane.caches):
                lane.fork = self._fork(lane)
        self._lanes = lanes

    def _fork(self, lane: _Lane) -> int:
        """Caches that cannot be cut short have to be kept at the very token where other texts part from this one."""
        later = (np.array(tokens, np.int32) for tokens in itertools.islice(self._waiting.values(), LOOK_AHEAD))
        texts = (*later, *self._prefix_cache.texts(self._weights))
        shared = _longest_shared(lane.text, [text for text in texts if not np.array_equal(text, lane.text)])
        return shared - 1 if shared > lane.done + self._layout.chunk else 0

    def _extend(self, chunks: int) -> int:
        """Prefills up to that many chunks of each lane, and returns how many it took."""
        lanes, layout = self._lanes, self._layout
        goals = [lane.fork if lane.fork > lane.done else len(lane.text) - 1 for lane in lanes]
        counts = [min(goal, lane.done + chunks * layout.chunk) for lane, goal in zip(lanes, goals, strict=True)]
        taken = max(-((lane.done - count) // layout.chunk) for lane, count in zip(lanes, counts, strict=True))
        extended = self.prefiller.extend(layout, [lane.caches for lane in lanes], [lane.text for lane in lanes], counts)
        for lane, caches, count in zip(lanes, extended, counts, strict=True):
            lane.caches, lane.done = caches, count
            if count == len(lane.text) - 1:
                self.keep(lane.text, caches)
                cached = itertools.chain([lane.hit.tokens], itertools.repeat(count))
                self.ready.extend(map(Ready, lane.ids, itertools.repeat(caches), cached))
            elif count == lane.fork:
                self.keep(lane.text[: count + 1], caches)
                lane.caches = self.prefiller.start(caches, count, layout.capacity)  # The next call writes over these.
        self._lanes = [lane for lane in lanes if lane.done < len(lane.text) - 1]
        return max(taken, 1)


def _longest_shared(text: Text, others: Sequence[Text]) -> int:
    return max((shared_length(text, other) for other in others), default=0)
