"""How each family marks its thinking and its tool calls. `round_trip.py` finds out which markup a template uses.

What models write beside their template's own form, such as a call with no opening tag, follows llama.cpp's parsers.
"""

# DeepSeek's tokens are spelt with a full-width bar.
# ruff: noqa: RUF001

import dataclasses
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from mcsd_jax.text.notations import Gemma, Json, Keywords, Notation, Tags
from mcsd_jax.text.scanner import GEMMA_QUOTE, Scanner
from mcsd_jax.text.tools import Tool

EXAMPLE_ID = "a1b2c3d4e"  # Mistral's templates take only ids of nine letters and digits.

# gpt-oss writes a turn as several messages, each with a header that names its channel.
HEADER_START = "<|start|>assistant"
HEADER_END = "<|message|>"
MESSAGE_ENDS = ("<|end|>", "<|call|>", "<|return|>")
HEADER_TOKENS = ("<|start|>", "<|channel|>", "<|constrain|>", HEADER_END)


@dataclasses.dataclass(frozen=True)
class ToolCall:
    """A call that the model makes of one of the request's tools."""

    name: str
    arguments: dict[str, Any]


@dataclasses.dataclass(frozen=True)
class ThinkingMarkup:
    """The tags around a model's thinking, such as `<think>` and `</think>`.

    Attributes:
        bridge: fixed text that must follow `closer`, such as gpt-oss's `<|start|>assistant`.
        content_opener: fixed text that must precede the content, such as gpt-oss's header for its `final` channel.
        recurs: whether the model may begin to think again after some content.
    """

    opener: str
    closer: str
    bridge: str = ""
    content_opener: str = ""
    recurs: bool = False


@dataclasses.dataclass(frozen=True, kw_only=True)
class CallMarkup:
    """One way of writing tool calls. A block of calls is `opener`, then `head ARGUMENTS tail` for each, then `closer`.

    Attributes:
        sign: a string that identifies this format in a chat template's source or output, such as `<arg_key>`.
        opener: the tag that opens a block, such as `<tool_call>`. If it is empty, a call is the whole answer.
        head, tail: the text around each call's arguments. NAME in it is replaced by the tool's name, and CALLID by the
            call's id.
        separator: what comes between the calls of one block, or None if a block has only one.
        is_list: whether the calls of a block are in square brackets.
        between: what comes between blocks, or None if an answer has only one.
        end_token: an extra end token, which the model writes to wait for the tool's result.
        variants: other formats in which the same models write calls, and which the parser accepts too.
    """

    sign: str = ""
    opener: str
    head: str
    arguments: Notation = dataclasses.field(default_factory=Json)
    tail: str = ""
    closer: str = ""
    separator: str | None = None
    is_list: bool = False
    between: str | None = None
    end_token: str = ""
    variants: tuple["CallMarkup", ...] = ()

    def forms(self, *, constrained: bool) -> list["CallMarkup"]:
        """Returns this tool-call format and its variants.

        If a grammar constrains the answer, it leaves out the variants that write arguments in another notation, which
        that grammar does not cover.
        """
        return [
            self,
            *(
                each
                for each in self.variants
                if not constrained or each.arguments == self.arguments
            ),
        ]

    @property
    def markers(self) -> list[str]:
        """This format's fixed strings, such as its tags. The parser must see any special tokens in them."""
        inner = [GEMMA_QUOTE] if isinstance(self.arguments, Gemma) else []
        if isinstance(self.arguments, Tags):
            inner = [self.arguments.opener, self.arguments.closer]
        return [self.opener, self.head, self.tail, self.closer, *inner]

    def write(self, calls: Sequence[ToolCall]) -> str:
        head = self.head.replace("CALLID", EXAMPLE_ID)
        tail = self.tail.replace("CALLID", EXAMPLE_ID)
        texts = [
            head.replace("NAME", call.name) + self.arguments.write(call.arguments) + tail
            for call in calls
        ]
        blocks = texts if self.separator is None else [self.separator.join(texts)]
        blocks = [f"[{block}]" if self.is_list else block for block in blocks]
        return (self.between or "").join(self.opener + block + self.closer for block in blocks)

    def read(
        self, text: str, tools: Mapping[str, Tool], *, ended: bool
    ) -> tuple[list[ToolCall], int] | None:
        """Parses the block whose `opener` came just before `text`. Returns its tool calls and its end in `text`.

        Returns None if the block is incomplete or malformed, or calls an unknown tool. If the answer has `ended`,
        a call that is otherwise complete needs no closer.
        """
        scanner = Scanner(text)
        try:
            calls = (
                self._read_objects(scanner)
                if '"NAME"' in self.head
                else self._read_calls(scanner, tools)
            )
            # This raises for an infinite number or half a surrogate pair, which could not be sent to a client as JSON.
            for call in calls:
                json.dumps(call.arguments, ensure_ascii=False, allow_nan=False).encode()
            is_known = all(
                call.name in tools and isinstance(call.arguments, dict) for call in calls
            )
        except (ValueError, KeyError, TypeError, RecursionError):
            return None
        may_stay_open = ended and (bool(self.tail.strip()) or not isinstance(self.arguments, Tags))
        is_complete = scanner.take(self.closer) or may_stay_open
        return (calls, scanner.place) if calls and is_known and is_complete else None

    def _read_objects(self, scanner: Scanner) -> list[ToolCall]:
        """Reads `{"name": ..., "arguments": ...}` with its keys in any order, or a list of such objects."""
        found = scanner.json()
        calls = []
        for call in found if isinstance(found, list) else [found]:
            # A tool call may leave out its arguments only after an opening tag. With no tag, `{"name": ...}` is more
            # likely an ordinary answer in JSON.
            defaults: dict[str, Any] = (
                {"parameters": {}} if self.opener and [*call] == ["name"] else {}
            )
            arguments = (defaults | call)["arguments" if "arguments" in call else "parameters"]
            calls.append(
                ToolCall(
                    call["name"], json.loads(arguments) if isinstance(arguments, str) else arguments
                )
            )
        return calls

    def _read_calls(self, scanner: Scanner, tools: Mapping[str, Tool]) -> list[ToolCall]:
        calls = []
        while head := scanner.take(self.head):
            arguments: Any = self.arguments.read(
                scanner, tools[head["name"]], self.tail or self.closer
            )
            scanner.expect(self.tail)
            calls.append(ToolCall(head["name"], arguments))
            if self.separator is None:
                break
        return calls


