"""Checks a JSON schema, and rewrites it so that llguidance allows only valid answers.

The rewritten schema is in the draft of 2020, has only the keywords that constrain an answer, and refers only to its own
`$defs`. Rewriting never calls llguidance, so it is safe in the caller's process.
"""

import contextlib
import json
import re
from collections.abc import Iterator, Mapping
from decimal import Decimal
from typing import Any
from urllib.parse import unquote, urldefrag, urljoin

from mcsd_jax.system.errors import InputError, InputTypeError, one_line
from mcsd_jax.text import schema_numbers

Schema = dict[str, Any] | bool

MAX_DEPTH = 100

_COUNTS = {"minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties"}
_LISTS_OF_SCHEMAS = {"allOf", "anyOf", "oneOf", "prefixItems"}
_MAPS_OF_SCHEMAS = {"properties", "patternProperties"}
_APPLICATORS = {"allOf", "anyOf", "oneOf", "$ref"}
_OUTLINE = {
    "type",
    "properties",
    "required",
    "additionalProperties",
    "items",
    "enum",
    "anyOf",
    "$ref",
}
_UNSUPPORTED = {
    "not",
    "if",
    "contains",
    "uniqueItems",
    "propertyNames",
    "unevaluatedItems",
    "unevaluatedProperties",
    "dependencies",
    "dependentRequired",
    "dependentSchemas",
    "$dynamicRef",
    "$recursiveRef",
    "divisibleBy",
    "disallow",
    "extends",
}
_ALWAYS_TRUE = [("uniqueItems", False), ("propertyNames", {"type": "string"})]

# These rules tighten llguidance's string formats, which allow the year 0, February 29 in any year, a 61st second, and a
# hostname of any length.
_YEAR = "([1-9]...|0[1-9]..|00[1-9].|000[1-9])"
_BY_FOUR = "(0[48]|[2468][048]|[13579][26])"
_DATE = f"({_YEAR}-(0[^2]-..|1.-..|02-([01].|2[0-8]))|(..{_BY_FOUR}|{_BY_FOUR}00)-02-29)"
_FORMAT_RULES: dict[str, dict[str, Any]] = {
    "date": {"pattern": f"^{_DATE}$"},
    "hostname": {"maxLength": 253},
    "time": {"pattern": "^..:..:[0-5]"},
    "date-time": {"pattern": f"^{_DATE}...:..:[0-5]"},
}
_LOOK_AROUND_OR_BACK_REFERENCE = re.compile(r"\(\?<?[=!]|\\[1-9]")
_NEEDS_UNICODE_ESCAPE = re.compile("[\x00-\x07\x0b\x0e-\x1f\x7f]")

# JSON is written with fixed spacing. The model then cannot emit white space endlessly, and more tokens are fully
# determined by the grammar.
_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_SPACE = r"(?:[ \t\n\r]|\\[sntr]|\\x(?:20|09|0[aAdD]))"
_SPACES = rf"(?:(?:{_SPACE}|\[{_SPACE}+\])(?:[*+?]|\{{[0-9]+(?:,[0-9]*)?\}})?)*+"
_SPACING = {
    "item_separator": f"{_SPACES},{_SPACES}",
    "key_separator": f"{_SPACES}:{_SPACES}",
    "whitespace_pattern": _SPACES,
}


def as_json_schema(given: Any) -> Mapping[str, Any]:
    """Returns the schema that a caller gave as a dictionary or as a pydantic model."""
    schema = given.model_json_schema() if hasattr(given, "model_json_schema") else given
    if not isinstance(schema, Mapping):
        raise InputTypeError(
            f"schema must be a JSON schema as a dict, or a pydantic model; got {given!r:.80}"
        )
    return schema


