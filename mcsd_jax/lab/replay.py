"""Works out the rounds that a plan would have taken to produce a stored answer, without running the target.

The real drafter runs, and the target is replaced by a script that always predicts the stored answer's next token.
This gives the exact rounds for a greedy answer, and for an answer that was sampled under the `coupled` rule and is
replayed under it.

Under other rules the sampled token depends on the candidates, so the candidates must be drawn conditional on that
token. With `p` the target's distribution and `q` the draft's, the paper's rule implies that the answer's token `x`
was the next candidate with probability `min(1, q[x] / p[x])`. Otherwise the candidate was a rejected one, drawn in
proportion to `max(q - p, 0)`. The counts then have the same distribution as in a real run, and the plans that are
compared share both the text and the random numbers.
"""

import dataclasses
import operator
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PyTree, UInt16

from mcsd_jax.core.categorical import draw
from mcsd_jax.core.keys import Purpose, uniforms
from mcsd_jax.core.proposal import Proposal
from mcsd_jax.core.sampling import Prefix, Sampling, policy_logits
from mcsd_jax.core.sharding import Placement
from mcsd_jax.core.subset import widened
from mcsd_jax.decode.arguments import make_rows
from mcsd_jax.decode.decoder import Decoder
from mcsd_jax.decode.plan import Plan
from mcsd_jax.decode.result import Stats
from mcsd_jax.decode.score import ScoredTrees
from mcsd_jax.decode.state import Rows, State
from mcsd_jax.draft.base import Drafter
from mcsd_jax.draft.context import Context, DrawRequest, Tokens
from mcsd_jax.engine.shapes import prompt_keys
from mcsd_jax.lab.corpus.states import Answers, unpacked
from mcsd_jax.models.cache import groups
from mcsd_jax.models.cache.full import Cache, KeyValues
from mcsd_jax.models.prefill import Caches, Seen
from mcsd_jax.models.protocol import Model, feed, placement_of
from mcsd_jax.system.errors import InputError
from mcsd_jax.system.hosts import to_host
from mcsd_jax.verify import (
    VERIFIERS,
    Verifier,
    coupled,
    naive,
)
from mcsd_jax.verify.base import residual, without

_STATIC = {"static": True}
_CONDITIONABLE_RULES = ("without_replacement", "with_replacement")


def replay(
    decoder: Decoder,
    answers: Answers,
    sampling: Sampling,
    plan: Plan,
    seed: int,
    draft_sampling: Sampling | None = None,
    states: UInt16[np.ndarray, "batch width packed"] | None = None,
    eos_ids: Sequence[int] | None = None,
) -> Stats:
    """Works out the rounds in which `plan` would have decoded the stored `answers`, which were made with `sampling`.

    Returns the statistics of every round: each field has the shape `[batch, max_new_tokens]`, with one column per
    round.

    A drafter such as EAGLE-3 also needs `states`, the target's hidden states along the answers, from `Corpus.states`.
    """
    target = decoder.target
    sampler = decoder.sampler
    batch = len(answers.starts)
    check_replayable(decoder, sampling)
    rows = make_rows(
        decoder,
        answers.sequences,
        lengths=answers.starts,
        # Under the `coupled` rule the draft shares the target's random noise, so it needs the same keys that sampled
        # the answers. Other rules need independent keys.
        key=prompt_keys(
            [seed if plan.is_drafter_invariant else seed + 1] * batch, answers.indices.tolist()
        ),
        sampling=sampling,
        draft_sampling=draft_sampling,
        stop_threshold=plan.stop_threshold,
        node_threshold=plan.node_threshold,
        budgets=answers.lengths,
        eos_ids=eos_ids,
    )
    # A greedy draft always proposes its top tokens, so it has no random draws to condition on the answer.
    if _answer_depends_on_candidates(decoder, sampling) and not np.all(rows.draft_sampling.greedy):
        sampler = jax.tree_util.Partial(
            _draw_given_answer,
            answers.sequences,
            _target_distribution(target, answers, rows.sampling),
        )
    scripted = dataclasses.replace(
        decoder,
        target=_ScriptedTarget(
            answers.sequences, target.vocab_size, target.context_length, placement_of(target)
        ),
        drafter=decoder.drafter
        if states is None
        else _WithStoredStates(decoder.drafter, target, answers.sequences, states),
        sampler=sampler,
        verifier=Verifier(decoder.verifier.drawing, naive.judge),
        separate_leaves=None,
    )
    unfiltered = Sampling(temperature=1.0 - rows.sampling.greedy).for_batch(batch)
    return to_host(
        _rounds(
            scripted, dataclasses.replace(rows, sampling=unfiltered, eos_ids=rows.eos_ids[:, :0])
        )
    )


