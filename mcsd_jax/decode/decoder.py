"""One round: draft, score, verify, commit."""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PyTree

from mcsd_jax.core.categorical import draw
from mcsd_jax.core.constraints import Lookahead
from mcsd_jax.core.keys import Purpose, row_keys, uniforms
from mcsd_jax.core.noise import first_greatest, waiting_times
from mcsd_jax.core.processors import Prefix, map_rows
from mcsd_jax.core.proposal import Drawing, Kind, Proposal
from mcsd_jax.core.sampling import node_prefixes, policy_logits
from mcsd_jax.decode.ending import cut, reason_at_start
from mcsd_jax.decode.result import Origin, Result, Stats, TopLogprobs, Trace
from mcsd_jax.decode.score import Scores, score_live_nodes, score_paths, score_tree
from mcsd_jax.decode.state import Rows, State
from mcsd_jax.draft.base import Drafter
from mcsd_jax.draft.context import Context, DrawRequest, Tokens, sample_children
from mcsd_jax.kernels.platforms import map_first
from mcsd_jax.kernels.top_k import top_k
from mcsd_jax.models.cache import groups
from mcsd_jax.models.cache.stages import loop_in_stages
from mcsd_jax.models.prefill import Seen, prefill
from mcsd_jax.models.protocol import Model, placement_of
from mcsd_jax.system.errors import InputError
from mcsd_jax.verify import Verifier

_STATIC = {"static": True}
_RANDOM_SAMPLER = jax.tree_util.Partial(sample_children)


class ScoredTrees(NamedTuple):
    """A round's trees, once the target has scored them.

    Attributes:
        work: the drafter's own, for its `observe`.
        policy: the target's logits after temperature and filters, less their maximum.
        p: the target's distribution at each node. Under `coupled`, the noise has settled it on one token.
    """

    proposal: Proposal
    work: PyTree
    scores: Scores
    policy: Float[Array, "batch nodes vocab"]
    p: Float[Array, "batch nodes vocab"]


