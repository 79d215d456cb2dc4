"""From a chat completion's choice to the output items of `/v1/responses`, and to the events that stream them."""

import bisect
import dataclasses
import itertools
import json
import secrets
import time
from collections.abc import Sequence

from mcsd_jax.engine.answer import Answer
from mcsd_jax.serve.errors import ApiError
from mcsd_jax.serve.replies import Json, Writer
from mcsd_jax.serve.response_body import ResponseBody
from mcsd_jax.serve.sending import EncodedJson
from mcsd_jax.serve.translator import Completion
from mcsd_jax.serve.worker import Progress
from mcsd_jax.text.transcript import Spelling

_ECHOED = {
    "instructions",
    "max_output_tokens",
    "parallel_tool_calls",
    "temperature",
    "text",
    "tool_choice",
    "tools",
    "top_p",
    "truncation",
    "prompt_cache_key",
}


@dataclasses.dataclass(frozen=True)
class _TextKind:
    """The JSON templates for one kind of `/v1/responses` output item with a single text part: reasoning or a message.

    Attributes:
        item, part, event: the fixed fields of the item, of its part, and of the events that carry its text.
    """

    id_prefix: str
    item: Json
    part: Json
    event: Json


_REASONING = _TextKind("rs", {"type": "reasoning", "summary": []}, {"type": "reasoning_text"}, {})
_MESSAGE = _TextKind(
    "msg",
    {"type": "message", "role": "assistant"},
    {"type": "output_text", "annotations": []},
    {"logprobs": []},
)


@dataclasses.dataclass
class _OpenText:
    """An output item whose text is still arriving. `place` holds the id and indices that its stream events carry."""

    kind: _TextKind
    place: Json
    pieces: list[str] = dataclasses.field(default_factory=list)

    def part(self) -> Json:
        return self.kind.part | {"text": "".join(self.pieces)}

    def item(self, status: str, parts: list[Json]) -> Json:
        return self.kind.item | {"id": self.place["item_id"], "status": status, "content": parts}