def json_rule(schema: Mapping[str, Any], *, strict: bool = True) -> str:
    """Returns the body of a Lark rule for JSON under `schema`, on one line and with fixed spacing.

    Args:
        strict: if false, the parts of the schema that cannot be enforced are ignored, and raise no error.
    """
    without_options = {name: value for name, value in schema.items() if name != "x-guidance"}
    return f"%json {json.dumps(prepared_schema(without_options, strict=strict))}"


def prepared_schema(schema: Mapping[str, Any], *, strict: bool = True) -> dict[str, Any]:
    """Rewrites a JSON schema into the form that llguidance enforces exactly.

    What cannot be enforced raises `InputError` if `strict`, and is otherwise dropped.
    """
    return _rewritten(schema, strict)


def _rewritten(
    schema: Mapping[str, Any], strict: bool, only: set[str] | None = None
) -> dict[str, Any]:
    try:
        return _Rewriter(
            json.loads(json.dumps(dict(schema), allow_nan=False)), strict, only
        ).whole()
    except InputError as error:
        raise InputError(f"the schema cannot be enforced: {error}") from None
    except (TypeError, ValueError, RecursionError) as error:
        if not strict:
            return prepared_schema({}, strict=False)
        raise InputError(f"the schema cannot be read as JSON: {one_line(error)}") from None


def is_best_effort(prepared: Mapping[str, Any]) -> bool:
    """Whether a schema was prepared with `strict=False`."""
    options = prepared.get("x-guidance")
    return isinstance(options, dict) and options.get("lenient") is True


