"""What the loop is given for each row, and what it carries from round to round."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, Key

from mcsd_jax.core.keys import row_keys
from mcsd_jax.core.processors import Prefix, map_rows
from mcsd_jax.core.sampling import Sampling
from mcsd_jax.decode.result import RUNNING, Stats, TopLogprobs, Trace
from mcsd_jax.models.prefill import Caches


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Rows:
    """Each row's prompt and settings. All of it is data, so none of it recompiles.

    Attributes:
        prompts: padded on the right with anything.
        lengths: of the prompts.
        budgets: the most new tokens. A row of padding has 0.
        keys: one per row once decoding starts; before that, as the caller gave them.
        sampling, draft_sampling: the settings of `p` and of `q`.
        stop_threshold: for adaptive drafters.
    """

    prompts: Int[Array, "batch width"]
    lengths: Int[Array, "batch"]
    budgets: Int[Array, "batch"]
    keys: Key[Array, "*batch"]
    sampling: Sampling
    draft_sampling: Sampling
    stop_threshold: Float[Array, "batch"]

    def for_samples(self, samples: int) -> "Rows":
        """That many rows for each prompt. What is given for each of those rows already stays as it is."""
        if samples == 1:
            return self
        prompts, keys = len(self.prompts), self.keys
        if keys.shape == (prompts,):
            keys = jax.vmap(lambda key: row_keys(key, samples))(row_keys(keys, prompts)).ravel()
        rows = dataclasses.replace(self, keys=keys)
        return map_rows(lambda each: jnp.repeat(each, samples, 0) if each.shape[:1] == (prompts,) else each, rows)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class State:
    """The loop between two rounds.

    Attributes:
        rows: the prompts and settings, which never change.
        tokens: each row's prompt and answer so far, then -1.
        lengths: how many tokens that is. The last one is the next round's root.
        logprobs, sampling_logprobs, origins, stats, trace, top_logprobs: as in `Result`, so far.
        finish_reason: a `FinishReason`, or `RUNNING`.
        cache: the target's, which holds every token but the root.
        draft: the drafter's own state.
    """

    rows: Rows
    tokens: Int[Array, "batch width+max_new_tokens"]
    lengths: Int[Array, "batch"]
    logprobs: Float[Array, "batch max_new_tokens"]
    sampling_logprobs: Float[Array, "batch max_new_tokens"]
    origins: Int[Array, "batch max_new_tokens"]
    finish_reason: Int[Array, "batch"]
    stats: Stats
    trace: Trace | None
    top_logprobs: TopLogprobs | None
    cache: Any
    draft: Any

    @property
    def active(self) -> Bool[Array, "batch"]:
        return self.finish_reason == RUNNING

    @property
    def text(self) -> Prefix:
        return Prefix(self.tokens, self.lengths, self.rows.lengths)

    @property
    def emitted(self) -> Int[Array, "batch"]:
        return self.lengths - self.rows.lengths

    @property
    def reading(self) -> Caches:
        return Caches(self.cache, self.draft)

    def having(self, reading: Caches) -> "State":
        return dataclasses.replace(self, **reading._asdict())

    def to_read(self, samples: int = 1) -> tuple[Int[Array, "prompts width"], Int[Array, "prompts"]]:
        """Before the first round: the prompt of each `samples` rows, and how many of its tokens the caches need."""
        counts = jnp.where(self.active, self.lengths - 1, 0).reshape(-1, samples).max(1)
        return self.tokens[::samples, : self.rows.prompts.shape[1]], counts
