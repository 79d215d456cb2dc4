"""Prefills the prompts that wait for a slot: in order, a few chunks at a time, and each shared beginning only once."""

import collections
import contextlib
import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from mcsd_jax.engine.prefiller import Layout, Prefiller
from mcsd_jax.engine.prefix_cache import Hit, PrefixCache
from mcsd_jax.engine.shapes import LEAST_CAPACITY
from mcsd_jax.engine.sharing import ONE_USER, Sharing, Text, shared_length
from mcsd_jax.models.prefill import Caches
from mcsd_jax.system.notes import say

LOOK_AHEAD = 64  # This many waiting prompts are searched for a shared beginning.


class Ready(NamedTuple):
    """A prefilled prompt, whose caches have room for `capacity` tokens. `cached` of them came from a cached prefix."""

    caches: Caches
    capacity: int
    cached: int


class _Prompt(NamedTuple):
    text: Text
    sharing: Sharing

    def shared_with(self, other: "_Prompt") -> int:
        """Returns how many first tokens the two have in common and may share."""
        return self.sharing.usable(other.sharing, shared_length(self.text, other.text))

    def repeats(self, other: "_Prompt") -> bool:
        return len(self.text) == len(other.text) == self.shared_with(other)


@dataclasses.dataclass
class _Lane:
    """One text that is being prefilled.

    Attributes:
        ids: the requests that have this text.
        hit: the cached prefix from which its prefill began.
        done: how many tokens `caches` hold.
        stops: the values of `done` at which to keep the caches as a prefix too.
    """

    ids: dict[int, None]
    prompt: _Prompt
    hit: Hit
    caches: Caches = dataclasses.field(init=False)
    done: int = 0
    stops: Sequence[int] = ()

    @property
    def end(self) -> int:
        """The prompt's last token is left for the first round."""
        return len(self.prompt.text) - 1

    @property
    def goal(self) -> int:
        return min((stop for stop in self.stops if stop > self.done), default=self.end)


