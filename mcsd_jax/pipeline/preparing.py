"""Turns the arguments of `Pipeline.generate` into a `Job`: a task for each prompt, a plan and a batch size."""

import dataclasses
import functools
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from mcsd_jax.core.arrays import whole_number
from mcsd_jax.core.processors import Processors
from mcsd_jax.core.prompts import Prompt
from mcsd_jax.core.sampling import Sampling
from mcsd_jax.core.shared_arrays import map_rows
from mcsd_jax.decode.plan import Plan
from mcsd_jax.engine import memory
from mcsd_jax.engine.engine import Models
from mcsd_jax.engine.resolver import Resolver, checked_seed
from mcsd_jax.engine.shapes import capacity_for
from mcsd_jax.engine.task import Task
from mcsd_jax.pipeline.job import Job
from mcsd_jax.planning.costs import CacheUse
from mcsd_jax.system.errors import InputError
from mcsd_jax.text.chat import as_prompt, as_prompts
from mcsd_jax.text.grammars import KINDS
from mcsd_jax.text.request import SETTINGS, Request
from mcsd_jax.text.setting_types import Json, Texts, TokenNumbers


def prepare_job(
    pipe: Models,
    requests: Sequence[Prompt | Request],
    settings: Mapping[str, Any],
    *,
    samples: int,
    plan: Plan | Mapping[str, Any] | None,
    batch_size: int | None,
    prefix_cache: bool,
) -> Job:
    """Does the work of `Pipeline.prepare`. `settings` holds those of a `Request` and those of a `Plan`."""
    request_settings = {name: settings[name] for name in SETTINGS if settings.get(name) is not None}
    plan_settings = {name: value for name, value in settings.items() if name not in SETTINGS}
    samples = checked_samples(samples, len(requests))
    has_seed_per_prompt = np.ndim(request_settings.get("seed", 0)) > 0
    given_seed = None if has_seed_per_prompt else request_settings.pop("seed", None)
    seed = checked_seed(given_seed)
    tasks = resolve_tasks(pipe.resolver, requests, request_settings, seed, samples)

    planner = pipe.planner
    context_length = planner.target.context_length
    longest = max((len(task.tokens) + task.max_new_tokens for task in tasks), default=1)
    capacity = capacity_for(min(longest, context_length), 1, context_length)
    slots = memory.slots_for(
        planner, batch_size, capacity, rows=len(tasks) * samples, name="batch_size"
    )

    distinct = {id(task.request): task for task in tasks}.values()
    has_seeds = given_seed is not None or any(task.seed != seed for task in tasks)
    is_greedy = all(task.sampling.greedy.all() for task in distinct)
    cache = CacheUse.expected(
        [len(task.tokens) for task in tasks], [task.max_new_tokens for task in tasks]
    )
    # Choosing a plan may time the models, which takes a while. So it comes after every check that is quick.
    plan_for = functools.partial(
        planner.resolve,
        plan,
        settings=plan_settings,
        seeded=has_seeds and not is_greedy,
        cache=cache,
    )
    batch_size, plan = memory.slots_and_plan(
        planner, slots, capacity, plan_for, may_shrink=batch_size is None
    )
    memory.check_fits(planner.decoder(plan, 1), batch_size, capacity)
    if plan.tree and any(task.chat.thinks for task in distinct):
        planner.drafter_warnings.with_thinking_on()
    return Job(
        pipe=pipe,
        tasks=tasks,
        samples=samples,
        seed=seed,
        plan=plan,
        batch_size=batch_size,
        prefix_cache=prefix_cache,
    )


def as_requests(given: object) -> tuple[list[Prompt | Request], bool]:
    """Returns a list of prompts and requests, and whether `given` was a single one."""

    def checked(item: object) -> Prompt | Request:
        return (
            dataclasses.replace(item, prompt=as_prompt(item.prompt))
            if isinstance(item, Request)
            else as_prompt(item)
        )

    if isinstance(given, Request):
        return [checked(given)], True
    given = list(given) if isinstance(given, Iterator) else given
    if isinstance(given, list | tuple) and any(isinstance(item, Request) for item in given):
        return [checked(item) for item in given], False
    prompts, is_single = as_prompts(given)
    return [*prompts], is_single


def resolve_tasks(
    resolver: Resolver,
    prompts: Sequence[Prompt | Request],
    settings: Mapping[str, Any],
    seed: int,
    samples: int,
) -> list[Task]:
    """Returns a task for each prompt. A `Request` keeps its own settings, and takes the rest from `settings`."""
    columns = {name: _per_prompt(name, value, len(prompts)) for name, value in settings.items()}
    resolved: dict[tuple[tuple[str, int], ...], Task] = {}
    tasks = []
    for number, prompt in enumerate(prompts):
        own = prompt if isinstance(prompt, Request) else Request(prompt)
        request = Request(
            own.prompt, **{name: column[number] for name, column in columns.items()} | own.given()
        )
        # Prompts whose settings are the same objects share one resolved copy, so a large `logit_bias` is not repeated.
        key = tuple((name, id(value)) for name, value in request.given().items() if name != "seed")
        if key not in resolved:
            resolved[key] = resolver.task_without_prompt(request, samples=samples)
        tokens = resolver.encode(request.prompt, resolved[key].chat, f"prompt {number + 1}")
        task = resolved[key]._replace(prompt=request.prompt, tokens=tokens)
        if request.seed is None:
            tasks.append(task._replace(seed=seed, key_number=number * samples))
        else:
            tasks.append(task._replace(seed=checked_seed(request.seed)))
    return tasks


def checked_samples(samples: int, prompts: int) -> int:
    return whole_number(samples, "samples", least=1, most=2**24 // max(prompts, 1))


def _per_prompt(name: str, value: Any, count: int) -> Sequence[Any]:
    """Returns a value for each prompt, from one value for all or from a list of them."""
    if isinstance(value, Sampling) and any(map(_is_list, vars(value).values())):
        return _rows(value.for_batch(count, name), count)
    if not _may_be_per_prompt(name) or not _is_list(value):
        return [value] * count
    if len(value) != count:
        raise InputError(f"{name} must be one value or one per prompt ({count}), got {len(value)}")
    return _rows(Processors.of(value), count) if name == "processor" else list(value)


def _may_be_per_prompt(name: str) -> bool:
    """Whether a list for this setting means one value per prompt. For `stop`, say, a list is a single value."""
    if name in ("eos_ids", "tool_choice", *KINDS):
        return False
    type = SETTINGS[name].type
    return isinstance(type, TokenNumbers) or not isinstance(type, Texts | Json)


def _is_list(value: Any) -> bool:
    return not callable(value) and (isinstance(value, list | tuple | range) or np.ndim(value) > 0)


def _rows(batch: Sampling | Processors, count: int) -> list[Sampling | Processors]:
    """Splits settings for a batch of `count` rows into that many batches of one row."""
    return [map_rows(operator.itemgetter(slice(row, row + 1)), batch) for row in range(count)]
