"""The requests of one call, checked and resolved, and the loop that runs them through an engine."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from mcsd_jax.core.arrays import power_of_two
from mcsd_jax.decode.plan import Plan
from mcsd_jax.engine.admission import LOOK_AHEAD
from mcsd_jax.engine.answer import Answer
from mcsd_jax.engine.engine import Engine, Models
from mcsd_jax.engine.task import Task
from mcsd_jax.planning.steering import CostEstimate
from mcsd_jax.system.errors import InputError


@dataclasses.dataclass(frozen=True, kw_only=True)
class Job:
    """The checked prompts and settings of one `Pipeline.generate` call, as `Pipeline.prepare` returns them.

    Its answers are numbered by prompt, and then by sample.

    Attributes:
        tasks: one for each prompt, with the random key of its first sample.
        seed: the seed of the requests that have none of their own.
        cost_estimate: under an adaptive plan, the cost model's estimate of the speed-up on the answers so far.
    """

    pipe: Models
    tasks: Sequence[Task]
    samples: int
    seed: int
    plan: Plan
    batch_size: int
    prefix_cache: bool
    cost_estimate: CostEstimate = dataclasses.field(default_factory=CostEstimate)

    def __len__(self) -> int:
        return len(self.tasks) * self.samples

    def task(self, index: int) -> Task:
        prompt, sample = divmod(index, self.samples)
        return self.tasks[prompt]._replace(key_number=self.tasks[prompt].key_number + sample)

    def settings(self, index: int = 0) -> dict[str, Any]:
        """Returns the settings of answer `index`, with defaults filled in, as reports and results files hold them."""
        return dict(self.task(index).reported)

    def shared_settings(self) -> Task:
        """Returns a task that has the settings of every prompt. Raises if those differ, or include a constraint."""
        if any(task.request is not self.tasks[0].request for task in self.tasks):
            raise InputError("the settings must be the same for every prompt here")
        if self.tasks[0].grammar is not None:
            raise InputError("stored answers and replays cannot follow a constraint; leave it out")
        return self.tasks[0]

    def batches(self) -> list[range]:
        """Returns the indices of the answers, in groups of as many as there are slots."""
        return [
            range(len(self))[first : first + self.batch_size]
            for first in range(0, len(self), self.batch_size)
        ]

    def answers(self, start: int = 0) -> Iterator[Answer]:
        """Yields the answers from `start` on, in order, each as soon as it and all before it have ended."""
        return self._in_order(range(start, len(self)))

    def run(self, indices: Sequence[int]) -> list[Answer]:
        return list(self._in_order(indices))

    def warm_up(
        self,
        indices: Sequence[int] | None = None,
        *,
        new_tokens: int = 2**31,
        measure: bool = False,
    ) -> int:
        """Compiles the programs for these answers, by default all, so that timing them leaves compilation out.

        The other arguments and the result are those of `Engine.warm_up`.
        """
        indices = range(len(self)) if indices is None else indices
        tasks = [
            self.tasks[prompt]
            for prompt in dict.fromkeys(index // self.samples for index in indices)
        ]
        return self.engine(len(indices)).warm_up(tasks, new_tokens, measure=measure)

    def engine(self, requests: int) -> Engine:
        """Returns an engine for this job, with fewer slots than `batch_size` if `requests` could not fill them."""
        slots = min(self.batch_size, power_of_two(requests))
        return Engine(
            self.pipe,
            slots=slots,
            plan=self.plan,
            prefix_cache=self.prefix_cache,
            cost_estimate=self.cost_estimate,
        )

    def _in_order(self, indices: Sequence[int]) -> Iterator[Answer]:
        engine = self.engine(len(indices))
        later = iter(indices)
        ended: dict[int, Answer] = {}
        for id in range(len(indices)):  # The engine numbers its requests from 0.
            while id not in ended:
                # The engine is given only the next few tasks, so that memory does not grow with the job's size.
                for index in itertools.islice(later, engine.slots + LOOK_AHEAD - engine.waiting):
                    engine.add_task(self.task(index))
                ended |= {
                    update.id: update.answer
                    for update in engine.step(for_throughput=True)
                    if update.answer
                }
            yield ended.pop(id)
