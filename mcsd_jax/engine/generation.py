"""One request's answer, as the host puts it together from the results of each step."""

import dataclasses

import numpy as np

from mcsd_jax.core.prompts import is_conversation
from mcsd_jax.decode.plan import Plan
from mcsd_jax.decode.result import RUNNING, FinishReason, Origin, Stats
from mcsd_jax.engine.answer import Answer
from mcsd_jax.engine.new_tokens import NewTokens
from mcsd_jax.engine.task import Task
from mcsd_jax.text.answer_text import AnswerText
from mcsd_jax.text.grammar_progress import Progress
from mcsd_jax.text.reply import Opening, Reply, ReplyFormat
from mcsd_jax.text.transcript import Spelling

_MIN_TOKENS_AHEAD = 64
# This many of the prompt's last tokens are searched for an unclosed marker such as <think>, to tell whether the answer
# starts as thinking.
_PROMPT_TAIL = 32


@dataclasses.dataclass(frozen=True)
class Update:
    """What one step of an `Engine` added to one request.

    Attributes:
        id: what `Engine.add` returned for the request.
        pieces: the new text, a token at a time, with where each token came from.
        answer: the whole answer in the request's last update, and None before that.
        reply: the new `thinking`, `content` and `tool_calls`. Text that may be the start of a marker, such as
            `<tool_call>`, is held back from them.
    """

    id: int
    pieces: list[tuple[str, Origin]]
    answer: Answer | None
    reply: Reply

    @property
    def text(self) -> str:
        """The new text. It never holds half a character or the start of a stop string."""
        return "".join(piece for piece, _ in self.pieces)


class Generation:
    """The host's record of one request in an engine: its `Task`, and its answer so far.

    Attributes:
        tokens: the new tokens, with any that the last round made after a stop string.
        finish_reason: None until the answer ends.
        capacity: the KV cache capacity that it needs for now. The engine raises this as the answer grows.
        constraint: how far it has come through its grammar, if it has one.
    """

    def __init__(self, id: int, task: Task, plan: Plan, spelling: Spelling) -> None:
        self.id = id
        self.task = task
        self._plan = plan
        opening = _opening(task, spelling)
        # Without a chat template, the answer is not parsed for thinking or tool calls.
        format = task.format if task.chat.applies else ReplyFormat()
        self._text = AnswerText(
            spelling,
            task.tokens,
            format,
            opening if task.chat.applies else Opening.IN_CONTENT,
            task.stop,
            skip_special=bool(task.request.skip_special_tokens),
        )
        self.tokens: list[int] = []
        self._logprobs: list[float] = []
        self._sampling_logprobs: list[float] = []
        self._origins: list[Origin] = []
        self._top_logprobs: list[dict[int, float]] = []
        self.stats = Stats.zeros(0)
        self.finish_reason: FinishReason | None = None
        self.cached_tokens = 0
        self.capacity = 0
        self.constraint: Progress | None = None
        if task.grammar:
            min_tokens = task.min_constrained_tokens
            self.constraint = Progress(task.grammar, task.format, opening, min_tokens=min_tokens)

    @property
    def text(self) -> list[int]:
        """The prompt's tokens, and then the new ones."""
        return self.task.tokens + self.tokens

    @property
    def length(self) -> int:
        return len(self.task.tokens) + len(self.tokens)

    @property
    def tokens_ahead(self) -> int:
        """A guess at how many tokens are still to come: as many as the answer has so far, since long answers tend to go
        on.
        """
        return min(
            max(len(self.tokens), _MIN_TOKENS_AHEAD),
            self.task.max_new_tokens - len(self.tokens),
        )

    def extend(self, new: NewTokens, slot: int) -> None:
        """Adds the tokens that some rounds gave this request's `slot`, and ends the answer if they finish it."""
        count = int(new.lengths[slot])
        reason = int(new.finish_reason[slot])
        tokens = new.tokens[slot, :count].tolist()
        legal = self.constraint.advance(tokens) if self.constraint else count
        if legal < count:
            count = legal
            reason = FinishReason.INVALID
            tokens = tokens[:legal]
        self.tokens += tokens
        self._logprobs += new.logprobs[slot, :count].tolist()
        self._sampling_logprobs += new.sampling_logprobs[slot, :count].tolist()
        self._origins += map(Origin, new.origins[slot, :count].tolist())
        if new.top_logprobs is not None and (top := self.task.top_logprobs):
            ids, logprobs = (array[slot, :count, :top].tolist() for array in new.top_logprobs)
            self._top_logprobs += map(_possible_tokens, ids, logprobs)
        self.stats = Stats(*[counts.item(slot) for counts in vars(new.stats).values()])
        for number, token in enumerate(tokens, 1):
            self._text.add(token, is_end=number == count and reason == FinishReason.EOS)
        if self._text.stopped or reason != RUNNING:
            self._text.close()  # Text that was held back may complete a stop string.
            self.end(FinishReason.STOP if self._text.stopped else FinishReason(reason))

    def end(self, reason: FinishReason) -> None:
        self.finish_reason = reason
        self._text.close()

    def update(self) -> Update:
        """Returns the text that no earlier update had, and the answer if it has ended."""
        taken, reply = self._text.take()
        pieces = [(piece, self._origins[token]) for piece, token in taken]
        return Update(self.id, pieces, None if self.finish_reason is None else self.answer(), reply)

    def answer(self) -> Answer:
        """Returns the answer so far, cut after any token that completes a stop string.

        An answer that is still running is given the finish reason `STOP`.
        """
        kept = self._text.tokens
        stats = self.stats
        # Tokens after a stop string are dropped, so they must not count as accepted drafts. Of the `kept` tokens, every
        # round but the last gave one that the target sampled itself, which leaves this bound on the accepted ones.
        if self._text.stopped:
            accepted = min(stats.accepted, kept - stats.rounds + 1)
            surplus = stats.surplus + len(self.tokens) - kept
            stats = dataclasses.replace(stats, accepted=accepted, surplus=surplus)
        return Answer(
            prompt=self.task.prompt,
            text=self._text.text,
            tokens=self.tokens[:kept],
            logprobs=self._logprobs[:kept],
            sampling_logprobs=self._sampling_logprobs[:kept],
            top_logprobs=self._top_logprobs[:kept] if self.task.top_logprobs else None,
            origins=self._origins[:kept],
            finish_reason=FinishReason.STOP if self.finish_reason is None else self.finish_reason,
            stats=stats,
            plan=self._plan,
            seed=self.task.seed,
            cached_tokens=self.cached_tokens,
            **vars(self._text.reply),
        )


def _opening(task: Task, spelling: Spelling) -> Opening:
    """Reads the end of the prompt to tell whether the answer's first token is thinking, content, or may be either.

    For example, a chat template that ends the prompt with `<think>` makes the answer start as thinking.
    """
    chat = task.chat
    prompt_end = b"".join(
        spelling.of(token, False) for token in task.tokens[-_PROMPT_TAIL:]
    ).decode(errors="replace")
    begun = ""
    if chat.continue_final_message and is_conversation(task.prompt):
        begun = str(task.prompt[-1].get("content") or "")
    opening = task.format.opening(prompt_end, begun, may_think=chat.may_think)
    return opening if chat.applies or opening is Opening.IN_THINKING else Opening.IN_CONTENT


def _possible_tokens(ids: list[int], logprobs: list[float]) -> dict[int, float]:
    return {
        token: logprob for token, logprob in zip(ids, logprobs, strict=True) if logprob > -np.inf
    }
