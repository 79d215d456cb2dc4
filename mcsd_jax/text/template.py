"""A tokenizer's chat template, and what it does with each kind of message. That is found out by trying."""

import contextlib
import functools
import os
import re
from collections.abc import Sequence

from mcsd_jax.core.prompts import Message
from mcsd_jax.loading.tokenizers import Tokenizer
from mcsd_jax.system.errors import InputError, one_line
from mcsd_jax.text.markup import thinking_markup
from mcsd_jax.text.tools import Tool

_MARK = "zq7mark"  # It stands for a message's text, to find what a template writes around that.
_QUESTION = {"role": "user", "content": "Hi"}
_ANSWER = {"role": "assistant", "content": "Hello"}


class Template:
    """A chat template, and what it supports, which is found by rendering sample chats.

    Get one from `template_of`, which caches it, so that the samples are rendered only once.

    Attributes:
        source: the template's text, which is empty if the tokenizer has none.
    """

    def __init__(self, tokenizer: Tokenizer, source: str) -> None:
        self.tokenizer = tokenizer
        self.source = source
        self.thinking = thinking_markup(source)

    def render(self, messages: Sequence[Message], **options: object) -> str:
        options = {"add_generation_prompt": True, **options}
        try:
            return self.tokenizer.apply_chat_template(list(messages), tokenize=False, **options)
        except Exception as error:  # A template is a program, and may fail in any way.
            raise InputError(
                f"the chat template refuses these messages: {one_line(error)}"
            ) from None

    def tried(self, messages: Sequence[Message], **options: object) -> str:
        """Returns the rendered chat, or an empty string if the template refuses the messages."""
        with contextlib.suppress(InputError):
            return self.render(messages, **options)
        return ""

    def has_rendered(self, text: str) -> bool:
        """Whether the user has already put `text` through the template.

        Such a text begins as the template's output does, and contains the opening of an assistant's turn.
        """
        question = {"role": "user", "content": _MARK}
        before, _, after = self.tried([question]).partition(_MARK)
        if not before or not after.strip() or after.strip() not in text:
            return False
        with_system = self.tried([{"role": "system", "content": "Hi"}, question]).partition(_MARK)[
            0
        ]
        return text.startswith(os.path.commonprefix([before, with_system]) or before)  # noqa: RUF071

    @functools.cached_property
    def words(self) -> frozenset[str]:
        """Every word in the template's source. A variable whose name is not among them is never read."""
        return frozenset(re.findall(r"\w+", self.source))

    @functools.cached_property
    def added_tokens(self) -> dict[str, int]:
        return self.tokenizer.get_added_vocab()

    @functools.cached_property
    def special_tokens(self) -> re.Pattern[str]:
        """A regex for any text that the tokenizer would read as a special token."""
        added = self.tokenizer.added_tokens_decoder.values()
        names = [
            re.escape(token.content) for token in added if token.special and len(token.content) > 1
        ]
        return re.compile("|".join(names) or "(?!)")

    @functools.cached_property
    def reads_parts(self) -> bool:
        """Whether the template accepts content as a list of `{"type": "text"}` parts. Others print or drop it."""
        text = self.tried([{"role": "user", "content": [{"type": "text", "text": _MARK}]}])
        before, mark, _ = text.partition(_MARK)
        return bool(mark) and "'type'" not in before and '"type"' not in before

    @functools.cached_property
    def reads_thinking_parts(self) -> bool:
        """Whether the template expects earlier thinking as a `{"type": "thinking"}` content part, as Mistral's do."""
        if self.thinking is None:
            return False
        parts = [{"type": "thinking", "thinking": _MARK}, {"type": "text", "text": "Hello"}]
        return self.thinking.opener + _MARK in self.tried(
            [_QUESTION, _ANSWER | {"content": parts}, _QUESTION]
        )

    @functools.cached_property
    def takes_tools(self) -> bool:
        """Whether the template renders when given `tools`. Some that were written for another engine raise."""
        tools = [Tool("f", {}, "A tool.").to_dict()]
        return bool(self.tried([_QUESTION], tools=tools)) or not self.tried([_QUESTION])

    @functools.cached_property
    def takes_system(self) -> bool:
        return self._shows_marks([{"role": "system", "content": _MARK}, _QUESTION])

    @functools.cached_property
    def takes_later_system(self) -> bool:
        """Whether the template shows system messages other than the first, wherever they are."""
        system = {"role": "system", "content": _MARK}
        return self._shows_marks([system, system, _QUESTION, _ANSWER, system, _QUESTION])

    def _shows_marks(self, messages: Sequence[Message]) -> bool:
        """Whether every message whose content is `_MARK` appears in the template's output."""
        # A template that refuses even a plain question cannot be tested, so its messages are left as they are.
        if not self.tried([_QUESTION]):
            return True
        return self.tried(messages).count(_MARK) >= sum(
            message["content"] == _MARK for message in messages
        )


def template_of(tokenizer: Tokenizer) -> Template:
    return _template(tokenizer, str(getattr(tokenizer, "chat_template", None) or ""))


_template = functools.lru_cache(maxsize=8)(Template)
