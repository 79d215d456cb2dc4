"""Rewrites a chat's earlier calls and their results, so that they reach the prompt through a given template."""

import dataclasses
import hashlib
import itertools
import re
from collections.abc import Iterator, Sequence

from mcsd_jax.core.prompts import Message
from mcsd_jax.text.markup import CallMarkup, ThinkingMarkup, ToolCall
from mcsd_jax.text.messages import paragraphs, thinking_of, with_system_from_user, with_thinking
from mcsd_jax.text.notations import to_json

_SHORT_ID = re.compile("[A-Za-z0-9]{9}")


@dataclasses.dataclass(frozen=True)
class HistoryRules:
    """How a chat's earlier tool calls must be rewritten for one chat template to render them all.

    `round_trip.py` finds the rules by rendering sample chats. Each attribute turns on the workaround for one
    shortcoming of the template, which is the "it" below.

    Attributes:
        arguments_as_text: it takes a call's arguments only as JSON text.
        short_ids: it takes only ids of nine letters and digits, as Mistral's do.
        one_call_a_turn: it refuses or drops a message's second call, as those of Llama and gpt-oss do.
        content_as_thinking: it refuses a message that has a tool call, thinking and content together, or puts the
            content after the tool's result. The content is then moved into the thinking.
        thinking_in_content: it never reads a message's thinking, so that is written into the content in this markup.
        calls_in_content: it never reads `tool_calls`, as SmolLM3's does not, so they are written in this markup.
        results_from_user: it has no turn for a tool's result.
        system_from_user: it drops the system turn if the chat ends with a result, as Mistral Nemo's does.
    """

    arguments_as_text: bool = False
    short_ids: bool = False
    one_call_a_turn: bool = False
    content_as_thinking: bool = False
    thinking_in_content: ThinkingMarkup | None = None
    calls_in_content: CallMarkup | None = None
    results_from_user: bool = False
    system_from_user: bool = False

    def apply(self, messages: Sequence[Message]) -> list[Message]:
        """Returns the messages with these rules applied. They must already have been through `messages.normalised`."""
        fitted = list(_with_short_ids(messages) if self.short_ids else messages)
        fitted = list(_one_call_a_turn(fitted)) if self.one_call_a_turn else fitted
        last_question = max(
            (index for index, each in enumerate(fitted) if each["role"] == "user"), default=-1
        )
        fitted = [
            self._call_turn(message, is_current=index > last_question)
            if "tool_calls" in message
            else message
            for index, message in enumerate(fitted)
        ]
        if self.system_from_user and fitted[-1]["role"] == "tool":
            fitted = with_system_from_user(fitted)
        return list(_results_from_user(fitted)) if self.results_from_user else fitted

    def _call_turn(self, message: Message, *, is_current: bool) -> Message:
        """Rewrites an assistant's message that has tool calls. `is_current` means that no user message follows it."""
        fields = dict(message)
        thinking = thinking_of(message)
        if self.content_as_thinking and message["content"] and (thinking or is_current):
            fields = {
                **with_thinking(message, paragraphs(thinking, message["content"])),
                "content": "",
            }
        if self.calls_in_content:
            calls = [ToolCall(**call["function"]) for call in fields.pop("tool_calls")]
            fields["content"] = "\n".join(
                filter(None, [str(fields["content"]), self.calls_in_content.write(calls)])
            )
        elif self.arguments_as_text:
            fields["tool_calls"] = [_with_text_arguments(call) for call in message["tool_calls"]]
        # Templates that support thinking drop any from before the last user message, so this workaround does too.
        if (markup := self.thinking_in_content) and thinking and is_current:
            fields["content"] = f"{markup.opener}\n{thinking}\n{markup.closer}\n{fields['content']}"
        return fields


def _with_text_arguments(call: Message) -> Message:
    return {
        **call,
        "function": {**call["function"], "arguments": to_json(call["function"]["arguments"])},
    }


def _with_short_ids(messages: Sequence[Message]) -> Iterator[Message]:
    """Gives each tool call and its result an id of nine letters and digits, as Mistral's templates require.

    Where ids are missing, the results are taken to be in the order of the calls.
    """
    call_numbers = itertools.count()
    result_numbers = itertools.count()
    for message in messages:
        if "tool_calls" in message:
            calls = [
                {**call, "id": _short_id(call.get("id"), next(call_numbers))}
                for call in message["tool_calls"]
            ]
            yield {**message, "tool_calls": calls}
        elif message["role"] == "tool":
            yield {
                **message,
                "tool_call_id": _short_id(message.get("tool_call_id"), next(result_numbers)),
            }
        else:
            yield message


def _short_id(given: object, number: int) -> str:
    text = str(given or number)
    return text if _SHORT_ID.fullmatch(text) else hashlib.sha256(text.encode()).hexdigest()[:9]


def _one_call_a_turn(messages: Sequence[Message]) -> Iterator[Message]:
    """Splits a message with several tool calls into one message for each call, followed by that call's result."""
    index = 0
    while index < len(messages):
        message = messages[index]
        index += 1
        if len(message.get("tool_calls", ())) < 2:
            yield message
            continue
        results = list(itertools.takewhile(lambda each: each["role"] == "tool", messages[index:]))
        index += len(results)
        for number, call in enumerate(message["tool_calls"]):
            yield {
                **({"role": "assistant", "content": ""} if number else message),
                "tool_calls": [call],
            }
            yield from _pop_result(results, call)
        yield from results


def _pop_result(results: list[Message], call: Message) -> list[Message]:
    """Removes and returns the tool result that has the call's id, or else the first that has no id, as a list."""
    for wanted in (call.get("id"), None):
        for index, result in enumerate(results):
            if result.get("tool_call_id") == wanted:
                return [results.pop(index)]
    return []


def _results_from_user(messages: Sequence[Message]) -> Iterator[Message]:
    """Turns consecutive tool results into one user message, for a template that has no `tool` role.

    A user message that directly follows the results is merged into it.
    """
    waiting: list[str] = []
    for message in messages:
        if message["role"] == "tool":
            waiting.append(f"<tool_response>\n{message['content']}\n</tool_response>")
            continue
        if waiting and message["role"] == "user":
            yield {**message, "content": paragraphs(*waiting, message["content"])}
        elif waiting:
            yield from ({"role": "user", "content": paragraphs(*waiting)}, message)
        else:
            yield message
        waiting = []
    if waiting:
        yield {"role": "user", "content": paragraphs(*waiting)}
