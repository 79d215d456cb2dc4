"""Splits an answer into its thinking, its content and its tool calls, as the text arrives.

However the text is cut into pieces, the parts add up to the same. A call that is malformed, cut short or for an
unknown tool is content.
"""

import functools
import re
from collections.abc import Callable, Sequence

from mcsd_jax.text.markup import CHANNELS, HEADER_END, MESSAGE_ENDS, CallMarkup, ToolCall
from mcsd_jax.text.notations import Json
from mcsd_jax.text.reply import Constrained, Content, Opening, Part, ReplyFormat, Thinking

# The parser is a state machine, and each state is a function that consumes what it can of the buffered text. Its
# argument says whether the answer has ended. It returns true to run the next state at once, or false to wait for more
# text.
_State = Callable[[bool], bool]

_RECIPIENT = re.compile(r"\bto=(?:functions\.)?([^\s<]+)")
_CHANNEL_ARGUMENTS = CallMarkup(opener="", head="NAME", arguments=Json())


class Parser:
    """Splits one answer into thinking, content and tool calls, as its text arrives.

    Attributes:
        settled: how many characters have been consumed, as output or as tags. The rest is held in a buffer until more
            text shows what it is.
    """

    def __init__(self, format: ReplyFormat, state: _State) -> None:
        self.settled = 0
        self._format = format
        self._state = state
        self._held = ""
        self._parts: list[Part] = []

    def read(self, text: str, *, ended: bool = False) -> list[Part]:
        """Adds more text, and returns the new pieces of thinking, content and tool calls that are now certain."""
        self._held += text
        while self._state(ended):
            pass
        parts = self._parts
        self._parts = []
        return parts

    def _enter(self, state: _State) -> bool:
        self._state = state
        return True

    def _drop(self, count: int) -> str:
        text = self._held[:count]
        self._held = self._held[count:]
        self.settled += len(text)
        return text

    def _drop_space(self) -> None:
        self._drop(len(self._held) - len(self._held.lstrip()))

    def _add_thinking(self, count: int) -> None:
        if count:
            self._parts.append(Thinking(self._drop(count)))

    def _add_content(self, count: int) -> None:
        if count:
            start = self.settled
            self._parts.append(Content(self._drop(count), start))

    def _find(self, markers: Sequence[str], ended: bool) -> tuple[int, str | None]:
        """Returns the position of the first of `markers` in the buffered text, and that marker.

        If there is none, the marker is None, and the position is where an incomplete marker may begin at the text's
        end.
        """
        found = [(self._held.index(marker), marker) for marker in markers if marker in self._held]
        if found:
            return min(found)
        starts = [] if ended else [_unfinished(self._held, marker) for marker in markers]
        return min(starts, default=len(self._held)), None

    def _before_space(self, end: int) -> int:
        """Returns where the white space that leads up to `end` begins."""
        return len(self._held[:end].rstrip())

    def _may_become(self, markers: Sequence[str]) -> bool:
        """Whether the buffered text, after any white space, is the incomplete start of a marker, such as `<thi`."""
        text = self._held.lstrip()
        return any(marker.startswith(text) and marker != text for marker in markers)


def parser_for(format: ReplyFormat, opening: Opening) -> Parser:
    return (_ChannelParser if format.thinking is CHANNELS else _MarkerParser)(format, opening)


