"""From a prompt in any of its forms to the tokens that the target reads."""

import dataclasses
import functools
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from mcsd_jax.core.prompts import Message, Prompt, is_conversation, is_token_ids, require_content
from mcsd_jax.loading.tokenizers import Tokenizer
from mcsd_jax.system.errors import InputError, InputTypeError
from mcsd_jax.text.markup import CallMarkup, ToolCall
from mcsd_jax.text.messages import (
    as_plain,
    escape_special_tokens,
    normalised,
    with_fitted_system,
    with_thinking_as_part,
)
from mcsd_jax.text.notations import to_json
from mcsd_jax.text.round_trip import tool_support
from mcsd_jax.text.template import Template, template_of
from mcsd_jax.text.tools import Tool, as_tools


def as_prompts(given: object) -> tuple[list[Prompt], bool]:
    """Returns a list of prompts, and whether `given` was a single one."""
    given = as_plain(given)
    if isinstance(given, str | Mapping | bytes) or not isinstance(given, Iterable):
        return [as_prompt(given)], True
    items = [as_plain(item) for item in given]
    if is_conversation(items) or is_token_ids(items):
        return [as_prompt(items)], True
    return [as_prompt(item) for item in items], False


def as_prompt(given: object) -> Prompt:
    """Returns text, messages or token ids in Python's own types. A lone message becomes a chat of one turn."""
    given = as_plain(given)
    items = [given] if isinstance(given, Mapping) else given
    items = [as_plain(item) for item in items] if isinstance(items, list | tuple) else items
    if not (isinstance(items, str) or is_conversation(items) or is_token_ids(items)):
        raise InputTypeError(
            f"a prompt must be a string, a list of messages with 'role' and 'content', or token ids; got {given!r:.80}"
        )
    return items


