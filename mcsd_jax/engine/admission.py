"""Prefills the prompts that wait for a slot: in order, a few chunks at a time, and each shared prefix only once."""

import collections
import contextlib
import dataclasses
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from mcsd_jax.engine.prefiller import Layout, Prefiller
from mcsd_jax.engine.prefix_cache import Hit, PrefixCache
from mcsd_jax.engine.shapes import MIN_CAPACITY
from mcsd_jax.engine.sharing import ONE_USER, Sharing, Text, shared_length
from mcsd_jax.models.prefill import Caches
from mcsd_jax.system.notes import say

LOOK_AHEAD = 64  # This many waiting prompts are searched for a shared prefix.


class Ready(NamedTuple):
    """A prefilled prompt that waits for a slot.

    Its caches have room for `capacity` tokens, and `cached` of the prompt's tokens came from the prefix cache.
    """

    caches: Caches
    capacity: int
    cached: int


class _Prompt(NamedTuple):
    text: Text
    sharing: Sharing

    def shared_with(self, other: "_Prompt") -> int:
        """Returns the length of the prefix that the two prompts have in common, and whose KV cache they may share."""
        return self.sharing.usable(other.sharing, shared_length(self.text, other.text))

    def repeats(self, other: "_Prompt") -> bool:
        return len(self.text) == len(other.text) == self.shared_with(other)


@dataclasses.dataclass
class _PrefillRow:
    """One text that is being prefilled.

    Attributes:
        ids: the requests that have this text.
        hit: the cached prefix from which its prefill began.
        done: how many tokens `caches` hold.
        stops: the values of `done` at which the caches so far are also saved in the prefix cache.
    """

    ids: dict[int, None]
    prompt: _Prompt
    hit: Hit
    caches: Caches = dataclasses.field(init=False)
    done: int = 0
    stops: Sequence[int] = ()

    @property
    def end(self) -> int:
        """How many tokens to prefill: all but the prompt's last, which the first round feeds to the model."""
        return len(self.prompt.text) - 1

    @property
    def goal(self) -> int:
        return min((stop for stop in self.stops if stop > self.done), default=self.end)


