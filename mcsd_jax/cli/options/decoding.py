"""The flags that say how to sample and how to speculate, and their checks."""

import argparse
import dataclasses
import functools

from mcsd_jax.cli import request_flags
from mcsd_jax.cli.options.common import alias_action, count, note_unused, settings_of
from mcsd_jax.decode.plan_fields import Flag, PlanFields
from mcsd_jax.text.request import Group

# These are the sampling flags other than `temperature`, which is handled apart since `bench` takes several.
SAMPLING = tuple(name for name in request_flags.names(Group.SAMPLING) if name != "temperature")


def add_sampling(group: argparse._ActionsContainer, *, several_temperatures: bool = False) -> None:
    request_flags.add(group, "temperature", nargs="+" if several_temperatures else None)
    request_flags.add(group, *SAMPLING)


def add_decoding(parser: argparse.ArgumentParser, *, several_temperatures: bool = False) -> None:
    group = parser.add_argument_group("sampling (default: the target's generation_config.json)")
    add_sampling(group, several_temperatures=several_temperatures)
    group.add_argument(
        "--sampling-type",
        choices=("argmax", "sampling"),
        action=alias_action(_sampling_type),
        help="greedy, or temperature 1 with no filter",
    )
    add_speculation(parser)


def add_speculation(parser: argparse.ArgumentParser) -> None:
    """Adds the flags for the fields of a `Plan`, and their aliases from the MCSD paper's code, such as `--k-config`."""
    group = parser.add_argument_group("speculation (default: what measures fastest on this device)")
    for field in dataclasses.fields(PlanFields):
        if "flag" in field.metadata:
            _add_plan_flag(group, field)
    group.add_argument("--head", metavar="FOLDER", help="an acceptance head")
    group.add_argument(
        "--k-config",
        metavar="4,2,2",
        action=alias_action(_k_config),
        help="the paper's method with this tree",
    )
    group.add_argument(
        "--replacement",
        nargs=0,
        action=alias_action(_replacement),
        help="draw candidates with replacement",
    )
    group.add_argument(
        "--naive-sampling",
        nargs=0,
        action=alias_action(_naive),
        help="accept a candidate that the target draws too",
    )


def _add_plan_flag(group: argparse._ActionsContainer, field: dataclasses.Field) -> None:
    """Adds the flag for one field of a plan. A flag that is not given leaves None, so that the planner decides."""
    flag: Flag = field.metadata["flag"]
    name = flag.switch or f"--{field.name.replace('_', '-')}"
    add = functools.partial(group.add_argument, name, dest=field.name, help=flag.help)
    if flag.switch:
        add(action="store_const", const=not field.default)
    elif field.type is bool:
        add(action=argparse.BooleanOptionalAction)
    elif field.type in (int, int | None):
        add(type=count(1), metavar="N")
    elif field.type in (float, float | None):
        add(type=float, metavar="X")
    else:
        add()


def plan_names(arguments: argparse.Namespace) -> list[str]:
    """Returns the fields of a `Plan` that this command has flags for."""
    names = [field.name for field in dataclasses.fields(PlanFields)]
    return [name for name in names if hasattr(arguments, name)]


def check_decoding(arguments: argparse.Namespace) -> None:
    """Refuses bad settings before any model loads."""
    from mcsd_jax.core.sampling import Sampling
    from mcsd_jax.decode.plan import check_plan_settings

    given = settings_of(arguments, *plan_names(arguments))
    check_plan_settings({name: value for name, value in given.items() if value != "auto"})
    for temperature in temperatures_of(arguments):
        Sampling(temperature=temperature or 0, **settings_of(arguments, *SAMPLING)).for_batch(1)
    if arguments.draft_model is None:
        note_unused(
            arguments,
            ("int8_draft", "int4_draft", "draft_vocabulary", "min_depth"),
            "without --draft-model",
        )


def temperatures_of(arguments: argparse.Namespace) -> list[float | None]:
    given = arguments.temperature
    return list(dict.fromkeys(given)) if isinstance(given, list) else [given]


def _k_config(arguments: argparse.Namespace, tree: str) -> None:
    arguments.tree = tree
    arguments.verifier = arguments.verifier or "without_replacement"


def _sampling_type(arguments: argparse.Namespace, kind: str) -> None:
    arguments.temperature = float(kind == "sampling")
    arguments.top_k = 0
    arguments.top_p = 1.0
    arguments.min_p = 0.0
    arguments.repetition_penalty = 1.0


def _replacement(arguments: argparse.Namespace, _: object) -> None:
    arguments.verifier = (
        "naive" if (arguments.verifier or "").startswith("naive") else "with_replacement"
    )


def _naive(arguments: argparse.Namespace, _: object) -> None:
    arguments.verifier = (
        "naive"
        if arguments.verifier in ("with_replacement", "naive")
        else "naive_without_replacement"
    )
