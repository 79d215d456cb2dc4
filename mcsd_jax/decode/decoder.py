"""One round: draft, score, verify, commit."""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from mcsd_jax.core.categorical import draw
from mcsd_jax.core.keys import Purpose, row_keys, uniforms
from mcsd_jax.core.processors import Prefix, map_rows
from mcsd_jax.core.proposal import Kind, Proposal
from mcsd_jax.core.sampling import node_prefixes, policy_logits
from mcsd_jax.decode.ending import cut, reason_at_start
from mcsd_jax.decode.result import Origin, Result, Stats, TopLogprobs, Trace
from mcsd_jax.decode.score import Scores, score_live_nodes, score_paths, score_tree
from mcsd_jax.decode.state import Rows, State
from mcsd_jax.draft.base import Drafter
from mcsd_jax.draft.context import Context, DrawRequest, Tokens, sample_children
from mcsd_jax.models.cache import groups
from mcsd_jax.models.cache.stages import loop_in_stages
from mcsd_jax.models.prefill import Seen, prefill
from mcsd_jax.models.protocol import Model, placement_of
from mcsd_jax.system.errors import InputError
from mcsd_jax.verify import Verifier

_STATIC = {"static": True}
_RANDOM_SAMPLER = jax.tree_util.Partial(sample_children)


class Examined(NamedTuple):
    """A round's trees once both models have seen them. `work` is the drafter's own."""

    proposal: Proposal
    work: Any
    scores: Scores
    p: Float[Array, "batch nodes vocab"]


