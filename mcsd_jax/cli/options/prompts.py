"""The flags that name prompt files, and reading the prompts from them."""

import argparse
import collections
import itertools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from mcsd_jax.cli import request_flags
from mcsd_jax.cli.options.common import alias_action, count, note_unused, settings_of
from mcsd_jax.cli.request_flags import path
from mcsd_jax.system.errors import InputError
from mcsd_jax.text.request import Group

if TYPE_CHECKING:
    from mcsd_jax.text.prompt_files import PromptRow

Row = TypeVar("Row")
CHAT = request_flags.names(Group.CHAT)


def add_prompt_files(parser: argparse.ArgumentParser) -> argparse._ArgumentGroup:
    group = parser.add_argument_group("prompts")
    group.add_argument(
        "--prompts",
        nargs="+",
        type=path,
        metavar="FILE",
        help="JSON, JSON Lines, CSV, Parquet, or one per line; - is stdin",
    )
    group.add_argument("--field", help="the key or column that holds the prompt")
    group.add_argument(
        "--encoding", metavar="NAME", help="of the prompt files, such as cp1251; default: Unicode"
    )
    group.add_argument(
        "--template",
        nargs="+",
        help="text with {prompt} or any {column}: one for all, or one per file",
    )
    group.add_argument(
        "--system", metavar="TEXT", help="the system turn of each prompt that has none"
    )
    group.add_argument(
        "--skip", type=count(0), default=0, metavar="N", help="leave out the first N of each file"
    )
    group.add_argument("--limit", type=count(1), metavar="N", help="take at most N from each file")
    request_flags.add(group, *(name for name in CHAT if name != "chat"))
    return group


def add_prompts(parser: argparse.ArgumentParser) -> None:
    group = add_prompt_files(parser)
    group.add_argument(
        "--datapath",
        type=path,
        metavar="FILE",
        action=alias_action(_datapath),
        help="--prompts with --no-chat",
    )
    group.add_argument(
        "--limit-per-category", type=count(1), metavar="N", help="a file without categories is one"
    )
    request_flags.add(group, "chat", *request_flags.names(Group.COMMON))
    group.add_argument(
        "--batch-size", type=count(1, 4096), metavar="N", help="slots: prompts decoded at once"
    )
    parser.set_defaults(chat=True)


def read_files(
    arguments: argparse.Namespace, read: Callable[..., list[Row]], **options: object
) -> list[Row]:
    """Returns the rows that `read` finds in each of the files of `--prompts`."""
    files = arguments.prompts or []
    templates = arguments.template or [None]
    if len(templates) not in (1, len(files)):
        raise InputError(
            f"--template takes one template, or one for each of the {len(files)} prompt files"
        )
    options |= settings_of(arguments, "field", "skip", "limit", "encoding", "system")
    return [
        row
        for file, template in zip(files, itertools.cycle(templates))
        for row in read(file, template=template, **options)
    ]


def prompts_of(arguments: argparse.Namespace) -> "list[PromptRow]":
    from mcsd_jax.text.prompt_files import read_prompts

    if not arguments.prompts:
        note_unused(
            arguments,
            ("field", "encoding", "skip", "limit", "limit_per_category"),
            "without --prompts",
        )
    keep_last_answer = bool(arguments.continue_final_message)
    row_settings = getattr(arguments, "row_settings", False)
    rows = read_files(
        arguments, read_prompts, keep_last_answer=keep_last_answer, row_settings=row_settings
    )
    limit = arguments.limit_per_category or len(rows)
    counters: dict[str, Iterator[int]] = collections.defaultdict(itertools.count)
    return [row for row in rows if next(counters[row.group]) < limit]


def _datapath(arguments: argparse.Namespace, path: Path) -> None:
    arguments.prompts = [path]
    arguments.chat = False
