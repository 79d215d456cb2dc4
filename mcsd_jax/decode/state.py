"""What the loop is given for each row, and what it carries from round to round."""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, Key, PyTree

from mcsd_jax.core.keys import row_keys
from mcsd_jax.core.processors import Prefix
from mcsd_jax.core.sampling import Sampling
from mcsd_jax.core.shared_arrays import map_rows
from mcsd_jax.decode.result import RUNNING, Stats, TopLogprobs, Trace
from mcsd_jax.models.prefill import Caches


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Rows:
    """Each row's prompt and settings. All of it is data, so changing a value compiles nothing.

    Attributes:
        prompts: token ids, padded on the right with anything.
        lengths: how many tokens each prompt has.
        budgets: the most new tokens that each row may get. A row that only pads the batch has 0.
        keys: a random key for each row, or a single key, from which decoding derives one for each row.
        sampling, draft_sampling: the target's sampling settings, and the drafter's.
        stop_threshold: drafting stops early once the predicted risk of a rejection passes this.
        node_threshold: the chance of acceptance under which a node of a dynamic tree is left out.
        eos_ids: the tokens that end each row, padded with -1.
        wants_top_logprobs: whether each row asked for `top_logprobs`. Rounds in which no row did skip that work.
    """

    prompts: Int[Array, "batch width"]
    lengths: Int[Array, "batch"]
    budgets: Int[Array, "batch"]
    keys: Key[Array, "*batch"]
    sampling: Sampling
    draft_sampling: Sampling
    stop_threshold: Float[Array, "batch"]
    node_threshold: Float[Array, "batch"]
    eos_ids: Int[Array, "batch ends"]
    wants_top_logprobs: Bool[Array, "batch"]

    def for_samples(self, samples: int) -> "Rows":
        """Repeats each prompt's row `samples` times. A setting that already has one value per answer is kept."""
        if samples == 1:
            return self
        prompts = len(self.prompts)
        keys = self.keys
        if keys.shape == (prompts,):
            keys = jax.vmap(lambda key: row_keys(key, samples))(row_keys(keys, prompts)).ravel()
        rows = dataclasses.replace(self, keys=keys)
        return map_rows(
            lambda each: jnp.repeat(each, samples, 0) if each.shape[:1] == (prompts,) else each,
            rows,
        )


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class State:
    """Everything that the decoding loop carries from one round to the next.

    Arrays with a value for each new token are ring buffers: token `i` of an answer is at `i % max_new_tokens`. In
    `generate` they never wrap. The engine copies them to the host after each step, so its answers may be any length.

    Attributes:
        rows: the prompts and settings, which a round never changes.
        tokens: each row's prompt and answer so far, then -1.
        lengths: how many tokens that is. The last of them is the root of the next round's tree.
        logprobs, sampling_logprobs, origins, stats, trace, top_logprobs: as in `Result`, so far.
        finish_reason: a `FinishReason`, or `RUNNING`.
        cache: the target's KV cache, which holds every token but the root.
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
    cache: PyTree
    draft: PyTree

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
    def caches(self) -> Caches:
        return Caches(self.cache, self.draft)

    def with_caches(self, caches: Caches) -> "State":
        return dataclasses.replace(self, **caches._asdict())

    def to_prefill(
        self, samples: int = 1
    ) -> tuple[Int[Array, "prompts width"], Int[Array, "prompts"]]:
        """Returns one prompt for each group of `samples` rows, and how many of its tokens to prefill.

        That is all but the last token, or none if no row of the group is running.
        """
        counts = jnp.where(self.active, self.lengths - 1, 0).reshape(-1, samples).max(1)
        return self.tokens[::samples, : self.rows.prompts.shape[1]], counts