class _Yield(NamedTuple):
    """What a round offers a row, before end tokens and limits. Token `i` follows node `path[i]`."""

    path: Int[Array, "*batch depth+1"]
    tokens: Int[Array, "*batch depth+1"]
    logprobs: Float[Array, "*batch depth+1"]
    sampling_logprobs: Float[Array, "*batch depth+1"]
    origins: Int[Array, "*batch depth+1"]
    top_logprobs: TopLogprobs | None
    finite: Bool[Array, "*batch depth+1"]
    length: Int[Array, "*batch"]  # the accepted tokens, and one more


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Decoder:
    """The models and the method. A driver calls `start`, then `round` while any row is active, then `result`.

    Attributes:
        separate_leaves: if set, the paths to these nodes are scored as separate sequences, without tree attention.
        top_logprobs: how many of the likeliest tokens to report at each step.
        tail_rows: as in `Plan`. The drivers that keep slots follow it.
        sampler: settles a drafter's draws, from the rows' keys and rounds.
    """

    target: Model
    drafter: Drafter
    eos_ids: Int[Array, "ends"]
    verifier: Verifier = dataclasses.field(metadata=_STATIC)
    max_new_tokens: int = dataclasses.field(metadata=_STATIC)
    trace: bool = dataclasses.field(metadata=_STATIC)
    separate_leaves: tuple[int, ...] | None = dataclasses.field(metadata=_STATIC)
    top_logprobs: int = dataclasses.field(metadata=_STATIC)
    tail_rows: int | None = dataclasses.field(default=None, metadata=_STATIC)
    stop_sequences: Int[Array, "stops longest"] | None = None
    sampler: Callable[[Array, Array, DrawRequest], Tokens] = _RANDOM_SAMPLER

    def start(self, rows: Rows, samples: int = 1) -> State:
        """Prefill all but the last token of each prompt, so that every new token comes from a round.

        Each `samples` rows in a row have one prompt, which is read once.
        """
        state = self.unread(self.placed(rows, samples))
        capacity = self.capacity(rows.prompts.shape[1], self.max_new_tokens)
        reading = prefill(self.target, *state.to_read(samples), capacity, self.drafter)
        return state.having(groups.repeated(reading, samples) if samples > 1 else reading)

    def placed(self, rows: Rows, samples: int = 1) -> Rows:
        """With a key for each row, and with further rows that emit nothing until the data axis divides the batch."""
        placement, batch = placement_of(self.target), len(rows.prompts)
        rows = dataclasses.replace(rows, keys=row_keys(rows.keys, batch))
        if extra := -batch % math.lcm(samples, placement.data_ways):
            padded = map_rows(lambda array: jnp.concatenate([array, *[array[:1]] * extra]), rows)
            rows = dataclasses.replace(padded, budgets=jnp.pad(rows.budgets, (0, extra)))
        return map_rows(lambda array: placement.constrain(array, "batch"), rows)

    def unread(self, rows: Rows) -> State:
        """The state before the first round, which lacks only the `Caches` of the prompts."""
        batch, width = rows.prompts.shape
        finish_reason = reason_at_start(rows, self.target, self.max_new_tokens)
        rows = dataclasses.replace(rows, lengths=rows.lengths.clip(0, width))
        prompts = jnp.where(jnp.arange(width) < rows.lengths[:, None], rows.prompts, -1)
        zeros, blank = jnp.zeros(batch, jnp.int32), jnp.zeros((batch, self.max_new_tokens), jnp.float32)
        void = jnp.full((batch, self.max_new_tokens, self.drafter.size), -1, jnp.int32)
        top = jnp.zeros((*blank.shape, self.top_logprobs), jnp.float32)
        return State(
            rows=rows,
            tokens=jnp.pad(prompts, ((0, 0), (0, self.max_new_tokens)), constant_values=-1),
            lengths=rows.lengths,
            logprobs=blank,
            sampling_logprobs=blank,
            origins=jnp.full_like(blank, -1, jnp.int32),
            finish_reason=finish_reason,
            stats=Stats(*(zeros for _ in dataclasses.fields(Stats))),
            trace=Trace(void, void, jnp.full_like(void, Kind.VOID), void >= 0) if self.trace else None,
            top_logprobs=TopLogprobs(jnp.full_like(top, -1, jnp.int32), top) if self.top_logprobs else None,
            cache=None,
            draft=None,
        )

    def propose(self, state: State) -> tuple[Proposal, Any]:
        """The drafter's trees, and its work."""
        rows = state.rows
        context = Context(
            target=self.target,
            cache=state.cache,
            text=state.text,
            active=state.active,
            sampling=rows.draft_sampling,
            stop_threshold=rows.stop_threshold,
            drawing=self.verifier.drawing,
            sampler=functools.partial(self.sampler, rows.keys, state.stats.rounds),
        )
        proposal, work = self.drafter.propose(state.draft, context)
        nodes, what = (len(rows.prompts), self.drafter.size), "a proposal, for each row and each of the drafter's nodes"
        chex.assert_shape([proposal.tokens, proposal.parents, proposal.kinds], nodes, custom_message=what)
        chex.assert_shape(proposal.q, (*nodes, self.target.vocab_size), custom_message=what)
        if len(proposal.bounds or ()) > self.drafter.depth:
            raise InputError(f"the drafter's depth is {self.drafter.depth}, but it proposes a deeper tree")
        return proposal, work

    def examine(self, state: State) -> Examined:
        """The first half of a round: draft and score."""
        proposal, work = self.propose(state)
        positions = state.lengths[:, None] - 1 + proposal.depths
        fits = positions < self.target.context_length
        proposal = dataclasses.replace(
            proposal, kinds=jnp.where(fits & state.active[:, None], proposal.kinds, Kind.VOID)
        )
        scores = self._score(state, proposal)
        prefixes = functools.partial(node_prefixes, state.text, proposal.tokens, positions, proposal.ancestors)
        p = jax.nn.softmax(policy_logits(scores.logits, state.rows.sampling, prefixes))
        return Examined(proposal, work, scores, p)

    def advance(self, state: State, examined: Examined) -> State:
        """The second half: verify and commit."""
        proposal, work, scores, p = examined
        offered = jax.vmap(self._verify)(proposal, scores.logits, p, state.rows.keys, state.stats.rounds)
        count, finish_reason = cut(
            state,
            offered.tokens,
            offered.length,
            offered.finite,
            eos_ids=self.eos_ids,
            stop_sequences=self.stop_sequences,
            context_length=self.target.context_length,
        )
        text = Prefix(
            _extend(state.tokens, state.lengths, offered.tokens, count), state.lengths + count, state.rows.lengths
        )
        positions = state.lengths[:, None] - 1 + jnp.arange(offered.path.shape[1], dtype=jnp.int32)
        hidden, states = jax.tree.map(
            lambda nodes: jnp.take_along_axis(nodes, offered.path[..., None], axis=1), (scores.hidden, scores.states)
        )
        seen = Seen(self.target, text, positions, count, hidden, states, offered.path, work)
        return State(
            rows=state.rows,
            tokens=text.tokens,
            lengths=text.length,
            logprobs=_extend(state.logprobs, state.emitted, offered.logprobs, count),
            sampling_logprobs=_extend(state.sampling_logprobs, state.emitted, offered.sampling_logprobs, count),
            origins=_extend(state.origins, state.emitted, offered.origins, count),
            finish_reason=finish_reason,
            stats=jax.tree.map(operator.add, state.stats, _round_stats(state.active, proposal, offered, count)),
            trace=state.trace and _record(state.trace, state, proposal, offered),
            top_logprobs=jax.tree.map(
                lambda old, new: _extend(old, state.emitted, new, count), state.top_logprobs, offered.top_logprobs
            ),
            cache=groups.commit(state.cache, scores.entries, offered.path, count),
            draft=self.drafter.observe(state.draft, seen),
        )

    def run(
        self, rows: Rows, log: Any = None, watch: Callable[[Any, State, Examined, State], Any] | None = None
    ) -> tuple[State, Any]:
        """Run rounds until no row is active. After each, `log` becomes `watch(log, before, examined, after)`."""
        return self.run_while(lambda state: state.active.any(), self.start(rows), log, watch)

    def run_while(
        self,
        goes_on: Callable[[State], Bool[Array, ""]],
        state: State,
        log: Any = None,
        watch: Callable[[Any, State, Examined, State], Any] | None = None,
        *,
        in_stages: bool = True,
    ) -> tuple[State, Any]:
        """`run`, from any state and up to any point. Stages cost a copy of the cache, which one round cannot repay."""

        def step(carried: tuple[State, Any]) -> tuple[State, Any]:
            before, log = carried
            after = self.advance(before, examined := self.examine(before))
            return after, log if watch is None else watch(log, before, examined, after)

        if not in_stages:
            return jax.lax.while_loop(lambda carried: goes_on(carried[0]), step, (state, log))
        capacity = groups.capacity_of(state.cache)
        return loop_in_stages(
            lambda carried: goes_on(carried[0]),
            step,
            (state, log),
            needed=lambda carried: jnp.where(carried[0].active, carried[0].lengths, 0).max() + self.drafter.depth + 1,
            most=capacity,
            capacity=capacity,
        )

    def result(self, state: State, batch: int) -> Result:
        """The first `batch` rows: those that the caller gave."""
        starts, positions = state.rows.lengths[:, None], jnp.arange(state.tokens.shape[1])
        result = Result(
            tokens=jnp.take_along_axis(state.tokens, starts + jnp.arange(self.max_new_tokens), axis=1),
            lengths=state.emitted,
            sequences=state.tokens,
            answer_mask=(positions >= starts) & (positions < state.lengths[:, None]),
            logprobs=state.logprobs,
            sampling_logprobs=state.sampling_logprobs,
            origins=state.origins,
            finish_reason=state.finish_reason,
            stats=state.stats,
            trace=state.trace,
            top_logprobs=state.top_logprobs,
        )
        return jax.tree.map(lambda array: array[:batch], result)

    def capacity(self, width: int, room: int) -> int:
        """For `room` new tokens. A whole path fits past the end, since a write that overhangs would be moved back."""
        return min(width + room, max(width, self.target.context_length)) + self.drafter.depth + 1

    def _score(self, state: State, proposal: Proposal) -> Scores:
        if self.separate_leaves is not None:
            return score_paths(
                self.target, state.cache, proposal, self.drafter.layers, self.separate_leaves, self.drafter.depth
            )
        return (score_live_nodes if self.drafter.adaptive else score_tree)(
            self.target, state.cache, proposal, self.drafter.layers
        )

    def _verify(
        self,
        proposal: Proposal,
        logits: Float[Array, "nodes vocab"],
        p: Float[Array, "nodes vocab"],
        key: Array,
        round_: Array,
    ) -> _Yield:
        """One row's accepted path, and the token after it."""
        verdict = self.verifier.judge(proposal, p, uniforms(key, round_, Purpose.COIN, len(p))[:, 0])
        chex.assert_shape([verdict.node, verdict.distribution], [(), p.shape[1:]], custom_message="a verdict")
        last = draw(verdict.distribution, uniforms(key, round_, Purpose.EMIT, 1)[0])
        path, accepted = proposal.path_to(verdict.node, self.drafter.depth + 1), proposal.depths[verdict.node]
        drafted, nodes = jnp.arange(len(path)) < accepted, jnp.roll(path, -1)
        tokens = jnp.where(drafted, proposal.tokens[nodes], last)
        origins = jnp.where(proposal.earlier_siblings[nodes].any(-1), Origin.LATER_CANDIDATE, Origin.FIRST_CANDIDATE)
        origins = jnp.where(drafted, origins, Origin.TARGET).astype(jnp.int32)
        normaliser = jax.nn.logsumexp(logits[path], axis=-1)
        logprobs = logits[path, tokens] - normaliser
        sampling_logprobs = jnp.log(p[path, tokens])
        finite = jnp.isfinite(normaliser) & ~jnp.isnan(sampling_logprobs)
        top = None
        if self.top_logprobs:
            best, ids = jax.lax.top_k(logits[path], self.top_logprobs)
            top = TopLogprobs(ids, best - normaliser[:, None])
        return _Yield(path, tokens, logprobs, sampling_logprobs, origins, top, finite, accepted + 1)


