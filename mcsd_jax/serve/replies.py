"""From the engine's answers to OpenAI's replies, whole or in chunks."""

import codecs
import json
import math
import secrets
import time
from collections.abc import Sequence
from typing import Any

from mcsd_jax.decode.result import FinishReason
from mcsd_jax.engine.answer import Answer
from mcsd_jax.engine.task import Task
from mcsd_jax.serve.bodies import ChatBody
from mcsd_jax.serve.errors import ApiError
from mcsd_jax.serve.sending import LazyList
from mcsd_jax.serve.translator import Completion
from mcsd_jax.serve.worker import Progress, Token
from mcsd_jax.text.reply import Reply
from mcsd_jax.text.transcript import Spelling

Json = dict[str, Any]

_REASONS = {
    FinishReason.EOS: "stop",
    FinishReason.STOP: "stop",
    FinishReason.LENGTH: "length",
    FinishReason.CONTEXT: "length",
}
_MIN_LOGPROB = -9999.0  # JSON has no infinity, and this is what OpenAI writes for it.
_EXTREME_PENALTY = 1000


class _Cursor:
    """Tracks the character offset in a text that arrives token by token as UTF-8 bytes, for `text_offset`."""

    def __init__(self, characters: int = 0) -> None:
        self._characters = characters
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def offset(self, spelt: bytes) -> int:
        """Returns the character offset at which a token begins, given its bytes, and moves past that token."""
        start = self._characters
        self._characters += len(self._decoder.decode(spelt))
        return start


class _Choice:
    """The state of one of a reply's `choices`: any echoed prompt still to be sent, and counts of what was sent."""

    def __init__(self) -> None:
        self.echo = ""
        self.echoed: list[Token] = []
        self.echoed_offsets: list[int] = []
        self.cursor = _Cursor()
        self.has_begun = False
        self.tokens = 0
        self.calls = 0
        self.cached_tokens = 0