class _Yield(NamedTuple):
    """The tokens that a round offers a row, before end tokens and limits cut them. Token `i` follows `path[i]`."""

    path: Int[Array, "*batch depth+1"]
    tokens: Int[Array, "*batch depth+1"]
    logprobs: Float[Array, "*batch depth+1"]
    sampling_logprobs: Float[Array, "*batch depth+1"]
    origins: Int[Array, "*batch depth+1"]
    finite: Bool[Array, "*batch depth+1"]
    length: Int[Array, "*batch"]  # It counts the accepted tokens, and one more.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Decoder:
    """The models and the method. A driver calls `start`, then `run_while`, then `result`.

    Attributes:
        max_new_tokens: how many new tokens the state has room for in each row.
        trace: whether the state records each round's tree.
        separate_leaves: if set, the paths to these nodes are scored as separate sequences, without tree attention.
        top_logprobs: how many of the likeliest tokens the state records at each step.
        tail_rows: as in `Plan`. The drivers that keep slots follow it.
        stop_sequences: runs of ids that end any row, padded on the left.
        sampler: makes a drafter's draws, from the rows' keys and rounds. A check or a replay puts in its own.
    """

    target: Model
    drafter: Drafter
    verifier: Verifier
    max_new_tokens: int = dataclasses.field(metadata=_STATIC)
    trace: bool = dataclasses.field(metadata=_STATIC)
    separate_leaves: tuple[int, ...] | None = dataclasses.field(metadata=_STATIC)
    top_logprobs: int = dataclasses.field(metadata=_STATIC)
    tail_rows: int | None = dataclasses.field(default=None, metadata=_STATIC)
    stop_sequences: Int[Array, "stops longest"] | None = None
    sampler: Callable[[Array, Array, DrawRequest], Tokens] = _RANDOM_SAMPLER

    def start(self, rows: Rows, samples: int = 1) -> State:
        """Prefills all but the last token of each prompt, so that every new token comes from a round.

        Each group of `samples` rows has one prompt, which is prefilled once.
        """
        state = self.before_prefill(self.padded(rows, samples))
        caches = prefill(self.target, *state.to_prefill(samples), self.capacity(rows), self.drafter)
        return state.with_caches(groups.repeated(caches, samples) if samples > 1 else caches)

    def padded(self, rows: Rows, samples: int = 1) -> Rows:
        """Gives each row its own key, and adds rows that emit nothing until a mesh's data axis divides the batch."""
        placement = placement_of(self.target)
        batch = len(rows.prompts)
        rows = dataclasses.replace(rows, keys=row_keys(rows.keys, batch))
        if extra := -batch % math.lcm(samples, placement.data_ways):
            padded = map_rows(lambda array: jnp.concatenate([array, *[array[:1]] * extra]), rows)
            rows = dataclasses.replace(padded, budgets=jnp.pad(rows.budgets, (0, extra)))
        return map_rows(lambda array: placement.constrain(array, "batch"), rows)

    def before_prefill(self, rows: Rows) -> State:
        """Returns the state for the first round, without its caches."""
        batch, width = rows.prompts.shape
        finish_reason = reason_at_start(rows, self.target)
        rows = dataclasses.replace(rows, lengths=rows.lengths.clip(0, width))
        prompts = jnp.where(jnp.arange(width) < rows.lengths[:, None], rows.prompts, -1)
        zeros = jnp.zeros(batch, jnp.int32)
        blank = jnp.zeros((batch, self.max_new_tokens), jnp.float32)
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
            stats=Stats.zeros(zeros),
            trace=Trace(void, void, jnp.full_like(void, Kind.VOID), void >= 0)
            if self.trace
            else None,
            top_logprobs=TopLogprobs(jnp.full_like(top, -1, jnp.int32), top)
            if self.top_logprobs
            else None,
            cache=None,
            draft=None,
        )

    def propose(self, state: State, lookahead: Lookahead | None = None) -> tuple[Proposal, PyTree]:
        """Asks the drafter for its trees. The second value is the work that its `observe` gets back."""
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
            noise=functools.partial(waiting_times, rows.keys, ~rows.sampling.greedy),
            node_threshold=rows.node_threshold,
            lookahead=lookahead,
        )
        proposal, work = self.drafter.propose(state.draft, context)
        nodes = (len(rows.prompts), self.drafter.size)
        what = "a proposal, for each row and each of the drafter's nodes"
        chex.assert_shape(
            [proposal.tokens, proposal.parents, proposal.kinds], nodes, custom_message=what
        )
        chex.assert_shape(proposal.q, (*nodes, self.target.vocab_size), custom_message=what)
        if len(proposal.bounds or ()) > self.drafter.depth:
            raise InputError(
                f"the drafter's depth is {self.drafter.depth}, but it proposes a deeper tree"
            )
        return proposal, work

    def draft_and_score(self, state: State) -> ScoredTrees:
        """Runs the first half of a round: the drafter proposes a tree, and the target scores it."""
        return self.score_proposal(state, *self.propose(state))

    def score_proposal(
        self,
        state: State,
        proposal: Proposal,
        work: PyTree,
        allowed: Bool[Array, "batch nodes vocab"] | None = None,
    ) -> ScoredTrees:
        """Scores trees that are drafted already. Under constraints, only the `allowed` tokens may follow a node."""
        positions = state.lengths[:, None] - 1 + proposal.depths
        fits = positions < self.target.context_length
        proposal = dataclasses.replace(
            proposal, kinds=jnp.where(fits & state.active[:, None], proposal.kinds, Kind.VOID)
        )
        scores = self._score(state, proposal)
        prefixes = functools.partial(
            node_prefixes, state.text, proposal.tokens, positions, proposal.ancestors
        )
        policy = policy_logits(scores.logits, state.rows.sampling, prefixes, allowed=allowed)
        if self.verifier.drawing is not Drawing.COUPLED:
            return ScoredTrees(proposal, work, scores, policy, jax.nn.softmax(policy))
        ids = jnp.arange(policy.shape[-1])
        places = state.emitted[:, None] + proposal.depths

        def picks_at(nodes: Int[Array, "nodes"]) -> Int[Array, "nodes batch"]:
            times = waiting_times(
                state.rows.keys, ~state.rows.sampling.greedy, places[:, nodes], ids
            )
            # No sum enters the pick, since a sum could round differently in a call of another shape.
            return first_greatest(jnp.exp(policy[:, nodes]) / times).T

        picks = map_first(picks_at, jnp.arange(self.drafter.size), proposal.live_width).T
        return ScoredTrees(
            proposal, work, scores, policy, (ids == picks[..., None]).astype(jnp.float32)
        )

    def advance(self, state: State, scored: ScoredTrees) -> State:
        """Runs the second half of a round: the rule accepts a path, and the caches keep it."""
        proposal, work, scores, policy, p = scored
        offered = jax.vmap(self._verify)(
            proposal, scores.logits, policy, p, state.rows.keys, state.stats.rounds
        )
        count, finish_reason = cut(
            state,
            offered.tokens,
            offered.length,
            offered.finite,
            stop_sequences=self.stop_sequences,
            context_length=self.target.context_length,
        )
        text = Prefix(
            _extend(state.tokens, state.lengths, offered.tokens, count),
            state.lengths + count,
            state.rows.lengths,
        )
        positions = state.lengths[:, None] - 1 + jnp.arange(offered.path.shape[1], dtype=jnp.int32)
        hidden, states = jax.tree.map(
            lambda nodes: jnp.take_along_axis(nodes, offered.path[..., None], axis=1),
            (scores.hidden, scores.states),
        )
        seen = Seen(self.target, text, positions, count, hidden, states, offered.path, work)
        return State(
            rows=state.rows,
            tokens=text.tokens,
            lengths=text.length,
            logprobs=_extend(state.logprobs, state.emitted, offered.logprobs, count),
            sampling_logprobs=_extend(
                state.sampling_logprobs, state.emitted, offered.sampling_logprobs, count
            ),
            origins=_extend(state.origins, state.emitted, offered.origins, count),
            finish_reason=finish_reason,
            stats=jax.tree.map(
                operator.add, state.stats, _round_stats(state.active, proposal, offered, count)
            ),
            trace=state.trace and _record(state.trace, state, proposal, offered),
            top_logprobs=self._with_top_logprobs(state, scores.logits, offered.path, count),
            cache=groups.commit(state.cache, scores.entries, offered.path, count),
            draft=self.drafter.observe(state.draft, seen),
        )

    def run(
        self,
        rows: Rows,
        log: PyTree = None,
        watch: Callable[[PyTree, State, ScoredTrees, State], PyTree] | None = None,
    ) -> tuple[State, PyTree]:
        """Runs rounds until no row is active. After each round, `log` becomes `watch(log, before, scored, after)`."""
        return self.run_while(lambda state: state.active.any(), self.start(rows), log, watch)

    def run_while(
        self,
        goes_on: Callable[[State], Bool[Array, ""]],
        state: State,
        log: PyTree = None,
        watch: Callable[[PyTree, State, ScoredTrees, State], PyTree] | None = None,
        *,
        in_stages: bool = True,
    ) -> tuple[State, PyTree]:
        """Runs rounds from `state` for as long as `goes_on` holds. `log` and `watch` are as in `run`.

        Args:
            in_stages: whether an accelerator works on the used part of a large cache, at the cost of copying it.
        """

        def step(carried: tuple[State, PyTree]) -> tuple[State, PyTree]:
            before, log = carried
            after = self.advance(before, scored := self.draft_and_score(before))
            return after, log if watch is None else watch(log, before, scored, after)

        if not in_stages:
            return jax.lax.while_loop(lambda carried: goes_on(carried[0]), step, (state, log))
        capacity = groups.capacity_of(state.cache)
        return loop_in_stages(
            lambda carried: goes_on(carried[0]),
            step,
            (state, log),
            needed=lambda carried: (
                jnp.where(carried[0].active, carried[0].lengths, 0).max() + self.drafter.depth + 1
            ),
            most=capacity,
            capacity=capacity,
        )

    def result(self, state: State, batch: int) -> Result:
        """Returns the result of the first `batch` rows, which leaves out those that `padded` added."""
        starts = state.rows.lengths[:, None]
        positions = jnp.arange(state.tokens.shape[1])
        result = Result(
            tokens=jnp.take_along_axis(
                state.tokens, starts + jnp.arange(self.max_new_tokens), axis=1
            ),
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

    def capacity(self, rows: Rows) -> int:
        """Returns the positions that the caches need for whole answers to `rows`.

        A whole path must fit past the last token, since a write that overhangs the cache would be moved back.
        """
        width = rows.prompts.shape[1]
        return (
            min(width + self.max_new_tokens, max(width, self.target.context_length))
            + self.drafter.depth
            + 1
        )

    def _score(self, state: State, proposal: Proposal) -> Scores:
        if self.separate_leaves is not None:
            return score_paths(
                self.target,
                state.cache,
                proposal,
                self.drafter.layers,
                self.separate_leaves,
                self.drafter.depth,
            )
        return (score_live_nodes if self.drafter.adaptive else score_tree)(
            self.target, state.cache, proposal, self.drafter.layers
        )

    def _verify(
        self,
        proposal: Proposal,
        logits: Float[Array, "nodes vocab"],
        policy: Float[Array, "nodes vocab"],
        p: Float[Array, "nodes vocab"],
        key: Array,
        round_: Array,
    ) -> _Yield:
        """Finds one row's accepted path, and draws the token that follows it."""
        verdict = self.verifier.judge(
            proposal, p, uniforms(key, round_, Purpose.COIN, len(p))[:, 0]
        )
        chex.assert_shape(
            [verdict.node, verdict.distribution], [(), p.shape[1:]], custom_message="a verdict"
        )
        last = draw(verdict.distribution, uniforms(key, round_, Purpose.EMIT, 1)[0])
        path = proposal.path_to(verdict.node, self.drafter.depth + 1)
        accepted = proposal.depths[verdict.node]
        drafted = jnp.arange(len(path)) < accepted
        nodes = jnp.roll(path, -1)
        tokens = jnp.where(drafted, proposal.tokens[nodes], last)
        origins = jnp.where(
            proposal.earlier_siblings[nodes].any(-1), Origin.LATER_CANDIDATE, Origin.FIRST_CANDIDATE
        )
        origins = jnp.where(drafted, origins, Origin.TARGET).astype(jnp.int32)

        def normaliser_of(scores: Float[Array, "nodes vocab"]) -> Float[Array, "depth+1"]:
            return map_first(
                lambda nodes: jax.nn.logsumexp(scores[nodes], axis=-1), path, accepted + 1
            )

        normaliser = normaliser_of(logits)
        logprobs = logits[path, tokens] - normaliser
        if self.verifier.drawing is Drawing.COUPLED:
            sampling_logprobs = policy[path, tokens] - normaliser_of(policy)
        else:
            sampling_logprobs = jnp.log(p[path, tokens])
        finite = jnp.isfinite(normaliser) & ~jnp.isnan(sampling_logprobs)
        return _Yield(path, tokens, logprobs, sampling_logprobs, origins, finite, accepted + 1)

    def _with_top_logprobs(
        self, state: State, logits: Float[Array, "batch nodes vocab"], path: Array, count: Array
    ) -> TopLogprobs | None:
        """Returns the state's `top_logprobs`, extended by those at the nodes of the accepted paths."""

        def extended() -> TopLogprobs | None:
            on_path = jnp.take_along_axis(logits, path[..., None], axis=1)
            best, ids = top_k(on_path, self.top_logprobs)
            new = TopLogprobs(ids, best - jax.nn.logsumexp(on_path, axis=-1, keepdims=True))
            return jax.tree.map(
                lambda old, new: _extend(old, state.emitted, new, count), state.top_logprobs, new
            )

        if state.top_logprobs is None:
            return None
        return jax.lax.cond(
            (state.rows.wants_top_logprobs & state.active).any(),
            extended,
            lambda: state.top_logprobs,
        )


@jax.vmap
def _extend(row: Array, start: Int[Array, ""], values: Array, count: Int[Array, ""]) -> Array:
    """Writes the first `count` of `values` at `start`, wrapping around the end of `row`."""
    places = jnp.arange(len(values))
    return row.at[jnp.where(places < count, (start + places) % len(row), len(row))].set(
        values, mode="drop"
    )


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
    latest = Trace(
        jnp.where(proposal.live, proposal.tokens, -1), proposal.parents, proposal.kinds, accepted
    )
    count = state.active.astype(jnp.int32)
    return jax.tree.map(
        lambda old, new: _extend(old, state.stats.rounds, new[:, None], count), trace, latest
    )
