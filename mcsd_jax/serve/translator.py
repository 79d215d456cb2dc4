"""From a request's body to the engine's tasks."""

import dataclasses
import inspect
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from mcsd_jax.core.prompts import Prompt
from mcsd_jax.engine.request import Request
from mcsd_jax.engine.resolver import Resolver, Task, checked_seed
from mcsd_jax.serve.bodies import Body, ChatBody, Function, Message, TextBody, Tool
from mcsd_jax.system.errors import InputError, PromptTooLongError
from mcsd_jax.text.call_grammar import call_grammar
from mcsd_jax.text.markup import call_markup

_SAME_IN_REQUEST = {"temperature", "top_p", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty"}
_SAME_IN_REQUEST |= {"skip_special_tokens", "regex", "grammar", "choices", "prompt_cache_key"}
_CHARACTERS_PER_TOKEN = 32  # A text longer than this many times the context is refused before it is tokenised.
_MOST_LOGPROBS = 1 << 20
_ZERO_WIDTH_SPACE = "\u200b"


class Work(NamedTuple):
    """What one request asks for.

    Attributes:
        tasks: `n` for each prompt, in the order of the reply's choices.
        top_logprobs: how many of the likeliest tokens to report, or None for no log-probabilities at all.
        echoes, generates: whether each choice has its prompt, and whether it has new tokens.
    """

    body: Body
    tasks: list[Task]
    top_logprobs: int | None
    echoes: bool = False
    generates: bool = True


class Translator:
    """Checks and tokenises requests. `context` is the most tokens that a prompt and its answer may have together."""

    def __init__(self, resolver: Resolver, context: int) -> None:
        self._resolver, self._context, self._tokenizer = resolver, context, resolver.tokenizer
        self._template = str(self._tokenizer.chat_template or "")
        self._template_words = set(re.findall(r"\w+", self._template))
        # `apply_chat_template` takes its own options, a template among them, in one list with a template's variables.
        options = inspect.signature(self._tokenizer.apply_chat_template).parameters
        self._reserved = {*options, "self", "messages", "conversations", "raise_exception", "strftime_now"}
        added = self._tokenizer.added_tokens_decoder.values()
        special = [re.escape(token.content) for token in added if token.special and len(token.content) > 1]
        self._special = re.compile("|".join(special) or "(?!)")

    def work(self, body: ChatBody | TextBody) -> Work:
        work = self._chat(body) if isinstance(body, ChatBody) else self._text(body)
        if work.top_logprobs is not None and len(work.tasks) > 1:
            tokens = sum(task.settings.max_new_tokens + len(task.tokens) * work.echoes for task in work.tasks)
            if tokens * (work.top_logprobs + 1) > _MOST_LOGPROBS:
                raise InputError(f"several answers may have {_MOST_LOGPROBS} log-probabilities in all; ask for fewer")
        return work

    def _text(self, body: TextBody) -> Work:
        if not body.max_tokens and not body.echo:
            raise InputError("max_tokens may be 0 only with echo")
        settings = {"chat": False, "top_logprobs": body.logprobs, "schema": _schema(body)}
        tasks = self._tasks(body, body.prompt, body.max_tokens, settings)
        return Work(body, tasks, body.logprobs, body.echo, body.max_tokens > 0)

    def _chat(self, body: ChatBody) -> Work:
        if body.top_logprobs and not body.logprobs:
            raise InputError("top_logprobs needs logprobs to be true")
        settings = {
            "top_logprobs": body.top_logprobs,
            "chat_template_kwargs": self._template_variables(body),
            "continue_final_message": body.continue_final_message,
            "schema": _schema(body),
        }
        messages = [self._message(message) for message in body.messages]
        limit = body.max_completion_tokens or body.max_tokens or self._context
        tasks = self._tasks(body, [messages], limit, settings | self._tool_settings(body))
        return Work(body, tasks, body.top_logprobs if body.logprobs else None)

    def _tasks(self, body: Body, prompts: Sequence[Prompt], limit: int, given: Mapping[str, Any]) -> list[Task]:
        """Returns `n` tasks for each prompt. They share their settings, so a constraint is compiled only once."""
        if any(len(str(prompt)) > _CHARACTERS_PER_TOKEN * self._context for prompt in prompts):
            raise PromptTooLongError(
                f"the prompt is too long: it is far longer than the server's context of {self._context} tokens"
            )
        request = _request(body, prompts[0], given)
        settings = self._resolver.settings(request, samples=body.n)
        tasks = []
        for prompt in prompts:
            tokens = self._resolver.encode(prompt, settings.chat)
            room = self._context - len(tokens)
            if room < min(limit, 1):
                raise PromptTooLongError(
                    f"the prompt is too long: it has {len(tokens)} tokens, and the server's context holds "
                    f"{self._context} with the answer; shorten the prompt, or start the server with a larger --context"
                )
            limited = dataclasses.replace(settings, max_new_tokens=min(limit, room))
            seed = checked_seed(request.seed)
            tasks += [Task(prompt, tokens, limited, seed, number) for number in range(body.n)]
        return tasks

    def _message(self, message: Message) -> dict[str, Any]:
        fields = self._defused(message.model_dump(exclude_none=True))
        for call in fields.get("tool_calls", ()):  # `Chat` gives each template the form of arguments that it takes.
            call["function"]["arguments"] = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        if thinking := fields.get("reasoning_content") or fields.get("reasoning"):
            fields |= {"reasoning": thinking, "reasoning_content": thinking}
        if message.role == "developer" and "developer" not in self._template_words:
            fields["role"] = "system"
        return fields

    def _template_variables(self, body: ChatBody) -> dict[str, Any]:
        """Returns those of the request's variables that the template reads. The others could change nothing."""
        variables = dict(body.chat_template_kwargs)
        for name in variables:
            if name in self._reserved or name.endswith(("_token", "_tokens")):
                raise InputError(f"chat_template_kwargs may not set {name}")
        if (effort := body.reasoning_effort) is not None:
            if "reasoning_effort" in self._template_words:
                variables["reasoning_effort"] = effort
            elif effort == "none" and "enable_thinking" in self._template_words:
                variables["enable_thinking"] = False
            else:
                raise InputError(f"this model's chat template has no reasoning_effort {effort!r}")
        return self._defused({name: value for name, value in variables.items() if name in self._template_words})

    def _tool_settings(self, body: ChatBody) -> dict[str, Any]:
        choice, functions = body.tool_choice, {tool.function.name: tool.function for tool in body.tools}
        if choice == "none" or (choice == "auto" and not functions):
            return {}
        if isinstance(choice, Tool):
            functions = {name: function for name, function in functions.items() if name == choice.function.name}
        if not functions:
            raise InputError("tool_choice asks for a tool that is not among the tools")
        if "tools" not in self._template_words or (markup := call_markup(self._template)) is None:
            raise InputError("this model's chat template has no known way to call tools")
        tools = self._defused([tool.model_dump(exclude_unset=True) for tool in body.tools])
        required, content_schema = choice != "auto", _schema(body)
        is_strict = any(function.strict for function in functions.values())
        if not required and not is_strict and body.parallel_tool_calls and content_schema is None:
            return {"tools": tools}
        if (body.regex, body.grammar, body.choices) != (None, None, None):
            raise InputError("regex, grammar and choices cannot be combined with enforced tool calls")
        schemas = {name: _arguments(function, required) for name, function in functions.items()}
        several = body.parallel_tool_calls and not isinstance(choice, Tool)
        grammar = call_grammar(
            self._tokenizer, markup, schemas, required=required, several=several, content_schema=content_schema
        )
        return {"tools": tools, "schema": None, "grammar": grammar}

    def _defused(self, value: Any) -> Any:
        """Returns JSON in which no text spells a special token, so that no message can end its turn or fake another."""
        if isinstance(value, dict):
            return {self._defused(name): self._defused(each) for name, each in value.items()}
        if isinstance(value, list):
            return [self._defused(each) for each in value]
        while isinstance(value, str) and self._special.search(value):
            value = self._special.sub(lambda match: match[0][0] + _ZERO_WIDTH_SPACE + match[0][1:], value)
        return value


def _request(body: Body, prompt: Prompt, given: Mapping[str, Any]) -> Request:
    """Returns a request with the settings that every kind of body has, and those `given` on top."""
    shared = {name: getattr(body, name) for name in _SAME_IN_REQUEST}
    renamed = {
        "top_k": body.top_k and max(body.top_k, 0),
        "seed": body.seed and body.seed % 2**64,
        "stop": body.stop and [each for each in body.stop if each],
        "logit_bias": {int(token): add for token, add in (body.logit_bias or {}).items()} or None,
        "min_new_tokens": body.min_tokens,
        "eos_ids": [] if body.ignore_eos else None,
    }
    return Request(prompt, **shared | renamed | dict(given))


def _schema(body: Body) -> dict[str, Any] | None:
    if (given := body.response_format) is None:
        return None
    if (given.type == "json_schema") != (given.json_schema is not None):
        raise InputError("response_format must have json_schema if that is its type, and only then")
    if given.json_schema is not None:
        return given.json_schema.schema_
    return {"type": "object"} if given.type == "json_object" else None


def _arguments(function: Function, required: bool) -> dict[str, Any]:
    """Returns the schema that a call's arguments are held to."""
    if not required and not function.strict:
        return {"type": "object"}
    return {"type": "object"} | (function.parameters or {"additionalProperties": False})
