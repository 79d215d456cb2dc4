"""What the running requests and the next few need of the batch, as totals that are kept up to date.

An engine asks for these totals at every admission, so going through the requests would cost more with every slot.
"""

import collections
from collections.abc import Collection
from typing import NamedTuple

from mcsd_jax.engine.generation import Generation
from mcsd_jax.engine.shapes import Widths


class _Need(NamedTuple):
    """What one request needs of the batch: padded widths, KV cache capacity, and token counts for `Demand` to sum."""

    widths: Widths
    capacity: int
    tokens_ahead: int
    tokens_held: int


class Demand:
    """Totals of what the oldest requests need, from which the engine chooses the batch's size and shapes.

    Newer requests are not counted until `look_ahead` reaches them.

    Attributes:
        tokens_ahead, tokens_held: the tokens that those requests are expected to generate, and those that they have.
    """

    def __init__(self, vocab_size: int) -> None:
        self.tokens_ahead = 0
        self.tokens_held = 0
        self._vocab_size = vocab_size
        self._later: collections.OrderedDict[int, Generation] = collections.OrderedDict()
        self._counted: dict[int, _Need] = {}
        self._shapes: collections.Counter[tuple[Widths, int]] = collections.Counter()

    @property
    def capacity(self) -> int:
        return max(capacity for _, capacity in self._shapes)

    @property
    def mean_length(self) -> float:
        return self.tokens_held / len(self._counted)

    @property
    def widths(self) -> Collection[Widths]:
        return {widths for widths, _ in self._shapes}

    def add(self, generation: Generation) -> None:
        self._later[generation.id] = generation

    def look_ahead(self, requests: int) -> None:
        """Adds further requests to the totals, oldest first, until the totals cover that many."""
        while self._later and len(self._counted) < requests:
            self.count(next(iter(self._later.values())))

    def count(self, generation: Generation) -> None:
        """Adds a request's present needs to the totals, replacing what it added before."""
        earlier = self._counted.get(generation.id)
        widths = Widths.of(generation.task, self._vocab_size) if earlier is None else earlier.widths
        self.remove(generation.id)
        need = _Need(widths, generation.capacity, generation.tokens_ahead, generation.length)
        self._counted[generation.id] = need
        self._add_to_totals(need, 1)

    def remove(self, id: int) -> None:
        self._later.pop(id, None)
        if id in self._counted:
            self._add_to_totals(self._counted.pop(id), -1)

    def _add_to_totals(self, need: _Need, times: int) -> None:
        self.tokens_ahead += times * need.tokens_ahead
        self.tokens_held += times * need.tokens_held
        shape = need.widths, need.capacity
        self._shapes[shape] += times
        if not self._shapes[shape]:
            del self._shapes[shape]
