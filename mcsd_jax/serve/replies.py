"""From the engine's answers to OpenAI's replies, whole or in chunks."""

import itertools
import json
import math
import secrets
import time
from collections.abc import Sequence
from typing import Any

from mcsd_jax.decode.result import FinishReason
from mcsd_jax.engine.answer import Answer
from mcsd_jax.serve.bodies import ChatBody
from mcsd_jax.serve.errors import ApiError
from mcsd_jax.serve.translator import Work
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
_LEAST_LOGPROB = -9999.0  # JSON has no infinity, and this is what OpenAI writes for it.


class _Choice:
    """One answer's part of a reply: what is to be sent ahead of its next text, and how much has been sent."""

    def __init__(self) -> None:
        self.echo = ""
        self.echoed: list[Token] = []
        self.has_begun = False
        self.tokens = self.calls = self.characters = self.cached_tokens = 0


class Writer:
    """Writes the reply to one request. A whole reply is written as if it were one chunk for each choice."""

    def __init__(self, work: Work, model: str, spelling: Spelling) -> None:
        self._work, self._body, self._spelling = work, work.body, spelling
        self._is_chat, self._choices = isinstance(work.body, ChatBody), [_Choice() for _ in work.tasks]
        kind = "text_completion" if not self._is_chat else "chat.completion" + ".chunk" * work.body.stream
        id = f"{'chatcmpl' if self._is_chat else 'cmpl'}-{secrets.token_hex(12)}"
        self._head = {"id": id, "object": kind, "created": int(time.time()), "model": model}

    def reply(self, choices: Sequence[Json], *, with_usage: bool) -> Json:
        return self._head | {"choices": choices} | ({"usage": self._usage()} if with_usage else {})

    def echo(self, index: int, scored: list[Token]) -> None:
        """Puts a choice's prompt ahead of its text."""
        task, choice = self._work.tasks[index], self._choices[index]
        spelt = b"".join(self._spelling.of(token, False) for token in task.tokens)
        choice.echo = task.prompt if isinstance(task.prompt, str) else spelt.decode(errors="replace")
        choice.echoed = scored

    def choice(self, index: int, progress: Progress | None) -> Json | None:
        """Returns what is new in a choice, or None if nothing is. With no `progress`, it is only the echo."""
        choice, text, reply, reason = self._choices[index], "", Reply(), None
        tokens: list[Token] = []
        if progress is None:
            reason = "length"
        else:
            update, tokens = progress
            text, reply = update.text, update.reply
            choice.tokens += len(tokens)
            if (answer := update.answer) is not None:
                reason, choice.cached_tokens = _reason(answer), answer.cached_tokens
                if not self._body.stream:
                    text, reply = answer.text, Reply(answer.thinking, answer.content, answer.tool_calls)
        if choice.has_begun and not (reason or tokens or (reply != Reply() if self._is_chat else text)):
            return None
        written: Json = {"index": index, "finish_reason": reason, "logprobs": None}
        if self._is_chat:
            written["delta" if self._body.stream else "message"] = self._message(choice, reply)
        else:
            written["text"] = choice.echo + text
        if self._work.top_logprobs is not None:
            written["logprobs"] = self._chat_logprobs(tokens) if self._is_chat else self._text_logprobs(choice, tokens)
        if self._body.return_token_ids:
            written["token_ids"] = [token.id for token in tokens]
            written |= {} if choice.has_begun else {"prompt_token_ids": self._work.tasks[index].tokens}
        choice.has_begun, choice.echo, choice.echoed = True, "", []
        return written

    def _message(self, choice: _Choice, reply: Reply) -> Json:
        message: Json = {} if choice.has_begun else {"role": "assistant"}
        message["content"] = reply.content or (None if reply.tool_calls or choice.has_begun else "")
        if reply.thinking:
            message |= {"reasoning": reply.thinking, "reasoning_content": reply.thinking}
        for call in reply.tool_calls:
            function = {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)}
            # Mistral's templates take only ids of nine letters and digits.
            written: Json = {"id": secrets.token_hex(5)[:9], "type": "function", "function": function}
            message.setdefault("tool_calls", []).append(
                written | ({"index": choice.calls} if self._body.stream else {})
            )
            choice.calls += 1
        return message

    def _chat_logprobs(self, tokens: list[Token]) -> Json:
        def entry(id: int, logprob: float | None) -> Json:
            return {"token": self._name(id), "logprob": _finite(logprob), "bytes": list(self._spelling.of(id, False))}

        tops = ([entry(*pair) for pair in (token.top or {}).items()] for token in tokens)
        pairs = zip(tokens, tops, strict=True)
        return {"content": [entry(token.id, token.logprob) | {"top_logprobs": top} for token, top in pairs]}

    def _text_logprobs(self, choice: _Choice, new: list[Token]) -> Json:
        def top(token: Token) -> Json:
            named: Json = {}
            for id, logprob in [*(token.top or {}).items(), (token.id, token.logprob)]:
                named.setdefault(self._name(id), _finite(logprob))  # Of tokens that read alike, the likeliest counts.
            return named

        tokens = choice.echoed + new
        # Each byte that is not in the middle of a character begins one.
        sizes = (sum(byte & 0xC0 != 0x80 for byte in self._spelling.of(token.id, False)) for token in tokens)
        *offsets, choice.characters = itertools.accumulate(sizes, initial=choice.characters)
        return {
            "tokens": [self._name(token.id) for token in tokens],
            "token_logprobs": [_finite(token.logprob) for token in tokens],
            "top_logprobs": [None if token.logprob is None else top(token) for token in tokens],
            "text_offset": offsets,
        }

    def _name(self, token: int) -> str:
        spelt = self._spelling.of(token, False)
        try:
            return spelt.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelt)

    def _usage(self) -> Json:
        firsts = slice(None, None, self._body.n)  # A prompt counts once, however many answers it gets.
        prompt = sum(len(task.tokens) for task in self._work.tasks[firsts])
        completion = sum(choice.tokens for choice in self._choices)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": sum(choice.cached_tokens for choice in self._choices[firsts])},
        }


def _reason(answer: Answer) -> str:
    if (reason := _REASONS.get(answer.finish_reason)) is None:
        status, name = 500 if answer.finish_reason is FinishReason.NONFINITE else 422, answer.finish_reason.name.lower()
        raise ApiError(status, f"the answer could not go on, for the reason {name!r}", name)
    return "tool_calls" if answer.tool_calls and reason == "stop" else reason


def _finite(logprob: float | None) -> float | None:
    if logprob is not None and math.isnan(logprob):
        raise ApiError(500, "the model's logits hold a NaN", "nonfinite")
    return logprob and max(logprob, _LEAST_LOGPROB)
