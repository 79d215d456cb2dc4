"""Config files: YAML or JSON, whose keys are a command's flags."""

import argparse
import difflib
import json
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from types import UnionType
from typing import Any, NoReturn

import yaml

from mcsd_jax.system.errors import InputError
from mcsd_jax.system.files import read_text
from mcsd_jax.text.request import SETTINGS
from mcsd_jax.text.setting_types import Json, Text, Texts

VERSION = 1


def _request_keys(types: type | UnionType) -> list[str]:
    """Returns the config's keys for the request settings of these types."""
    return [
        name.replace("_", "-")
        for name, setting in SETTINGS.items()
        if isinstance(setting.type, types)
    ]


# These flags take free text, so their values in a config are checked for characters that YAML would drop.
_TEXTS = (
    *_request_keys(Text | Texts),
    "template",
    "system",
    "field",
    "answer-field",
    "ending-field",
)
# These flags take JSON, so numbers and booleans in their values keep YAML's types. All others are read as text.
_OBJECTS = _request_keys(Json)


class Parser(argparse.ArgumentParser):
    """A parser that raises `InputError` and does not exit, so that all bad input is reported in one way.

    Attributes:
        arguments: what was added to the parser or to one of its groups. argparse has no public list of these.
    """

    def __init__(self, **options: Any) -> None:
        self.arguments: list[argparse.Action] = []
        # Abbreviated flags are refused, since a new flag could make a user's abbreviation ambiguous.
        super().__init__(**options, allow_abbrev=False)
        self.register("action", None, _Store)

    def add_argument(self, *flags: str, **options: Any) -> argparse.Action:
        self.arguments.append(super().add_argument(*flags, **options))
        return self.arguments[-1]

    def add_argument_group(self, *arguments: Any, **options: Any) -> Any:
        group: Any = super().add_argument_group(*arguments, **options)
        add_to_group = group.add_argument

        def add_and_record(*flags: str, **options: Any) -> argparse.Action:
            self.arguments.append(add_to_group(*flags, **options))
            return self.arguments[-1]

        group.add_argument = add_and_record
        return group

    def error(self, message: str) -> NoReturn:
        raise InputError(message)


class _Store(argparse.Action):
    """Stores a flag's value. Repeating a flag that takes a list extends the list, which argparse would replace."""

    def __call__(
        self,
        parser: object,
        namespace: argparse.Namespace,
        values: Any,
        option_string: object = None,
    ) -> None:
        # Before Python 3.13, argparse removes a value of "--".
        if values == [] and self.nargs in (None, "+"):
            values = ["--"] if self.nargs else "--"
        if self.nargs == "+":
            earlier = getattr(namespace, self.dest)
            kept = earlier if isinstance(earlier, list) and earlier is not self.default else []
            values = kept + values
        setattr(namespace, self.dest, values)


def parse_with_config(parser: Parser, argv: Sequence[str]) -> argparse.Namespace:
    """Parses `argv` with the settings in its `--config` file as the parser's defaults, so that flags win."""
    # `parse_intermixed_args` allows prompts between flags, but mishandles "--", so it is used only without one.
    parse: Callable[..., argparse.Namespace] = (
        parser.parse_args if "--" in argv else parser.parse_intermixed_args
    )
    path = getattr(parse(argv), "config", None)
    positional = {action.dest for action in parser.arguments if not action.option_strings}
    config = {} if path is None else _read(path)
    for key, value in config.items():
        try:
            settings = vars(parser.parse_args(_as_flags(parser, key, value)))
        except InputError as error:
            raise InputError(f"{path}: {error}") from None
        parser.set_defaults(**{name: settings[name] for name in settings.keys() - positional})
    return parse(argv)


