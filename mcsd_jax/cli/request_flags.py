"""The flags for a request's settings. Each is made from its field of `Request`."""

import argparse
import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

from mcsd_jax.system.files import read_text
from mcsd_jax.text.request import SETTINGS, Group, Setting
from mcsd_jax.text.setting_types import Json, Number, Switch, Text, Texts


class FlagGroup(Protocol):
    """A parser, or one of its groups of flags."""

    def add_argument(self, *flags: str, **options: Any) -> argparse.Action: ...


def names(*groups: Group) -> tuple[str, ...]:
    """Returns the settings in these groups that have a flag."""
    return tuple(
        name for name, setting in SETTINGS.items() if setting.has_flag and setting.group in groups
    )


def flag_of(name: str) -> str:
    """Returns a setting's flag, such as `--top-k`. A switch that is on by default gets one like `--no-chat`."""
    setting = SETTINGS[name]
    prefix = "--no-" if setting.default is True else "--"
    return setting.flag or prefix + name.replace("_", "-")


def add(parser: FlagGroup, *names: str, **changes: object) -> None:
    """Adds the flag of each named `Request` setting. `changes` override options of `add_argument`, such as `help`."""
    for name in names:
        setting = SETTINGS[name]
        help = setting.help.replace("%", "%%")
        if setting.default and not isinstance(setting.type, Switch):
            help += f"; default: {setting.default}"
        options = {"dest": name, "help": help} | _parsing(setting) | changes
        parser.add_argument(flag_of(name), **options)


def given(arguments: argparse.Namespace) -> dict[str, Any]:
    """Returns the settings that the command's flags gave, as keyword arguments for `Request`."""
    settings = {}
    for name in names(*Group):
        value = getattr(arguments, name, None)
        if isinstance(value, Path):
            # The file is read here and not by the parser, which runs several times and would drain a pipe.
            value = read_text(value)
        if value is not None:
            settings[name] = value
    return settings


def _parsing(setting: Setting) -> dict[str, Any]:
    """Returns the options of `add_argument` that parse a setting of this type."""
    match setting.type:
        case Number() as number:
            return {
                "type": _number_parser(number),
                "metavar": "N" if number.range.is_whole else "X",
            }
        case Switch() if setting.default:
            return {"action": "store_false"}
        case Switch():
            return {"action": "store_const", "const": True}
        case Text(flag_names_file=True):
            return {"type": path, "metavar": "FILE"}
        case Text():
            return {"metavar": "TEXT"}
        case Texts():
            return {"nargs": "+", "metavar": "TEXT"}
        case Json():
            return {"type": _json_value, "metavar": "JSON"}
    raise TypeError(f"no flag can express {setting.type}; declare the setting with has_flag=False")


def _number_parser(number: Number) -> Callable[[str], float]:
    def parse(text: str) -> float:
        try:
            is_integer = number.range.is_whole and re.fullmatch(r"-?[0-9]+", text)
            if number.range.is_whole and not is_integer:
                raise ValueError
            return number.within_range(int(text) if is_integer else float(text))
        except ValueError:
            raise argparse.ArgumentTypeError(f"must be {number.range}; got {text!r}") from None

    return parse


def path(text: str) -> Path:
    """Parses a flag that takes a path. No shell expands the `~` in a config file, so that is done here."""
    if "://" in text:
        raise argparse.ArgumentTypeError(f"must be on this machine, not at {text}")
    return Path(text).expanduser()


def _json_value(text: str) -> object:
    """Parses JSON, or reads the file of JSON that `text` names."""
    is_inline = text.lstrip().startswith(("{", "["))
    try:
        return json.loads(text if is_inline else read_text(path(text)))
    except (ValueError, OSError, RecursionError) as error:
        raise argparse.ArgumentTypeError(f"must be JSON, or a file of it: {error}") from None
