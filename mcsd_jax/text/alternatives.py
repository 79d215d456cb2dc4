"""Splits a JSON schema by type, for the markups that write a string without JSON's quotes.

In `<parameter=zip>90210</parameter>`, only the schema can tell a string from a number.
"""

import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

_TYPES = ("string", "number", "boolean", "null", "array", "object")
_TYPE_NAMES = {
    str: "string",
    int: "integer",
    float: "number",
    bool: "boolean",
    list: "array",
    dict: "object",
}
_KEYWORDS = {
    "string": {"minLength", "maxLength", "pattern", "format"},
    "array": {"items", "prefixItems", "minItems", "maxItems"},
    "object": {
        "properties",
        "patternProperties",
        "additionalProperties",
        "required",
        "minProperties",
        "maxProperties",
    },
}
_MAX_ALTERNATIVES = 32  # Intersections multiply the alternatives, so a longer list is summarised.
_MAX_DEPTH = 100

# These regexes enforce a string's `format` when it is written without quotes. The one for a date allows February 30,
# which is ruled out by a further pattern that `prepared_schema` adds.
_DATE = "[0-9]{4}-((0[1-9]|1[0-2])-(0[1-9]|[12][0-9]|30)|(0[13578]|1[02])-31)"
_HOUR_AND_MINUTE = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_HOUR_AND_MINUTE}:[0-5][0-9](\.[0-9]{{1,9}})?(Z|[-+]{_HOUR_AND_MINUTE})"
FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "uuid": "[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
}


class Alternative(NamedTuple):
    """One type that a JSON schema allows, with its conditions. `{"type": ["string", "null"]}` has two alternatives.

    Attributes:
        keywords: the conditions, such as `maxLength`, or None if one flat schema cannot express them. Bounds of numbers
            are left out: every tool-call format writes numbers as JSON, which llguidance checks itself.
    """

    type: str
    keywords: Mapping[str, Any] | None

    @property
    def is_bare(self) -> bool:
        """Whether this is a string type that a grammar can still enforce without quotes, as in `<city>Oslo</city>`."""
        if self.type != "string" or self.keywords is None:
            return False
        if "enum" in self.keywords:
            return len(self.keywords) == 1
        is_known_format = self.keywords.get("format", "date") in FORMATS
        return is_known_format and whole_match(self.keywords.get("pattern", "")) is not None


def type_name(value: object) -> str:
    return _TYPE_NAMES.get(type(value), "null")


class Alternatives:
    """Splits any subschema of `root` into the types that it allows. `root` comes from `prepared_schema`."""

    def __init__(self, root: Mapping[str, Any]) -> None:
        self.root = root
        self._by_reference: dict[str, list[Alternative]] = {}

    def of(self, schema: Mapping[str, Any] | bool, depth: int = 0) -> list[Alternative]:
        """Returns the kinds of value that a part of the schema allows. An empty list means that it allows none."""
        if isinstance(schema, bool):
            return self.of({}) if schema else []
        if depth > _MAX_DEPTH:
            return _unknown(_TYPES)
        conditions = [self.of(each, depth + 1) for each in schema.get("allOf", ())]
        if "$ref" in schema:
            conditions.append(self._referred(schema["$ref"], depth + 1))
        if "anyOf" in schema:
            conditions.append(self._union(schema["anyOf"], depth + 1))
        if "oneOf" in schema:
            conditions.append(_exclusive(self._union(schema["oneOf"], depth + 1)))
        found = _own_alternatives(schema)
        for condition in conditions:
            pairs = (_intersection(first, second) for first in found for second in condition)
            found = _bounded([each for each in pairs if each is not None])
        return found

    def _union(self, schemas: Iterable[Mapping[str, Any] | bool], depth: int) -> list[Alternative]:
        return _bounded([each for schema in schemas for each in self.of(schema, depth)])

    def _referred(self, reference: str, depth: int) -> list[Alternative]:
        if reference not in self._by_reference:
            # This placeholder ends the recursion for a schema that refers to itself.
            self._by_reference[reference] = _unknown(_TYPES)
            target = self.root["$defs"][reference.removeprefix("#/$defs/")]
            self._by_reference[reference] = self.of(target, depth)
        return self._by_reference[reference]


def _own_alternatives(schema: Mapping[str, Any]) -> list[Alternative]:
    """Returns an `Alternative` for each type that a schema allows, ignoring `$ref`, `allOf`, `anyOf` and `oneOf`."""
    given = schema.get("type", list(_TYPES))
    named = given if isinstance(given, list) else [given]
    types = [name for name in (*_TYPES, "integer") if name in named] or _TYPES
    constants = schema.get("enum")
    if "const" in schema:
        constants = [schema["const"]] if constants is None or schema["const"] in constants else []
    found = []
    for name in types:
        keywords = {key: schema[key] for key in _KEYWORDS.get(name, ()) if key in schema}
        if constants is not None:
            keywords["enum"] = [
                value for value in constants if _common_type(type_name(value), name)
            ]
        if keywords.get("enum") != []:
            found.append(Alternative(name, keywords))
    return found


def _common_type(first: str, second: str) -> str | None:
    if {first, second} == {"integer", "number"}:
        return "integer"
    return first if first == second else None


def _intersection(first: Alternative, second: Alternative) -> Alternative | None:
    if (name := _common_type(first.type, second.type)) is None:
        return None
    if first.keywords is None or second.keywords is None:
        return Alternative(name, None)
    # Both sides' keywords are merged only for strings. Those of objects and arrays would change their meaning:
    # `additionalProperties`, for example, depends on the `properties` beside it.
    can_pool = name == "string" and first.keywords.keys().isdisjoint(second.keywords)
    if first.keywords and second.keywords and not can_pool:
        return Alternative(name, None)
    return Alternative(name, {**first.keywords, **second.keywords})


def _exclusive(options: list[Alternative]) -> list[Alternative]:
    """Returns the alternatives of a `oneOf`, given those of all its branches.

    A `oneOf` forbids a value that two branches allow. No flat schema can say that, so alternatives that share a type
    get `keywords=None`, which marks their conditions as unknown.
    """
    types = [each.type for each in options]
    return [
        each if types.count(each.type) == 1 else Alternative(each.type, None) for each in options
    ]


def _bounded(found: list[Alternative]) -> list[Alternative]:
    """Returns `found`, or if that is too long, one alternative for each type, with its conditions marked unknown."""
    return found if len(found) <= _MAX_ALTERNATIVES else _unknown(each.type for each in found)


def _unknown(types: Iterable[str]) -> list[Alternative]:
    return [Alternative(name, None) for name in dict.fromkeys(types)]


def whole_match(pattern: str) -> str | None:
    """Turns a JSON schema's `pattern`, which may match anywhere in a string, into a regex for the whole string.

    Returns None if an anchor applies to only a part of the pattern, as in `^a|b$`.
    """
    outline = re.sub(r"\[[^\[\]]*\]", ".", re.sub(r"\\.", ".", pattern))
    at_start = outline.startswith("^")
    at_end = outline.endswith("$")
    depth = 0
    for letter in outline[at_start : len(outline) - at_end]:
        depth += (letter == "(") - (letter == ")")
        if letter in "^$[]" or depth < 0 or (letter == "|" and not depth and (at_start or at_end)):
            return None
    inner = pattern[at_start : len(pattern) - at_end]
    return f"{'' if at_start else '(?s:.*)'}(?:{inner}){'' if at_end else '(?s:.*)'}"
