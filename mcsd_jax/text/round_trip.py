"""Finds out how a template handles tools, by putting a chat with calls through it and reading them back."""

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import Any

from mcsd_jax.core.prompts import Message
from mcsd_jax.text.history import HistoryRules
from mcsd_jax.text.markup import CALL_MARKUPS, COMMON_CALLS, EXAMPLE_ID, CallMarkup, ToolCall
from mcsd_jax.text.messages import with_thinking
from mcsd_jax.text.parsers import parser_for
from mcsd_jax.text.reply import Opening, Reply, ReplyFormat
from mcsd_jax.text.template import Template
from mcsd_jax.text.tools import Tool

# These made-up words mark the parts of a sample chat, so that each can be found in the template's output.
_QUESTION = "zq7question"
_THOUGHT = "zq7thought"
_CONTENT = "zq7content"
_RESULT = "zq7result"
_CITY = "zq7city"

_PROPERTIES = {
    "city": {"type": "string", "description": "A city."},
    "code": {"type": "string", "description": "Its postcode."},
    "days": {"type": "integer", "description": "How many days."},
    "hours": {"type": "array", "items": {"type": "integer"}, "description": "Which hours."},
}
_TOOL = Tool("zq7weather", {"properties": _PROPERTIES, "required": ["city"]}, "Gives a forecast.")
_CALL = ToolCall(
    _TOOL.name, {"city": f'{_CITY} "é" <b>\n&', "code": "2", "days": 2, "hours": [6, 18]}
)
_OTHER_CALL = ToolCall(_TOOL.name, {"city": "Oslo"})


@dataclasses.dataclass(frozen=True)
class ToolSupport:
    """How one chat template handles tools, as found by rendering sample tool calls and parsing them back.

    Attributes:
        markup: the format of its tool calls, or `COMMON_CALLS` if it has none.
        has_markup: false if the template knows nothing of calls. Its model would not make one unless it is forced to.
        shows_tools: whether it lists the tools. If not, they have to be described in the system turn.
        fault: why the sample tool calls could not be parsed back, or None if they could.
    """

    markup: CallMarkup
    rules: HistoryRules
    has_markup: bool
    shows_tools: bool
    fault: str | None


@functools.lru_cache(maxsize=8)
def tool_support(template: Template) -> ToolSupport:
    shows_tools = _TOOL.name in template.tried(
        [{"role": "user", "content": _QUESTION}], tools=[_TOOL.to_dict()]
    )
    forms = itertools.product((False, True), repeat=2)
    tried = (
        HistoryRules(results_from_user=from_user, arguments_as_text=as_text)
        for from_user, as_text in forms
    )
    trials = [_Trial(template, COMMON_CALLS, rules) for rules in tried]
    if writing := [trial for trial in trials if trial.writes_calls()]:
        trial = next(filter(None, map(_with_own_markup, writing)), None)
        if trial is None:
            cause = "it writes calls in a markup that cannot be read back"
            return ToolSupport(
                COMMON_CALLS,
                writing[0].rules,
                has_markup=True,
                shows_tools=shows_tools,
                fault=cause,
            )
        has_markup = True
    else:
        markup = _mentioned_markup(template)
        has_markup = markup is not None
        trial = _Trial(template, markup or COMMON_CALLS, HistoryRules())
    mended = _with_rules(trial)
    fault = mended.fault()
    return ToolSupport(
        trial.markup, trial.rules if fault else mended.rules, has_markup, shows_tools, fault
    )


@dataclasses.dataclass(frozen=True)
class _Trial:
    """A guess, to be tested, at how a chat template writes tool calls and how its messages must be rewritten."""

    template: Template
    markup: CallMarkup
    rules: HistoryRules

    def changed(self, **rules: Any) -> "_Trial":
        return dataclasses.replace(self, rules=dataclasses.replace(self.rules, **rules))

    def written(self, *steps: Sequence[Message]) -> str:
        """Renders a sample question followed by these lists of messages, and returns the text after the question."""
        messages = [{"role": "user", "content": _QUESTION}, *itertools.chain(*steps)]
        return self.rendered(messages).partition(_QUESTION)[2]

    def rendered(self, messages: Sequence[Message]) -> str:
        tools = [_TOOL.to_dict()] if self.template.takes_tools else None
        return self.template.tried(self.rules.apply(messages), tools=tools)

    def writes_calls(self) -> bool:
        return _CITY in self.rendered([{"role": "user", "content": _QUESTION}, *_step([_CALL])])

    def reads_back(self, *steps: Sequence[Message]) -> bool:
        """Whether the parser recovers every tool call from the rendered `steps`, and every tool result appears."""
        calls = [ToolCall(**call["function"]) for step in steps for call in step[0]["tool_calls"]]
        *turns, _ = self.written(*steps).split(_RESULT)
        return (
            len(turns) == len(calls)
            and [call for turn in turns for call in self.parsed(turn).tool_calls] == calls
        )

    def parsed(self, turn: str) -> Reply:
        """Parses a rendered assistant's turn from its first tag on, both at once and a character at a time.

        If the two results differ, streaming would be unreliable, so an empty `Reply` is returned.
        """
        format = ReplyFormat(self.template.thinking, self.markup, {_TOOL.name: _TOOL})
        openers = [
            self.markup.opener or '{"name"',
            *([format.thinking.opener] if format.thinking else []),
        ]
        text = turn[min((turn.index(each) for each in openers if each in turn), default=0) :]
        whole = Reply.of(parser_for(format, Opening.BEFORE_THINKING).read(text, ended=True))
        parser = parser_for(format, Opening.BEFORE_THINKING)
        parts = [part for letter in text for part in parser.read(letter)] + parser.read(
            "", ended=True
        )
        return whole if Reply.of(parts) == whole else Reply()

    def fault(self) -> str | None:
        """Returns why a sample chat's tool calls or thinking are lost in rendering and parsing, or None if not."""
        steps = [
            _step([_CALL, _OTHER_CALL], thinking=_THOUGHT, content=_CONTENT),
            _step([_CALL], id="call_2"),
        ]
        if not self.reads_back(*steps):
            return "a call or its result does not reach the next turn's prompt"
        turn = self.written(_step([_CALL], thinking=_THOUGHT)).partition(_RESULT)[0]
        if _THOUGHT in turn and self.parsed(turn).thinking != _THOUGHT:
            return "it writes thinking in a markup that cannot be read back"
        return None


