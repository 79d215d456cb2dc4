"""Decides what a request with tools enforces, and builds the grammar that holds a model to its own markup."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from mcsd_jax.system.errors import InputError
from mcsd_jax.text.argument_grammar import arguments_rule
from mcsd_jax.text.chat import Chat
from mcsd_jax.text.grammars import KINDS
from mcsd_jax.text.lark import ANY_TEXT, Rules, either, without
from mcsd_jax.text.markup import CHANNELS, CallMarkup
from mcsd_jax.text.reply import Constrained, ReplyFormat
from mcsd_jax.text.round_trip import tool_support
from mcsd_jax.text.schemas import as_json_schema, json_rule
from mcsd_jax.text.tools import Tool

ToolChoice = str | Mapping[str, Any]

_PLAIN_KEYWORDS = {"type", "properties", "required", "title", "description", "$defs", "$schema"}
_CALL_ID = "/[A-Za-z0-9]{9}/"
_LINE_BREAKS = r"/\n{1,2}/"
_NOT_AN_OBJECT = r"/\s{0,4}[^\s\x1c-\x1f{](?s:.*)/"


class Enforcement(NamedTuple):
    """How a request's answer is parsed and constrained, as worked out from its tools and its own constraint.

    Attributes:
        format: the markup of thinking and tool calls to look for in the answer.
        constraint: what the answer must match, such as `{"regex": "[0-9]+"}`. It is empty if any text will do.
    """

    format: ReplyFormat
    constraint: Mapping[str, Any]


def enforcement(chat: Chat, given: Mapping[str, Any]) -> Enforcement:
    """Returns how to parse and constrain the answer to a request with the settings `given`.

    Raises if the request's tools cannot work with this chat template or with its constraint.
    """
    constraint = {kind: given[kind] for kind in KINDS if kind in given}
    format = ReplyFormat(
        chat.template.thinking,
        constrained=Constrained.CONTENT if constraint else Constrained.NOTHING,
    )
    choice = given.get("tool_choice", "auto")
    tools = _chosen(chat.tools_by_name, choice)
    if not tools:
        return Enforcement(format, constraint)
    required = choice != "auto"
    format = dataclasses.replace(format, calls=_markup(chat, required), tools=chat.tools_by_name)
    several = given.get("parallel_tool_calls", True) and isinstance(choice, str)
    if (
        not required
        and several
        and "schema" not in constraint
        and not any(tool.strict for tool in tools)
    ):
        return Enforcement(format, constraint)
    if constraint.keys() - {"schema"}:
        raise InputError("regex, grammar and choices cannot be combined with enforced tool calls")
    schema = as_json_schema(constraint["schema"]) if constraint and not required else None
    format = dataclasses.replace(
        format, constrained=Constrained.CALLS if schema is None else Constrained.CALLS_OR_JSON
    )
    rules = Rules(chat.template.added_tokens)
    start = _answer(rules, format, tools, required=required, several=several, content_schema=schema)
    return Enforcement(format, {"grammar": rules.grammar(start)})


def _chosen(tools: Mapping[str, Tool], choice: object) -> list[Tool]:
    """Returns the tools that `tool_choice` lets the model call."""
    match choice:
        case "none":
            return []
        case "auto":
            return list(tools.values())
        case "required":
            chosen = list(tools.values())
        case {"function": {"name": str(name)}}:
            chosen = [tools[name]] if name in tools else []
        case _:
            raise InputError(
                'tool_choice must be "auto", "none", "required" or {"type": "function", "function": {"name": ...}}; '
                f"got {choice!r:.80}"
            )
    if not chosen:
        raise InputError("tool_choice asks for a tool that is not among the tools")
    return chosen


def _markup(chat: Chat, required: bool) -> CallMarkup:
    support = tool_support(chat.template)
    if support.fault:
        raise InputError(
            f"this model's chat template has no known way to call tools: {support.fault}; leave the tools out, "
            "or give the tokens of pipe.encode(messages, tools=tools) as the prompt and read the text yourself"
        )
    if not support.has_markup and not required:
        raise InputError(
            "this model's chat template has no known way to call tools, so the model would not choose to; "
            'force a call with tool_choice "required", or ask for an answer with "none"'
        )
    return support.markup


def _answer(
    rules: Rules,
    format: ReplyFormat,
    tools: Sequence[Tool],
    *,
    required: bool,
    several: bool,
    content_schema: Mapping[str, Any] | None,
) -> str:
    """Returns the Lark grammar for what follows the thinking: tool calls, or also content unless `required`."""
    has_channels = format.thinking is CHANNELS
    own, *variants = format.call_forms
    # If tool calls are optional, free text is allowed too, and the model could begin a call there with a variant's
    # opening tag. The grammar covers those variants, so that such a call is constrained as well.
    forms = [
        own,
        *(
            each
            for each in variants
            if has_channels or (not required and each.opener != own.opener)
        ),
    ]
    arguments = {tool.name: _arguments(rules, own, tool, required) for tool in tools}
    rests = [(form.opener, _after_opener(rules, form, arguments, several)) for form in forms]
    if several and own.between is not None:
        between = f"({rules.markup(own.between)})?" if own.between else ""
        more = rules.rule(f"{between} {rules.markup(own.opener)} {rests[0][1]}")
        rests = [(opener, f"{rest} {more}*") for opener, rest in rests]
    calls = [f"{rules.markup(opener)} {rest}" for opener, rest in rests]
    # Most templates put a blank line between the thinking and a tool call, so the grammar allows one.
    forced = (
        f"{_LINE_BREAKS}? {either(calls)}"
        if format.thinking and not has_channels
        else either(calls)
    )
    content_opener = rules.markup(format.thinking.content_opener) if format.thinking else ""
    if required:
        return forced
    if content_schema is not None:
        return f"{forced} | {content_opener} {rules.rule(json_rule(content_schema))}"
    if has_channels:
        return f"{forced} | {content_opener} {ANY_TEXT}"
    openers = [opener for opener, _ in rests if opener]
    if not own.opener:
        return f"{forced} | {rules.lexeme(without(_NOT_AN_OBJECT, openers))}"
    text = without(ANY_TEXT, openers)
    return either(
        [
            rules.lexeme(text),
            *(f"{rules.text_before(text, opener)} {rest}" for opener, rest in rests),
        ]
    )


def _arguments(rules: Rules, markup: CallMarkup, tool: Tool, required: bool) -> str:
    schema: Mapping[str, Any] = {"type": "object"}
    if required or tool.strict:
        schema = {
            **({"additionalProperties": False} if _names_all(tool) else {}),
            **tool.parameters,
            "type": "object",
        }
    try:
        return arguments_rule(rules, markup.arguments, schema, strict=tool.strict)
    except InputError as error:
        raise InputError(f"the tool {tool.name}: {error}") from None


def _names_all(tool: Tool) -> bool:
    """Whether a tool's schema seems to list every argument.

    If so, the grammar forbids other arguments, since the function would fail on one that the model made up.
    """
    names = tool.parameters.get("properties")
    required = tool.parameters.get("required", [])
    if not isinstance(names, Mapping) or not isinstance(required, list):
        return not tool.parameters
    return tool.parameters.keys() <= _PLAIN_KEYWORDS and all(
        isinstance(key, str) and key in names for key in required
    )


def _after_opener(
    rules: Rules, form: CallMarkup, arguments: Mapping[str, str], several: bool
) -> str:
    """Returns the Lark rule for what follows an opening tag such as `<tool_call>`, closing tag included.

    `arguments` maps each tool's name to the rule for its arguments.
    """

    def written(markup: str, name: str = "") -> str:
        return f" {_CALL_ID} ".join(
            rules.markup(part.replace("NAME", name)) for part in markup.split("CALLID")
        )

    heads = either(f"{written(form.head, name)} {rule}" for name, rule in arguments.items())
    calls = call = rules.rule(f"{heads} {written(form.tail)}")
    if several and form.separator is not None:
        calls = f"{call} ({rules.markup(form.separator)} {call})*"
    if form.is_list:
        calls = f'"[" {calls} "]"'
    return rules.rule(f"{calls} {rules.markup(form.closer)}")