def thinking_markup(template: str) -> ThinkingMarkup | None:
    """Returns the thinking tags, such as `<think>`, that a chat template's source mentions, or None."""
    if all(token in template for token in ("<|channel|>", HEADER_END)):
        return CHANNELS
    return next(
        (markup for markup in _THINKING if markup.opener in template or markup.closer in template),
        None,
    )


def split_at_tokens(markup: str, added: Mapping[str, int]) -> list[str | int]:
    """Cuts markup into plain text and the ids of a tokenizer's `added` tokens."""
    # Added tokens that are only white space stay plain text, since a model may write the same spaces with other tokens.
    names = sorted(
        (name for name in added if name in markup and name.strip()), key=len, reverse=True
    )
    parts = re.split(f"({'|'.join(map(re.escape, names))})", markup) if names else [markup]
    return [added[part] if part in names else part for part in parts if part]


CHANNELS = ThinkingMarkup(
    "<|channel|>analysis<|message|>",
    "<|end|>",
    bridge=HEADER_START,
    content_opener="<|channel|>final<|message|>",
)
_THINKING = (
    ThinkingMarkup("<think>", "</think>"),
    ThinkingMarkup("[THINK]", "[/THINK]"),
    ThinkingMarkup("<|channel>thought", "<channel|>", recurs=True),
)

_OBJECT_HEAD = '{"name": "NAME", "arguments": '
_QWEN_TAGS = Tags("<parameter=KEY>\n", "\n</parameter>", after="\n")

