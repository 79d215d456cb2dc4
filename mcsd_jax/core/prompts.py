"""What a prompt is: text, chat messages or token ids."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeGuard, TypeVar

from mcsd_jax.system.errors import InputError

Message = Mapping[str, Any]
Prompt = str | Sequence[Message] | Sequence[int]
AnyPrompt = TypeVar("AnyPrompt", bound=Prompt)


def is_conversation(value: object) -> TypeGuard[Sequence[Message]]:
    def is_message(item: object) -> bool:
        return (
            isinstance(item, Mapping)
            and "role" in item
            and ("content" in item or item["role"] == "assistant")
        )

    return isinstance(value, list | tuple) and bool(value) and all(map(is_message, value))


def is_token_ids(value: object) -> TypeGuard[Sequence[int]]:
    return (
        isinstance(value, list | tuple) and bool(value) and all(type(item) is int for item in value)
    )


def require_content(prompt: object) -> None:
    """Raises if there is nothing to answer: blank text, or a blank last message from the user."""
    if isinstance(prompt, str) and not prompt.strip():
        raise InputError("the prompt is empty")
    if (
        is_conversation(prompt)
        and prompt[-1]["role"] == "user"
        and not str(prompt[-1]["content"] or "").strip()
    ):
        raise InputError("the last message is empty")


def fill(template: str | None, prompt: AnyPrompt) -> AnyPrompt | str:
    """Returns `template` with the prompt in place of `{prompt}`."""
    if template is None:
        return prompt
    if "{prompt}" not in template or not isinstance(prompt, str):
        raise InputError(
            "a template must contain {prompt}, and cannot hold chat messages or token ids"
        )
    return template.replace("{prompt}", prompt)


def with_system(prompt: Prompt, system: str | None) -> Prompt:
    """Returns the prompt as a chat that begins with this system turn, unless the prompt has one already."""
    if system is None:
        return prompt
    turns = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    if not is_conversation(turns):
        raise InputError("token ids cannot be given a system turn")
    return (
        turns if turns[0]["role"] == "system" else [{"role": "system", "content": system}, *turns]
    )
