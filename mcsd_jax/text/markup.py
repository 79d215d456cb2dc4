"""How each family marks its thinking and its tool calls. A model's chat template shows which markup it uses."""

import contextlib
import dataclasses
import json
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

Schemas = Mapping[str, Mapping[str, Any]]  # These are the JSON schemas of the tools' parameters, by the tool's name.

_GEMMA_QUOTE = '<|"|>'


@dataclasses.dataclass(frozen=True)
class ToolCall:
    """A call that the model makes of one of the request's tools."""

    name: str
    arguments: dict[str, Any]


class ThinkingMarkup(NamedTuple):
    opener: str
    closer: str


class CallMarkup(NamedTuple):
    """One way of writing tool calls.

    Attributes:
        sign: what a chat template holds if its model writes calls this way.
        opener, closer: the text around a call. Without an opener the whole answer is a call, and without a closer
            the calls run to the answer's end.
        read: returns the calls between the two. It raises ValueError, KeyError or TypeError if they are malformed.
        head, tail: what a forced call has before and after its JSON arguments. NAME stands for the tool's name.
        inner: other special tokens that `read` has to see.
        repeats: whether one forced call may follow another.
    """

    sign: str
    opener: str
    closer: str
    read: Callable[[str, Schemas], list[ToolCall]]
    head: str
    tail: str
    inner: tuple[str, ...] = ()
    repeats: bool = True


def thinking_markup(template: str) -> ThinkingMarkup | None:
    return next((markup for markup in _THINKING if markup.opener in template or markup.closer in template), None)


def call_markup(template: str) -> CallMarkup | None:
    return next((markup for markup in _CALLS if markup.sign in template), None)


def _json(text: str) -> Any:
    def refuse(name: str) -> None:
        raise ValueError(f"{name} is not JSON")

    return json.loads(text, parse_constant=refuse)


def _read_json(text: str, schemas: Schemas) -> list[ToolCall]:
    """Reads `{"name": ..., "arguments": {...}}`, or a list of those. Llama writes `parameters` for `arguments`."""
    calls = calls if isinstance(calls := _json(text), list) else [calls]
    return [ToolCall(call["name"], call["arguments" if "arguments" in call else "parameters"]) for call in calls]


def _read_tagged(text: str, schemas: Schemas) -> list[ToolCall]:
    """Reads JSON, or Qwen3.5's `<function=NAME><parameter=KEY>VALUE</parameter></function>`."""
    if not (call := re.fullmatch(r"\s*<function=([^>]+)>(.*)</function>\s*", text, re.DOTALL)):
        return _read_json(text, schemas)
    properties = schemas[call[1]].get("properties", {})
    pairs = re.findall(r"<parameter=([^>]+)>\n?(.*?)\n?</parameter>", call[2], re.DOTALL)
    return [ToolCall(call[1], {key: _typed(value, properties.get(key)) for key, value in pairs})]


def _typed(text: str, schema: object) -> Any:
    """Returns a value that was written without quotes. Only its schema can tell the string "5" from the number."""
    options = [schema, *schema.get("anyOf", ()), *schema.get("oneOf", ())] if isinstance(schema, Mapping) else []
    types = [str(option.get("type")) for option in options if isinstance(option, Mapping)]
    as_json = {"True": "true", "False": "false", "None": "null"}.get(text, text)  # Jinja prints Python's names.
    if not any("string" in each for each in types) or (as_json == "null" and any("null" in each for each in types)):
        with contextlib.suppress(ValueError):
            return _json(as_json)
    return text


def _read_gemma(text: str, schemas: Schemas) -> list[ToolCall]:
    """Reads `call:NAME{key:value}`, which is JSON, but with bare keys and a special token for the quote."""
    name, brace, rest = text.strip().removeprefix("call:").partition("{")
    with contextlib.suppress(ValueError):
        return [ToolCall(name, _json(brace + rest))]
    parts = (brace + rest).split(_GEMMA_QUOTE)
    parts[::2] = [re.sub(r'([{,]\s*)([^\s{}\[\],:"]+)\s*:', r'\1"\2":', part) for part in parts[::2]]
    parts[1::2] = map(json.dumps, parts[1::2])
    return [ToolCall(name, _json("".join(parts)))]


def _read_mistral(text: str, schemas: Schemas) -> list[ToolCall]:
    """Reads `NAME[ARGS]{...}`. Each further call has an opener of its own."""
    calls = (call.partition("[ARGS]") for call in text.split("[TOOL_CALLS]"))
    return [ToolCall(name.partition("[CALL_ID]")[0].strip(), _json(arguments)) for name, _, arguments in calls]


_THINKING = (
    ThinkingMarkup("<think>", "</think>"),
    ThinkingMarkup("[THINK]", "[/THINK]"),
    ThinkingMarkup("<|channel>thought", "<channel|>"),
)
_JSON_HEAD = '{"name": "NAME", "arguments": '
_CALLS = (
    CallMarkup("<tool_call>", "<tool_call>", "</tool_call>", _read_tagged, f"\n{_JSON_HEAD}", "}\n"),
    CallMarkup("<|tool_call>", "<|tool_call>", "<tool_call|>", _read_gemma, "call:NAME", "", (_GEMMA_QUOTE,)),
    CallMarkup("[ARGS]", "[TOOL_CALLS]", "", _read_mistral, "NAME[ARGS]", "", ("[ARGS]", "[CALL_ID]")),
    CallMarkup("[TOOL_CALLS]", "[TOOL_CALLS]", "", _read_json, f"[{_JSON_HEAD}", "}]", repeats=False),
    CallMarkup("ipython", "", "", _read_json, '{"name": "NAME", "parameters": ', "}", repeats=False),
)
