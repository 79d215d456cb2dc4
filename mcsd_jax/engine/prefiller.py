"""The programs with which the host prefills prompts, each into caches of its own."""

import copy
import functools
from collections.abc import Collection, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from mcsd_jax.core.arrays import power_of_two
from mcsd_jax.engine.programs import Caller, program
from mcsd_jax.engine.shapes import MIN_CAPACITY, capacity_for
from mcsd_jax.kernels.billing import chunks_per_prefill_call
from mcsd_jax.models.cache import groups
from mcsd_jax.models.prefill import Caches, Observer, continue_prefill, prefill_chunk
from mcsd_jax.models.protocol import Model, backbone, placement_of, platform_of

_CHUNKS_PER_STEP = 4
# A longer prompt is prefilled alone: it keeps a device busy by itself, and several would take much memory.
_LONGEST_SIDE_BY_SIDE = 1024


class _Models(NamedTuple):
    target: Model
    observer: Observer


class Layout(NamedTuple):
    """The shapes of a prefill program: its batch size, the tokens per prompt in a call, and the KV cache capacity."""

    prefill_rows: int
    chunk: int
    capacity: int


class Prefiller:
    """Prefills prompts into the target's KV cache, and into the state of an `observer` such as a drafter.

    Attributes:
        prefill_rows: the most prompts that it takes side by side.
        chunks_per_step: the most prefill calls between two rounds, so that a long prompt does not stall the answers.
        compiled: if this is set, only these program shapes are used, so that no request waits for a compilation.
    """

    def __init__(self, target: Model, observer: Observer, max_prefill_rows: int) -> None:
        placement = placement_of(target)
        self.models = _Models(target, observer)
        self.compiled: Collection[Layout] | None = None
        self._platform = platform_of(target)
        self.chunks_per_step = max(
            _CHUNKS_PER_STEP // chunks_per_prefill_call(backbone(target), self._platform), 1
        )
        # On a mesh, a prompt's caches are replicated over the data axis, which costs memory. So a call takes a multiple
        # of that axis's size in prompts, and only one prompt per shard if the axis is large.
        self._ways = placement.data_ways
        self.prefill_rows = min(
            self._ways * max(self._platform.prefill_rows // self._ways, 1), max_prefill_rows
        )
        self._use(Caller(self.models, placement))

    def dry(self) -> "Prefiller":
        """Returns a copy that only compiles its programs, and gives shapes in place of caches."""
        dry = copy.copy(self)
        dry._use(Caller(self.models, placement_of(self.models.target), is_dry=True))
        return dry

    def side_by_side(self, lengths: Sequence[int]) -> int:
        """Returns how many prompts, from the start of `lengths`, to prefill as one batch.

        They must fill at least half of the program's rows, since the rest is padding.
        """
        for count in range(len(lengths), 1, -1):
            layout = self.layout(lengths[:count])
            if count <= layout.prefill_rows <= 2 * count:
                return count
        return 1

    def layout(self, lengths: Sequence[int]) -> Layout:
        """Returns the prefill's shapes for prompts of these lengths. A single prompt gets a program with one row."""
        longest = max(lengths)
        prefill_rows = self._prefill_rows_for(longest) if len(lengths) > 1 else 1
        if self.compiled is not None:
            fitting = [
                each
                for each in self.compiled
                if each.prefill_rows <= prefill_rows and longest + each.chunk <= each.capacity
            ]
            return min(fitting, key=lambda each: (-each.prefill_rows, each.capacity))
        chunk = min(self.chunk(prefill_rows), power_of_two(longest, MIN_CAPACITY // 2))
        return Layout(
            prefill_rows, chunk, capacity_for(longest, chunk, self.models.target.context_length)
        )

    def chunk(self, prefill_rows: int) -> int:
        """Returns the most tokens per prompt in one prefill call, for a batch of `prefill_rows` prompts."""
        return prefill_chunk(
            self.models.target,
            self._platform,
            prefill_rows if prefill_rows % self._ways else prefill_rows // self._ways,
        )

    def layout_within(self, capacity: int, prefill_rows: int) -> Layout:
        return Layout(prefill_rows, min(self.chunk(prefill_rows), capacity // 2), capacity)

    def layouts_within(self, capacities: Sequence[int]) -> frozenset[Layout]:
        """Returns the shapes of every prefill program worth compiling for these ascending KV cache capacities."""
        shortest = zip([1, *capacities], capacities, strict=False)
        return frozenset(
            self.layout_within(capacity, prefill_rows)
            for length, capacity in shortest
            for prefill_rows in (1, self._prefill_rows_for(length))
        )

    def start(self, earlier: Caches | None, kept: int, capacity: int) -> Caches:
        """Returns the caches from which a prefill starts: a copy of `earlier` cut to `kept` tokens, or blank ones."""
        if earlier is None:
            return self._placed(self._call(_blank, capacity=capacity))
        return self._placed(self._call(_cut, earlier, np.int32(kept), capacity=capacity))

    def extend(
        self,
        layout: Layout,
        caches: Sequence[Caches],
        texts: Sequence[np.ndarray],
        counts: Sequence[int],
    ) -> list[Caches]:
        """Prefills each text up to its number of tokens in `counts`, and returns the caches.

        The given `caches` are donated.
        """
        extended = self._call(
            _prefill, *self._arguments(layout, caches, texts, counts), chunk=layout.chunk
        )
        return [self._placed(each) for each in extended[: len(texts)]]

    def warm_up(self, layout: Layout, earlier_capacities: Collection[int]) -> None:
        """Compiles the prefill for `layout`, and the copying of a cached prefix from each of `earlier_capacities`."""
        for earlier in earlier_capacities:
            jax.block_until_ready(self.start(self.start(None, 0, earlier), 0, layout.capacity))
        blank = self.start(None, 0, layout.capacity)
        jax.block_until_ready(self.extend(layout, [blank], [np.zeros(2, np.int32)], [1]))

    def working_bytes(self, layout: Layout) -> int:
        return self._call.working_bytes(
            _prefill, *self._arguments(layout, [], [], []), chunk=layout.chunk
        )

    @functools.cached_property
    def rewinds(self) -> bool:
        """Whether a text's caches can be cut back to any prefix. A recurrent state or a sliding window's cannot."""
        with placement_of(self.models.target).auto_context():
            caches = jax.eval_shape(lambda: Caches.blank(*self.models, 1, MIN_CAPACITY))
        draft_rewinds = self.models.observer.rewinds or not jax.tree.leaves(caches.draft)
        return draft_rewinds and all(group.rewinds for group in groups.groups(caches))

    def _use(self, call: Caller) -> None:
        self._call = call
        # On a mesh this compiles a program, so it waits for the first use. A server's scorer then delays no start.
        self._placing = functools.cache(
            lambda: call.placing_like(lambda: call(_blank, capacity=MIN_CAPACITY))
        )

    def _placed(self, caches: Caches) -> Caches:
        return self._placing()(caches)

    def _prefill_rows_for(self, longest: int) -> int:
        return (
            self.prefill_rows
            if longest <= _LONGEST_SIDE_BY_SIDE
            else min(self.prefill_rows, self._ways)
        )

    def _arguments(
        self,
        layout: Layout,
        caches: Sequence[Caches],
        texts: Sequence[np.ndarray],
        counts: Sequence[int],
    ) -> tuple[list[Caches], np.ndarray, np.ndarray]:
        tokens = np.full((layout.prefill_rows, layout.capacity), -1, np.int32)
        idle = layout.prefill_rows - len(texts)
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
def _prefill(
    models: _Models, rows: list[Caches], tokens: Array, counts: Array, *, chunk: int
) -> list[Caches]:
    prefill_rows = len(rows)
    caches = rows[0]
    if prefill_rows > 1:
        caches = groups.repeated(caches, prefill_rows)
        for row in range(1, prefill_rows):
            caches = groups.with_rows(caches, row, rows[row])
    given = placement_of(models.target).constrain((tokens, counts), "batch")
    caches = continue_prefill(*models, caches, *given, chunk=chunk, most=tokens.shape[1])
    return (
        [groups.take(caches, jnp.array([row])) for row in range(prefill_rows)]
        if prefill_rows > 1
        else [caches]
    )
