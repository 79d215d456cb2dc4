"""Splits an answer into its thinking, its content and its tool calls, as the text arrives."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence

from mcsd_jax.text.chat import Chat
from mcsd_jax.text.markup import Schemas, ToolCall, call_markup, thinking_markup
from mcsd_jax.text.transcript import Spelling

_PROMPT_TAIL = 24  # A thinking block that the prompt opens is sought in this many of its last tokens.


@dataclasses.dataclass
class Reply:
    """The parts of an answer, or of a stretch of one."""

    thinking: str = ""
    content: str = ""
    tool_calls: list[ToolCall] = dataclasses.field(default_factory=list)


class ReplyParser:
    """Parses one answer. However the text is cut into pieces, the parts that it returns add up to the same.

    Calls are sought only if the chat has tools. A call that is malformed, cut short or for an unknown tool is content.

    Attributes:
        whole: all that `read` has returned.
    """

    def __init__(self, chat: Chat, prompt: Sequence[int], spelling: Spelling) -> None:
        template = str(getattr(chat.tokenizer, "chat_template", "")) if chat.use_template else ""
        self._thinking, self._calls = thinking_markup(template), call_markup(template) if chat.tools else None
        self._chat, self._spelling = chat, spelling
        calls = (self._calls.opener, self._calls.closer, *self._calls.inner) if self._calls else ()
        self._markers = [*(self._thinking or ()), *calls]
        self.whole, self._new = Reply(), Reply()
        self._held, self._tokens_read = "", 0
        self._trims = False  # This is true while white space that follows a marker is being dropped.
        self._state: Callable[[bool], bool] = self._at_start
        if self._thinking:
            tail = b"".join(spelling.of(token, False) for token in prompt[-_PROMPT_TAIL:])
            if tail.rstrip().endswith(self._thinking.opener.encode()):
                self._enter(self._in_thinking, "")

    def read(self, pieces: Iterable[tuple[str, int]], tokens: Sequence[int], *, count: int, ended: bool) -> Reply:
        """Returns the parts that have become certain.

        Args:
            pieces: the new text, as `Transcript.take` yields it.
            tokens, count: the answer's tokens, and how many of them belong to its text.
        """
        for piece, index in pieces:
            self._held += self._skipped_markers(tokens, index) + piece
            self._tokens_read = index + 1
        self._held += self._skipped_markers(tokens, count) if ended else ""
        while self._state(ended):  # Each state returns whether it has handed over to another.
            pass
        new, self._new = self._new, Reply()
        self.whole.thinking += new.thinking
        self.whole.content += new.content
        self.whole.tool_calls += new.tool_calls
        return new

    def _skipped_markers(self, tokens: Sequence[int], end: int) -> str:
        """Returns the markers among the unread tokens before `end` that the text leaves out as special tokens."""
        skipped = (token for token in tokens[self._tokens_read : end] if not self._spelling.of(token, True))
        names = (self._spelling.of(token, False).decode(errors="replace") for token in skipped)
        return "".join(name for name in names if any(marker.startswith(name) for marker in self._markers))

    def _at_start(self, ended: bool) -> bool:
        text, opener = self._held.lstrip(), self._thinking.opener if self._thinking else ""
        if opener and text.startswith(opener):
            return self._enter(self._in_thinking, text.removeprefix(opener))
        if opener and opener.startswith(text) and not ended:
            return False
        self._state = self._before_content
        return True

    def _in_thinking(self, ended: bool) -> bool:
        assert self._thinking
        text, rest = self._take_until(self._thinking.closer, ended)
        self._new.thinking += text.rstrip() if ended or rest is not None else text
        return rest is not None and self._enter(self._before_content, rest)

    def _before_content(self, ended: bool) -> bool:
        is_bare = self._calls is not None and not self._calls.opener
        if is_bare and not self._held.strip() and not ended:
            return False
        self._state = self._in_call if is_bare and self._held.lstrip().startswith("{") else self._in_content
        return True

    def _in_content(self, ended: bool) -> bool:
        text, rest = self._take_until(self._calls.opener if self._calls else "", ended)
        self._new.content += text if rest is None else text.rstrip()
        if rest is not None:
            self._state, self._held = self._in_call, rest
        return rest is not None

    def _in_call(self, ended: bool) -> bool:
        assert self._calls
        # A string in the arguments may hold the closer too, so each place of the closer is tried.
        parts = self._held.split(self._calls.closer) if self._calls.closer else [self._held]
        for count in range(1, len(parts) + ended):
            if calls := self._parsed(self._calls.closer.join(parts[:count])):
                self._new.tool_calls += calls
                return self._enter(self._in_content, self._calls.closer.join(parts[count:]))
        if ended:
            self._new.content += self._calls.opener + self._held
            self._held = ""
        return False

    def _enter(self, state: Callable[[bool], bool], text: str) -> bool:
        self._state, self._held, self._trims = state, text, True
        return True

    def _take_until(self, marker: str, ended: bool) -> tuple[str, str | None]:
        """Takes the text that is sure to come before `marker`. Also returns what follows it, if it has come."""
        held = self._held.lstrip() if self._trims else self._held
        if marker and marker in held:
            text, _, rest = held.partition(marker)
            return text, rest
        end = len(held)
        if marker and not ended:  # The start of a marker has to wait, and so has the white space before it.
            end -= max(size for size in range(len(marker)) if held.endswith(marker[:size]))
            end = len(held[:end].rstrip())
        self._held, self._trims = held[end:], self._trims and not end
        return held[:end], None

    def _parsed(self, text: str) -> list[ToolCall]:
        assert self._calls
        with contextlib.suppress(ValueError, KeyError, TypeError, AttributeError, RecursionError):
            calls = self._calls.read(text, self._schemas)
            if all(call.name in self._schemas and isinstance(call.arguments, dict) for call in calls):
                return calls
        return []

    @functools.cached_property
    def _schemas(self) -> Schemas:
        from transformers.utils import get_json_schema

        tools = (tool if isinstance(tool, Mapping) else get_json_schema(tool) for tool in self._chat.tools or ())
        functions = (tool.get("function", tool) for tool in tools)
        return {function["name"]: function.get("parameters") or {} for function in functions}