@jax.vmap
def _extend(row: Array, start: Int[Array, ""], values: Array, count: Int[Array, ""]) -> Array:
    """Write the first `count` of `values` at `start`."""
    places = jnp.arange(len(values))
    return row.at[jnp.where(places < count, start + places, len(row))].set(values, mode="drop")


def _round_stats(active: Array, proposal: Proposal, offered: _Yield, count: Array) -> Stats:
    calls = jnp.zeros_like(count) if proposal.draft_calls is None else proposal.draft_calls
    stats = Stats(
        rounds=jnp.ones_like(count),
        # A dynamic tree may keep no node of the last level that it drafted.
        levels=jnp.maximum(jnp.where(proposal.live, proposal.depths, 0).max(-1), calls),
        drafted=proposal.live.sum(-1, dtype=jnp.int32) - 1,
        accepted=jnp.minimum(offered.length - 1, count),
        surplus=offered.length - count,
        draft_calls=calls,
    )
    return jax.tree.map(lambda counts: jnp.where(active, counts, 0), stats)


def _record(trace: Trace, state: State, proposal: Proposal, offered: _Yield) -> Trace:
    accepted = (offered.path[:, :, None] == jnp.arange(proposal.tokens.shape[1])).any(1)
    latest = Trace(jnp.where(proposal.live, proposal.tokens, -1), proposal.parents, proposal.kinds, accepted)
    count = state.active.astype(jnp.int32)
    return jax.tree.map(lambda old, new: _extend(old, state.stats.rounds, new[:, None], count), trace, latest)