class Admission:
    """Queues the requests that have no slot in the batch yet, and prefills their prompts.

    Args:
        prefix_cache: without one, every prompt is prefilled whole, even one that repeats.
        max_texts: how many texts the prefix cache may hold.

    Attributes:
        ready: the requests that are prefilled, by id and in order, for the caller to take.
    """

    def __init__(
        self, prefiller: Prefiller, prefix_cache: PrefixCache | None, max_texts: int
    ) -> None:
        self.prefiller = prefiller
        self.shares = prefix_cache is not None
        self._max_texts = max_texts
        self._prefix_cache = PrefixCache(0) if prefix_cache is None else prefix_cache
        self._weights = self._prefix_cache.weights_of(prefiller.models)
        self._waiting: collections.OrderedDict[int, _Prompt] = collections.OrderedDict()
        self._prefill_rows: list[_PrefillRow] = []
        self._layout = Layout(0, 0, 0)
        self.ready: collections.OrderedDict[int, Ready] = collections.OrderedDict()

    def add(self, id: int, tokens: Sequence[int], sharing: Sharing = ONE_USER) -> None:
        self._waiting[id] = _Prompt(np.array(tokens, np.int32), sharing)

    def remove(self, id: int) -> None:
        self._waiting.pop(id, None)
        self.ready.pop(id, None)
        for row in self._prefill_rows:
            row.ids.pop(id, None)
        self._prefill_rows = [row for row in self._prefill_rows if row.ids]

    @property
    def has_prompts(self) -> bool:
        """Whether any prompt is still to be prefilled."""
        return bool(self._prefill_rows or self._waiting)

    def advance(self, chunks: int) -> int:
        """Prefills up to that many chunks of the waiting prompts, and returns how many chunks were run.

        It does nothing while a prefilled prompt waits for a slot, so this object never holds more than one prefill's
        caches.
        """
        taken = 0
        while taken < chunks and self.has_prompts and not self.ready:
            if not self._prefill_rows:
                self._start_prefill()
            taken += self._extend(chunks - taken)
        return taken

    def keep(self, tokens: Sequence[int] | Text, caches: Caches, sharing: Sharing) -> None:
        """Offers a text to the prefix cache. `caches` must hold every token of the text but the last."""
        if self.shares:
            text = np.asarray(tokens, np.int32)
            rewinds = self.prefiller.rewinds
            self._prefix_cache.keep(
                self._weights, text, caches, sharing, max_texts=self._max_texts, rewinds=rewinds
            )

    @contextlib.contextmanager
    def keeping(self) -> Iterator[None]:
        """A context for adding to the prefix cache, in which an error empties that cache and is not raised.

        No answer depends on the prefix cache, so none should fail because of it.
        """
        try:
            yield
        except Exception as error:
            # The likeliest cause is a lack of memory, and this frees some.
            self._prefix_cache.clear()
            # The error's message is left out, since it may quote a request.
            say(f"emptied the prefix cache after a {type(error).__name__} while keeping a text")

    def _start_prefill(self) -> None:
        """Starts prefilling the next few waiting prompts, as one batch.

        The batch ends before any prompt that shares a long prefix with an earlier one in it. By waiting, that prompt
        can take the prefix from the prefix cache.
        """
        prefill_rows: list[_PrefillRow] = []
        chunk = min(self.prefiller.chunk(self.prefiller.prefill_rows), MIN_CAPACITY // 2)
        for id, prompt in self._waiting.items():
            if self.shares and prefill_rows and prompt.repeats(prefill_rows[-1].prompt):
                prefill_rows[-1].ids[id] = None
            elif len(prefill_rows) == self.prefiller.prefill_rows:
                break
            else:
                hit = self._prefix_cache.find(self._weights, *prompt)
                if (
                    self.shares
                    and _longest_shared(prompt, (row.prompt for row in prefill_rows))
                    > hit.tokens + chunk
                ):
                    break
                prefill_rows.append(_PrefillRow({id: None}, prompt, hit, done=hit.tokens))
        lengths = [len(row.prompt.text) for row in prefill_rows]
        prefill_rows = prefill_rows[: self.prefiller.side_by_side(lengths)]
        self._layout = self.prefiller.layout(lengths[: len(prefill_rows)])
        for id in itertools.chain.from_iterable(row.ids for row in prefill_rows):
            del self._waiting[id]
        for row in prefill_rows:
            row.caches = self.prefiller.start(*row.hit, self._layout.capacity)
            if self.shares and not self.prefiller.rewinds:
                row.stops = self._stops(row)
        self._prefill_rows = prefill_rows

    def _stops(self, row: _PrefillRow) -> list[int]:
        """Returns the token counts at which to copy this prompt's caches into the prefix cache.

        A recurrent state or a sliding window cannot be cut short later. So it has to be saved at the very token
        where another text branches off from this one.
        """
        prompt = row.prompt
        later = (
            other
            for other in itertools.islice(self._waiting.values(), LOOK_AHEAD)
            if not other.repeats(prompt)
        )
        shared = max(
            _longest_shared(prompt, later),
            self._prefix_cache.longest_shared(self._weights, *prompt),
        )
        is_worth_keeping = shared > row.done + self._layout.chunk
        forks = (*prompt.sharing.forks, shared) if is_worth_keeping else prompt.sharing.forks
        return [fork - 1 for fork in forks]

    def _extend(self, chunks: int) -> int:
        """Prefills up to that many chunks of each prompt that is under way, and returns how many chunks were run."""
        prefill_rows = self._prefill_rows
        layout = self._layout
        counts = [min(row.goal, row.done + chunks * layout.chunk) for row in prefill_rows]
        taken = max(
            math.ceil((count - row.done) / layout.chunk)
            for row, count in zip(prefill_rows, counts, strict=True)
        )
        texts = [row.prompt.text for row in prefill_rows]
        extended = self.prefiller.extend(
            layout, [row.caches for row in prefill_rows], texts, counts
        )
        for row, caches, count in zip(prefill_rows, extended, counts, strict=True):
            row.caches = caches
            row.done = count
            if count == row.end or count in row.stops:
                with self.keeping():
                    self.keep(
                        row.prompt.text[: count + 1], caches, row.prompt.sharing.cut(count + 1)
                    )
            if count == row.end:
                for number, id in enumerate(row.ids):
                    self.ready[id] = Ready(
                        caches, layout.capacity, count if number else row.hit.tokens
                    )
            elif count in row.stops:
                # The prefix cache now holds these caches, and the next prefill call would overwrite them. So the row
                # goes on with a copy.
                row.caches = self.prefiller.start(caches, count, layout.capacity)
        self._prefill_rows = [row for row in prefill_rows if row.done < row.end]
        return max(taken, 1)


def _longest_shared(prompt: _Prompt, others: Iterable[_Prompt]) -> int:
    return max(map(prompt.shared_with, others), default=0)