def _read(path: Path) -> dict[str, object]:
    text = read_text(path)
    # A JSON file is read by the YAML parser, which refuses tabs and treats these characters as control codes or line
    # breaks. So tabs become spaces, and the characters become escapes.
    if path.suffix.lower() == ".json":
        text = re.sub(
            "[\x7f-\x9f\u2028\u2029]", lambda found: f"\\u{ord(found[0]):04x}", text.expandtabs(1)
        )
    try:
        document = yaml.compose(text, yaml.SafeLoader)
        settings = {} if document is None else _plain(document, depth=0)
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise InputError(f"{path} is not a valid config: {error}") from None
    if not isinstance(settings, dict):
        raise InputError(f"{path} must map settings to values, such as 'max-new-tokens: 64'")
    version = settings.pop("version", str(VERSION))
    if version != str(VERSION):
        raise InputError(
            f"{path} has format version {version}, and this release reads {VERSION}; upgrade mcsd-jax"
        )
    return settings


def _plain(node: yaml.Node, depth: int) -> object:
    """Returns a node's value with each scalar as text. YAML's types would make `0x2` a number, and `no` false."""
    # JSON escapes an emoji as a surrogate pair, which YAML does not join. A round trip through UTF-16 joins it.
    if isinstance(node, yaml.ScalarNode):
        return (
            None
            if node.tag.endswith(":null")
            else node.value.encode("utf-16", "surrogatepass").decode("utf-16")
        )
    if depth > 3:
        raise InputError(f"line {node.start_mark.line + 1} is nested too deeply")
    if isinstance(node, yaml.SequenceNode):
        return [_plain(item, depth + 1) for item in node.value]
    keys = [str(key.value).lower().replace("_", "-") for key, _ in node.value]
    if repeated := [key for key in keys if keys.count(key) > 1]:
        raise InputError(f"{repeated[0]!r} is set twice")
    return {
        key: _value(key, value, depth + 1) for key, (_, value) in zip(keys, node.value, strict=True)
    }


def _value(key: str, node: yaml.Node, depth: int) -> object:
    if key in _OBJECTS and not isinstance(node, yaml.ScalarNode):
        return json.dumps(yaml.safe_load(yaml.serialize(node)), default=str)
    if key not in _TEXTS:
        return _plain(node, depth)
    items = node.value if isinstance(node, yaml.SequenceNode) else [node]
    for item in items:
        if not _is_whole_text(item) or (item.tag.endswith(":null") and item is not node):
            raise InputError(
                f"line {item.start_mark.line + 1}: YAML does not read all of this {key} as text; quote it"
            )
    return _plain(node, depth)


def _is_whole_text(node: yaml.Node) -> bool:
    """Whether YAML keeps all that was typed. Without quotes, it drops the `#1` of `Step #1`, and all of `!END`."""
    if not isinstance(node, yaml.ScalarNode):
        return False
    source = str(node.start_mark.buffer)
    start = node.start_mark.index
    end = node.end_mark.index
    return node.style is not None or not (
        source[start] in "!&" or re.match(r"[ \t]+#\S", source[end:])
    )


def _as_flags(parser: Parser, key: str, value: object) -> list[str]:
    """Converts one setting of a config file into command-line arguments, such as `["--top-k=5"]`."""
    actions = {
        flag[2:]: action
        for action in parser.arguments
        for flag in action.option_strings
        if flag[:2] == "--"
    }
    known = [name for name in actions if name not in ("config", "help")]
    if key not in known:
        close = difflib.get_close_matches(key, known, 1)
        raise InputError(
            f"there is no setting {key!r}; "
            + (f"did you mean {close[0]!r}?" if close else "see --help")
        )
    if value is None:
        return []
    if actions[key].nargs == 0:
        switch = {"true": True, "yes": True, "false": False, "no": False}.get(str(value).lower())
        if switch is None:
            raise InputError(f"{key} must be true or false, got {value!r}")
        opposite = [f"--no-{key}"] if f"no-{key}" in actions else []
        return [f"--{key}"] if switch else opposite
    values = [
        item if isinstance(item, str) else json.dumps(item)
        for item in (value if isinstance(value, list) else [value])
    ]
    if actions[key].nargs == "+":
        # `--key=value` is used because argparse would take a separate value that begins with a dash for a flag.
        return [f"--{key}={each}" for each in values]
    if len(values) != 1 and key not in ("tree", "k-config"):
        raise InputError(f"{key} takes one value, got {len(values)}")
    return [f"--{key}={','.join(values)}"]