class Admission:
    """The requests that have no slot yet.

    Args:
        prefix_cache: without one, every prompt is prefilled whole, even one that repeats.
        most_texts: how many texts the prefix cache may hold.

    Attributes:
        ready: the requests that are prefilled, by id and in order, for the caller to take.
    """

    def __init__(
        self, prefiller: Prefiller, prefix_cache: PrefixCache | None, most_texts: int
    ) -> None:
        self.prefiller = prefiller
        self.shares = prefix_cache is not None
        self._most_texts = most_texts
        self._prefix_cache = PrefixCache(0) if prefix_cache is None else prefix_cache
        self._weights = self._prefix_cache.weights_of(prefiller.models)
        self._waiting: collections.OrderedDict[int, _Prompt] = collections.OrderedDict()
        self._lanes: list[_Lane] = []
        self._layout = Layout(0, 0, 0)
        self.ready: collections.OrderedDict[int, Ready] = collections.OrderedDict()

    def add(self, id: int, tokens: Sequence[int], sharing: Sharing = ONE_USER) -> None:
        self._waiting[id] = _Prompt(np.array(tokens, np.int32), sharing)

    def remove(self, id: int) -> None:
        self._waiting.pop(id, None)
        self.ready.pop(id, None)
        for lane in self._lanes:
            lane.ids.pop(id, None)
        self._lanes = [lane for lane in self._lanes if lane.ids]

    @property
    def has_prompts(self) -> bool:
        """Whether any prompt is still to be prefilled."""
        return bool(self._lanes or self._waiting)

    def advance(self, chunks: int) -> int:
        """Prefills up to that many chunks, and returns how many it took.

        It does nothing while a prompt is `ready`, so no more caches are ever held here than the prefill has lanes.
        """
        taken = 0
        while taken < chunks and self.has_prompts and not self.ready:
            if not self._lanes:
                self._start_lanes()
            taken += self._extend(chunks - taken)
        return taken

    def keep(self, tokens: Sequence[int] | Text, caches: Caches, sharing: Sharing) -> None:
        """Offers the prefix cache a text, whose `caches` hold all of it but its last token."""
        if self.shares:
            text = np.asarray(tokens, np.int32)
            rewinds = self.prefiller.rewinds
            self._prefix_cache.keep(
                self._weights, text, caches, sharing, most_texts=self._most_texts, rewinds=rewinds
            )

    @contextlib.contextmanager
    def keeping(self) -> Iterator[None]:
        """Surrounds the work of keeping a text. No answer depends on that work, so an error in it ends no request."""
        try:
            yield
        except Exception as error:
            # The likeliest cause is a lack of memory, and this frees some.
            self._prefix_cache.clear()
            # The error's message is left out, since it may quote a request.
            say(f"emptied the prefix cache after a {type(error).__name__} while keeping a text")

    def _start_lanes(self) -> None:
        """Takes a prompt for each lane, but stops at one that would gain by waiting for an earlier one's caches."""
        lanes: list[_Lane] = []
        chunk = min(self.prefiller.chunk(self.prefiller.lanes), LEAST_CAPACITY // 2)
        for id, prompt in self._waiting.items():
            if self.shares and lanes and prompt.repeats(lanes[-1].prompt):
                lanes[-1].ids[id] = None
            elif len(lanes) == self.prefiller.lanes:
                break
            else:
                hit = self._prefix_cache.find(self._weights, *prompt)
                if (
                    self.shares
                    and _longest_shared(prompt, (lane.prompt for lane in lanes))
                    > hit.tokens + chunk
                ):
                    break
                lanes.append(_Lane({id: None}, prompt, hit, done=hit.tokens))
        lengths = [len(lane.prompt.text) for lane in lanes]
        lanes = lanes[: self.prefiller.side_by_side(lengths)]
        self._layout = self.prefiller.layout(lengths[: len(lanes)])
        for id in itertools.chain.from_iterable(lane.ids for lane in lanes):
            del self._waiting[id]
        for lane in lanes:
            lane.caches = self.prefiller.start(*lane.hit, self._layout.capacity)
            if self.shares and not self.prefiller.rewinds:
                lane.stops = self._stops(lane)
        self._lanes = lanes

    def _stops(self, lane: _Lane) -> list[int]:
        """Caches that cannot be cut short have to be kept at the very token where other texts part from this one."""
        prompt = lane.prompt
        later = (
            other
            for other in itertools.islice(self._waiting.values(), LOOK_AHEAD)
            if not other.repeats(prompt)
        )
        shared = max(
            _longest_shared(prompt, later),
            self._prefix_cache.longest_shared(self._weights, *prompt),
        )
        is_worth_keeping = shared > lane.done + self._layout.chunk
        forks = (*prompt.sharing.forks, shared) if is_worth_keeping else prompt.sharing.forks
        return [fork - 1 for fork in forks]

    def _extend(self, chunks: int) -> int:
        """Prefills up to that many chunks of each lane, and returns how many it took."""
        lanes = self._lanes
        layout = self._layout
        counts = [min(lane.goal, lane.done + chunks * layout.chunk) for lane in lanes]
        taken = max(
            -((lane.done - count) // layout.chunk)
            for lane, count in zip(lanes, counts, strict=True)
        )
        texts = [lane.prompt.text for lane in lanes]
        extended = self.prefiller.extend(layout, [lane.caches for lane in lanes], texts, counts)
        for lane, caches, count in zip(lanes, extended, counts, strict=True):
            lane.caches = caches
            lane.done = count
            if count == lane.end or count in lane.stops:
                with self.keeping():
                    self.keep(
                        lane.prompt.text[: count + 1], caches, lane.prompt.sharing.cut(count + 1)
                    )
            if count == lane.end:
                for number, id in enumerate(lane.ids):
                    self.ready[id] = Ready(
                        caches, layout.capacity, count if number else lane.hit.tokens
                    )
            elif count in lane.stops:
                # The next call writes over these.
                lane.caches = self.prefiller.start(caches, count, layout.capacity)
        self._lanes = [lane for lane in lanes if lane.done < lane.end]
        return max(taken, 1)


def _longest_shared(prompt: _Prompt, others: Iterable[_Prompt]) -> int:
    return max(map(prompt.shared_with, others), default=0)