@dataclasses.dataclass(frozen=True)
class Chat:
    """A tokenizer, and how to use its chat template. The options are those of `apply_chat_template`.

    Attributes:
        from_client: whether the prompts come from a server's untrusted clients. Special tokens in their messages, tools
            and template variables are then escaped, and a blank prompt is accepted, as OpenAI accepts it.
    """

    tokenizer: Tokenizer
    use_template: bool = True
    tools: Sequence[Any] | None = None
    template_kwargs: Mapping[str, Any] | None = None
    continue_final_message: bool = False
    from_client: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.template_kwargs, Mapping | None):
            raise InputTypeError(
                f"chat_template_kwargs must map names to values, got {self.template_kwargs!r:.80}"
            )
        if not isinstance(self.tools, list | tuple | None):
            raise InputTypeError(
                f"tools must be a list of JSON schemas or functions, got {self.tools!r:.80}"
            )
        names = list(self.template_kwargs or ())
        if self.tools:
            names.append("tools")
        if (names or self.continue_final_message) and not self.applies:
            name = next(iter(names), "continue_final_message")
            raise InputError(f"{name} needs a chat template, and it is absent or turned off")
        for name in self.template_kwargs or ():
            if name not in self.template.source:
                warnings.warn(
                    f"the chat template never reads {name}, so that changes nothing", stacklevel=4
                )

    @functools.cached_property
    def template(self) -> Template:
        return template_of(self.tokenizer)

    @functools.cached_property
    def tools_by_name(self) -> dict[str, Tool]:
        return as_tools(self.tools or ())

    @property
    def applies(self) -> bool:
        """Whether there is a template, and it is turned on."""
        return self.use_template and bool(self.template.source)

    @property
    def may_think(self) -> bool:
        return self.applies and (self.template_kwargs or {}).get("enable_thinking") is not False

    @property
    def thinks(self) -> bool:
        """Whether the template has a thinking mode that was not turned off."""
        return self.may_think and "enable_thinking" in self.template.source

    def encode(self, prompt: Prompt, *, ending: str | None = None) -> list[int]:
        """Returns a prompt's tokens.

        `ending` is a continuation to be scored. It is appended to the prompt's text before tokenising, and with it the
        prompt may be empty.
        """
        if is_token_ids(prompt):
            return list(prompt)
        if isinstance(prompt, str):
            if ending is None and not self.from_client:
                require_content(prompt)
            if self.template.has_rendered(prompt):
                return self.tokenize(prompt + (ending or ""), special=False)
            if not self.applies:
                return self._encode_text(prompt, ending or "")
            prompt = [{"role": "user", "content": prompt}]
        if not self.applies:
            raise InputError(
                "chat messages need a chat template, and it is absent or turned off; pass a string"
            )
        text = self.render(prompt)  # type: ignore[arg-type]
        # No special tokens are added, since the template has already written them, BOS included.
        return self.tokenize(text + (ending or ""), special=False)

    def render(self, messages: Sequence[Message]) -> str:
        """Returns the chat template's text for the messages, after rewriting any that the template would drop."""
        try:
            fitted = self._fitted(messages)
        except RecursionError:
            raise InputError("a message is nested too deeply") from None
        options = {"add_generation_prompt": not self.continue_final_message}
        options |= self._escape_special_tokens(dict(self.template_kwargs or {}))
        if self.continue_final_message:
            options["continue_final_message"] = True
        if not self.tools or not self.template.takes_tools:
            return self.template.render(fitted, **options)
        try:
            return self.template.render(
                fitted, **options | {"tools": self._escape_special_tokens(list(self.tools))}
            )
        except InputError:  # Some templates need fields that OpenAI lets a tool leave out.
            return self.template.render(fitted, **options | {"tools": self._complete_tools()})

    def tokenize(self, text: str, *, special: bool) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InputError(
                f"the prompt is not valid Unicode at character {error.start}"
            ) from None
        return self.tokenizer.encode(text, add_special_tokens=special, verbose=False)

    def _encode_text(self, prompt: str, ending: str) -> list[int]:
        """Tokenises text that is not put in a template. A BOS token that the text spells itself is not added twice."""
        text = prompt + ending
        tokens = self.tokenize(text, special=True)
        first = getattr(self.tokenizer, "bos_token", None)
        # An empty prompt becomes the BOS or EOS token, after which the model begins a new document.
        if not tokens and self.from_client:
            return self.tokenize(first or self.tokenizer.eos_token or "", special=False)
        is_doubled = first and prompt.startswith(first) and tokens[:1] == tokens[1:2]
        return tokens[1:] if is_doubled and tokens != self.tokenize(text, special=False) else tokens

    def _fitted(self, messages: Sequence[Message]) -> list[Message]:
        """Returns the messages in the form that this template can render without losing anything."""
        # Special tokens are escaped only after the tool calls' arguments are parsed from JSON, since a \u escape could
        # otherwise hide one.
        fitted = self._escape_special_tokens(
            [normalised(message, self.template) for message in messages]
        )
        description = ""
        if self.tools:
            support = tool_support(self.template)
            if not support.shows_tools:
                description = _described(self._complete_tools(), support.markup)
        fitted = with_fitted_system(fitted, self.template, description)
        if any("tool_calls" in message or message["role"] == "tool" for message in fitted):
            fitted = tool_support(self.template).rules.apply(fitted)
        return (
            list(map(with_thinking_as_part, fitted))
            if self.template.reads_thinking_parts
            else fitted
        )

    def _complete_tools(self) -> list[Mapping[str, Any]]:
        return self._escape_special_tokens([tool.to_dict() for tool in self.tools_by_name.values()])

    def _escape_special_tokens(self, value: Any) -> Any:
        return (
            escape_special_tokens(value, self.template.special_tokens)
            if self.from_client
            else value
        )


def _described(tools: Sequence[Mapping[str, Any]], markup: CallMarkup) -> str:
    """Returns a system prompt that lists the tools and how to call them, for a template that does not list them."""
    listed = "\n".join(to_json(tool["function"]) for tool in tools)
    example = markup.write([ToolCall("tool_name", {"parameter": "value"})])
    return f"You can call these tools:\n{listed}\n\nWrite a call in this form:\n{example}"
