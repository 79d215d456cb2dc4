"""The host's driver: it gives each request a slot as soon as one is free.

Every decision follows from the requests and their tokens, and none from a clock, so several hosts stay in step.
"""

import dataclasses
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np

from mcsd_jax.decode.decoder import Decoder
from mcsd_jax.decode.result import RUNNING, FinishReason, Result
from mcsd_jax.decode.slots import before_the_tail
from mcsd_jax.decode.state import Rows
from mcsd_jax.engine.admission import Admission
from mcsd_jax.engine.batches import bucket
from mcsd_jax.engine.prefix_cache import PrefixCache
from mcsd_jax.engine.programs import Reader, Slots
from mcsd_jax.models.protocol import placement_of, platform_of

_FAULTS = (FinishReason.NONFINITE, FinishReason.INVALID)


class Update(NamedTuple):
    """What is new of one request.

    Attributes:
        news: its result with no batch axis and no prompt, and with only the tokens that no earlier update had.
        cached: the tokens of its prompt that were not read again.
    """

    request: int
    news: Result
    cached: int


@dataclasses.dataclass
class _Owner:
    request: int
    cached: int
    tokens: list[int] = dataclasses.field(default_factory=list)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Scheduler:
    """Decodes some requests, `slots` at a time.

    Attributes:
        prompts, row_of: each request's tokens, and its one row of settings. All rows have one width.
        by_rounds: whether the host hears of every round, and not only of the rows that end.
    """

    decoder: Decoder
    requests: Sequence[int]
    prompts: Sequence[Sequence[int]]
    row_of: Callable[[int], Rows]
    slots: int
    prefixes: PrefixCache | None = None
    by_rounds: bool = False

    def updates(self, is_stopped: Callable[[int], bool] = lambda _: False) -> Iterator[Update]:
        """Until every request has ended. After each of its updates, `is_stopped` may end one."""
        reader, slots, rooms = self._start()
        waiting = Admission(reader, self.requests, self.prompts, self.prefixes, self.slots)
        owners: dict[int, _Owner] = {}
        while waiting or owners:
            for slot in [slot for slot in range(self.slots) if slot not in owners][: len(waiting)]:
                request, reading, cached = waiting.pop()
                slots.admit(slot, self.row_of(request), reading)
                owners[slot] = _Owner(request, cached)
            if slots.decoder is not self.decoder and not waiting and len(owners) <= (self.decoder.tail_rows or 0):
                slots, owners = self._tail(slots, list(owners)), dict(enumerate(owners.values()))
            latest = slots.run(np.isin(np.arange(len(slots)), list(owners)), rooms[0], one_round=self.by_rounds)
            for slot, owner in list(owners.items()):
                reason = latest.finish_reason[slot]
                if reason == RUNNING and not self.by_rounds:
                    continue
                news = jax.tree.map(operator.itemgetter(slot), latest) if self.by_rounds else slots.answer(slot)
                news = _first_tokens(news, int(news.lengths) - len(owner.tokens))
                owner.tokens += news.tokens.tolist()
                if reason not in (RUNNING, *_FAULTS):  # first, since the caller may leave at the end
                    self._keep(waiting, slots, slot, owner)
                yield Update(owner.request, news, owner.cached)
                if reason != RUNNING or is_stopped(owner.request):
                    if reason == RUNNING:
                        self._keep(waiting, slots, slot, owner)
                    del owners[slot]
            while any(latest.lengths[slot] > rooms[0] for slot in owners):
                rooms = rooms[1:]
                slots.grow(self._capacity(rooms[0]))

    def warm_up(self) -> None:
        """Run each program that a run begins or ends with, since kernels set themselves up on first use."""
        (reader, slots, rooms), row = self._start(), self.row_of(self.requests[0])
        brief = dataclasses.replace(row, lengths=row.lengths.clip(max=3), budgets=row.budgets.clip(max=1))
        text = np.array(self.prompts[self.requests[0]][:3], np.int32)
        [reading] = reader.read([reader.resumed(reader.resumed(None, 0), 0)], [text])
        slots.admit(0, brief, reading)
        for each in [slots, *([] if slots.decoder is self.decoder else [self._tail(slots, [0])])]:
            each.run(np.arange(len(each)) == 0, rooms[0], one_round=self.by_rounds)
            jax.block_until_ready((each.answer(0), each.reading(0)))

    def working_bytes(self) -> int:
        """Compiles the two large programs. The most that either needs on a device, besides the weights."""
        reader, slots, _ = self._start()
        return max(reader.working_bytes(), slots.working_bytes(one_round=self.by_rounds))

    def _start(self) -> tuple[Reader, Slots, list[int]]:
        """The last is the new tokens that the caches have room for, at first and after each time that they grow."""
        decoder, like = self.decoder, self.row_of(self.requests[0])
        platform, ways = platform_of(decoder.target), placement_of(decoder.target).data_ways
        grows = self.by_rounds or platform.starts_small
        rooms = platform.cache_rooms(decoder.max_new_tokens) if grows else [decoder.max_new_tokens]
        first = before_the_tail(decoder) if (decoder.tail_rows or self.slots) < self.slots else decoder
        different = len({tuple(self.prompts[request]) for request in self.requests[: 4 * self.slots]})
        # Each part of the data axis holds a copy of every reading, so a wide axis gets only one lane a part.
        lanes = min(ways * max(platform.lanes // ways, 1), self.slots, bucket(different))
        capacity = self._capacity(rooms[0])
        reader = Reader(first, lanes, like.prompts.shape[1], capacity)
        return reader, Slots.empty(first, like, self.slots, capacity), rooms

    def _capacity(self, room: int) -> int:
        return self.decoder.capacity(self.row_of(self.requests[0]).prompts.shape[1], room)

    def _tail(self, slots: Slots, owned: list[int]) -> Slots:
        count = self.decoder.tail_rows or 0
        return slots.tail(
            self.decoder, np.resize(owned, count + -count % placement_of(self.decoder.target).data_ways).tolist()
        )

    def _keep(self, waiting: Admission, slots: Slots, slot: int, owner: _Owner) -> None:
        """For a chat's next turn."""
        if waiting.shares:
            waiting.keep(np.array([*self.prompts[owner.request], *owner.tokens], np.int32), slots.reading(slot))


def _first_tokens(news: Result, count: int) -> Result:
    return jax.tree.map(lambda array: array[:count] if array.ndim else array, news)
