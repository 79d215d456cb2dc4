"""From a prompt in any of its forms to the tokens that the target reads."""

import contextlib
import dataclasses
import json
import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from mcsd_jax.core.prompts import Message, Prompt, is_conversation, is_token_ids, require_content
from mcsd_jax.loading.tokenizers import Tokenizer
from mcsd_jax.system.errors import InputError, InputTypeError, one_line

_MARK = "zq7mark"  # It stands for a message's text, to find what a template writes around that.


def as_prompts(given: object) -> tuple[list[Prompt], bool]:
    """Returns a list of prompts, and whether `given` was a single one."""
    given = as_plain(given)
    if isinstance(given, str | Mapping | bytes) or not isinstance(given, Iterable):
        return [as_prompt(given)], True
    items = [as_plain(item) for item in given]
    if is_conversation(items) or is_token_ids(items):
        return [items], True  # type: ignore[list-item]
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
    """A tokenizer, and how to use its chat template. The options are those of `apply_chat_template`."""

    tokenizer: Tokenizer
    use_template: bool = True
    tools: Sequence[Any] | None = None
    template_kwargs: Mapping[str, Any] | None = None
    continue_final_message: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.template_kwargs, Mapping | None):
            raise InputTypeError(f"chat_template_kwargs must map names to values, got {self.template_kwargs!r:.80}")
        if not isinstance(self.tools, list | tuple | None):
            raise InputTypeError(f"tools must be a list of JSON schemas or functions, got {self.tools!r:.80}")
        names = [*(self.template_kwargs or ()), *["tools"] * bool(self.tools)]
        if (names or self.continue_final_message) and not self._applies:
            name = next(iter(names), "continue_final_message")
            raise InputError(f"{name} needs a chat template, and it is absent or turned off")
        for name in names:
            if name not in str(self.tokenizer.chat_template):
                warnings.warn(f"the chat template never reads {name}, so that changes nothing", stacklevel=4)

    def encode(self, prompt: Prompt, *, ending: str | None = None) -> list[int]:
        """Returns a prompt's tokens. An `ending` is joined to its text first, and lets that text be empty."""
        if is_token_ids(prompt):
            return list(prompt)  # type: ignore[arg-type]
        if ending is None:
            require_content(prompt)
        if isinstance(prompt, str):
            text = prompt + (ending or "")
            if self._is_rendered(prompt):
                return self.tokenize(text, special=False)
            if not self._applies:
                tokens = self.tokenize(text, special=True)
                first = getattr(self.tokenizer, "bos_token", None)
                is_doubled = first and prompt.startswith(first) and tokens[:1] == tokens[1:2]
                return tokens[1:] if is_doubled and tokens != self.tokenize(text, special=False) else tokens
            prompt = [{"role": "user", "content": prompt}]
        if not self._applies:
            raise InputError("chat messages need a chat template, and it is absent or turned off; pass a string")
        messages = [_with_parsed_calls(self._with_readable_parts(message)) for message in prompt]  # type: ignore[arg-type]
        try:
            text = self._render(messages)
        except InputError:  # OpenAI's clients write some things that templates do not expect.
            try:
                text = self._render([_as_templates_expect(message) for message in messages])
            except InputError:  # A few templates expect a call's arguments as text.
                text = self._render([_as_templates_expect(self._with_readable_parts(each)) for each in prompt])  # type: ignore[arg-type]
        return self.tokenize(text + (ending or ""), special=False)  # The template has written the special tokens.

    @property
    def thinks(self) -> bool:
        """Whether the template has a thinking mode that was not turned off."""
        has_mode = self._applies and "enable_thinking" in str(self.tokenizer.chat_template)
        return has_mode and (self.template_kwargs or {}).get("enable_thinking") is not False

    @property
    def _applies(self) -> bool:
        return self.use_template and bool(getattr(self.tokenizer, "chat_template", None))

    def _render(self, messages: Sequence[Message], **options: object) -> str:
        continues = self.continue_final_message
        options = {"add_generation_prompt": not continues, **(self.template_kwargs or {}), **options}
        options |= {"tools": list(self.tools)} if self.tools else {}
        options |= {"continue_final_message": True} if continues else {}
        try:
            return self.tokenizer.apply_chat_template(list(messages), tokenize=False, **options)
        except Exception as error:  # A template is a program, and may fail in any way.
            raise InputError(f"the chat template refuses these messages: {one_line(error)}") from None

    def _around_mark(self, messages: Sequence[Message], **options: object) -> tuple[str, str]:
        """Returns what the template writes before and after the mark, or empty strings if it refuses the messages."""
        with contextlib.suppress(InputError):
            before, mark, after = Chat(self.tokenizer)._render(messages, **options).partition(_MARK)
            return (before, after) if mark else ("", "")
        return "", ""

    def _is_rendered(self, text: str) -> bool:
        """Returns whether `text` has been through the template: it begins like one, and has an answer's opening."""
        question = {"role": "user", "content": _MARK}
        before, after = self._around_mark([question])
        if not before or not after.strip() or after.strip() not in text:
            return False
        with_system = self._around_mark([{"role": "system", "content": "Hi"}, question])[0]
        return text.startswith(os.path.commonprefix([before, with_system]) or before)  # noqa: RUF071

    def _with_readable_parts(self, message: Message) -> Message:
        """Joins a message's parts into one string, if the template reads only strings and would print the list."""
        parts = message.get("content")
        listed = parts if isinstance(parts, list | tuple) else ()
        texts = [part.get("text") if isinstance(part, Mapping) else part for part in listed]
        if message.get("images") or not all(isinstance(text, str) for text in texts):
            raise InputError("a message has a part that is not text, such as an image; these models read only text")
        if listed is not parts:
            return message
        before, after = self._around_mark([{"role": "user", "content": [{"type": "text", "text": _MARK}]}])
        reads_parts = (before or after) and "'type'" not in before and '"type"' not in before
        return message if reads_parts else {**message, "content": "\n".join(texts)}  # type: ignore[arg-type]

    def tokenize(self, text: str, *, special: bool) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InputError(f"the prompt is not valid Unicode at character {error.start}") from None
        return self.tokenizer.encode(text, add_special_tokens=special, verbose=False)


def as_plain(value: Any) -> Any:
    """Turns an array into a list, and a client's message object into a dictionary."""
    if hasattr(value, "model_dump"):
        return value.model_dump(exclude_none=True)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return dataclasses.asdict(value)
    return value.tolist() if hasattr(value, "tolist") else value


def _with_parsed_calls(message: Message) -> Message:
    """OpenAI's clients write a call's arguments as JSON. Templates take an object, and would quote the text again."""

    def parsed(call: Any) -> Any:
        with contextlib.suppress(KeyError, TypeError, ValueError):
            return {**call, "function": {**call["function"], "arguments": json.loads(call["function"]["arguments"])}}
        return call

    calls = message.get("tool_calls")
    return {**message, "tool_calls": [parsed(call) for call in calls]} if isinstance(calls, list | tuple) else message


def _as_templates_expect(message: Message) -> Message:
    """Returns the message with text as its content, and with no null fields."""
    return {"content": "", **{name: value for name, value in message.items() if value is not None}}
