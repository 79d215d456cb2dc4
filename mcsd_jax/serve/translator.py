"""From a request's body to the engine's tasks."""

import dataclasses
import inspect
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from mcsd_jax.core.prompts import Prompt
from mcsd_jax.engine.resolver import Resolver, checked_seed
from mcsd_jax.engine.task import Task
from mcsd_jax.serve.bodies import MAX_END_TOKENS, Body, ChatBody, TextBody
from mcsd_jax.system.errors import InputError, PromptTooLongError
from mcsd_jax.text.chat import Chat
from mcsd_jax.text.request import Request
from mcsd_jax.text.template import template_of

# A prompt with more characters than this for each token of the context is refused without being tokenised.
_CHARACTERS_PER_TOKEN = 32
_MAX_LOGPROBS = 1 << 20


class Completion(NamedTuple):
    """What one HTTP request asks for, as tasks for the engine.

    Attributes:
        tasks: `n` for each prompt, in the order of the reply's choices.
        top_logprobs: how many of the likeliest tokens to report, or None for no log-probabilities at all.
        echoes, generates: whether each choice starts with its prompt (OpenAI's `echo`), and whether it has new tokens.
    """

    body: Body
    tasks: list[Task]
    top_logprobs: int | None
    echoes: bool = False
    generates: bool = True


class Translator:
    """Turns the bodies of HTTP requests into tasks for the engine: checks them, and tokenises their prompts.

    Args:
        context: the most tokens that a prompt and its answer may have together.
        chat_template_kwargs: the template's variables, for each chat that does not set them itself.
    """

    def __init__(
        self,
        resolver: Resolver,
        context: int,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        self.resolver = resolver
        self.context = context
        self._template = template_of(resolver.tokenizer)
        # `apply_chat_template` takes its own options and the template's variables as the same keyword arguments. A
        # client must not set the options, one of which replaces the whole template.
        options = inspect.signature(resolver.tokenizer.apply_chat_template).parameters
        self._reserved = {
            *options,
            "self",
            "messages",
            "conversations",
            "raise_exception",
            "strftime_now",
        }
        # Making a `Chat` checks the default variables, so bad ones fail when the server starts.
        defaults = Chat(resolver.tokenizer, template_kwargs=chat_template_kwargs)
        self._default_variables = self._allowed_variables(defaults.template_kwargs or {})

    def work(self, body: ChatBody | TextBody) -> Completion:
        work = self._chat(body) if isinstance(body, ChatBody) else self._text(body)
        if work.top_logprobs is not None and len(work.tasks) > 1:
            tokens = sum(task.max_new_tokens for task in work.tasks)
            if work.echoes:
                tokens += sum(len(task.tokens) for task in work.tasks)
            if tokens * (work.top_logprobs + 1) > _MAX_LOGPROBS:
                raise InputError(
                    f"several answers may have {_MAX_LOGPROBS} log-probabilities in all; ask for fewer"
                )
        return work

    def _text(self, body: TextBody) -> Completion:
        if not body.max_tokens and not body.echo:
            raise InputError("max_tokens may be 0 only with echo")
        settings = {"chat": False, "top_logprobs": body.logprobs, "schema": _schema(body)}
        tasks = self._tasks(body, body.prompt, body.max_tokens, settings)
        return Completion(body, tasks, body.logprobs, body.echo, body.max_tokens > 0)

    def _chat(self, body: ChatBody) -> Completion:
        if body.top_logprobs and not body.logprobs:
            raise InputError("top_logprobs needs logprobs to be true")
        settings = {
            "top_logprobs": body.top_logprobs,
            "chat_template_kwargs": self._template_variables(body),
            "continue_final_message": body.continue_final_message,
            "schema": _schema(body),
            "tools": [tool.model_dump(exclude_unset=True) for tool in body.tools] or None,
            "tool_choice": body.tool_choice
            if isinstance(body.tool_choice, str)
            else body.tool_choice.model_dump(),
            "parallel_tool_calls": body.parallel_tool_calls,
        }
        limit = body.max_completion_tokens or body.max_tokens or self.context
        tasks = self._tasks(body, [body.prompt_messages()], limit, settings)
        return Completion(body, tasks, body.top_logprobs if body.logprobs else None)

    def _tasks(
        self, body: Body, prompts: Sequence[Prompt], limit: int, given: Mapping[str, Any]
    ) -> list[Task]:
        """Returns `n` tasks for each prompt. They share their settings, so a constraint is compiled only once."""
        if any(len(str(prompt)) > _CHARACTERS_PER_TOKEN * self.context for prompt in prompts):
            raise PromptTooLongError(
                f"the prompt is too long: it is far longer than the server's context of {self.context} tokens"
            )
        request = Request(prompts[0], **body.settings(), **given)
        request = dataclasses.replace(request, eos_ids=self._eos_ids(body, request))
        shared = self.resolver.task_without_prompt(request, samples=body.n)
        chat = dataclasses.replace(shared.chat, from_client=True)
        tasks = []
        for prompt in prompts:
            tokens = self.resolver.encode(prompt, chat)
            room = self.context - len(tokens)
            if room < min(limit, 1):
                raise PromptTooLongError(
                    f"the prompt is too long: it has {len(tokens)} tokens, and the server's context holds "
                    f"{self.context} with the answer; shorten the prompt, or start the server with a larger --context"
                )
            task = shared._replace(
                prompt=prompt,
                tokens=tokens,
                max_new_tokens=min(limit, room),
                seed=checked_seed(request.seed),
            )
            tasks += [task._replace(key_number=number) for number in range(body.n)]
        return tasks

    def _eos_ids(self, body: Body, request: Request) -> list[int] | None:
        if not body.ignore_eos and not body.stop_token_ids:
            return None
        usual = () if body.ignore_eos else self.resolver.usual_ends(request)
        ids = list(dict.fromkeys([*usual, *body.stop_token_ids]))
        if len(ids) > max(MAX_END_TOKENS, len(usual)):
            raise InputError(
                f"stop_token_ids and the model's own end tokens may be {MAX_END_TOKENS} in all"
            )
        return ids

    def _template_variables(self, body: ChatBody) -> dict[str, Any]:
        """Returns the variables for the chat template: the server's defaults, with the request's on top.

        Any that the template never mentions are dropped, since they could change nothing.
        """
        variables = self._allowed_variables(body.chat_template_kwargs)
        effort = body.reasoning_effort
        if effort is not None:
            variables = {
                "enable_thinking": effort != "none",
                **variables,
                "reasoning_effort": effort,
            }
        variables = self._default_variables | variables
        return {name: value for name, value in variables.items() if name in self._template.words}

    def _allowed_variables(self, variables: Mapping[str, Any]) -> dict[str, Any]:
        for name in variables:
            if name in self._reserved or name.endswith(("_token", "_tokens")):
                raise InputError(f"chat_template_kwargs may not set {name}")
        return dict(variables)


def _schema(body: Body) -> dict[str, Any] | None:
    given = body.response_format
    if given is None:
        return None
    if (given.type == "json_schema") != (given.json_schema is not None):
        raise InputError("response_format must have json_schema if that is its type, and only then")
    if given.json_schema is not None:
        return given.json_schema.schema_
    return {"type": "object"} if given.type == "json_object" else None
