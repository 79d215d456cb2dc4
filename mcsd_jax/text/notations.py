"""The ways in which families write a call's arguments. `argument_grammar.py` has a grammar for each."""

import dataclasses
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from mcsd_jax.text.alternatives import Alternative, type_name
from mcsd_jax.text.scanner import GEMMA_QUOTE, OpenStringError, Scanner, loose_pattern
from mcsd_jax.text.tools import Tool

Arguments = Mapping[str, Any]

CDATA_OPENER = "<![CDATA["
CDATA_CLOSER = "]]>"
_CDATA = f"{re.escape(CDATA_OPENER)}(.*?){re.escape(CDATA_CLOSER)}"

# An argument between tags has no quotes, so `12` could be a string or a number. It is parsed as JSON only if the schema
# allows that type, and the text begins with the type's entry in `BRACKETS`, or matches its entry in `WORDS` up to a
# line break or a tag.
BRACKETS = {"string": '"', "array": "[", "object": "{"}
_NUMBER = "-?[0-9][-+.eE0-9]*"
WORDS = {
    "number": _NUMBER,
    "integer": _NUMBER,
    "boolean": "true|false|True|False",
    "null": "null|None",
}
WORD_END = r"[\n<]"


def to_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


@dataclasses.dataclass(frozen=True)
class Json:
    """A tool call's arguments as JSON: `{"city": "Oslo"}`.

    In this and the other notations, the `end` of `read` is the markup that follows the arguments.
    """

    def write(self, arguments: Arguments) -> str:
        return to_json(arguments)

    def read(self, scanner: Scanner, tool: Tool, end: str) -> object:
        return scanner.json()


@dataclasses.dataclass(frozen=True)
class Gemma:
    """A tool call's arguments as Gemma writes them: `{city:<|"|>Oslo<|"|>}`.

    That is JSON with unquoted, sorted keys, and a special token for the quote.
    """

    def write(self, value: object) -> str:
        if isinstance(value, Mapping):
            return (
                "{"
                + ",".join(
                    f"{key}:{self.write(value[key])}" for key in sorted(value, key=str.lower)
                )
                + "}"
            )
        if isinstance(value, list):
            return f"[{','.join(map(self.write, value))}]"
        return GEMMA_QUOTE + value + GEMMA_QUOTE if isinstance(value, str) else to_json(value)

    def read(self, scanner: Scanner, tool: Tool, end: str) -> object:
        return scanner.literal()


@dataclasses.dataclass(frozen=True)
class Keywords:
    """A tool call's arguments as Python's keyword arguments: `(city="Oslo", days=2)`."""

    def write(self, arguments: Arguments) -> str:
        return f"({', '.join(f'{key}={to_json(value)}' for key, value in arguments.items())})"

    def read(self, scanner: Scanner, tool: Tool, end: str) -> object:
        arguments = {}
        scanner.expect("(")
        while not scanner.take(")"):
            key = scanner.expect("KEY=")["key"]
            arguments[key] = scanner.literal()
            scanner.comma_before(")")
        return arguments


@dataclasses.dataclass(frozen=True)
class Tags:
    """A tool call's arguments, each between its own tags, such as `<param name="city">Oslo</param>`.

    A string is written without quotes, and any other value as JSON.

    Attributes:
        opener, closer: the text around a value. KEY stands for the argument's name.
        after: the white space that follows each argument.
        cdata: whether a string is put in XML's CDATA if it has `<`, `&` or a line break.
    """

    opener: str
    closer: str
    after: str = ""
    cdata: bool = False

    def write(self, arguments: Arguments) -> str:
        texts = {key: self._text(value) for key, value in arguments.items()}
        return "".join(
            self.opener.replace("KEY", key) + text + self.closer + self.after
            for key, text in texts.items()
        )

    def read(self, scanner: Scanner, tool: Tool, end: str) -> object:
        # A string may itself contain the closing tag, such as `</parameter>`. So that tag ends a value only if another
        # argument or the call's end follows it.
        following = f"{loose_pattern(self.opener)}|{loose_pattern(end)}"
        closer = re.compile(f"{self._line_break}{re.escape(self.closer.strip())}(?={following})")
        arguments = {}
        while found := scanner.take(self.opener):
            scanner.match(re.compile(self._line_break))
            key = found["key"].strip()
            if self.cdata and (
                found := scanner.match(re.compile(f"{_CDATA}{closer.pattern}", re.DOTALL))
            ):
                arguments[key] = found[1]
            else:
                arguments[key] = _read_value(scanner, closer, tool.alternatives(key))
        return arguments

    def _text(self, value: object) -> str:
        if not isinstance(value, str):
            return to_json(value)
        return (
            CDATA_OPENER + value + CDATA_CLOSER
            if self.cdata and re.search("[<&\n]", value)
            else value
        )

    @property
    def _line_break(self) -> str:
        """The regex for the line break between a value and each of its tags, which is no part of the value."""
        return "\n?" if self.closer.startswith("\n") else ""


Notation = Json | Gemma | Keywords | Tags


def literal_types(alternatives: Sequence[Alternative]) -> set[str]:
    """Returns the types, among those that an argument allows, that the `Tags` notation writes as JSON.

    That includes strings only if their schema cannot be enforced without quotes.
    """
    types = {each.type for each in alternatives if not each.is_bare}
    return types | {"integer"} if "number" in types else types


def _read_value(
    scanner: Scanner, closer: re.Pattern[str], alternatives: Sequence[Alternative]
) -> object:
    """Reads one argument's value and its closing tag.

    If the argument's schema allows both a list and a string, `[1]` is read as a list and `[1` as a string.
    """
    start = scanner.place
    if (end := closer.search(scanner.text, start)) is None:
        raise ValueError("an argument is not closed")
    text = scanner.text[start : end.start()]
    if not any(each.type == "string" for each in alternatives):
        found = _literal_before(scanner, re.compile(rf"\s*{closer.pattern}"))
    elif _may_be_literal(text, alternatives):
        found = [
            value
            for value in _literal_before(scanner, closer)
            if type_name(value) in literal_types(alternatives)
        ]
    else:
        found = []
    if found:
        return found[0]
    scanner.place = end.end()
    return text


def _may_be_literal(text: str, alternatives: Sequence[Alternative]) -> bool:
    if any(text in (each.keywords or {}).get("enum", ()) for each in alternatives if each.is_bare):
        return False
    first_word = re.split(WORD_END, text, maxsplit=1)[0]
    types = literal_types(alternatives)
    return any(
        re.fullmatch(WORDS[name], first_word) if name in WORDS else text[:1] == BRACKETS[name]
        for name in types
    )


def _literal_before(scanner: Scanner, closer: re.Pattern[str]) -> list[object]:
    """Reads a JSON or Python value that is followed by `closer`. Returns `[value]`, or `[]` if there is none."""
    try:
        value = scanner.literal()
    except OpenStringError as error:
        # What looked like the closing tag was inside a JSON string, so the tool call is not complete yet.
        if error.quote == '"':
            raise
        return []
    except ValueError:
        return []
    return [value] if scanner.match(closer) else []
