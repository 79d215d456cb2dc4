"""When a row ends, and why."""

import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from mcsd_jax.core.arrays import in_vocabulary
from mcsd_jax.decode.result import RUNNING, FinishReason
from mcsd_jax.decode.state import Rows, State
from mcsd_jax.models.protocol import Model

# This pads a stop sequence on the left, to the length of the longest one.
PADDING = -1
_IN_THE_PROMPT = -2  # This replaces a prompt's tokens, so that no stop sequence can match them.


def reason_at_start(rows: Rows, target: Model) -> Int[Array, "batch"]:
    """Returns `RUNNING` for each row that can begin, and for any other the reason why it cannot."""
    width = rows.prompts.shape[1]
    known = in_vocabulary(rows.prompts, target.vocab_size)
    valid = (
        (known | (jnp.arange(width) >= rows.lengths[:, None])).all(-1)
        & (rows.lengths >= 1)
        & (rows.lengths <= min(width, target.context_length))
        & (rows.budgets >= 0)
        & rows.sampling.valid
        & rows.draft_sampling.valid
        & (rows.stop_threshold >= 0)
        & (rows.stop_threshold <= 1)
    )
    return _first_reason(
        (~valid, FinishReason.INVALID),
        (rows.budgets == 0, FinishReason.LENGTH),
        (rows.lengths == target.context_length, FinishReason.CONTEXT),
    )


def cut(
    state: State,
    tokens: Int[Array, "batch places"],
    offered: Int[Array, "batch"],
    finite: Bool[Array, "batch places"],
    *,
    stop_sequences: Int[Array, "stops longest"] | None,
    context_length: int,
) -> tuple[Int[Array, "batch"], Int[Array, "batch"]]:
    """Returns how many of a round's `tokens` each row keeps, and each row's finish reason after them.

    A row keeps its first `offered` tokens, unless an end token, a stop sequence, a limit or a NaN comes sooner.
    """
    places = jnp.arange(tokens.shape[1], dtype=jnp.int32)

    def first(found: Array) -> Array:
        return jnp.where(found & (places < offered[:, None]), places, len(places) + 1).min(-1)

    is_eos = (tokens[..., None] == state.rows.eos_ids[:, None]).any(-1)
    limits = {FinishReason.EOS: first(is_eos) + 1}
    if stop_sequences is not None:
        limits[FinishReason.STOP] = first(_completes(state, tokens, stop_sequences)) + 1
    limits[FinishReason.LENGTH] = state.rows.budgets - state.emitted
    limits[FinishReason.CONTEXT] = context_length - state.lengths
    limits[FinishReason.NONFINITE] = first(~finite)
    count = jnp.stack([offered, *limits.values()]).min(0)
    reason = _first_reason(*((count == limit, reason) for reason, limit in limits.items()))
    return jnp.where(state.active, count, 0), jnp.where(state.active, reason, state.finish_reason)


def _completes(
    state: State, tokens: Int[Array, "batch places"], stops: Int[Array, "stops longest"]
) -> Bool[Array, "batch places"]:
    """Returns whether the answer would end with a stop sequence, after each of these tokens."""
    longest = stops.shape[1]
    back = state.lengths[:, None] + jnp.arange(1 - longest, 0)
    before = jnp.take_along_axis(state.tokens, back.clip(0), axis=1)
    recent = jnp.concatenate(
        [jnp.where(back >= state.rows.lengths[:, None], before, _IN_THE_PROMPT), tokens], axis=1
    )
    ends = recent[:, jnp.arange(tokens.shape[1])[:, None] + jnp.arange(longest)]
    matches = ((ends[:, :, None] == stops) | (stops == PADDING)).all(-1)
    is_real_stop = stops[:, -1] != PADDING
    return (matches & is_real_stop).any(-1)


def _first_reason(*cases: tuple[Bool[Array, "batch"], FinishReason]) -> Int[Array, "batch"]:
    """Returns for each row the reason of the first case that holds, or `RUNNING` if none does."""
    return jnp.select(
        [holds for holds, _ in cases], [int(reason) for _, reason in cases], RUNNING
    ).astype(jnp.int32)
