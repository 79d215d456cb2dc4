"""The programs with which the host prefills prompts, each into caches of its own."""

import functools
import itertools
from collections.abc import Collection, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from mcsd_jax.core.arrays import power_of_two
from mcsd_jax.engine.programs import Caller, program
from mcsd_jax.engine.shapes import LEAST_CAPACITY, capacity_for
from mcsd_jax.models.cache import groups
from mcsd_jax.models.prefill import Caches, Observer, continue_prefill
from mcsd_jax.models.protocol import Model, placement_of, platform_of


class _Models(NamedTuple):
    target: Model
    observer: Observer


class Layout(NamedTuple):
    """The shapes of a prefill program: prompts side by side, their tokens in each call, and the caches' capacity."""

    lanes: int
    chunk: int
    capacity: int


class Prefiller:
    """Prefills the target, and keeps the state of an `observer`, such as a drafter, beside it.

    Attributes:
        lanes: the most prompts that it takes side by side.
    """

    def __init__(self, target: Model, observer: Observer, most_lanes: int) -> None:
        self.models, self._platform, placement = _Models(target, observer), platform_of(target), placement_of(target)
        # Each part of a mesh's data axis holds a copy of every prompt's caches, so a wide axis gets one lane a part.
        self._ways = placement.data_ways
        self.lanes = min(self._ways * max(self._platform.lanes // self._ways, 1), most_lanes)
        self._call = Caller(self.models, placement)
        self._placed = self._call.placing_like(lambda: self._call(_blank, capacity=LEAST_CAPACITY))

    def layout(self, lengths: Sequence[int]) -> Layout:
        """Returns the shapes for prompts of these lengths. A lone prompt does not pay for idle lanes."""
        lanes = self.lanes if len(lengths) > 1 else 1
        chunk = self._platform.prefill_chunk(lanes if lanes % self._ways else lanes // self._ways)
        chunk = min(chunk, power_of_two(max(lengths), LEAST_CAPACITY // 2))
        return Layout(lanes, chunk, capacity_for(max(lengths), chunk, self.models.target.context_length))

    def start(self, earlier: Caches | None, kept: int, capacity: int) -> Caches:
        """Returns a copy of the first `kept` tokens of `earlier` caches, or blank caches if there are none."""
        if earlier is None:
            return self._placed(self._call(_blank, capacity=capacity))
        return self._placed(self._call(_cut, earlier, np.int32(kept), capacity=capacity))

    def extend(
        self, layout: Layout, caches: Sequence[Caches], texts: Sequence[np.ndarray], counts: Sequence[int]
    ) -> list[Caches]:
        """Returns caches that hold the first `counts` tokens of each text. It writes over the given `caches`."""
        extended = self._call(_prefill, *self._arguments(layout, caches, texts, counts), chunk=layout.chunk)
        return [self._placed(each) for each in extended[: len(texts)]]

    def warm_up(self, layouts: Collection[Layout], capacities: Collection[int] = ()) -> list[Caches]:
        """Compiles the prefill in each layout, also after a cached prefix with any of theirs or of these `capacities`.

        Returns:
            For each layout, the caches of a text of two tokens.
        """
        every_capacity = {*capacities, *(layout.capacity for layout in layouts)}
        for earlier, layout in itertools.product(sorted(every_capacity), sorted(layouts)):
            jax.block_until_ready(self.start(self.start(None, 0, earlier), 0, layout.capacity))
        text = np.zeros(2, np.int32)
        return [self.extend(each, [self.start(None, 0, each.capacity)], [text], [1])[0] for each in sorted(layouts)]

    def working_bytes(self, layout: Layout) -> int:
        return self._call.working_bytes(_prefill, *self._arguments(layout, [], [], []), chunk=layout.chunk)

    @functools.cached_property
    def rewinds(self) -> bool:
        """Whether a text's caches can be cut short, to serve any text that begins alike."""
        with placement_of(self.models.target).auto_context():
            caches = jax.eval_shape(lambda: Caches.blank(*self.models, 1, LEAST_CAPACITY))
        draft_rewinds = self.models.observer.rewinds or not jax.tree.leaves(caches.draft)
        return draft_rewinds and all(group.rewinds for group in groups.groups(caches))

    def _arguments(
        self, layout: Layout, caches: Sequence[Caches], texts: Sequence[np.ndarray], counts: Sequence[int]
    ) -> tuple[list[Caches], np.ndarray, np.ndarray]:
        tokens, idle = np.full((layout.lanes, layout.capacity), -1, np.int32), layout.lanes - len(texts)
        for row, text in zip(tokens, texts, strict=False):
            row[: len(text)] = text
        blanks = [self.start(None, 0, layout.capacity) for _ in range(idle)]
        return [*caches, *blanks], tokens, np.array([*counts, *[0] * idle], np.int32)


@program("capacity")
def _blank(models: _Models, *, capacity: int) -> Caches:
    return Caches.blank(*models, 1, capacity)


@program("capacity")
def _cut(models: _Models, earlier: Caches, kept: Int[Array, ""], *, capacity: int) -> Caches:
    return groups.map_groups(lambda group: group.rewound(kept), earlier.resized(*models, capacity))


@program("chunk", donates=True, doing="the prefill")
def _prefill(models: _Models, rows: list[Caches], tokens: Array, counts: Array, *, chunk: int) -> list[Caches]:
    lanes, caches = len(rows), rows[0]
    if lanes > 1:
        caches = groups.repeated(caches, lanes)
        for lane in range(1, lanes):
            caches = groups.with_rows(caches, lane, rows[lane])
    given = placement_of(models.target).constrain((tokens, counts), "batch")
    caches = continue_prefill(*models, caches, *given, chunk=chunk, most=tokens.shape[1])
    return [groups.take(caches, jnp.array([lane])) for lane in range(lanes)] if lanes > 1 else [caches]
