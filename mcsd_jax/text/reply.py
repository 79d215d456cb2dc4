"""The parts of an answer, and the format in which a model writes them."""

import dataclasses
import enum
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from mcsd_jax.text.markup import (
    CHANNELS,
    HEADER_START,
    HEADER_TOKENS,
    MESSAGE_ENDS,
    CallMarkup,
    ThinkingMarkup,
    ToolCall,
)
from mcsd_jax.text.tools import Tool


class Thinking(NamedTuple):
    text: str


class Content(NamedTuple):
    """A piece of an answer's content, as opposed to thinking or a tool call. `start` is its offset in the text."""

    text: str
    start: int


Part = Thinking | Content | ToolCall


@dataclasses.dataclass
class Reply:
    """An answer, or a streamed piece of one, split into its thinking, its content and its tool calls."""

    thinking: str = ""
    content: str = ""
    tool_calls: list[ToolCall] = dataclasses.field(default_factory=list)

    @classmethod
    def of(cls, parts: Iterable[Part]) -> "Reply":
        parts = list(parts)
        return cls(
            thinking="".join(part.text for part in parts if isinstance(part, Thinking)),
            content="".join(part.text for part in parts if isinstance(part, Content)),
            tool_calls=[part for part in parts if isinstance(part, ToolCall)],
        )


class Constrained(enum.Enum):
    """Which part of an answer is constrained by a grammar.

    The parser needs to know, so that it reports a tool call only where the grammar has checked that call.
    """

    NOTHING = enum.auto()
    CONTENT = enum.auto()
    CALLS = enum.auto()  # Free text may come before them, or in their place.
    CALLS_OR_JSON = enum.auto()


class Opening(enum.Enum):
    """Whether generation starts before, inside or after the `<think>` block. The prompt's end decides that."""

    BEFORE_THINKING = enum.auto()
    IN_THINKING = enum.auto()
    # The template has written an empty thinking block, such as `<think></think>`, or thinking is turned off.
    AFTER_THINKING = enum.auto()
    IN_CONTENT = enum.auto()


@dataclasses.dataclass(frozen=True)
class ReplyFormat:
    """How an answer marks its thinking and its tool calls. By default it has neither, and is all content."""

    thinking: ThinkingMarkup | None = None
    calls: CallMarkup | None = None
    tools: Mapping[str, Tool] = dataclasses.field(default_factory=dict)
    constrained: Constrained = Constrained.NOTHING

    @property
    def is_constrained(self) -> bool:
        return self.constrained is not Constrained.NOTHING

    @property
    def call_forms(self) -> list[CallMarkup]:
        return self.calls.forms(constrained=self.is_constrained) if self.calls else []

    @property
    def delimiters(self) -> list[str]:
        """The tags that open or close the thinking or a block of tool calls."""
        thinking = [self.thinking.opener, self.thinking.closer] if self.thinking else []
        calls = [each for form in self.call_forms for each in (form.opener, form.closer)]
        return [each for each in (*thinking, *calls) if each]

    @property
    def markers(self) -> list[str]:
        """All the markup that the parser has to see, even where it is made of special tokens."""
        channels = [*HEADER_TOKENS, *MESSAGE_ENDS] if self.thinking is CHANNELS else []
        return [
            *self.delimiters,
            *channels,
            *(each for form in self.call_forms for each in form.markers),
        ]

    def opening(self, prompt_end: str, begun: str = "", *, may_think: bool = True) -> Opening:
        """Returns whether the answer starts before, inside or after the thinking, or in the middle of content.

        Args:
            prompt_end: the prompt's last characters. Only a tag at the very end counts, since an earlier one is part of
                some message.
            begun: the text of a message that the answer continues.
        """
        if self.thinking is None:
            return Opening.IN_CONTENT if begun else Opening.AFTER_THINKING
        prompt_end = prompt_end.rstrip()
        is_left_open = (
            begun.lstrip().startswith(self.thinking.opener) and self.thinking.closer not in begun
        )
        if is_left_open or prompt_end.endswith(self.thinking.opener):
            return Opening.IN_THINKING
        if begun or (self.thinking is CHANNELS and not prompt_end.endswith(HEADER_START)):
            return Opening.IN_CONTENT
        is_closed = prompt_end.endswith(self.thinking.closer)
        return Opening.BEFORE_THINKING if may_think and not is_closed else Opening.AFTER_THINKING
