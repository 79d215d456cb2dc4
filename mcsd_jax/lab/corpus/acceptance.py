"""A draft's acceptance rate along stored answers, with no call of the target's body."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Key

from mcsd_jax.core.categorical import draw_several, without_picks
from mcsd_jax.core.proposal import Drawing, Kind, Proposal
from mcsd_jax.core.sampling import fit_vocabulary
from mcsd_jax.lab.corpus.intervals import ratio_of_totals
from mcsd_jax.lab.corpus.stored import AnswerFolder, Answers, Split, join
from mcsd_jax.models.protocol import Model, placement_of
from mcsd_jax.models.scoring import hidden_states, map_positions
from mcsd_jax.system.hosts import to_host
from mcsd_jax.verify import VERIFIERS, Verifier

CANDIDATES = 4


def acceptance_at_k(
    p: Float[Array, "vocab"],
    q: Float[Array, "vocab"],
    uniforms: Float[Array, "k 2"],
    verifier: Verifier = VERIFIERS["without_replacement"],
) -> Float[Array, "k"]:
    """An unbiased estimate of the chance that the root accepts one of 1, 2, ... k children."""
    count = len(uniforms)
    if verifier.drawing is not Drawing.PICKS_THEN_ONE:
        return _accepted_by_each(p, q, uniforms, jnp.zeros(count, bool), verifier)
    # Here fewer children are not a prefix of more.
    picks = (jnp.arange(k) < k - 1 for k in range(1, count + 1))
    return jnp.stack([_accepted_by_each(p, q, uniforms[: len(each)], each, verifier)[-1] for each in picks])


def _accepted_by_each(p: Array, q: Array, uniforms: Array, picks: Array, verifier: Verifier) -> Float[Array, "k"]:
    tokens, found = draw_several(q, uniforms, picks, replace=verifier.drawing is Drawing.WITH_REPLACEMENT)
    nodes, kinds = len(tokens) + 1, jnp.where(found, jnp.where(picks, Kind.FIXED, Kind.SAMPLED), Kind.VOID)
    proposal = Proposal(
        tokens=jnp.pad(tokens, (1, 0)),
        parents=jnp.zeros(nodes, jnp.int32).at[0].set(-1),
        kinds=jnp.pad(kinds, (1, 0), constant_values=Kind.FIXED),
        ancestors=jnp.eye(nodes, dtype=bool).at[:, 0].set(True),
        q=jnp.broadcast_to(without_picks(q, tokens, picks & found), (nodes, len(q))),
        bounds=((1, nodes - 1),),
    )
    # With coins that never pass, a rule reports each child's chance given that those before it failed.
    odds = verifier.judge(proposal, jnp.broadcast_to(p, proposal.q.shape), jnp.ones(nodes)).odds[1:]
    return 1 - jnp.cumprod(1 - odds)


def held_out_acceptance(target: Model, draft: Model, answers: AnswerFolder) -> Float[np.ndarray, "rows 1+k"]:
    """For each held-out answer, its length and then its sums of acceptance at each k, at temperature 1."""
    rows = (join([answers.row(*place)]) for place in answers.places(Split.HELD_OUT))
    return np.concatenate([to_host(_sums(target, draft, row, jax.random.key(row.indices[0]))) for row in rows])


def compare_acceptance(before: Float[np.ndarray, "rows 1+k"], after: Float[np.ndarray, "rows 1+k"]) -> dict[str, Any]:
    """The rates at k = 1 and k = 4, each with a 95% interval from resampling the answers in pairs."""
    sums, lengths = {"before": before, "after": after, "gain": after - before}, before[:, 0]

    def estimate(accepted: np.ndarray) -> dict[str, Any]:
        return dict(zip(("value", "interval"), ratio_of_totals(accepted, lengths), strict=True))

    return {f"k={k}": {name: estimate(each[:, k]) for name, each in sums.items()} for k in (1, CANDIDATES)}


@jax.jit
def _sums(target: Model, draft: Model, answer: Answers, key: Key[Array, ""]) -> Array:
    def at_positions(target: Model, draft: Model, answer: Answers, key: Array) -> Array:
        def chunk(target_hidden: Array, draft_hidden: Array, uniforms: Array) -> Array:
            p = jax.nn.softmax(target.logits(target_hidden.astype(jnp.float32)))
            q = jax.nn.softmax(fit_vocabulary(draft.logits(draft_hidden), target.vocab_size))
            rates = jax.vmap(jax.vmap(acceptance_at_k))(p, q, uniforms)
            return rates.at[..., 0].set(jnp.minimum(p, q).sum(-1))  # exact, for one child

        draft_hidden = answer.before_each_token(hidden_states(draft, answer.sequences))
        rates = map_positions(
            chunk, answer.hidden, draft_hidden, jax.random.uniform(key, (*answer.mask.shape, CANDIDATES, 2))
        )
        return jnp.column_stack([answer.lengths, jnp.where(answer.mask[..., None], rates, 0).sum(1)])

    return placement_of(target).run(at_positions, target, draft, answer, key, batch=1)
