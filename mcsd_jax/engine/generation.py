"""One request's answer, as the host puts it together from the results of each step."""

import dataclasses

import jax
import numpy as np

from mcsd_jax.core.constraints import NO_TICKET, ticket_for
from mcsd_jax.decode.plan import Plan
from mcsd_jax.decode.result import RUNNING, FinishReason, Origin, Result, Stats
from mcsd_jax.engine.answer import Answer
from mcsd_jax.engine.resolver import Task
from mcsd_jax.text.grammar_progress import Progress
from mcsd_jax.text.reply import Reply, ReplyParser
from mcsd_jax.text.transcript import Spelling, Transcript

_LEAST_TOKENS_AHEAD = 64


@dataclasses.dataclass(frozen=True)
class Update:
    """What one step of an `Engine` added to one request.

    Attributes:
        id: what `Engine.add` returned for the request.
        pieces: the new text, a token at a time, with where each token came from.
        answer: the whole answer in the request's last update, and None before that.
        reply: the new `thinking`, `content` and `tool_calls`. They lag the text while a marker may be under way.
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
    """A task in an engine, with its answer so far.

    Attributes:
        tokens: the new tokens, with any that the last round made after a stop string.
        finish_reason: None until the answer ends.
        capacity: what its caches need until it outgrows them.
        ticket: by which a round finds its constraint.
    """

    def __init__(self, id: int, task: Task, plan: Plan, spelling: Spelling) -> None:
        self.id, self.task, self._plan, settings = id, task, plan, task.settings
        self._transcript = Transcript(spelling, task.tokens, settings.stop, skip_special=settings.skip_special_tokens)
        self._parser = ReplyParser(settings.chat, task.tokens, spelling)
        self.tokens: list[int] = []
        self._logprobs: list[float] = []
        self._origins: list[Origin] = []
        self._top_logprobs: list[dict[int, float]] = []
        self.stats = Stats.zeros(0)
        self.finish_reason: FinishReason | None = None
        self.cached_tokens = self.capacity = 0
        self._progress = settings.grammar and Progress(settings.grammar, task.tokens, may_think=settings.chat.thinks)
        self.ticket = ticket_for(self._progress) if self._progress else NO_TICKET

    @property
    def text(self) -> list[int]:
        """The prompt's tokens, and then the new ones."""
        return self.task.tokens + self.tokens

    @property
    def length(self) -> int:
        return len(self.task.tokens) + len(self.tokens)

    @property
    def tokens_ahead(self) -> int:
        """A guess at how many tokens are still to come: as many as it has, since long answers tend to go on."""
        return min(max(len(self.tokens), _LEAST_TOKENS_AHEAD), self.task.settings.max_new_tokens - len(self.tokens))

    def extend(self, new: Result, slot: int) -> None:
        """Adds one slot's part of what `Batch.run` returned."""
        count, reason = int(new.lengths[slot]), int(new.finish_reason[slot])
        tokens = new.tokens[slot, :count].tolist()
        if self._progress and (legal := self._progress.advance(tokens)) < count:
            count, reason, tokens = legal, FinishReason.INVALID, tokens[:legal]
        self.tokens += tokens
        self._logprobs += new.logprobs[slot, :count].tolist()
        self._origins += map(Origin, new.origins[slot, :count].tolist())
        if new.top_logprobs is not None and (top := self.task.settings.top_logprobs):
            ids, logprobs = (array[slot, :count, :top].tolist() for array in new.top_logprobs)
            self._top_logprobs += map(_possible_tokens, ids, logprobs)
        self.stats = jax.tree.map(lambda counts: int(counts[slot]), new.stats)
        for number, token in enumerate(tokens, 1):
            self._transcript.add(token, is_end=number == count and reason == FinishReason.EOS)
        if self._transcript.stopped or reason != RUNNING:
            self.end(FinishReason.STOP if self._transcript.stopped else FinishReason(reason))

    def end(self, reason: FinishReason) -> None:
        self.finish_reason = reason
        self._transcript.close()

    def update(self) -> Update:
        """Returns the text that no earlier update had, and the answer if it has ended."""
        taken, ended = list(self._transcript.take()), self.finish_reason is not None
        reply = self._parser.read(taken, self.tokens, count=self._transcript.tokens, ended=ended)
        pieces = [(piece, self._origins[token]) for piece, token in taken]
        return Update(self.id, pieces, self.answer() if ended else None, reply)

    def answer(self) -> Answer:
        """Returns the answer up to the token that completes a stop string. If it is unfinished, its reason is STOP."""
        kept, stats = self._transcript.tokens, self.stats
        if self._transcript.stopped:  # Every round but the last also emitted one token of the target's own.
            accepted, surplus = min(stats.accepted, kept - stats.rounds + 1), stats.surplus + len(self.tokens) - kept
            stats = dataclasses.replace(stats, accepted=accepted, surplus=surplus)
        return Answer(
            prompt=self.task.prompt,
            text=self._transcript.text,
            tokens=self.tokens[:kept],
            logprobs=self._logprobs[:kept],
            top_logprobs=self._top_logprobs[:kept] if self.task.settings.top_logprobs else None,
            origins=self._origins[:kept],
            finish_reason=FinishReason.STOP if self.finish_reason is None else self.finish_reason,
            stats=stats,
            plan=self._plan,
            seed=self.task.seed,
            cached_tokens=self.cached_tokens,
            **vars(self._parser.whole),
        )


def _possible_tokens(ids: list[int], logprobs: list[float]) -> dict[int, float]:
    return {token: logprob for token, logprob in zip(ids, logprobs, strict=True) if logprob > -np.inf}
