"""The items in the `input` of a request to `/v1/responses`, and the chat messages that they stand for."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

import pydantic
from pydantic import BeforeValidator, Field

from mcsd_jax.serve.bodies import MAX_MESSAGES
from mcsd_jax.serve.errors import NOTHING_IS_STORED, ApiError
from mcsd_jax.text.messages import paragraphs

Message = dict[str, Any]


class _Item(pydantic.BaseModel):
    """An item in the `input` of a `/v1/responses` request.

    Clients send items back with fields that no chat template reads, such as an `id` or a `status`. Those are dropped.
    """

    model_config = pydantic.ConfigDict(strict=True)


class MessageItem(_Item):
    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[Any]


class ReasoningItem(_Item):
    type: Literal["reasoning"]
    content: list[Any] | None = None
    summary: list[Any] | None = None


class CallItem(_Item):
    type: Literal["function_call"]
    call_id: str
    name: str
    namespace: str | None = None
    arguments: str


class ResultItem(_Item):
    type: Literal["function_call_output"]
    call_id: str
    output: str | list[Any]


def _with_type(item: object) -> object:
    """Fills in an input item's `type`, which a client may leave out, and refuses items that refer to stored state."""
    if not isinstance(item, dict):
        return item
    kind = item.get("type") or ("item_reference" if item.keys() - {"type"} == {"id"} else "message")
    if kind in ("item_reference", "compaction"):
        raise ApiError(
            400,
            f"input: an item of the type {kind} is not supported: {NOTHING_IS_STORED}",
            param="input",
        )
    return item | {"type": kind}


def _as_items(given: object) -> object:
    return [{"role": "user", "content": given}] if isinstance(given, str) else given


Item = Annotated[
    MessageItem | ReasoningItem | CallItem | ResultItem,
    Field(discriminator="type"),
    BeforeValidator(_with_type),
]
Items = Annotated[list[Item], Field(max_length=MAX_MESSAGES), BeforeValidator(_as_items)]


def qualified_name(namespace: str | None, name: str) -> str:
    """Returns the name by which the model knows a tool: "namespace.name", or without a namespace just the name."""
    return f"{namespace}.{name}" if namespace else name


def as_messages(instructions: str | None, items: Sequence[Item]) -> list[Message]:
    """Converts the items of a `/v1/responses` request to chat messages.

    One answer's reasoning, text and tool calls arrive as separate items, and become one assistant message.
    """
    messages: list[Message] = [{"role": "system", "content": instructions}] if instructions else []
    call_ids = set()
    for item in items:
        match item:
            case MessageItem(role="assistant"):
                _add_text(messages, "content", paragraphs(item.content))
            case MessageItem():
                messages.append({"role": item.role, "content": item.content})
            case ReasoningItem():
                # Reasoning that came from another server may be only encrypted, which no model here can read, so it is
                # skipped.
                if thinking := paragraphs(item.content or item.summary or ""):
                    _add_text(messages, "reasoning", thinking)
            case CallItem():
                _add_call(messages, item)
                call_ids.add(item.call_id)
            case ResultItem() if item.call_id in call_ids:
                messages.append(
                    {"role": "tool", "tool_call_id": item.call_id, "content": item.output}
                )
            case ResultItem():
                cause = f"no function_call with the call_id {item.call_id!r:.80} comes before its output"
                raise ApiError(400, f"input: {cause}; {NOTHING_IS_STORED}", param="input")
    if not messages:
        raise ApiError(400, "input: give a text, or at least one message", param="input")
    return list(map(_with_joined_texts, messages))


def _add_text(messages: list[Message], field: str, text: str) -> None:
    """Appends text to the `field` ("content" or "reasoning") of the last assistant message.

    A new message begins if the last one is not the assistant's, or already has content and no tool calls.
    """
    if not _ends_with_answer(messages) or (
        "content" in messages[-1] and "tool_calls" not in messages[-1]
    ):
        messages.append({"role": "assistant"})
    messages[-1].setdefault(field, []).append(text)


def _with_joined_texts(message: Message) -> Message:
    if message["role"] != "assistant":
        return message
    return message | {
        field: paragraphs(*message[field]) for field in ("content", "reasoning") if field in message
    }


def _add_call(messages: list[Message], item: CallItem) -> None:
    if not _ends_with_answer(messages):
        messages.append({"role": "assistant"})
    function = {"name": qualified_name(item.namespace, item.name), "arguments": item.arguments}
    messages[-1].setdefault("tool_calls", []).append(
        {"id": item.call_id, "type": "function", "function": function}
    )


def _ends_with_answer(messages: Sequence[Message]) -> bool:
    return bool(messages) and messages[-1]["role"] == "assistant"
