"""Helpers for all flags: parsers of their values, and ways to read what the user gave."""

import argparse
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from mcsd_jax.cli.request_flags import path
from mcsd_jax.system.errors import InputError
from mcsd_jax.text.terminal import note


def count(least: int, most: int | None = None) -> Callable[[str], int]:
    """Returns the parser of a flag that takes a whole number."""

    def parse(text: str) -> int:
        if not re.fullmatch(r"[0-9]+", text) or int(text) < least:
            raise argparse.ArgumentTypeError(
                f"must be a whole number, {least} or more; got {text!r}"
            )
        if most is not None and int(text) > most:
            raise argparse.ArgumentTypeError(
                f"must be at most {most:,}, which is the limit; got {text}"
            )
        return int(text)

    return parse


def output_file(text: str) -> Path:
    """Parses a flag that takes a file to write, which a later run may read back."""
    file = path(text)
    if file.exists() and not file.is_file():
        raise argparse.ArgumentTypeError(f"{text} is a folder or a device; name a file")
    if file.suffix.lower() == ".gz":
        raise argparse.ArgumentTypeError(f"the file is not compressed; leave .gz out of {text}")
    return file


def add_config(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--config",
        type=path,
        metavar="FILE",
        help="read these settings from YAML or JSON; flags win",
    )


def require(arguments: argparse.Namespace, *names: str) -> None:
    for name in names:
        if not getattr(arguments, name):
            raise InputError(f"--{name.replace('_', '-')} is needed, as a flag or in --config")


def note_unused(arguments: argparse.Namespace, names: Sequence[str], when: str) -> None:
    """Prints which of the named flags were given but have no effect `when`, such as "without --prompts".

    That is not an error, since one config file may serve several commands.
    """
    if given := [f"--{name.replace('_', '-')}" for name in names if getattr(arguments, name)]:
        note(f"mcsd: ignoring {', '.join(given)} {when}")


def settings_of(arguments: argparse.Namespace, *names: str) -> dict[str, Any]:
    """Returns the named arguments as a dict, without those that the user did not give, which are None."""
    return {name: value for name in names if (value := getattr(arguments, name)) is not None}


def alias_action(edit: Callable[[argparse.Namespace, Any], None]) -> type[argparse.Action]:
    """Returns an argparse action for a flag kept from the MCSD paper's reference code, such as `--k-config`.

    The action calls `edit`, which sets our equivalent arguments. That happens while parsing, so if both kinds of flag
    are given, the later one wins.
    """

    class Edit(argparse.Action):
        def __call__(
            self,
            _: object,
            namespace: argparse.Namespace,
            values: object,
            option_string: object = None,
        ) -> None:
            edit(namespace, values)

    return Edit
