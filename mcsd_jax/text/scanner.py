"""Reads markup and values from a model's text, from left to right."""

import functools
import json
import re
from typing import Any

GEMMA_QUOTE = '<|"|>'

_CONSTANTS = {
    "true": True,
    "false": False,
    "null": None,
    "True": True,
    "False": False,
    "None": None,
}
_SCALAR = re.compile(
    rf"{'|'.join(_CONSTANTS)}|-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][-+]?[0-9]+)?"
)
_QUOTED = re.compile(r""""(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+'""", re.DOTALL)
_SPACE = re.compile(r"\s*")
_BARE_KEY = re.compile(r"[^:{}\[\],]+")
_PLACEHOLDERS = {
    "NAME": r"""(?P<name>[^\s<>\[\]{}()"]+)""",
    "KEY": r"(?P<key>[^<>\n]+?)",
    "CALLID": r"[\w-]*",
}
_DECODER = json.JSONDecoder(strict=False)  # Models often leave a line break in a string unescaped.


class OpenStringError(ValueError):
    """The text ends inside a string, so whatever looked like a closing tag was part of that string."""

    def __init__(self, quote: str) -> None:
        super().__init__(f"{quote} is not closed")
        self.quote = quote


@functools.cache
def loose_pattern(markup: str) -> str:
    """Returns a regex for `markup` that ignores differences of white space, before it and between its tags and words.

    `NAME`, `KEY` and `CALLID` in the markup match any tool's name, argument's name and tool call's id.
    """
    words = re.findall(r"<[^<>]*>|[^\s<]+|<", markup)
    pattern = "".join(rf"\s*+{re.escape(word)}" for word in words)
    return re.sub("|".join(_PLACEHOLDERS), lambda found: _PLACEHOLDERS[found[0]], pattern)


class Scanner:
    """A cursor in a text. Each method moves past what it reads, and most raise `ValueError` if that is not there."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.place = 0

    def take(self, markup: str) -> re.Match[str] | None:
        """Moves past `markup`, ignoring differences of white space. If it is not next, returns None and stays."""
        return self.match(re.compile(loose_pattern(markup)))

    def expect(self, markup: str) -> re.Match[str]:
        if (found := self.take(markup)) is None:
            raise ValueError(f"expected {markup}")
        return found

    def json(self) -> Any:
        self.match(_SPACE)
        value, self.place = _DECODER.raw_decode(self.text, self.place)
        return value

    def literal(self) -> Any:
        """Reads a value as JSON, Python or Gemma writes it, or as a mixture of those."""
        if self.take("["):
            items = []
            while not self.take("]"):
                items.append(self.literal())
                self.comma_before("]")
            return items
        if self.take("{"):
            members = {}
            while not self.take("}"):
                key = self._key()
                members[key] = self.literal()
                self.comma_before("}")
            return members
        if (string := self._string()) is not None:
            return string
        if (found := self.match(_SCALAR)) is None:
            raise ValueError("expected a value")
        return _CONSTANTS[found[0]] if found[0] in _CONSTANTS else json.loads(found[0])

    def comma_before(self, bracket: str) -> None:
        """Reads the comma after an item, unless the closing `bracket` comes next."""
        self.match(_SPACE)
        if not self.text.startswith(bracket, self.place):
            self.expect(",")

    def _key(self) -> str:
        if (key := self._string()) is None:
            if (found := self.match(_BARE_KEY)) is None:
                raise ValueError("expected a key")
            key = found[0].strip()
        self.expect(":")
        return key

    def _string(self) -> str | None:
        self.match(_SPACE)
        if self.take(GEMMA_QUOTE):
            if (end := self.text.find(GEMMA_QUOTE, self.place)) < 0:
                raise OpenStringError(GEMMA_QUOTE)
            string = self.text[self.place : end]
            self.place = end + len(GEMMA_QUOTE)
            return string
        if not self.text.startswith(("'", '"'), self.place):
            return None
        if (found := self.match(_QUOTED)) is None:
            raise OpenStringError(self.text[self.place])
        as_json = re.sub(
            r'\\.|"', lambda part: {"\\'": "'", '"': '\\"'}.get(part[0], part[0]), found[0][1:-1]
        )
        return _DECODER.decode(f'"{as_json}"')

    def match(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        if found := pattern.match(self.text, self.place):
            self.place = found.end()
        return found