_HERMES = CallMarkup(
    sign="<tool_call>",
    opener="<tool_call>",
    head=f"\n{_OBJECT_HEAD}",
    tail="}\n",
    closer="</tool_call>",
    between="\n",
)
_QWEN = dataclasses.replace(
    _HERMES,
    sign="<parameter=",
    head="\n<function=NAME>\n",
    arguments=_QWEN_TAGS,
    tail="</function>\n",
)
_QWEN_WITHOUT_OPENER = dataclasses.replace(_QWEN, opener="<function=", head="NAME>\n")
_GLM = dataclasses.replace(
    _HERMES,
    sign="<arg_key>",
    head="NAME\n",
    arguments=Tags("<arg_key>KEY</arg_key>\n<arg_value>", "</arg_value>", after="\n"),
    tail="",
)
_MISTRAL = CallMarkup(sign="[ARGS]", opener="[TOOL_CALLS]", head="NAME[ARGS]", between="")
_MISTRAL_WITH_ID = dataclasses.replace(_MISTRAL, sign="[CALL_ID]", head="NAME[CALL_ID]CALLID[ARGS]")
_MISTRAL_LIST = CallMarkup(
    sign="[TOOL_CALLS]",
    opener="[TOOL_CALLS]",
    head=_OBJECT_HEAD,
    tail="}",
    separator=", ",
    is_list=True,
)
_LLAMA = CallMarkup(
    sign="ipython",
    opener="",
    head='{"name": "NAME", "parameters": ',
    tail="}",
    end_token="<|eom_id|>",
)
_DEEPSEEK = CallMarkup(
    sign="<｜tool▁sep｜>",
    opener="<｜tool▁calls▁begin｜>",
    head="<｜tool▁call▁begin｜>NAME<｜tool▁sep｜>",
    tail="<｜tool▁call▁end｜>",
    closer="<｜tool▁calls▁end｜>",
    separator="",
)
_DEEPSEEK_FENCED = dataclasses.replace(
    _DEEPSEEK,
    sign="```json",
    head="<｜tool▁call▁begin｜>function<｜tool▁sep｜>NAME\n```json\n",
    tail="\n```<｜tool▁call▁end｜>",
    separator="\n",
)
# gpt-oss's template writes the tool's name before the channel, but the model mostly writes it after, so the variants
# cover both orders.
_CHANNEL_CALL = CallMarkup(
    opener=" to=functions.",
    head="NAME<|channel|>commentary json<|message|>",
    end_token="<|call|>",
    variants=(
        CallMarkup(
            opener=" to=functions.", head="NAME<|channel|>commentary <|constrain|>json<|message|>"
        ),
        CallMarkup(
            opener="<|channel|>commentary to=functions.", head="NAME <|constrain|>json<|message|>"
        ),
        CallMarkup(opener="<|channel|>commentary to=functions.", head="NAME json<|message|>"),
    ),
)

# If a chat template has no tool-call format, the prompt asks the model for this one, the most widely known.
COMMON_CALLS = dataclasses.replace(_HERMES, variants=(_QWEN, _QWEN_WITHOUT_OPENER))

# These are the known tool-call formats. A template is given the first that matches, so of two with the same opening
# tag, the one with the more specific identifying string (`sign`) comes first.
CALL_MARKUPS = (
    dataclasses.replace(_QWEN, variants=(_QWEN_WITHOUT_OPENER, _HERMES)),
    _GLM,
    dataclasses.replace(
        _GLM,
        head="NAME",
        arguments=Tags("<arg_key>KEY</arg_key><arg_value>", "</arg_value>"),
        between="",
    ),
    COMMON_CALLS,
    CallMarkup(
        opener="<|tool_call>",
        head="call:NAME",
        arguments=Gemma(),
        closer="<tool_call|>",
        between="",
        end_token="<|tool_response>",
    ),
    dataclasses.replace(_MISTRAL_WITH_ID, variants=(_MISTRAL,)),
    dataclasses.replace(_MISTRAL, variants=(_MISTRAL_WITH_ID,)),
    dataclasses.replace(
        _MISTRAL_LIST, sign='"id"', tail=', "id": "CALLID"}', variants=(_MISTRAL_LIST,)
    ),
    _MISTRAL_LIST,
    _DEEPSEEK_FENCED,
    _DEEPSEEK,
    _CHANNEL_CALL,
    # OLMo 3 writes calls as Python does.
    CallMarkup(
        opener="<function_calls>",
        head="NAME",
        arguments=Keywords(),
        closer="</function_calls>",
        separator="\n",
    ),
    # The next four are those of LLM-jp 4, Functionary 3.1, MiniCPM5 and GigaChat 3.1.
    dataclasses.replace(
        _CHANNEL_CALL, head="NAME<|channel|>commentary <|constrain|> json<|message|>"
    ),
    CallMarkup(
        opener="<function=", head="NAME>", closer="</function>", between="", end_token="<|eom_id|>"
    ),
    CallMarkup(
        opener='<function name="',
        head='NAME">',
        arguments=Tags('<param name="KEY">', "</param>", cdata=True),
        closer="</function>",
        between="\n",
    ),
    CallMarkup(opener="<|function_call|>", head=_OBJECT_HEAD, tail="}"),
    dataclasses.replace(_LLAMA, variants=(dataclasses.replace(_LLAMA, opener="<|python_tag|>"),)),
)
