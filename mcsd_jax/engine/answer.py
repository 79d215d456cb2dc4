"""One prompt's result."""

import dataclasses
from typing import Any

from mcsd_jax.core.prompts import Prompt
from mcsd_jax.decode.plan import Plan
from mcsd_jax.decode.result import FinishReason, Origin, Stats
from mcsd_jax.text.markup import ToolCall


@dataclasses.dataclass(frozen=True, kw_only=True)
class Answer:
    """The answer to one prompt.

    Attributes:
        text: the new text; without special tokens, unless they were asked for.
        tokens: the new tokens, the end token included.
        logprobs: the target's log-probability of each, before temperature and filters.
        sampling_logprobs: the same after them, and after any penalty or constraint: the policy that was really sampled.
        origins: for each token, its `Origin`: whether it was an accepted draft, or the target's own.
        stats: rounds, and candidates drafted and accepted, as integers.
        plan, seed: pass both back, with the same sampling settings, to get the same tokens.
        top_logprobs: if asked for, the likeliest ids in the place of each token, best first, with their `logprobs`.
        cached_tokens: how many of the prompt's tokens came from a cached prefix, and were not prefilled again.
        thinking, content, tool_calls: the parts of `text`, without their markers. An answer that has no thinking and
            no tool calls is all content. Tool calls are sought only if the request has `tools`.
    """

    prompt: Prompt
    text: str
    tokens: list[int]
    logprobs: list[float]
    sampling_logprobs: list[float] = dataclasses.field(default_factory=list)
    origins: list[Origin]
    finish_reason: FinishReason
    stats: Stats
    plan: Plan
    seed: int
    top_logprobs: list[dict[int, float]] | None = None
    cached_tokens: int = dataclasses.field(default=0, compare=False)
    thinking: str = ""
    content: str = ""
    tool_calls: list[ToolCall] = dataclasses.field(default_factory=list)

    @property
    def tokens_per_call(self) -> float:
        """New tokens per forward pass of the target. Papers on speculative decoding call this block efficiency."""
        return len(self.tokens) / max(int(self.stats.rounds), 1)

    def to_dict(self, *, logprobs: bool = False) -> dict[str, Any]:
        """Returns the answer as a dict for JSON. Any `top_logprobs` become `[id, logprob]` pairs.

        `logprobs=True` adds `logprobs` and `sampling_logprobs`. `thinking`, `content` and `tool_calls` are left out
        if the text is all content.
        """
        row: dict[str, Any] = {"prompt": self.prompt, "text": self.text}
        if self.thinking or self.tool_calls or self.content not in ("", self.text):
            row["thinking"] = self.thinking
            row["content"] = self.content
            row["tool_calls"] = [dataclasses.asdict(call) for call in self.tool_calls]
        row["tokens"] = self.tokens
        if logprobs or self.top_logprobs is not None:
            row["logprobs"] = self.logprobs
        if logprobs:
            row["sampling_logprobs"] = self.sampling_logprobs
        if self.top_logprobs is not None:
            row["top_logprobs"] = [[*map(list, top.items())] for top in self.top_logprobs]
        row["finish_reason"] = self.finish_reason.name.lower()
        row |= dataclasses.asdict(self.stats)
        row["plan"] = self.plan.to_dict()
        row["seed"] = self.seed
        return row