class Writer:
    """Builds the JSON reply to one completion request, streamed or not.

    A reply that is not streamed is built by the same code, with each choice as a single chunk.
    """

    def __init__(self, work: Completion, model: str, spelling: Spelling) -> None:
        self._work = work
        self._body = work.body
        self._spelling = spelling
        self._is_chat = isinstance(work.body, ChatBody)
        self._choices = [_Choice() for _ in work.tasks]
        if not self._is_chat:
            kind = "text_completion"
        elif work.body.stream:
            kind = "chat.completion.chunk"
        else:
            kind = "chat.completion"
        id = f"{'chatcmpl' if self._is_chat else 'cmpl'}-{secrets.token_hex(12)}"
        self._head = {"id": id, "object": kind, "created": int(time.time()), "model": model}

    def whole(self, choices: Sequence[Json]) -> Json:
        """Returns the body of a non-streaming reply, from its finished choices."""
        return self._reply(sorted(choices, key=lambda choice: choice["index"]), with_usage=True)

    def events(self, choice: Json) -> list[Json]:
        """Returns the events that stream one chunk of a choice."""
        return [self._reply([choice], with_usage=self._body.stream_options.continuous_usage_stats)]

    def last_events(self) -> Sequence[Json | str]:
        """Returns the events that end a stream whose choices have all ended."""
        usage = (
            [self._reply([], with_usage=True)] if self._body.stream_options.include_usage else []
        )
        return [*usage, "[DONE]"]

    def failure_events(self, failure: ApiError) -> list[Json]:
        """Returns the events that end a stream which fails after its status was sent."""
        return [failure.body]

    def echo(self, index: int, scored: list[Token]) -> None:
        """Starts choice `index` with its prompt, for OpenAI's `echo`. `scored` has the prompt's log-probabilities."""
        task = self._work.tasks[index]
        choice = self._choices[index]
        spellings = [self._spelling.of(token, False) for token in task.tokens]
        choice.echoed = scored
        if isinstance(task.prompt, str):
            choice.echo = task.prompt
            choice.echoed_offsets = self._offsets_in(task.prompt, scored)
            choice.cursor = _Cursor(len(task.prompt))
        else:
            choice.echo = b"".join(spellings).decode(errors="replace")
            choice.echoed_offsets = [
                choice.cursor.offset(spelt) for spelt in spellings[: len(scored)]
            ]

    def choice(self, index: int, progress: Progress | None) -> Json | None:
        """Returns the JSON for what is new in choice `index`, or None if nothing is.

        `progress` is None for a request that generates no tokens, whose choice is only its echoed prompt.
        """
        choice = self._choices[index]
        text = ""
        reply = Reply()
        reason = None
        tokens: list[Token] = []
        if progress is None:
            reason = "length"
        else:
            update, tokens = progress
            text = update.text
            reply = update.reply
            choice.tokens += len(tokens)
            if (answer := update.answer) is not None:
                reason = _reason(answer, self._work.tasks[index])
                choice.cached_tokens = answer.cached_tokens
                if not self._body.stream:
                    text = answer.text
                    reply = Reply(answer.thinking, answer.content, answer.tool_calls)
        has_new_text = reply != Reply() if self._is_chat else bool(text)
        if choice.has_begun and not (reason or tokens or has_new_text):
            return None
        written: Json = {"index": index, "finish_reason": reason, "logprobs": None}
        if self._is_chat:
            written["delta" if self._body.stream else "message"] = self._message(choice, reply)
        else:
            written["text"] = choice.echo + text
        if self._work.top_logprobs is not None:
            # Log-probabilities are encoded lazily, after status 200 has been sent, so a NaN has to be found now.
            _check_no_nan([*choice.echoed, *tokens])
            written["logprobs"] = (
                self._chat_logprobs(tokens)
                if self._is_chat
                else self._text_logprobs(choice, tokens)
            )
        if self._body.return_token_ids:
            written["token_ids"] = [token.id for token in tokens]
            if not choice.has_begun:
                written["prompt_token_ids"] = self._work.tasks[index].tokens
        choice.has_begun = True
        choice.echo = ""
        choice.echoed = []
        choice.echoed_offsets = []
        return written

    def _reply(self, choices: Sequence[Json], *, with_usage: bool) -> Json:
        return self._head | {"choices": choices} | ({"usage": self._usage()} if with_usage else {})

    def _message(self, choice: _Choice, reply: Reply) -> Json:
        message: Json = {} if choice.has_begun else {"role": "assistant", "refusal": None}
        message["content"] = reply.content or (None if reply.tool_calls or choice.has_begun else "")
        if reply.thinking:
            message |= {"reasoning": reply.thinking, "reasoning_content": reply.thinking}
        for call in reply.tool_calls:
            function = {
                "name": call.name,
                "arguments": json.dumps(call.arguments, ensure_ascii=False),
            }
            # The id is cut to nine characters, since Mistral's templates take only tool call ids of nine letters and
            # digits.
            written: Json = {
                "id": secrets.token_hex(5)[:9],
                "type": "function",
                "function": function,
            }
            message.setdefault("tool_calls", []).append(
                written | ({"index": choice.calls} if self._body.stream else {})
            )
            choice.calls += 1
        return message

    def _chat_logprobs(self, tokens: list[Token]) -> Json:
        def entry(id: int, logprob: float | None) -> Json:
            return {
                "token": self._name(id),
                "logprob": _finite(logprob),
                "bytes": list(self._spelling.of(id, False)),
            }

        def with_top(token: Token) -> Json:
            top = [entry(id, logprob) for id, logprob in (token.top or {}).items()]
            return entry(token.id, token.logprob) | {"top_logprobs": top}

        return {"content": LazyList(with_top, tokens), "refusal": None}

    def _text_logprobs(self, choice: _Choice, new: list[Token]) -> Json:
        def top(token: Token) -> Json | None:
            if token.logprob is None:
                return None
            named: Json = {}
            for id, logprob in [*(token.top or {}).items(), (token.id, token.logprob)]:
                # Several tokens can decode to the same text. The reply's dict then keeps the likeliest of them.
                named.setdefault(self._name(id), _finite(logprob))
            return named

        tokens = choice.echoed + new
        skips_special = bool(self._work.tasks[0].request.skip_special_tokens)
        offsets = [
            choice.cursor.offset(self._spelling.of(token.id, skips_special)) for token in new
        ]
        return {
            "tokens": LazyList(lambda token: self._name(token.id), tokens),
            "token_logprobs": LazyList(lambda token: _finite(token.logprob), tokens),
            "top_logprobs": LazyList(top, tokens),
            "text_offset": choice.echoed_offsets + offsets,
        }

    def _offsets_in(self, prompt: str, tokens: list[Token]) -> list[int]:
        """Returns each token's character offset in the prompt.

        The tokenizer may have added a special token or a leading space that the prompt does not have.
        """
        text = prompt.encode()
        position = 0
        cursor = _Cursor()
        offsets = []
        for token in tokens:
            spelt = self._spelling.of(token.id, False)
            in_text = (
                form
                for form in (spelt, spelt.removeprefix(b" "))
                if text.startswith(form, position)
            )
            # If the token's text is not at this place in the prompt, the tokenizer added or normalised it. An added
            # special token then counts as empty, and any other token as the length of its own text.
            size = len(next(in_text, self._spelling.of(token.id, True)))
            offsets.append(cursor.offset(text[position : position + size]))
            position += size
        return offsets

    def _name(self, token: int) -> str:
        """Returns a token's text for `logprobs`. A partial UTF-8 character is written as OpenAI does: `bytes:\\xe2`."""
        spelt = self._spelling.of(token, False)
        try:
            return spelt.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelt)

    def _usage(self) -> Json:
        # A prompt counts once, however many answers it gets.
        firsts = slice(None, None, self._body.n)
        prompt = sum(len(task.tokens) for task in self._work.tasks[firsts])
        completion = sum(choice.tokens for choice in self._choices)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {
                "cached_tokens": sum(choice.cached_tokens for choice in self._choices[firsts])
            },
        }


