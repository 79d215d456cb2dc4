"""Brings chat messages, as any client writes them, into one form, and fits their roles to a template.

In that form, `content` is a string or a list of text parts, no field is null, thinking is under each name that
templates read, and every call is `{"type": "function", "function": {"name": ..., "arguments": {...}}}`.
"""

import contextlib
import dataclasses
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from mcsd_jax.core.prompts import Message
from mcsd_jax.system.errors import InputError
from mcsd_jax.text.template import Template

_THINKING_FIELDS = ("reasoning_content", "reasoning", "thinking")
_SYSTEM_ROLES = ("system", "developer")
_MEDIA_FIELDS = ("images", "audio")
_ZERO_WIDTH_SPACE = "\u200b"
_NOT_TEXT = "a message has a part that is not text, such as an image; these models read only parts of the type text"


def as_plain(value: Any) -> Any:
    """Turns an array into a list, and a client's message object into a dictionary."""
    if hasattr(value, "model_dump"):
        return value.model_dump(exclude_none=True)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return dataclasses.asdict(value)
    return value.tolist() if hasattr(value, "tolist") else value


def normalised(message: Message, template: Template) -> Message:
    fields = {name: value for name, value in message.items() if value is not None}
    if any(fields.get(name) for name in _MEDIA_FIELDS):
        raise InputError(_NOT_TEXT)
    thinking = thinking_of(fields)
    fields["content"] = fields.get("content") or fields.get("refusal") or fields.get("content", "")
    if isinstance(fields["content"], list | tuple):
        texts, thoughts = _split_parts(fields["content"])
        thinking = thinking or "\n".join(thoughts)
        keeps_parts = (
            texts
            and fields["role"] == "user"
            and template.reads_parts
            and not _spell_token(texts, template)
        )
        fields["content"] = (
            [{"type": "text", "text": text} for text in texts] if keeps_parts else "\n".join(texts)
        )
    # An empty `tool_calls` is dropped, since some templates treat any message with that field as a tool call.
    if calls := fields.pop("tool_calls", None):
        if not isinstance(calls, list | tuple):
            raise InputError(f"a message's tool_calls must be a list, got {calls!r:.80}")
        fields["tool_calls"] = [_normalised_call(as_plain(call)) for call in calls]
    return with_thinking(fields, thinking) if thinking else fields


def thinking_of(message: Message) -> str:
    """Returns a message's thinking, under whichever name the client gave it, or an empty string."""
    for name in _THINKING_FIELDS:
        text = message.get(name)
        if isinstance(text, str) and text:
            return text
    return ""


def with_thinking(message: Message, thinking: str) -> Message:
    """Returns the message with this thinking in place of its own."""
    others = {name: value for name, value in message.items() if name not in _THINKING_FIELDS}
    return others | dict.fromkeys(_THINKING_FIELDS, thinking) if thinking else others


def with_thinking_as_part(message: Message) -> Message:
    if not (thinking := thinking_of(message)) or message["role"] != "assistant":
        return message
    parts = [
        {"type": "thinking", "thinking": thinking},
        {"type": "text", "text": message["content"]},
    ]
    return {**message, "content": parts}


def with_fitted_system(
    messages: Sequence[Message], template: Template, addition: str = ""
) -> list[Message]:
    """Returns the messages with their system prompts moved to where the template renders them.

    `addition` is appended to the first system prompt. A `developer` message counts as a system message, and is merged
    with any next to it. If the template renders only one system turn, all are merged into that. If it renders none,
    they go at the start of the user's first message.
    """
    fitted: list[Message] = []
    for index, message in enumerate(messages):
        if message["role"] not in _SYSTEM_ROLES:
            fitted.append(message)
        elif index and not template.takes_later_system:
            fitted = _with_instruction(fitted, message["content"])
        elif (
            index
            and fitted[-1]["role"] == "system"
            and "developer" in (message["role"], messages[index - 1]["role"])
        ):
            fitted[-1] = {
                **fitted[-1],
                "content": paragraphs(fitted[-1]["content"], message["content"]),
            }
        else:
            fitted.append({**message, "role": "system"})
    fitted = _with_instruction(fitted, addition) if addition else fitted
    return fitted if template.takes_system else with_system_from_user(fitted)


