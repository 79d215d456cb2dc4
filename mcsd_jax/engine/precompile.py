"""Which programs an engine needs, the order in which a server compiles them, and how they are compiled ahead."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

import jax
import numpy as np

from mcsd_jax.decode.decoder import Decoder
from mcsd_jax.decode.result import Stats
from mcsd_jax.draft.plain import NoDrafter
from mcsd_jax.engine.batch import Batch
from mcsd_jax.engine.prefiller import Layout, Prefiller
from mcsd_jax.engine.shapes import HEADROOM, Shapes, Widths, processors_key
from mcsd_jax.engine.task import Task
from mcsd_jax.planning.steering import Phase


class BatchKind(NamedTuple):
    """Identifies one compiled decoding loop: its batch size, whether it speculates, and its KV cache capacity.

    Requests with unusual settings, such as a very large logit bias, need further loops that this does not tell apart.
    """

    phase: Phase
    capacity: int


@dataclasses.dataclass(frozen=True)
class ProgramSet:
    """Names the programs that an engine has compiled, or has to compile.

    The small programs that copy a row's KV cache from one of them to another are implied.

    Attributes:
        layouts: the shapes of the prefill programs.
        batches, constrained: the batches that can run the decoding loop, and those that can run under constraints.
        capacities: the KV cache capacities at which a row may be copied out of a batch.
    """

    layouts: frozenset[Layout] = frozenset()
    batches: frozenset[BatchKind] = frozenset()
    constrained: frozenset[BatchKind] = frozenset()
    capacities: frozenset[int] = frozenset()

    def plus(self, **more: Collection[object]) -> "ProgramSet":
        return dataclasses.replace(
            self, **{name: getattr(self, name) | set(each) for name, each in more.items()}
        )


class Stage(NamedTuple):
    """One step in which a server compiles some of its programs.

    Attributes:
        purpose: what those programs are for, as the log shows it.
        compile: compiles them, on any thread, and then lets the engine use them.
    """

    purpose: str
    compile: Callable[[], None]


def in_compile_order(
    prefiller: Prefiller, capacities: Sequence[int], phases: Sequence[Phase]
) -> Iterator[tuple[str, ProgramSet]]:
    """Yields the sets of programs that a server compiles, each larger than the last, with a label for what it adds.

    The first set can answer any request without a constraint, and the second any request. The rest only add speed.
    `phases[0]` must have the engine's full batch size.
    """
    *smaller, largest = capacities
    kinds = [BatchKind(phase, capacity) for phase in phases for capacity in (largest, *smaller)]
    programs = ProgramSet()
    for kind in kinds:
        layout = prefiller.layout_within(kind.capacity, 1)
        programs = programs.plus(layouts=[layout], batches=[kind], capacities=[kind.capacity])
        yield _described(kind), programs
        if kind == kinds[0]:
            programs = programs.plus(constrained=[kind])
            yield "constraints", programs
    layouts = prefiller.layouts_within(capacities)
    if not layouts <= programs.layouts:
        programs = programs.plus(layouts=layouts)
        yield "prompts side by side", programs
    for kind in kinds[1:]:
        programs = programs.plus(constrained=[kind])
        yield f"constraints in {_described(kind)}", programs


def _described(kind: BatchKind) -> str:
    way = "speculating" if kind.phase.speculates else "plain"
    return f"a {way} batch of {kind.phase.slots} with room for {kind.capacity} tokens"


def programs_for_tasks(
    tasks: Sequence[Task],
    new_tokens: int,
    prefiller: Prefiller,
    phases: Collection[Phase],
    slots: int,
    capacity_of: Callable[[int], int],
) -> ProgramSet:
    """Returns every program that these tasks can need for their first `new_tokens` tokens.

    Args:
        capacity_of: gives the capacity of the caches for a text of some length.
    """
    lengths = {len(task.tokens) for task in tasks}
    first_prompts = {tuple(task.tokens) for task in tasks[: 4 * slots]}
    max_side_by_side = min(len(first_prompts), prefiller.prefill_rows)
    layouts = set()
    for length in lengths:
        for waiting in (1, max_side_by_side):
            count = prefiller.side_by_side([length] * waiting)
            layouts.add(prefiller.layout([length] * count))

    limit = min(new_tokens, max(task.max_new_tokens for task in tasks))
    capacities = {capacity_of(length) for length in range(min(lengths), max(lengths) + limit + 1)}
    min_capacity = capacity_of(min(lengths) + min(limit, HEADROOM))
    kinds = {
        BatchKind(phase, each) for phase in phases for each in capacities if each >= min_capacity
    }
    return ProgramSet().plus(
        layouts=layouts,
        batches=kinds if any(not task.grammar for task in tasks) else (),
        constrained=kinds if any(task.grammar for task in tasks) else (),
        capacities=capacities,
    )


class Precompiler(NamedTuple):
    """Calls an engine's programs once each on a dummy row, so that they are compiled before a request needs them.

    Attributes:
        decoders: the decoder for each `Phase`: a batch size, with or without speculation.
        task: the dummy row's task, with a prompt of one token.
        widths: the padded sizes of settings, such as a logit bias, that the batches must hold.
        forces: whether the tokens that a constraint forces are drafted.
        is_dry: whether the programs are only compiled, so that nothing runs or takes memory on the device. The
            `prefiller` must then be dry too.
    """

    prefiller: Prefiller
    decoders: Mapping[Phase, Decoder]
    task: Task
    widths: Collection[Widths]
    forces: bool
    is_dry: bool

    def steps(
        self, programs: ProgramSet, done: ProgramSet, *, measure: bool = False
    ) -> list[Callable[[], int]]:
        """Returns steps that compile those of `programs` that are not in `done`. Each step compiles one large
        program.

        With `measure`, a step returns the bytes that its program needs on a device besides its arguments.
        """
        held = sorted(programs.capacities | {layout.capacity for layout in programs.layouts})
        # A row of a new capacity may enter any batch, so then every batch needs a new program to admit it.
        has_new_capacity = programs.capacities != done.capacities

        def prefill(layout: Layout) -> int:
            self.prefiller.warm_up(layout, held)
            return self.prefiller.working_bytes(layout) if measure else 0

        def decode(kind: BatchKind) -> int:
            batch = self._run_once(kind, programs, held)
            return batch.working_bytes() if measure else 0

        layouts = programs.layouts if has_new_capacity else programs.layouts - done.layouts
        kinds = programs.batches | programs.constrained
        if not has_new_capacity:
            kinds = (programs.batches - done.batches) | (programs.constrained - done.constrained)
        prefills = (functools.partial(prefill, layout) for layout in sorted(layouts))
        return [*prefills, *(functools.partial(decode, kind) for kind in sorted(kinds))]

    def _run_once(self, kind: BatchKind, programs: ProgramSet, held: Sequence[int]) -> Batch:
        """Compiles the programs of one kind of batch, by calling each.

        A dummy row is admitted from each KV cache capacity in `held`, since each capacity needs a program of its own.
        """
        shapes = Shapes.of(self.widths, kind.phase.slots, kind.capacity, processors_key(self.task))
        batch = Batch.for_shapes(self.decoders[kind.phase], shapes, self.task, is_dry=self.is_dry)
        row = shapes.row(self.task, self.task.tokens)
        # A row that was decoded without speculation arrives with no KV cache for the draft model, and admitting such a
        # row is a separate program.
        may_lack_draft = any(
            isinstance(decoder.drafter.state_owner, NoDrafter) for decoder in self.decoders.values()
        )
        for capacity in held:
            caches = self.prefiller.start(None, 0, capacity)
            batch.admit(0, row, 1, Stats.zeros(0), caches, capacity)
            if may_lack_draft and caches.draft is not None:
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