class ResponseWriter(Writer):
    """Writes the reply to a `/v1/responses` request, by converting the output of the equivalent chat completion.

    A reply that is not streamed is the object that a stream's last event would hold.
    """

    def __init__(
        self, request: ResponseBody, work: Completion, model: str, spelling: Spelling
    ) -> None:
        super().__init__(work, model, spelling)
        self._call_names = request.call_names()
        echoed = request.model_dump(include=_ECHOED, by_alias=True)
        self._fixed_fields = {
            "id": _new_id("resp"),
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "store": False,
            "reasoning": {"effort": request.reasoning.effort, "summary": None},
            # These fields are encoded once, since a stream repeats them three times, and the tools may be large.
            **{name: EncodedJson(json.dumps(value)) for name, value in echoed.items()},
        }
        self._status = "in_progress"
        self._output: list[Json] = []
        self._open: _OpenText | None = None
        self._reasoning_tokens = 0
        self._sequence_numbers = itertools.count()
        self._unsent: list[Json] = []
        self._emit("created", response=self._response())
        self._emit("in_progress", response=self._response())

    def choice(self, index: int, progress: Progress | None) -> Json | None:
        if progress is not None and (answer := progress.update.answer) is not None:
            self._reasoning_tokens = _thinking_tokens(answer, self._spelling)
        return super().choice(index, progress)

    def whole(self, choices: Sequence[Json]) -> Json:
        [choice] = choices
        self._add(choice["message"], choice["finish_reason"])
        return self._response()

    def events(self, choice: Json) -> list[Json]:
        self._add(choice["delta"], choice["finish_reason"])
        return self._take_events()

    def last_events(self) -> list[Json]:
        self._emit(self._status, response=self._response())
        return self._take_events()

    def failure_events(self, failure: ApiError) -> list[Json]:
        self._close_text("incomplete")
        self._status = "failed"
        error = {
            "code": "server_error" if failure.status >= 500 else "invalid_prompt",
            "message": failure.message,
        }
        self._emit("failed", response=self._response() | {"error": error})
        return self._take_events()

    def _add(self, message: Json, finish_reason: str | None) -> None:
        """Converts a chat completion's message, or one streamed delta of it, to output items and their events."""
        if thinking := message.get("reasoning"):
            self._add_text(_REASONING, thinking)
        if content := message["content"]:
            self._add_text(_MESSAGE, content)
        for call in message.get("tool_calls", ()):
            self._add_call(call)
        if finish_reason is None:
            return
        self._status = "incomplete" if finish_reason == "length" else "completed"
        self._close_text(self._status)
        # Agent clients end a turn only on a message or a tool call. So an answer with neither gets an empty message.
        if self._status == "completed" and all(
            item["type"] == "reasoning" for item in self._output
        ):
            self._open_text(_MESSAGE)
            self._close_text("completed")

    def _add_text(self, kind: _TextKind, piece: str) -> None:
        text = self._open if self._open and self._open.kind is kind else self._open_text(kind)
        text.pieces.append(piece)
        self._emit(f"{kind.part['type']}.delta", **text.place, delta=piece, **kind.event)

    def _open_text(self, kind: _TextKind) -> _OpenText:
        self._close_text("completed")
        place = {
            "item_id": _new_id(kind.id_prefix),
            "output_index": len(self._output),
            "content_index": 0,
        }
        text = _OpenText(kind, place)
        self._open = text
        self._begin_item(text.item("in_progress", []))
        self._emit("content_part.added", **place, part=text.part())
        return text

    def _close_text(self, status: str) -> None:
        text = self._open
        if text is None:
            return
        self._open = None
        part = text.part()
        self._emit(f"{part['type']}.done", **text.place, text=part["text"], **text.kind.event)
        self._emit("content_part.done", **text.place, part=part)
        self._end_item(text.item(status, [part]))

    def _add_call(self, call: Json) -> None:
        self._close_text("completed")
        name = call["function"]["name"]
        arguments = call["function"]["arguments"]
        item = {"type": "function_call", "id": _new_id("fc"), "call_id": call["id"], "name": name}
        item |= self._call_names.get(name, {})
        place = {"item_id": item["id"], "output_index": len(self._output)}
        self._begin_item(item | {"status": "in_progress", "arguments": ""})
        self._emit("function_call_arguments.delta", **place, delta=arguments)
        self._emit("function_call_arguments.done", **place, name=item["name"], arguments=arguments)
        self._end_item(item | {"status": "completed", "arguments": arguments})

    def _begin_item(self, item: Json) -> None:
        self._emit("output_item.added", output_index=len(self._output), item=item)

    def _end_item(self, item: Json) -> None:
        self._emit("output_item.done", output_index=len(self._output), item=item)
        self._output.append(item)

    def _emit(self, name: str, /, **fields: object) -> None:
        self._unsent.append(
            {"type": f"response.{name}", "sequence_number": next(self._sequence_numbers), **fields}
        )

    def _take_events(self) -> list[Json]:
        events = self._unsent
        self._unsent = []
        return events

    def _response(self) -> Json:
        return self._fixed_fields | {
            "status": self._status,
            "output": list(self._output),
            "error": None,
            "incomplete_details": {"reason": "max_output_tokens"}
            if self._status == "incomplete"
            else None,
            "usage": self._response_usage()
            if self._status in ("completed", "incomplete")
            else None,
        }

    def _response_usage(self) -> Json:
        usage = self._usage()
        return {
            "input_tokens": usage["prompt_tokens"],
            # `cache_write_tokens` counts the tokens that OpenAI bills for caching. Nothing is billed here, so it is 0.
            "input_tokens_details": usage["prompt_tokens_details"] | {"cache_write_tokens": 0},
            "output_tokens": usage["completion_tokens"],
            "output_tokens_details": {"reasoning_tokens": self._reasoning_tokens},
            "total_tokens": usage["total_tokens"],
        }


def _new_id(prefix: str) -> str:
    return f"{prefix}_{secrets.token_hex(12)}"


def _thinking_tokens(answer: Answer, spelling: Spelling) -> int:
    """Counts an answer's thinking tokens, for `reasoning_tokens` in the reply's usage.

    Thinking that comes in several blocks is counted as if it were one block at the answer's start.
    """
    if not answer.thinking:
        return 0
    pieces = [spelling.of(token, False) for token in answer.tokens]
    thinking = answer.thinking.encode()
    start = max(b"".join(pieces).find(thinking), 0)
    token_starts = [0, *itertools.accumulate(map(len, pieces[:-1]))]
    first = bisect.bisect_right(token_starts, start) - 1
    return bisect.bisect_left(token_starts, start + len(thinking)) - first
