"""The requests of one call, checked and resolved, and the loop that runs them through an engine."""

import dataclasses
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from mcsd_jax.core.arrays import power_of_two, whole_number
from mcsd_jax.core.processors import Processors, map_rows
from mcsd_jax.core.prompts import Prompt
from mcsd_jax.core.sampling import Sampling
from mcsd_jax.decode.plan import Plan
from mcsd_jax.engine.admission import LOOK_AHEAD
from mcsd_jax.engine.answer import Answer
from mcsd_jax.engine.engine import Engine, Models
from mcsd_jax.engine.request import Request
from mcsd_jax.engine.resolver import Resolver, Settings, Task, checked_seed
from mcsd_jax.planning.steering import CostEstimate
from mcsd_jax.system.errors import InputError
from mcsd_jax.text.grammars import KINDS

# The value of one of these settings is itself a list or a mapping, so a list does not mean one value per prompt.
_NEVER_PER_PROMPT = ("stop", "eos_ids", *KINDS, "tools", "tool_choice", "chat_template_kwargs")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Job:
    """What `Pipeline.prepare` returns. Its answers are numbered by prompt, and then by sample.

    Attributes:
        tasks: one for each prompt, with the key of its first sample.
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
        """Returns what was resolved for one answer, for reports."""
        return dict(self.task(index).settings.reported)

    def shared_settings(self) -> Settings:
        """Returns the settings of every prompt, for work that needs them to be the same."""
        if any(task.settings is not self.tasks[0].settings for task in self.tasks):
            raise InputError("the settings must be the same for every prompt here")
        if self.tasks[0].settings.grammar is not None:
            raise InputError("stored answers and replays cannot follow a constraint; leave it out")
        return self.tasks[0].settings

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
        """Returns an engine with as many of the job's slots as that many requests can use."""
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
                # It gets only the next few, so that a call for very many answers takes no more memory.
                for index in itertools.islice(later, engine.slots + LOOK_AHEAD - engine.waiting):
                    engine.add_task(self.task(index))
                ended |= {
                    update.id: update.answer
                    for update in engine.step(for_throughput=True)
                    if update.answer
                }
            yield ended.pop(id)


def resolve_tasks(
    resolver: Resolver,
    prompts: Sequence[Prompt | Request],
    settings: Mapping[str, Any],
    seed: int,
    samples: int,
) -> list[Task]:
    """Returns a task for each prompt. A `Request` keeps its own settings, and takes the rest from `settings`."""
    columns = {name: _per_prompt(name, value, len(prompts)) for name, value in settings.items()}
    resolved: dict[tuple[tuple[str, int], ...], Settings] = {}
    tasks = []
    for number, prompt in enumerate(prompts):
        own = prompt if isinstance(prompt, Request) else Request(prompt)
        request = Request(
            own.prompt, **{name: column[number] for name, column in columns.items()} | own.given()
        )
        # Prompts that were given the very same values share their settings, a large `logit_bias` included.
        key = tuple((name, id(value)) for name, value in request.given().items() if name != "seed")
        if key not in resolved:
            resolved[key] = resolver.settings(request, samples=samples)
        tokens = resolver.encode(request.prompt, resolved[key].chat, f"prompt {number + 1}")
        keyed = (
            (seed, number * samples) if request.seed is None else (checked_seed(request.seed), 0)
        )
        tasks.append(Task(request.prompt, tokens, resolved[key], *keyed))
    return tasks


def checked_samples(samples: int, prompts: int) -> int:
    return whole_number(samples, "samples", least=1, most=2**24 // max(prompts, 1))


def _per_prompt(name: str, value: Any, count: int) -> Sequence[Any]:
    """Returns a value for each prompt, from one value for all or from a list of them."""
    if isinstance(value, Sampling) and any(map(_is_list, vars(value).values())):
        return _rows(value.for_batch(count, name), count)
    if name in _NEVER_PER_PROMPT or not _is_list(value):
        return [value] * count
    if len(value) != count:
        raise InputError(f"{name} must be one value or one per prompt ({count}), got {len(value)}")
    return _rows(Processors.of(value), count) if name == "processor" else list(value)


def _is_list(value: Any) -> bool:
    return not callable(value) and (isinstance(value, list | tuple | range) or np.ndim(value) > 0)


def _rows(batch: Sampling | Processors, count: int) -> list[Any]:
    return [map_rows(lambda values, row=row: values[row : row + 1], batch) for row in range(count)]  # type: ignore[misc]