def check_replayable(decoder: Decoder, sampling: Sampling) -> None:
    """Raises if sampled answers cannot be replayed under the decoder's verification rule.

    Most rules need candidates that are drawn conditional on the stored answer, which we can do only for some.
    """
    if _answer_depends_on_candidates(decoder, sampling) and decoder.verifier not in [
        VERIFIERS[name] for name in _CONDITIONABLE_RULES
    ]:
        raise InputError(
            f"sampled answers can be replayed only with coupled, naive, {', '.join(_CONDITIONABLE_RULES)}"
        )


def _answer_depends_on_candidates(decoder: Decoder, sampling: Sampling) -> bool:
    """Returns whether the token that is emitted depends on which candidates were drawn.

    If so, a replay must draw the candidates conditional on the stored token.
    """
    return not np.all(sampling.for_batch(1).greedy) and decoder.verifier.judge not in (
        naive.judge,
        coupled.judge,
    )


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _ScriptedTarget:
    """A fake target for a replay, which reproduces stored answers without running a model.

    At each position it gives probability 1 to the next token of the stored `sequences`, whatever tokens it is fed.
    """

    sequences: Int[Array, "batch width"]
    vocab_size: int = dataclasses.field(metadata=_STATIC)
    context_length: int = dataclasses.field(metadata=_STATIC)
    placement: Placement = dataclasses.field(metadata=_STATIC)
    eos_ids = ()

    def __call__(
        self, tokens: Array, positions: Array, mask: Array, cache: Cache | None
    ) -> tuple[Array, KeyValues]:
        # A prefill may pass fewer rows than the batch has. Its outputs are never read, so it is enough that the
        # shapes match.
        rows = self.sequences[: len(tokens)]
        following = jnp.take_along_axis(rows, positions + 1, axis=1, mode="clip").clip(0)
        return following[..., None], KeyValues.nothing(*tokens.shape)

    def logits(self, hidden: Array) -> Array:
        return jnp.where(hidden == jnp.arange(self.vocab_size), 0.0, -jnp.inf)

    def init_cache(self, batch: int, capacity: int) -> Cache:
        return Cache.empty(layers=1, batch=batch, heads=1, capacity=capacity, head_dim=1)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _WithStoredStates(Drafter):
    """Wraps the drafter `other`, which reads the target's hidden states.

    A replay's fake target, `_ScriptedTarget`, has no hidden states, so this gives the drafter the real target and the
    states that were stored along the answers.

    If that drafter reads the target's KV cache, the target runs along the answers again to fill one.
    """

    other: Drafter
    target: Model
    sequences: Int[Array, "batch width"]
    states: UInt16[Array | np.ndarray, "batch width packed"]

    @property
    def size(self) -> int:  # type: ignore[override]
        return self.other.size

    @property
    def depth(self) -> int:  # type: ignore[override]
        return self.other.depth

    def init(self, batch: int, capacity: int) -> Caches:
        reads_cache = getattr(self.other.state_owner, "reads_cache", False)
        return Caches(
            self.target.init_cache(batch, capacity) if reads_cache else None,
            self.other.init(batch, capacity),
        )

    def propose(self, state: Caches, context: Context) -> tuple[Proposal, PyTree]:
        return self.other.propose(
            state.draft, dataclasses.replace(context, target=self.target, cache=state.cache)
        )

    def observe(self, state: Caches, seen: Seen) -> Caches:
        # A prefill may pass one row at a time, without its index in the batch. So each row is matched to a stored
        # sequence that begins with the same tokens. Any match will do, since equal prefixes have equal states.
        width = self.sequences.shape[1]
        later = jnp.arange(width) >= seen.text.length[:, None, None]
        rows = ((seen.text.tokens[:, None, :width] == self.sequences) | later).all(-1).argmax(-1)
        states, hidden = unpacked(
            self.states[rows[:, None], seen.positions], len(self.other.layers)
        )
        cache = state.cache
        if cache is not None:
            tokens = jnp.take_along_axis(seen.text.tokens, seen.positions, axis=1, mode="clip")
            cache = groups.append(
                cache, feed(self.target, tokens, seen.positions, None, cache).entries, seen.counts
            )
        seen = seen._replace(target=self.target, hidden=hidden, states=tuple(states))
        return Caches(cache, self.other.observe(state.draft, seen))


