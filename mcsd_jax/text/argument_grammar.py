"""The grammar of one tool's arguments, in each notation.

llguidance holds only JSON to a schema. For the other notations, the rules here write the strings and the structure,
and leave every other value to llguidance. A string whose schema they cannot follow is written in JSON's quotes,
which every notation's reader takes too. So whatever a grammar allows is read back as valid arguments.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import llguidance

from mcsd_jax.system.errors import InputError
from mcsd_jax.text.alternatives import FORMATS, Alternative, Alternatives, whole_match
from mcsd_jax.text.lark import ANY_BYTES, ANY_TEXT, Rules, either, quoted, without
from mcsd_jax.text.notations import (
    BRACKETS,
    CDATA_CLOSER,
    CDATA_OPENER,
    WORD_END,
    WORDS,
    Gemma,
    Json,
    Notation,
    Tags,
    literal_types,
)
from mcsd_jax.text.scanner import GEMMA_QUOTE
from mcsd_jax.text.schemas import Schema, json_rule, prepared_schema

_BARE_KEY = r"[A-Za-z_][A-Za-z0-9_.\-]*"
_TAGGED_KEY = r'[^\s<>"]([^<>"\n]*[^\s<>"])?'
_OBJECT_KEYWORDS = {"properties", "required", "additionalProperties"}
_ARRAY_KEYWORDS = {"items", "minItems", "maxItems"}
_MAX_PROPERTIES = 128  # The rule for an object with separators grows with the square of this.
_MAX_GEMMA_DEPTH = 6
_MAX_COUNT = 1 << 20
# This caps the total size of one tool's schemas. `$defs` is copied for each argument that has a `$ref`, so even a small
# schema could otherwise make a huge grammar.
_MAX_SCHEMA_CHARACTERS = 4 << 20


def arguments_rule(
    rules: Rules, notation: Notation, schema: Mapping[str, Any], *, strict: bool
) -> str:
    """Returns the Lark rule for a tool call's arguments, written in `notation` and valid under `schema`.

    A part of the schema that cannot be enforced raises an error if `strict`, and is otherwise left unconstrained.
    """
    if isinstance(notation, Json):
        return rules.rule(json_rule(schema, strict=strict))
    builder = _Builder(rules, prepared_schema(schema, strict=strict), strict)
    if isinstance(notation, Gemma):
        return builder.gemma(builder.root)
    return rules.rule(builder.tags(notation) if isinstance(notation, Tags) else builder.keywords())


class _Builder:
    """Builds the Lark rules for one tool's arguments, in a notation other than JSON.

    The methods `tags`, `keywords` and `gemma` are for the notations `Tags`, `Keywords` and `Gemma`.
    """

    def __init__(self, rules: Rules, prepared: dict[str, Any], strict: bool) -> None:
        self.root = {
            name: value for name, value in prepared.items() if name not in ("$defs", "x-guidance")
        }
        self._definitions = prepared.get("$defs", {})
        self._alternatives = Alternatives(prepared)
        self._rules = rules
        self._strict = strict
        self._gemma_rules: dict[tuple[str, int], str] = {}
        self._characters = 0

    def tags(self, notation: Tags) -> str:
        keywords = self._top_level(_TAGGED_KEY)
        after = self._rules.markup(notation.after)
        if (members := self._members(keywords)) is None:
            before_key, after_key = map(self._rules.markup, notation.opener.split("KEY"))
            if value := self._tagged_value(keywords.get("additionalProperties", True), notation):
                return f"({before_key} /{_BARE_KEY}/ {after_key} {value} {after})*"
        pairs = []
        for key, schema, is_required in members or ():
            if value := self._tagged_value(schema, notation):
                opener = self._rules.markup(notation.opener.replace("KEY", key))
                pairs.append(f"({opener} {value} {after}){'' if is_required else '?'}")
            elif is_required and self._strict:
                raise InputError(
                    f"no value of {key} is both valid and possible in this model's markup"
                )
        return " ".join(pairs) or '""'

    def keywords(self) -> str:
        keywords = self._top_level(_BARE_KEY)
        if (members := self._members(keywords)) is None:
            pair = f'/{_BARE_KEY}/ "=" {self._json(keywords.get("additionalProperties", True))}'
            return f'"(" ({pair} (", " {pair})*)? ")"'
        pairs = [
            (f"{quoted(key + '=')} {self._json(schema)}", is_required)
            for key, schema, is_required in members
        ]
        return f'"(" {self._separated(pairs, ", ")} ")"'

    def gemma(self, schema: Schema, depth: int = 0) -> str:
        # Rules are cached by schema and depth, so that a definition with many `$ref`s to it is not built many times.
        if (key := (repr(schema), depth)) not in self._gemma_rules:
            alternatives = self._alternatives.of(schema)
            written = [(each.type, self._gemma_alternative(each, depth)) for each in alternatives]
            as_json = {name for name, rule in written if rule is None}
            options = [rule for name, rule in written if rule and name not in as_json]
            if as_json or not options:
                options.append(self._json(schema, as_json if options else None))
            self._gemma_rules[key] = self._rules.rule(either(options))
        return self._gemma_rules[key]

    def _gemma_alternative(self, alternative: Alternative, depth: int) -> str | None:
        """Returns the grammar for one type of value in Gemma's notation, or None if only JSON can enforce it."""
        if text := self._bare_string(alternative, [GEMMA_QUOTE]):
            return f"{self._rules.markup(GEMMA_QUOTE)} {self._rules.text_before(text, GEMMA_QUOTE)}"
        keywords = alternative.keywords
        if keywords is None or depth >= _MAX_GEMMA_DEPTH:
            return None
        if alternative.type == "array" and keywords.keys() <= _ARRAY_KEYWORDS:
            min_count = keywords.get("minItems", 0)
            max_count = keywords.get("maxItems")
            if (
                not 0 <= min_count <= (max_count or min_count) <= _MAX_PROPERTIES
                or max_count == 0
                or keywords.get("items") is False
            ):
                return None
            item = self.gemma(keywords.get("items", True), depth + 1)
            max_more = "" if max_count is None else max_count - 1
            more = "" if max_count == 1 else f'("," {item}){{{max(min_count - 1, 0)},{max_more}}}'
            return f'"[" ({item} {more}){"" if min_count else "?"} "]"'
        if alternative.type == "object" and _is_plain_object(keywords, _BARE_KEY):
            if (members := self._members(keywords)) is None:
                pair = f'/{_BARE_KEY}/ ":" {self.gemma(keywords.get("additionalProperties", True), depth + 1)}'
                return f'"{{" ({pair} ("," {pair})*)? "}}"'
            members.sort(key=lambda member: member[0].lower())
            pairs = [
                (f"{quoted(key + ':')} {self.gemma(schema, depth + 1)}", must)
                for key, schema, must in members
            ]
            return f'"{{" {self._separated(pairs, ",")} "}}"'
        return None

    def _top_level(self, key_pattern: str) -> Mapping[str, Any]:
        """Returns the schema of the object that holds all the arguments, flattened to one set of keywords.

        A notation such as `Tags` writes each argument separately, so it needs one plain list of `properties`.
        """
        first, *others = [each.keywords for each in self._alternatives.of(self.root)] or [None]
        if first is not None and not others and _is_plain_object(first, key_pattern):
            return first
        if self._strict:
            raise InputError(
                "in this model's markup, a strict schema may have only properties, required and additionalProperties "
                f"at its top level, with at most {_MAX_PROPERTIES} plain names; simplify it, or leave strict out"
            )
        outline = {name: value for name, value in self.root.items() if name in _OBJECT_KEYWORDS}
        return outline if _is_plain_object(outline, key_pattern) else {}

    def _members(self, keywords: Mapping[str, Any]) -> list[tuple[str, Schema, bool]] | None:
        """Returns an object's (name, schema, is required) for each property, or None if any keys are allowed."""
        required = keywords.get("required", ())
        others = keywords.get("additionalProperties", True)
        named = keywords.get("properties", {})
        schemas = named | {key: others for key in required if key not in named}
        if not schemas and others is not False:
            return None
        possible = {key for key, schema in schemas.items() if self._alternatives.of(schema)}
        if self._strict and (impossible := set(required) - possible):
            raise InputError(f"{min(impossible)} is required, but its schema allows no value")
        return [
            (key, schema, key in required) for key, schema in schemas.items() if key in possible
        ]

    def _separated(self, pairs: Sequence[tuple[str, bool]], separator: str) -> str:
        """Returns the grammar for an object's key-value pairs, in order and joined by `separator`.

        Each item of `pairs` is one pair's grammar and whether the pair is required. An optional pair may be left out.
        """
        names = [self._rules.rule(pair) for pair, _ in pairs]
        later = [
            self._rules.rule(f"({quoted(separator)} {pair}){'' if must else '?'}")
            for pair, must in pairs
        ]
        options = []
        for index, (_, is_required) in enumerate(pairs):
            options.append(" ".join([names[index], *later[index + 1 :]]))
            if is_required:
                return either(options)
        return f"{either(options)}?" if options else ""

    def _tagged_value(self, schema: Schema, notation: Tags) -> str:
        """Returns the rule for a value and its closing tag, or an empty string if no value can be written."""
        alternatives = self._alternatives.of(schema)
        types = literal_types(alternatives)
        markers = [
            notation.closer.strip(),
            *([CDATA_OPENER, CDATA_CLOSER] if notation.cdata else []),
        ]
        options = []
        for alternative in alternatives:
            if not (text := self._bare_string(alternative, markers)):
                continue
            if notation.cdata:
                wrapped = f"{quoted(CDATA_OPENER)} ({text}) {quoted(CDATA_CLOSER)}"
                options.append(self._rules.text_before(wrapped, notation.closer))
            # Strings have no quotes here, so the grammar rules out one such as `12`, which would be parsed as another
            # type.
            if "enum" not in (alternative.keywords or {}):
                text = " & ".join([text, *map(_not_like, sorted(types))])
            options.append(self._rules.text_before(text, notation.closer))
        if types:
            options.append(
                f"{self._json(schema, types if options else None)} {self._rules.markup(notation.closer)}"
            )
        return self._rules.rule(either(options)) if options else ""

    def _bare_string(self, alternative: Alternative, markers: Sequence[str]) -> str | None:
        """Returns the Lark terminal for a string written without quotes, or None if that cannot be enforced.

        The string may not contain any of `markers`, such as its closing tag.
        """
        if not alternative.is_bare:
            return None
        keywords = alternative.keywords or {}
        if "enum" in keywords:
            values = [
                value
                for value in keywords["enum"]
                if not any(marker in value for marker in markers)
            ]
            return either(map(quoted, values)) if values else None
        min_count = keywords.get("minLength", 0)
        max_count = keywords.get("maxLength")
        conditions = [ANY_TEXT]
        # A terminal that fails to compile fails the whole request. That is right only for a strict schema, so other
        # schemas skip the risky conditions: extreme length bounds, and the `pattern` of a string with no `format`.
        if (min_count or max_count is not None) and (
            self._strict
            or 0 <= min_count <= (min_count if max_count is None else max_count) < _MAX_COUNT
        ):
            conditions = [f"/(?s:.{{{min_count},{'' if max_count is None else max_count}}})/"]
        if "format" in keywords:
            conditions.append(f"/{FORMATS[keywords['format']]}/")
        if "pattern" in keywords and (self._strict or "format" in keywords):
            conditions.append(
                f"/{llguidance.regex_to_lark(whole_match(keywords['pattern']) or '', 'dw')}/"
            )
        return without(" & ".join(conditions), markers)

    def _json(self, schema: Schema, types: set[str] | None = None) -> str:
        """Returns the Lark rule for a JSON value that is valid under `schema`, and of one of `types` if given."""
        part = schema if isinstance(schema, dict) else {"allOf": [schema]}
        if types:
            part = {"allOf": [part, {"type": sorted(types)}]}
        whole = {**part, "$defs": self._definitions} if "$ref" in repr(part) else part
        rule = json_rule(whole, strict=self._strict)
        self._characters += len(repr(whole))
        if self._characters > _MAX_SCHEMA_CHARACTERS:
            raise InputError(
                "its schema is too large for this model's markup; give it fewer arguments with a $ref"
            )
        return self._rules.rule(rule)


def _not_like(type_name: str) -> str:
    """Returns the Lark terminal for unquoted strings that would not be parsed as this type, as `12` is a number."""
    if type_name in WORDS:
        return f"~(/{WORDS[type_name]}/ (/{WORD_END}/ {ANY_BYTES})?)"
    return f"~({quoted(BRACKETS[type_name])} {ANY_BYTES})"


def _is_plain_object(keywords: Mapping[str, Any], key_pattern: str) -> bool:
    keys = [*keywords.get("properties", ()), *keywords.get("required", ())]
    has_plain_keys = all(isinstance(key, str) and re.fullmatch(key_pattern, key) for key in keys)
    return (
        keywords.keys() <= _OBJECT_KEYWORDS and has_plain_keys and len(set(keys)) <= _MAX_PROPERTIES
    )