def _step(
    calls: Sequence[ToolCall], *, thinking: str = "", content: str = "", id: str = EXAMPLE_ID
) -> list[Message]:
    """Returns sample messages: an assistant's message with these tool calls, and then the result of each."""
    ids = [id, id[::-1]][: len(calls)]
    written = [
        {"id": id, "type": "function", "function": dataclasses.asdict(call)}
        for id, call in zip(ids, calls, strict=True)
    ]
    message = with_thinking(
        {"role": "assistant", "content": content, "tool_calls": written}, thinking
    )
    return [message, *({"role": "tool", "tool_call_id": id, "content": _RESULT} for id in ids)]


def _with_own_markup(trial: _Trial) -> _Trial | None:
    """Returns `trial` with the known tool-call format that can parse the template's output, or None if none can.

    A format that writes tool calls exactly as the template does is preferred.
    """
    text = trial.written(_step([_CALL]))
    ranked = sorted(
        CALL_MARKUPS,
        key=lambda markup: (markup.write([_CALL]) not in text, markup.sign not in text),
    )
    # A format with no opening tag, such as Llama's, fits only if the JSON starts the assistant's turn. Otherwise the
    # JSON is inside tags that we do not know.
    before_content = trial.written([{"role": "assistant", "content": _CONTENT}]).partition(
        _CONTENT
    )[0]
    is_bare = text.startswith(before_content + "{")
    present = (markup for markup in ranked if (markup.opener in text if markup.opener else is_bare))
    guesses = (dataclasses.replace(trial, markup=markup) for markup in present)
    return next((guess for guess in guesses if guess.reads_back(_step([_CALL]))), None)


def _mentioned_markup(template: Template) -> CallMarkup | None:
    """Returns the tool-call format that a template's source mentions, or that its tokenizer has a token for."""
    for markup in CALL_MARKUPS:
        if markup.opener in template.source and markup.sign in template.source:
            return markup
    return COMMON_CALLS if COMMON_CALLS.opener in template.added_tokens else None


def _with_rules(trial: _Trial) -> _Trial:
    """Returns `trial` with each workaround of `HistoryRules` turned on that the template needs.

    One is needed if, without it, the template refuses a sample chat or loses some of its text.
    """
    if not trial.reads_back(
        _step([_CALL]), _step([_OTHER_CALL], content=_CONTENT, id=EXAMPLE_ID.upper())
    ):
        trial = trial.changed(calls_in_content=trial.markup, results_from_user=False)
        trial = trial.changed(results_from_user=_RESULT not in trial.written(_step([_CALL])))
    trial = trial.changed(short_ids=not trial.reads_back(_step([_CALL], id="call_1")))
    trial = trial.changed(one_call_a_turn=not trial.reads_back(_step([_CALL, _OTHER_CALL])))

    system = {"role": "system", "content": _CONTENT}
    text = trial.rendered([system, {"role": "user", "content": _QUESTION}, *_step([_CALL])])
    trial = trial.changed(system_from_user=_CONTENT not in text)

    text = trial.written(_step([_CALL], thinking=_THOUGHT, content=_CONTENT))
    trial = trial.changed(content_as_thinking=not text or _CONTENT in text.partition(_RESULT)[2])

    thinking = trial.template.thinking
    step = _step([_CALL], thinking=_THOUGHT)
    if thinking and not trial.template.reads_thinking_parts and _THOUGHT not in trial.written(step):
        guess = trial.changed(thinking_in_content=thinking)
        if guess.parsed(guess.written(step).partition(_RESULT)[0]).thinking == _THOUGHT:
            return guess
    return trial