def with_system_from_user(messages: list[Message]) -> list[Message]:
    """Returns the messages with the text of their system turn at the start of the user's first message."""
    system, *rest = messages
    if system["role"] != "system":
        return messages
    if not rest or rest[0]["role"] != "user":
        return [{**system, "role": "user"}, *rest]
    return [{**rest[0], "content": paragraphs(system["content"], rest[0]["content"])}, *rest[1:]]


def paragraphs(*contents: object) -> str:
    """Joins texts, or messages' contents, with a blank line between them. Empty ones are left out."""
    texts = (
        "\n".join(_split_parts(each)[0]) if isinstance(each, list) else str(each)
        for each in contents
    )
    return "\n\n".join(filter(None, texts))


def escape_special_tokens(value: Any, special_tokens: re.Pattern[str]) -> Any:
    """Returns a JSON value with a zero-width space put into any text that spells a special token.

    Otherwise a client's message could contain `<|im_end|>`, end its own turn, and fake a system turn.
    """
    if isinstance(value, Mapping):
        return {
            escape_special_tokens(name, special_tokens): escape_special_tokens(each, special_tokens)
            for name, each in value.items()
        }
    if isinstance(value, list | tuple):
        return [escape_special_tokens(each, special_tokens) for each in value]
    while isinstance(value, str) and special_tokens.search(value):
        value = special_tokens.sub(
            lambda match: match[0][0] + _ZERO_WIDTH_SPACE + match[0][1:], value
        )
    return value


def _with_instruction(messages: list[Message], text: object) -> list[Message]:
    """Returns the messages with `text` at the end of their first system turn, which is made if there is none."""
    if messages[0]["role"] != "system":
        return [{"role": "system", "content": text}, *messages]
    return [{**messages[0], "content": paragraphs(messages[0]["content"], text)}, *messages[1:]]


def _split_parts(parts: Sequence[object]) -> tuple[list[str], list[str]]:
    """Returns the texts and the thinking in a message's list of content parts. Raises for others, such as images."""
    texts = []
    thoughts = []
    for part in parts:
        fields = part if isinstance(part, Mapping) else {"text": part}
        if isinstance(text := fields.get("text", fields.get("refusal")), str):
            texts.append(text)
        elif thought := thinking_of(fields):
            thoughts.append(thought)
        else:
            raise InputError(_NOT_TEXT)
    return texts, thoughts


def _spell_token(texts: Sequence[str], template: Template) -> bool:
    """Returns whether joining these content parts would form a special token, as `<|im_` and `end|>` would."""
    joined = ("".join(texts), "".join(text.strip() for text in texts))
    return len(texts) > 1 and any(map(template.special_tokens.search, joined))


def _normalised_call(call: object) -> dict[str, Any]:
    function = call.get("function", call) if isinstance(call, Mapping) else None
    if (
        not isinstance(call, Mapping)
        or not isinstance(function, Mapping)
        or not isinstance(function.get("name"), str)
    ):
        raise InputError(f"a call in a message needs a name and arguments, got {call!r:.80}")
    named = {"name": function["name"], "arguments": _as_object(function.get("arguments"))}
    return ({"id": call["id"]} if call.get("id") else {}) | {"type": "function", "function": named}


def _as_object(arguments: object) -> Mapping[str, Any]:
    """Returns a tool call's arguments as a mapping. OpenAI's clients send them as JSON text.

    Text that is not a JSON object, such as a model's earlier mistake, is kept under the key `arguments`.
    """
    parsed = arguments or {}
    if isinstance(parsed, str):
        with contextlib.suppress(ValueError, RecursionError):
            loaded = json.loads(parsed)
            # This raises if a \u escape gave half of a surrogate pair, which could not be tokenised.
            json.dumps(loaded, ensure_ascii=False).encode()
            parsed = loaded
    return parsed if isinstance(parsed, Mapping) else {"arguments": arguments}
