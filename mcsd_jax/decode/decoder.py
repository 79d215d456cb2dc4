"""`Decoder`: the loop of speculative decoding, and the four steps of each round.

1. Draft: the drafter proposes a tree of candidate tokens (`Decoder.propose`).
2. Score: the target computes logits for every node in one call (`score.py`).
3. Verify: the rule accepts one path of the tree (`accept.py`).
4. Commit: the text and the caches keep that path (`commit.py`).
"""

import dataclasses
import functools
import math
from collections.abc import Callable

import chex
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int, PyTree

from mcsd_jax.core.constraints import Lookahead
from mcsd_jax.core.keys import row_keys
from mcsd_jax.core.noise import waiting_times
from mcsd_jax.core.proposal import Kind, Proposal
from mcsd_jax.core.sampling import node_prefixes, policy_logits
from mcsd_jax.core.shared_arrays import map_rows
from mcsd_jax.decode.accept import accept_path
from mcsd_jax.decode.commit import commit
from mcsd_jax.decode.ending import reason_at_start
from mcsd_jax.decode.result import Result, Stats, TopLogprobs, Trace
from mcsd_jax.decode.score import (
    ScoredTrees,
    Scores,
    one_hot_picks,
    score_live_nodes,
    score_paths,
    score_tree,
)
from mcsd_jax.decode.state import Rows, State
from mcsd_jax.draft.base import Drafter
from mcsd_jax.draft.context import Context, DrawRequest, Tokens, sample_children
from mcsd_jax.models.cache import groups
from mcsd_jax.models.cache.stages import loop_in_stages
from mcsd_jax.models.prefill import prefill
from mcsd_jax.models.protocol import Model, placement_of
from mcsd_jax.system.errors import InputError
from mcsd_jax.verify import Verifier

_STATIC = {"static": True}
_RANDOM_SAMPLER = jax.tree_util.Partial(sample_children)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Decoder:
    """A target, a drafter and a verifier, ready to decode. Call `start`, then `run_while`, then `result`.

    Attributes:
        max_new_tokens: how many new tokens the state has room for in each row.
        trace: whether the state records each round's tree.
        separate_leaves: if set, the paths to these nodes are scored as separate sequences, without tree attention.
        top_logprobs: how many of the likeliest tokens the state records at each step.
        tail_rows: if set, speculation starts only once this few rows are still running. The engine and `generate` act
            on it; this class does not.
        stop_sequences: runs of ids that end any row, padded on the left.
        sampler: draws a drafter's tokens, given the rows' keys and round numbers. `check_drafter` and `lab.replay`
            replace it, to dictate which tokens are drawn.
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
        """Prefills all but the last token of each prompt. That token is the root of the first round's tree.

        Each group of `samples` rows has one prompt, which is prefilled once.
        """
        state = self.before_prefill(self.padded(rows, samples))
        caches = prefill(self.target, *state.to_prefill(samples), self.capacity(rows), self.drafter)
        return state.with_caches(groups.repeated(caches, samples) if samples > 1 else caches)

    def padded(self, rows: Rows, samples: int = 1) -> Rows:
        """Gives each row its own key, and pads the batch with idle rows so that a mesh can split it evenly."""
        placement = placement_of(self.target)
        batch = len(rows.prompts)
        rows = dataclasses.replace(rows, keys=row_keys(rows.keys, batch))
        extra = -batch % math.lcm(samples, placement.data_ways)
        if extra:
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
        tokens = jnp.pad(prompts, ((0, 0), (0, self.max_new_tokens)), constant_values=-1)
        origins = jnp.full_like(blank, -1, jnp.int32)
        trace = None
        if self.trace:
            trace = Trace(void, void, jnp.full_like(void, Kind.VOID), void >= 0)
        top_logprobs = None
        if self.top_logprobs:
            top_logprobs = TopLogprobs(jnp.full_like(top, -1, jnp.int32), top)
        return State(
            rows=rows,
            tokens=tokens,
            lengths=rows.lengths,
            logprobs=blank,
            sampling_logprobs=blank,
            origins=origins,
            finish_reason=finish_reason,
            stats=Stats.zeros(zeros),
            trace=trace,
            top_logprobs=top_logprobs,
            cache=None,
            draft=None,
        )

    def propose(self, state: State, lookahead: Lookahead | None = None) -> tuple[Proposal, PyTree]:
        """Returns the drafter's tree for each row, and scratch arrays that its `observe` gets after verification."""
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
        shares_noise = self.verifier.drawing.shares_noise
        p = one_hot_picks(state, proposal, policy) if shares_noise else jax.nn.softmax(policy)
        return ScoredTrees(proposal, work, scores, policy, p)

    def advance(self, state: State, scored: ScoredTrees) -> State:
        """Runs the second half of a round: the verifier accepts a path, which is committed to the text and caches."""
        accept_in_row = functools.partial(accept_path, self.verifier, self.drafter.depth)
        accepted = jax.vmap(accept_in_row)(
            scored.proposal,
            scored.scores.logits,
            scored.policy,
            scored.p,
            state.rows.keys,
            state.stats.rounds,
        )
        return commit(self.target, self.drafter, state, scored, accepted, self.stop_sequences)

    def run(
        self,
        rows: Rows,
        log: PyTree = None,
        watch: Callable[[PyTree, State, ScoredTrees, State], PyTree] | None = None,
    ) -> tuple[State, PyTree]:
        """Prefills `rows`, and runs rounds until all have finished. Returns the last state and `log`.

        `watch` lets a caller collect data inside the loop: after each round, `log` becomes `watch(log, state_before,
        scored_trees, state_after)`.
        """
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
            in_stages: whether an accelerator starts on a small copy of the KV cache, and moves to larger ones as the
                rows grow. Attention there reads a whole cache, so this is faster for short rows, at the cost of the
                copies.
        """

        def step(carried: tuple[State, PyTree]) -> tuple[State, PyTree]:
            before, log = carried
            scored = self.draft_and_score(before)
            after = self.advance(before, scored)
            return after, log if watch is None else watch(log, before, scored, after)

        def continues(carried: tuple[State, PyTree]) -> Bool[Array, ""]:
            return goes_on(carried[0])

        def positions_needed(carried: tuple[State, PyTree]) -> Int[Array, ""]:
            state, _ = carried
            longest = jnp.where(state.active, state.lengths, 0).max()
            return longest + self.drafter.depth + 1

        if not in_stages:
            return jax.lax.while_loop(continues, step, (state, log))
        capacity = groups.capacity_of(state.cache)
        return loop_in_stages(
            continues, step, (state, log), needed=positions_needed, most=capacity, capacity=capacity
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
        """Returns how many positions the KV caches need, to hold the longest possible answers to `rows`.

        There is room for a tree's full depth past the last token. Without it, XLA would shift a write that runs off the
        end back inside the array, over valid entries.
        """
        width = rows.prompts.shape[1]
        limit = max(width, self.target.context_length)
        longest_text = min(width + self.max_new_tokens, limit)
        return longest_text + self.drafter.depth + 1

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
        if self.drafter.adaptive:
            return score_live_nodes(self.target, state.cache, proposal, self.drafter)
        return score_tree(self.target, state.cache, proposal, self.drafter.layers)