def simpler_schemas(prepared: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Returns ever looser fallbacks for a non-strict schema that llguidance cannot compile.

    The first keeps only the structure, and the last allows any object, or any JSON.
    """
    outline = _rewritten(prepared, strict=False, only=_OUTLINE)
    return [
        outline,
        prepared_schema(
            {"type": "object"} if prepared.get("type") == "object" else {}, strict=False
        ),
    ]


class _Rewriter:
    """Rewrites one JSON schema for llguidance, with every subschema that a `$ref` reaches.

    If `only` is given, all other keywords are dropped.
    """

    def __init__(self, root: dict[str, Any], strict: bool, only: set[str] | None) -> None:
        self._root = root
        self._strict = strict
        self._only = only
        draft = str(root.get("$schema"))
        self._is_before_2019 = "draft-0" in draft
        self._is_before_2020 = self._is_before_2019 or "2019-09" in draft
        self._by_uri: dict[str, Any] = {"": root}
        # For each part of the schema, by its `id()`, this is the URI against which its `$ref` is resolved.
        self._bases: dict[int, str] = {}
        # For each part that a `$ref` names, by its `id()`, this is its new name under `$defs`.
        self._names: dict[int, str] = {}
        # This caches each rewritten subschema by its `id()`, since several `$ref`s may lead to the same one.
        self._done: dict[int, Schema] = {}
        self._definitions: dict[str, Schema] = {}
        self._steps: set[Decimal] = set()
        self._has_intersection = False
        self._has_free_keys = False
        self._has_control_character = False

    def whole(self) -> dict[str, Any]:
        self._index(self._root, "")
        rewritten = self._schema(self._root, 0)
        assert isinstance(rewritten, dict)
        options = _STYLE | {"lenient": not self._strict, "coerce_one_of": not self._strict}
        with self._best_effort():
            options = options | _spacing(self._root.get("x-guidance", {}))
            if self._has_intersection:
                schema_numbers.check_common_multiple(self._steps)
            if self._has_free_keys:
                if self._has_control_character:
                    raise InputError(
                        "an enum or a const has a control character; set additionalProperties to false"
                    )
                # \u escapes are forbidden. Otherwise the model could write the property "a" as the additional key
                # "\u0061", and so escape the schema of "a".
                options["json_allowed_escapes"] = str(
                    options.get("json_allowed_escapes", 'nrbtf"\\')
                ).replace("u", "")
        return (
            rewritten
            | ({"$defs": self._definitions} if self._definitions else {})
            | {"x-guidance": options}
        )

    def _best_effort(self) -> contextlib.AbstractContextManager[None]:
        """Returns a context that suppresses the `InputError` of an unenforceable keyword, unless `strict`."""
        return contextlib.nullcontext() if self._strict else contextlib.suppress(InputError)

    def _index(self, part: object, base: str) -> None:
        """Notes the URIs that `$id` and `$anchor` give to parts of the schema."""
        if isinstance(part, dict):
            name = part.get("$id", part.get("id") if self._is_before_2020 else None)
            is_ignored = self._is_before_2019 and "$ref" in part and part is not self._root
            if isinstance(name, str) and not is_ignored:
                uri = urljoin(base, name)
                self._by_uri.setdefault(uri.removesuffix("#"), part)
                base = urldefrag(uri).url
            if isinstance(anchor := part.get("$anchor"), str):
                self._by_uri.setdefault(f"{base}#{anchor}", part)
            self._bases[id(part)] = base
            for child in part.values():
                self._index(child, base)
        elif isinstance(part, list):
            for child in part:
                self._index(child, base)

    def _schema(self, schema: object, depth: int) -> Schema:
        if isinstance(schema, bool):
            return schema
        if id(schema) in self._done:
            return self._done[id(schema)]
        rewritten: dict[str, Any] = {}
        with self._best_effort():
            if not isinstance(schema, dict):
                raise InputError(f"a schema must be an object or a boolean, got {schema!r:.40}")
            if depth > MAX_DEPTH:
                raise InputError(
                    f"it is nested over {MAX_DEPTH} levels deep, with each $ref counted as a level"
                )
            # The order of the keywords is kept, since it sets the order of an answer's keys.
            for name, value in self._modern(schema):
                with self._best_effort():
                    if name == "$ref":
                        rewritten[name] = self._reference(
                            value, self._bases.get(id(schema), ""), depth + 1
                        )
                    else:
                        rewritten |= self._keyword(name, value, depth + 1)
            if self._only is None:
                self._tighten(schema, rewritten)
        self._done[id(schema)] = rewritten
        return rewritten

    def _modern(self, schema: dict[str, Any]) -> Iterator[tuple[str, Any]]:
        """Yields a schema's keywords, with older drafts' names for tuples updated, as `items` to `prefixItems`."""
        is_old_tuple = isinstance(schema.get("items"), list)
        for name, value in schema.items():
            if name == "prefixItems" and (is_old_tuple or self._is_before_2020):
                continue
            if is_old_tuple:
                name = {"items": "prefixItems", "additionalItems": "items"}.get(name, name)
            if self._only is None or name in self._only:
                yield name, value

    def _keyword(self, name: str, value: Any, depth: int) -> dict[str, Any]:
        """Returns `{name: value}` rewritten for llguidance, or `{}` for a keyword such as `title` that is dropped."""
        if name in _UNSUPPORTED and (name, value) not in _ALWAYS_TRUE:
            raise InputError(
                f"the keyword {name} is not supported; leave it out, and check the answer for it"
            )
        if name in ("items", "additionalProperties"):
            return {name: self._schema(value, depth)}
        if name in _LISTS_OF_SCHEMAS:
            return {name: [self._schema(each, depth) for each in _of_type(list, name, value)]}
        if name in _MAPS_OF_SCHEMAS:
            return {
                name: {
                    key: self._schema(each, depth)
                    for key, each in _of_type(dict, name, value).items()
                }
            }
        if name in ("const", "enum"):
            self._check_constants(value if name == "const" else _of_type(list, name, value))
        elif name == "multipleOf":
            self._steps.add(schema_numbers.checked_step(value))
        elif name == "pattern":
            if (
                _LOOK_AROUND_OR_BACK_REFERENCE.search(_of_type(str, name, value))
                and not self._strict
            ):
                return {}
        elif name == "format":
            _of_type(str, name, value)
        elif name == "required":
            _of_type(list, name, value)
        elif name in _COUNTS:
            _of_type(int, name, value)
        elif name != "type":
            return {}
        return {name: value}

    def _tighten(self, schema: dict[str, Any], rewritten: dict[str, Any]) -> None:
        """Adds exact numeric bounds and stricter string formats to `rewritten`, where llguidance is too lax."""
        has_siblings = len(rewritten) > 1
        if {"allOf", "patternProperties"} & {*rewritten} or (
            has_siblings and _APPLICATORS & {*rewritten}
        ):
            self._has_intersection = True
        is_open = (
            rewritten.get("additionalProperties") is not False or "patternProperties" in rewritten
        )
        if is_open and {"properties", "patternProperties", "required"} & {*rewritten}:
            self._has_free_keys = True
        bounds, conditions = schema_numbers.inclusive_bounds(schema)
        rewritten |= bounds
        if rule := _FORMAT_RULES.get(rewritten.get("format", "")):
            conditions.append(rule)
        if conditions:
            rewritten["allOf"] = [*rewritten.get("allOf", ()), *conditions]
        if (
            is_open
            and rewritten.get("minProperties", 0)
            > len({*map(str, rewritten.get("required", ()))}) + 1
        ):
            raise InputError(
                "minProperties could be met by repeating a free key; list the keys under required"
            )

    def _check_constants(self, value: object) -> None:
        if isinstance(value, dict | list):
            for each in value.values() if isinstance(value, dict) else value:
                self._check_constants(each)
        elif isinstance(value, str):
            self._has_control_character |= bool(_NEEDS_UNICODE_ESCAPE.search(value))
        elif isinstance(value, int | float) and not isinstance(value, bool):
            schema_numbers.check_constant(value)

    def _reference(self, reference: object, base: str, depth: int) -> str:
        """Rewrites the subschema that a `$ref` names, only once, and returns its new reference under `#/$defs/`."""
        target = self._target(_of_type(str, "$ref", reference), base)
        if id(target) not in self._names:
            name = str(len(self._names))
            self._names[id(target)] = name
            self._definitions[name] = self._schema(target, depth)
        return f"#/$defs/{self._names[id(target)]}"

    def _target(self, reference: str, base: str) -> object:
        address, _, fragment = reference.partition("#")
        document = urljoin(base, address) if address else base
        try:
            if fragment and not fragment.startswith("/"):
                return self._by_uri[f"{document}#{fragment}"]
            part = self._by_uri[document]
            for step in unquote(fragment).split("/")[1:]:
                part = part[
                    int(step)
                    if isinstance(part, list)
                    else step.replace("~1", "/").replace("~0", "~")
                ]
        except (LookupError, TypeError, ValueError):
            raise InputError(
                f"the $ref {reference!r:.80} names no part of this schema; put it under $defs"
            ) from None
        return part


def _of_type(kind: type, name: str, value: Any) -> Any:
    if not isinstance(value, kind):
        raise InputError(f"{name} must be of the type {kind.__name__}, got {value!r:.40}")
    return value


def _spacing(given: object) -> dict[str, Any]:
    """Returns the llguidance options in a schema's `x-guidance`.

    Its separators are regexes, and this raises if one would allow more than JSON's own separator and white space.
    """
    options = {
        name: value
        for name, value in _of_type(dict, "x-guidance", given).items()
        if value is not None
    }
    for name, form in _SPACING.items():
        if name not in options:
            continue
        pattern = _of_type(str, name, options[name])
        if not re.fullmatch(form, pattern):
            raise InputError(
                f"x-guidance's {name} may add only whitespace, in a form such as [ \\n]{{0,2}}"
            )
        options[name] = pattern.replace(r"\s", r"[ \t\n\r]")  # JSON has no other whitespace.
    return {
        name: value for name, value in options.items() if name not in ("lenient", "coerce_one_of")
    }