def _draw_given_answer(
    sequences: Int[Array, "batch width"],
    p: Float[Array, "batch new vocab"],
    keys: Array,
    rounds: Array,
    request: DrawRequest,
) -> Tokens:
    """Draws the candidates of one level of the tree, in place of the usual sampler.

    At a node whose path agrees with the stored answer, the children are drawn conditional on the answer's next token,
    so that the replay accepts tokens as often as a real run would. The module's docstring has the formula. At other
    nodes they are drawn from `q` as usual.
    """
    _, nodes, children = request.picks.shape

    def at_row(
        q: Array, prefix: Prefix, sequence: Array, p: Array, key: Array, round_: Array
    ) -> Tokens:
        def at_node(q: Array, prefix: Prefix, number: Array) -> Tokens:
            same = (prefix.tokens[: len(sequence)] == sequence) | (
                jnp.arange(len(sequence)) >= prefix.length
            )
            following = sequence.at[prefix.length].get(mode="fill")
            place = prefix.length - prefix.prompt_length
            on_answer = same.all() & (following >= 0)
            # At a node whose path matches the stored answer, the random numbers depend only on the position, so that
            # every plan uses the same ones. They come from the verifier's random stream. A replay leaves that stream
            # unused, since its fake target gives one token probability 1.
            numbers = jnp.where(
                on_answer,
                uniforms(key, place, Purpose.COIN, 2 * children),
                uniforms(
                    key,
                    round_,
                    Purpose.DRAFT,
                    2 * children,
                    first=2 * (request.first + number * children),
                ),
            )

            def child(
                state: tuple[Array, Array, Array], numbers: Array
            ) -> tuple[PyTree, tuple[Array, Array]]:
                p, q, is_still_to_come = state
                hit = is_still_to_come & (numbers[0] * p[following] < q[following])
                drawn = jnp.where(
                    hit,
                    following,
                    draw(jnp.where(is_still_to_come, jnp.maximum(q - p, 0), q), numbers[2:]),
                )
                rest = q if request.replace else without(q, drawn)
                return (residual(p, q), rest, is_still_to_come & ~hit), (drawn, q[drawn] > 0)

            return jax.lax.scan(child, (p[place], q, on_answer), numbers.reshape(children, 4))[1]

        return jax.vmap(at_node)(q, prefix, jnp.arange(nodes))

    return jax.vmap(at_row)(
        widened(request.q, request.subset), request.prefixes(), sequences, p, keys, rounds
    )


@jax.jit
def _target_distribution(
    target: Model, answers: Answers, sampling: Sampling
) -> Float[Array, "batch new vocab"]:
    """Returns the distribution `p` from which the target sampled each token of the answers."""

    def run(target: Model, answers: Answers, sampling: Sampling) -> Array:
        return jax.nn.softmax(policy_logits(answers.logits(target), sampling, answers.prefixes))

    return placement_of(target).run(run, target, answers, sampling, batch=len(answers.starts))


@jax.jit
def _rounds(decoder: Decoder, rows: Rows) -> Stats:
    """Runs the decoding loop, and records what each round adds to each row's statistics."""

    def run(decoder: Decoder, rows: Rows) -> Stats:
        def watch(log: Stats, before: State, _: ScoredTrees, after: State) -> Stats:
            added = jax.tree.map(operator.sub, after.stats, before.stats)
            return jax.tree.map(
                lambda old, new: old.at[:, before.stats.rounds.max()].set(new[: len(old)]),
                log,
                added,
            )

        blank = jnp.zeros((len(rows.prompts), decoder.max_new_tokens), jnp.int32)
        return decoder.run(rows, Stats.zeros(blank), watch)[1]

    return placement_of(decoder.target).run(run, decoder, rows, batch=len(rows.prompts))