def _reason(answer: Answer, task: Task) -> str:
    """Returns OpenAI's `finish_reason` for an answer, or raises the `ApiError` for an answer that failed."""
    if reason := _REASONS.get(answer.finish_reason):
        return "tool_calls" if answer.tool_calls and reason == "stop" else reason
    name = answer.finish_reason.name.lower()
    if answer.finish_reason is not FinishReason.NONFINITE:
        raise ApiError(
            422, "the constraint's parser ran into its limits, so the answer could not go on", name
        )
    if task.grammar is not None and "-inf" in task.reported.get("logit_bias", {}).values():
        raise ApiError(
            422,
            "the checkpoint suppresses every token that the constraint allows",
            "no_legal_token",
        )
    if _has_extreme_penalty(task):
        raise ApiError(422, "a penalty made the logits overflow; use a milder one", name)
    raise ApiError(500, f"the answer could not go on, for the reason {name!r}", name)


def _has_extreme_penalty(task: Task) -> bool:
    """Whether a penalty is so large that it, and not the model, is the likely cause of logits that are not finite."""
    repetition = task.reported["repetition_penalty"]
    added = max(abs(task.reported[name]) for name in ("presence_penalty", "frequency_penalty"))
    return added > _EXTREME_PENALTY or not 1 / _EXTREME_PENALTY <= repetition <= _EXTREME_PENALTY


def _check_no_nan(tokens: list[Token]) -> None:
    if any(token.logprob is not None and math.isnan(token.logprob) for token in tokens):
        raise ApiError(500, "the model's logits hold a NaN", "nonfinite")


def _finite(logprob: float | None) -> float | None:
    return logprob and max(logprob, _MIN_LOGPROB)
