"""A draft's acceptance rate along the answers of a corpus."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Key

from mcsd_jax.core.categorical import draw_several, without_picks
from mcsd_jax.core.noise import waiting_times
from mcsd_jax.core.proposal import Drawing, Kind, Proposal
from mcsd_jax.core.sampling import Sampling, policy_logits
from mcsd_jax.draft.context import draft_distribution
from mcsd_jax.lab.corpus.states import Answers
from mcsd_jax.models.protocol import Model, placement_of
from mcsd_jax.models.scoring import hidden_states
from mcsd_jax.verify import VERIFIERS, Verifier

# Under the `coupled` rule, draft and target sample with the same random noise. One draw of that noise tells only
# whether a candidate was accepted, not how likely that was. So each position averages this many draws.
_NOISE_DRAWS = 8

Distribution = Float[Array, "vocab"]
Rates = dict[str, Float[Array, "*batch k"]]


def acceptance_at_k(
    p: Distribution,
    q: Distribution,
    uniforms: Float[Array, "k 2"],
    verifier: Verifier = VERIFIERS["without_replacement"],
) -> Float[Array, "k"]:
    """Estimates, without bias, the chance that one of k candidates is accepted at one position, for each k up to
    `len(uniforms)`.

    `p` is the target's distribution and `q` the draft's. `uniforms` are the random numbers that draw the
    candidates.
    """
    count = len(uniforms)
    if verifier.drawing.shares_noise:
        return _accepted_by_shared_noise(p, q, uniforms)
    if verifier.drawing is not Drawing.PICKS_THEN_ONE:
        return _accepted_by_each(p, q, uniforms, jnp.zeros(count, bool), verifier)
    # This rule takes the draft's top k - 1 tokens and samples only the last candidate. The candidates for k are
    # thus not a prefix of those for k + 1, and each k is computed separately.
    picks = (jnp.arange(k) < k - 1 for k in range(1, count + 1))
    return jnp.stack(
        [_accepted_by_each(p, q, uniforms[: len(each)], each, verifier)[-1] for each in picks]
    )


def _accepted_by_shared_noise(
    p: Distribution, q: Distribution, uniforms: Float[Array, "k 2"]
) -> Float[Array, "k"]:
    """Estimates the acceptance rates of the `coupled` rule, in which draft and target sample with the same noise.

    The k candidates are the draft's top k tokens under that noise, and one is accepted if it is the target's own
    sample.
    """
    key = jax.random.wrap_key_data(
        jax.lax.bitcast_convert_type(uniforms[0], jnp.uint32), impl="threefry2x32"
    )
    places = jnp.arange(_NOISE_DRAWS)[None]
    times = waiting_times(key[None], jnp.ones(1, bool), places, jnp.arange(len(p)))[0]
    noisy_q = q / times
    at_pick = jnp.take_along_axis(noisy_q, (p / times).argmax(-1)[:, None], axis=1)
    ranks = (noisy_q > at_pick).sum(-1, keepdims=True)
    return ((at_pick > 0) & (ranks <= jnp.arange(len(uniforms)))).mean(0, dtype=jnp.float32)


def _accepted_by_each(
    p: Distribution,
    q: Distribution,
    uniforms: Float[Array, "k 2"],
    picks: Bool[Array, "k"],
    verifier: Verifier,
) -> Float[Array, "k"]:
    """Draws the candidates as a tree of one level, and returns the chance that one of the first 1, 2, ... k is
    accepted.

    `picks` marks those that are the draft's top tokens rather than samples.
    """
    tokens, found = draw_several(
        q, uniforms, picks, replace=verifier.drawing is Drawing.WITH_REPLACEMENT
    )
    nodes = len(tokens) + 1
    kinds = jnp.where(found, jnp.where(picks, Kind.FIXED, Kind.SAMPLED), Kind.VOID)
    proposal = Proposal(
        tokens=jnp.pad(tokens, (1, 0)),
        parents=jnp.zeros(nodes, jnp.int32).at[0].set(-1),
        kinds=jnp.pad(kinds, (1, 0), constant_values=Kind.FIXED),
        ancestors=jnp.eye(nodes, dtype=bool).at[:, 0].set(True),
        q=jnp.broadcast_to(without_picks(q, tokens, picks & found), (nodes, len(q))),
        bounds=((1, nodes - 1),),
    )
    # Uniform numbers of 1 reject every candidate. The rule then reports each candidate's chance of acceptance,
    # given that all before it were rejected.
    odds = verifier.judge(proposal, jnp.broadcast_to(p, proposal.q.shape), jnp.ones(nodes)).odds[1:]
    return 1 - jnp.cumprod(1 - odds)


@functools.partial(jax.jit, static_argnames=("rates", "k"))
def summed_acceptance(
    target: Model,
    draft: Model,
    answer: Answers,
    sampling: Sampling,
    key: Key[Array, ""],
    *,
    rates: Callable[[Distribution, Distribution, Float[Array, "k 2"]], Rates],
    k: int,
) -> Rates:
    """Sums `rates(p, q, uniforms)` over the tokens of one answer. `p` is the target's distribution, `q` the draft's."""

    def run(target: Model, draft: Model, answer: Answers, sampling: Sampling, key: Array) -> Rates:
        draft_logits = draft.logits(
            answer.before_each_token(hidden_states(draft, answer.sequences))
        )
        q = draft_distribution(draft_logits, sampling, answer.prefixes, target.vocab_size)[0]
        p = jax.nn.softmax(policy_logits(answer.logits(target), sampling, answer.prefixes))[0]
        by_token = jax.lax.map(
            lambda each: rates(*each), (p, q, jax.random.uniform(key, (len(p), k, 2), jnp.float32))
        )
        return jax.tree.map(
            lambda each: jnp.where(answer.mask[..., None], each, 0.0).sum(1), by_token
        )

    return placement_of(target).run(run, target, draft, answer, sampling, key, batch=1)
