"""Step 4 of a round: the accepted tokens enter each row's text, its records and the models' caches."""

import operator

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from mcsd_jax.core.processors import Prefix
from mcsd_jax.core.proposal import Proposal
from mcsd_jax.decode.accept import Accepted
from mcsd_jax.decode.ending import cut
from mcsd_jax.decode.result import Stats, TopLogprobs, Trace
from mcsd_jax.decode.score import ScoredTrees
from mcsd_jax.decode.state import State
from mcsd_jax.draft.base import Drafter
from mcsd_jax.kernels.top_k import top_k
from mcsd_jax.models.cache import groups
from mcsd_jax.models.prefill import Seen
from mcsd_jax.models.protocol import Model


def commit(
    target: Model,
    drafter: Drafter,
    state: State,
    scored: ScoredTrees,
    accepted: Accepted,
    stop_sequences: Int[Array, "stops longest"] | None,
) -> State:
    """Returns the state after a round. Each row keeps its accepted tokens up to its first end token or limit."""
    scores = scored.scores
    path = accepted.path
    count, finish_reason = cut(
        state,
        accepted.tokens,
        accepted.length,
        accepted.finite,
        stop_sequences=stop_sequences,
        context_length=target.context_length,
    )
    tokens = _extend(state.tokens, state.lengths, accepted.tokens, count)
    text = Prefix(tokens, state.lengths + count, state.rows.lengths)
    positions = state.lengths[:, None] - 1 + jnp.arange(path.shape[1], dtype=jnp.int32)
    hidden, states = jax.tree.map(
        lambda nodes: jnp.take_along_axis(nodes, path[..., None], axis=1),
        (scores.hidden, scores.states),
    )
    seen = Seen(target, text, positions, count, hidden, states, path, scored.work)

    def extended(so_far: Array, new: Array) -> Array:
        return _extend(so_far, state.emitted, new, count)

    return State(
        rows=state.rows,
        tokens=text.tokens,
        lengths=text.length,
        logprobs=extended(state.logprobs, accepted.logprobs),
        sampling_logprobs=extended(state.sampling_logprobs, accepted.sampling_logprobs),
        origins=extended(state.origins, accepted.origins),
        finish_reason=finish_reason,
        stats=_updated_stats(state, scored.proposal, accepted, count),
        trace=_updated_trace(state, scored.proposal, path),
        top_logprobs=_updated_top_logprobs(state, scores.logits, path, count),
        cache=groups.commit(state.cache, scores.entries, path, count),
        draft=drafter.observe(state.draft, seen),
    )


@jax.vmap
def _extend(row: Array, start: Int[Array, ""], values: Array, count: Int[Array, ""]) -> Array:
    """Writes the first `count` of `values` into `row` from index `start`, wrapping around the row's end."""
    offsets = jnp.arange(len(values))
    indices = jnp.where(offsets < count, (start + offsets) % len(row), len(row))
    return row.at[indices].set(values, mode="drop")


def _updated_stats(
    state: State, proposal: Proposal, accepted: Accepted, count: Int[Array, "batch"]
) -> Stats:
    """Returns the state's counts, with this round's added for each row that was still running."""
    active = state.active
    calls = jnp.zeros_like(count) if proposal.draft_calls is None else proposal.draft_calls
    added = Stats(
        rounds=jnp.ones_like(count),
        # A dynamic tree may prune the whole of its last level. That level was still drafted, so the number of draft
        # calls is a lower bound on the count.
        levels=jnp.maximum(jnp.where(proposal.live, proposal.depths, 0).max(-1), calls),
        drafted=proposal.live.sum(-1, dtype=jnp.int32) - 1,
        accepted=jnp.minimum(accepted.length - 1, count),
        surplus=accepted.length - count,
        draft_calls=calls,
    )
    added = jax.tree.map(lambda counts: jnp.where(active, counts, 0), added)
    return jax.tree.map(operator.add, state.stats, added)


def _updated_trace(
    state: State, proposal: Proposal, path: Int[Array, "batch depth+1"]
) -> Trace | None:
    """Returns the state's trace with this round's trees added, or None if no trace is recorded."""
    if state.trace is None:
        return None
    nodes = proposal.tokens.shape[1]
    is_accepted: Bool[Array, "batch nodes"] = (path[:, :, None] == jnp.arange(nodes)).any(1)
    tokens = jnp.where(proposal.live, proposal.tokens, -1)
    latest = Trace(tokens, proposal.parents, proposal.kinds, is_accepted)
    count = state.active.astype(jnp.int32)
    return jax.tree.map(
        lambda old, new: _extend(old, state.stats.rounds, new[:, None], count), state.trace, latest
    )


def _updated_top_logprobs(
    state: State,
    logits: Float[Array, "batch nodes vocab"],
    path: Int[Array, "batch depth+1"],
    count: Int[Array, "batch"],
) -> TopLogprobs | None:
    """Returns the state's `top_logprobs`, extended by the likeliest tokens at each node of the accepted paths."""
    so_far = state.top_logprobs
    if so_far is None:
        return None

    def extended() -> TopLogprobs:
        on_path = jnp.take_along_axis(logits, path[..., None], axis=1)
        best, ids = top_k(on_path, so_far.ids.shape[-1])
        latest = TopLogprobs(ids, best - jax.nn.logsumexp(on_path, axis=-1, keepdims=True))
        return jax.tree.map(
            lambda old, new: _extend(old, state.emitted, new, count), so_far, latest
        )

    is_wanted = (state.rows.wants_top_logprobs & state.active).any()
    return jax.lax.cond(is_wanted, extended, lambda: so_far)
