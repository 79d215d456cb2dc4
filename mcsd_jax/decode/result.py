"""What decoding returns."""

import dataclasses
import enum
from typing import NamedTuple

import jax
from jaxtyping import Array, Bool, Float, Int

# This is a row's `finish_reason` while it has not finished.
RUNNING = -1


class FinishReason(enum.IntEnum):
    """Why a row ended."""

    EOS = 0  # It emitted an end token.
    LENGTH = 1  # It reached `max_new_tokens`.
    CONTEXT = 2  # It filled the target's context.
    NONFINITE = 3  # The target's logits held a NaN, or overflowed.
    INVALID = 4  # A traced argument was out of range, or a constraint's parser ran into its limits.
    STOP = 5  # A stop string or the caller ended it.


class Origin(enum.IntEnum):
    """Where an emitted token came from."""

    TARGET = 0  # The target itself adds one token at the end of each round.
    FIRST_CANDIDATE = 1
    LATER_CANDIDATE = 2  # A chain would have missed this token.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Stats:
    """Counts of decoding's work: an array with a value for each row, or plain integers for a single answer.

    Attributes:
        rounds: target calls.
        levels: levels drafted, by a model or by look-up.
        drafted: candidates that the target scored.
        accepted: candidates that were emitted.
        surplus: tokens that the last round accepted past the row's end, and that were dropped. The MCSD paper's code
            counts them as output.
        draft_calls: calls of the draft model that the row needed.
    """

    rounds: Int[Array, "*batch"]
    levels: Int[Array, "*batch"]
    drafted: Int[Array, "*batch"]
    accepted: Int[Array, "*batch"]
    surplus: Int[Array, "*batch"]
    draft_calls: Int[Array, "*batch"]

    @classmethod
    def zeros(cls, zero: Int[Array, "*batch"] | int) -> "Stats":
        return cls(*[zero] * len(dataclasses.fields(cls)))  # type: ignore[arg-type]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Trace:
    """The tree that was drafted in each round. A row's entries past its `stats.rounds` are padding.

    Attributes:
        tokens, parents, kinds: as in `Proposal`.
        accepted: the nodes on the accepted path, the root included.
    """

    tokens: Int[Array, "batch rounds nodes"]
    parents: Int[Array, "batch rounds nodes"]
    kinds: Int[Array, "batch rounds nodes"]
    accepted: Bool[Array, "batch rounds nodes"]


class TopLogprobs(NamedTuple):
    """The likeliest tokens at each step, best first. Past an answer's end, `ids` are -1 and `logprobs` are 0."""

    ids: Int[Array, "*batch tokens top"]
    logprobs: Float[Array, "*batch tokens top"]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Result:
    """The answers to a batch of prompts.

    Attributes:
        tokens: the new tokens, the end token included, then -1.
        lengths: how many new tokens each row has.
        sequences: prompt and answer joined with no gap, then -1.
        answer_mask: marks the answer in `sequences`.
        logprobs: the target's log-softmax at each new token, before temperature and filters; 0 past the end. It has no
            gradient, and asking for one raises. Differentiate `mcsd.logprobs(model, result.sequences)` instead.
        sampling_logprobs: each new token's log-probability after temperature and filters, as it was really sampled.
        origins: each new token's `Origin`, then -1.
        finish_reason: a `FinishReason` per row.
        stats: counts per row.
        trace: each round's tree, if it was asked for.
        top_logprobs: the target's likeliest tokens at each step, if they were asked for.
    """

    tokens: Int[Array, "batch max_new_tokens"]
    lengths: Int[Array, "batch"]
    sequences: Int[Array, "batch width+max_new_tokens"]
    answer_mask: Bool[Array, "batch width+max_new_tokens"]
    logprobs: Float[Array, "batch max_new_tokens"]
    sampling_logprobs: Float[Array, "batch max_new_tokens"]
    origins: Int[Array, "batch max_new_tokens"]
    finish_reason: Int[Array, "batch"]
    stats: Stats
    trace: Trace | None
    top_logprobs: TopLogprobs | None = None
