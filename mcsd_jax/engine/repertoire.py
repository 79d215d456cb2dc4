"""Which programs an engine needs, the order in which a server compiles them, and how they are compiled ahead."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np

from mcsd_jax.decode.result import Stats
from mcsd_jax.decode.state import Rows
from mcsd_jax.engine.batch import Batch
from mcsd_jax.engine.prefiller import Layout, Prefiller
from mcsd_jax.planning.steering import Phase


class BatchKind(NamedTuple):
    """What differs between the batches of one engine, while its requests have the usual widths."""

    phase: Phase
    capacity: int


@dataclasses.dataclass(frozen=True)
class Repertoire:
    """Some of an engine's programs, with the small ones that copy rows between any two of them.

    Attributes:
        layouts: the prefills.
        batches, constrained: the batches that can run the decoding loop, and those that can run under constraints.
        capacities: those at which a row may be copied out of a batch.
    """

    layouts: frozenset[Layout] = frozenset()
    batches: frozenset[BatchKind] = frozenset()
    constrained: frozenset[BatchKind] = frozenset()
    capacities: frozenset[int] = frozenset()

    def plus(self, **more: Collection[object]) -> "Repertoire":
        return dataclasses.replace(
            self, **{name: getattr(self, name) | set(each) for name, each in more.items()}
        )


class Stage(NamedTuple):
    """One step of a server's compiling.

    Attributes:
        purpose: what it adds, for the log.
        compile: compiles that, on any thread, and then lets the engine use it.
    """

    purpose: str
    compile: Callable[[], None]


def growing(
    prefiller: Prefiller, capacities: Sequence[int], phases: Sequence[Phase]
) -> Iterator[tuple[str, Repertoire]]:
    """Yields ever larger repertoires, each with what it adds. The first of `phases` must have all the slots.

    The first can answer any request without a constraint, and the second any at all. The rest only add speed.
    """
    *smaller, largest = capacities
    kinds = [BatchKind(phase, capacity) for phase in phases for capacity in (largest, *smaller)]
    programs = Repertoire()
    for kind in kinds:
        layout = prefiller.layout_within(kind.capacity, 1)
        programs = programs.plus(layouts=[layout], batches=[kind], capacities=[kind.capacity])
        yield _described(kind), programs
        if kind == kinds[0]:
            programs = programs.plus(constrained=[kind])
            yield "constraints", programs
    if not (layouts := prefiller.layouts_within(capacities)) <= programs.layouts:
        programs = programs.plus(layouts=layouts)
        yield "prompts side by side", programs
    for kind in kinds[1:]:
        programs = programs.plus(constrained=[kind])
        yield f"constraints in {_described(kind)}", programs


def _described(kind: BatchKind) -> str:
    way = "speculating" if kind.phase.speculates else "plain"
    return f"a {way} batch of {kind.phase.slots} with room for {kind.capacity} tokens"


class Rehearsal(NamedTuple):
    """Calls an engine's programs once each, so that they are compiled.

    Attributes:
        prefiller: if it is dry, the batches must be too, and then nothing runs or takes memory on the device.
        new_batch: returns an empty batch, and a row with a text of one token that fits it.
        drops_draft: whether a row may come to a speculating batch without the state of its draft model.
        forces: whether forced tokens are drafted.
    """

    prefiller: Prefiller
    new_batch: Callable[[BatchKind], tuple[Batch, Rows]]
    drops_draft: bool
    forces: bool

    def steps(
        self, programs: Repertoire, done: Repertoire, *, measure: bool = False
    ) -> list[Callable[[], int]]:
        """Returns the work that takes the programs from `done` to `programs`, with one model to compile in each step.

        With `measure`, a step returns the bytes that its program needs on a device besides its arguments.
        """
        held = sorted(programs.capacities | {layout.capacity for layout in programs.layouts})
        # Rows of that size then enter every batch.
        has_new_capacity = programs.capacities != done.capacities

        def prefill(layout: Layout) -> int:
            self.prefiller.warm_up(layout, held)
            return self.prefiller.working_bytes(layout) if measure else 0

        def decode(kind: BatchKind) -> int:
            batch = self._rehearse(kind, programs, held)
            return batch.working_bytes() if measure else 0

        layouts = programs.layouts if has_new_capacity else programs.layouts - done.layouts
        kinds = programs.batches | programs.constrained
        if not has_new_capacity:
            kinds = (programs.batches - done.batches) | (programs.constrained - done.constrained)
        prefills = (functools.partial(prefill, layout) for layout in sorted(layouts))
        return [*prefills, *(functools.partial(decode, kind) for kind in sorted(kinds))]

    def _rehearse(self, kind: BatchKind, programs: Repertoire, held: Sequence[int]) -> Batch:
        batch, row = self.new_batch(kind)
        for capacity in held:
            caches = self.prefiller.start(None, 0, capacity)
            batch.admit(0, row, 1, Stats.zeros(0), caches, capacity)
            if self.drops_draft and caches.draft is not None:
                batch.admit(0, row, 1, Stats.zeros(0), caches._replace(draft=None), capacity)
        owned = np.arange(len(batch)) == 0
        if kind in programs.batches:
            batch.launch(owned, 1, (0, 0))
        if kind in programs.constrained:
            batch.launch_constrained(owned, (0, 0), {}, forces=self.forces)
        for capacity in sorted(programs.capacities):
            if capacity <= kind.capacity:
                jax.block_until_ready(batch.caches(0, capacity))
        return batch
