"""The tools of a request, in one form however they were given."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

from mcsd_jax.system.errors import InputError, one_line
from mcsd_jax.text.alternatives import Alternative, Alternatives
from mcsd_jax.text.schemas import prepared_schema


@dataclasses.dataclass(frozen=True)
class Tool:
    """A function that the model may call.

    Attributes:
        parameters: the JSON schema of its arguments.
        strict: whether every call has to be valid under that schema.
    """

    name: str
    parameters: Mapping[str, Any]
    description: str = ""
    strict: bool = False

    def alternatives(self, key: str) -> list[Alternative]:
        """Returns the kinds of value that the argument `key` may have. An unknown argument may have any."""
        objects = (each.keywords or {} for each in self._alternatives.of(self._alternatives.root))
        schemas = [_property(keywords, key) for keywords in objects]
        return [
            each for schema in schemas for each in self._alternatives.of(schema)
        ] or self._alternatives.of(True)

    def to_dict(self) -> dict[str, Any]:
        """Returns the tool in OpenAI's form, with optional fields filled in, since some chat templates require them."""
        parameters = {"type": "object", "properties": {}, **self.parameters}
        function = {"name": self.name, "description": self.description, "parameters": parameters}
        return {"type": "function", "function": function}

    @functools.cached_property
    def _alternatives(self) -> Alternatives:
        return Alternatives(prepared_schema({**self.parameters, "type": "object"}, strict=False))


def as_tools(given: Sequence[object]) -> dict[str, Tool]:
    """Returns the tools by name. Each is an OpenAI tool object, only its `function` field, or a Python function."""
    tools = map(_as_tool, given)
    return {tool.name: tool for tool in tools}


def _as_tool(given: object) -> Tool:
    if callable(given):
        from transformers.utils import get_json_schema

        try:
            given = get_json_schema(given)
        except Exception as error:  # Its errors have no common class.
            raise InputError(
                f"a function cannot be described as a tool: {one_line(error)}"
            ) from None
    function = given.get("function", given) if isinstance(given, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise InputError(
            f"a tool must be a function, or a JSON object with a name; got {given!r:.80}"
        )
    parameters = function.get("parameters") or {}
    if not isinstance(parameters, Mapping):
        raise InputError(
            f"the parameters of {function['name']} must be a JSON schema, got {parameters!r:.80}"
        )
    return Tool(
        function["name"],
        parameters,
        function.get("description") or "",
        bool(function.get("strict")),
    )


def _property(keywords: Mapping[str, Any], key: str) -> Mapping[str, Any] | bool:
    return keywords.get("properties", {}).get(key, keywords.get("additionalProperties", True))