class _MarkerParser(Parser):
    """Parses an answer that uses tags: perhaps a thinking block first, then content with tool calls among it."""

    def __init__(self, format: ReplyFormat, opening: Opening) -> None:
        first = {
            Opening.IN_THINKING: self._after_marker(self._in_thinking),
            Opening.IN_CONTENT: self._in_content,
        }
        super().__init__(format, first.get(opening, self._at_start))
        self._forms = format.call_forms
        self._openers = [form.opener for form in self._forms if form.opener]
        # This many characters of an unfinished tool call have already been searched for its closing tag.
        self._tried = 0
        # Gemma may open or close a thinking block in the middle of its content.
        thinking = format.thinking
        recurs = thinking is not None and thinking.recurs and not format.is_constrained
        self._thinking_markers = [thinking.opener, thinking.closer] if thinking and recurs else []

    def _after_marker(self, state: _State) -> _State:
        """Returns a parser state that drops the white space after a tag, and then hands over to `state`."""

        def dropping(ended: bool) -> bool:
            self._drop_space()
            return bool(self._held) and self._enter(state)

        return dropping

    def _at_start(self, ended: bool) -> bool:
        if thinking := self._format.thinking:
            if self._held.lstrip().startswith(thinking.opener):
                self._drop(self._held.index(thinking.opener) + len(thinking.opener))
                return self._enter(self._after_marker(self._in_thinking))
            if self._may_become([thinking.opener]) and not ended:
                return False
        return self._enter(self._before_content)

    def _in_thinking(self, ended: bool) -> bool:
        assert self._format.thinking
        closer = self._format.thinking.closer
        openers = [] if self._format.is_constrained else self._openers
        end, marker = self._find([closer, *openers], ended)
        self._add_thinking(self._before_space(end))
        if marker is None:
            return False
        if marker != closer:
            return self._enter(functools.partial(self._in_call_while_thinking, marker))
        self._drop(self._held.index(closer) + len(closer))
        return self._enter(self._after_marker(self._before_content))

    def _in_call_while_thinking(self, opener: str, ended: bool) -> bool:
        """Handles a tool call that opens inside the thinking.

        Models forget to close their thinking before a call, so this may be a real call. But if more thinking follows
        it, the model was only considering the call, and it stays part of the thinking.
        """
        assert self._format.thinking
        text, closer, _ = self._held.partition(self._format.thinking.closer)
        if not closer and not ended:
            return False
        calls, end = self._read_blocks(text)
        if not calls or (closer and text[end:].strip()):
            self._add_thinking(self._held.index(opener) + len(opener))
            return self._enter(self._in_thinking)
        self._parts += calls
        self._drop(len(text) + len(closer) if closer else end)
        return self._enter(self._after_marker(self._in_content))

    def _before_content(self, ended: bool) -> bool:
        if (
            self._forms
            and not ended
            and (not self._held.strip() or self._may_become(self._openers))
        ):
            return False
        text = self._held.lstrip()
        if text.startswith("{") and any(not form.opener for form in self._forms):
            return self._enter(functools.partial(self._in_call, ""))
        if self._format.constrained is Constrained.CALLS_OR_JSON and not text.startswith(
            tuple(self._openers)
        ):
            # The answer is JSON content. A string in it could contain `<tool_call>`, so tool calls are no longer
            # sought.
            self._openers = []
        return self._enter(self._in_content)

    def _in_content(self, ended: bool) -> bool:
        end, marker = self._find([*self._openers, *self._thinking_markers], ended)
        may_precede_call = marker in self._openers or (
            marker is None and self._openers and not ended
        )
        self._add_content(self._before_space(end) if may_precede_call else end)
        if marker is None:
            return False
        if marker in self._openers:
            return self._enter(functools.partial(self._in_call, marker))
        self._drop(len(marker))
        return (
            self._enter(self._after_marker(self._in_thinking))
            if marker == self._thinking_markers[0]
            else True
        )

    def _in_call(self, opener: str, ended: bool) -> bool:
        # A string argument may itself contain `</tool_call>`, so each occurrence of that tag is tried as the block's
        # end.
        closers = [form.closer for form in self._forms if form.opener == opener and form.closer]
        is_due = ended or any(
            closer in self._held[max(self._tried - len(closer) + 1, 0) :] for closer in closers
        )
        self._tried = len(self._held)
        block = self._read_block(self._held, ended) if is_due else None
        if block is None and not ended:
            return False
        self._tried = 0
        if block is None:
            self._add_content(self._held.index(opener) + len(opener))
            return self._enter(self._in_content)
        calls, end = block
        self._parts += calls
        self._drop(end)
        # Llama puts a semicolon between tool calls, which must not become content.
        if not opener and self._held.startswith(";"):
            self._drop(1)
        return self._enter(self._after_marker(self._in_content if opener else self._before_content))

    def _read_block(self, text: str, ended: bool) -> tuple[list[ToolCall], int] | None:
        """Parses the block of tool calls at the start of `text`. Returns the calls and the block's end, or None."""
        for form in self._forms:
            if text.lstrip().startswith(form.opener):
                start = text.index(form.opener) + len(form.opener)
                if block := form.read(text[start:], self._format.tools, ended=ended):
                    return block[0], start + block[1]
        return None

    def _read_blocks(self, text: str) -> tuple[list[ToolCall], int]:
        calls: list[ToolCall] = []
        end = 0
        while block := self._read_block(text[end:], True):
            calls += block[0]
            end += block[1]
        return calls, end


class _ChannelParser(Parser):
    """Parses an answer of gpt-oss. Each of its messages has a header that names a channel, and perhaps a tool."""

    def __init__(self, format: ReplyFormat, opening: Opening) -> None:
        first = {Opening.IN_THINKING: self._in_thinking, Opening.IN_CONTENT: self._in_content}
        super().__init__(format, first.get(opening, self._in_header))
        self._kinds_begun: set[str] = set()
        # Under a grammar, only one message follows the thinking, and a string in it may contain text such as `<|end|>`.
        # So end markers are not sought.
        self._ends = () if format.is_constrained else MESSAGE_ENDS

    def _in_header(self, ended: bool) -> bool:
        starts = ("<|", "to=")
        if not self._held.lstrip().startswith(starts):
            return (ended or not self._may_become(starts)) and self._enter(self._in_content)
        if HEADER_END not in self._held:
            return False  # A header that is cut short is no part of the answer.
        header = self._drop(self._held.index(HEADER_END) + len(HEADER_END))
        recipient = _RECIPIENT.search(header)
        if recipient and recipient[1] != "assistant":
            return self._enter(functools.partial(self._in_call, recipient[1]))
        is_thinking = header.rpartition("<|channel|>")[2].startswith("analysis")
        self._begin("thinking" if is_thinking else "content")
        return self._enter(self._in_thinking if is_thinking else self._in_content)

    def _begin(self, kind: str) -> None:
        """Notes that a message of this `kind`, thinking or content, begins. All but the first get a line break."""
        if kind in self._kinds_begun:
            self._parts.append(
                Thinking("\n") if kind == "thinking" else Content("\n", self.settled - 1)
            )
        self._kinds_begun.add(kind)

    def _in_thinking(self, ended: bool) -> bool:
        end, marker = self._find([CHANNELS.closer, *self._ends], ended)
        self._add_thinking(end)
        return self._leave_message(marker)

    def _in_content(self, ended: bool) -> bool:
        end, marker = self._find(self._ends, ended)
        self._add_content(end)
        return self._leave_message(marker)

    def _in_call(self, name: str, ended: bool) -> bool:
        if not ended and not any(end in self._held for end in self._ends):
            return False
        if block := _CHANNEL_ARGUMENTS.read(
            f"{name} {self._held}", self._format.tools, ended=ended
        ):
            self._parts += block[0]
            self._drop(block[1] - len(name) - 1)
            return self._enter(self._after_call)
        if ended:
            self._begin("content")
        return ended and self._enter(self._in_content)

    def _after_call(self, ended: bool) -> bool:
        end, marker = self._find(MESSAGE_ENDS, ended)
        self._drop(end)
        return self._leave_message(marker)

    def _leave_message(self, marker: str | None) -> bool:
        if marker is None:
            return False
        self._drop(len(marker))
        return self._enter(self._in_header)


def _unfinished(text: str, marker: str) -> int:
    """Returns where `marker` begins if `text` ends with its first characters, and otherwise the length of `text`."""
    start = text.find(marker[0], max(len(text) - len(marker) + 1, 0))
    while start >= 0 and not marker.startswith(text[start:]):
        start = text.find(marker[0], start + 1)
    return len(text) if start < 0 else start
