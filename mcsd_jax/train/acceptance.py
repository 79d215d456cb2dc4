"""A draft's acceptance rate along stored answers, with no call of the target's body."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Key

from mcsd_jax.categorical import draw_several
from mcsd_jax.models.protocol import Model, placement_of
from mcsd_jax.models.scoring import hidden_states, map_positions
from mcsd_jax.proposal import Kind, Proposal
from mcsd_jax.sampling import fit_vocabulary
from mcsd_jax.sharding import to_host
from mcsd_jax.train.answers import AnswerFolder, Answers, Split, join
from mcsd_jax.verify import without_replacement

CANDIDATES = 4


def acceptance_at_k(
    p: Float[Array, "vocab"], q: Float[Array, "vocab"], uniforms: Float[Array, "k 2"]
) -> Float[Array, "k"]:
    """An unbiased estimate of the chance that one of the first 1, 2, ... children is accepted, without replacement."""
    tokens, found = draw_several(q, uniforms, jnp.zeros(len(uniforms), bool), replace=False)
    nodes = len(tokens) + 1
    proposal = Proposal(
        tokens=jnp.pad(tokens, (1, 0)),
        parents=jnp.zeros(nodes, jnp.int32).at[0].set(-1),
        kinds=jnp.where(jnp.pad(found, (1, 0), constant_values=True), Kind.SAMPLED, Kind.VOID),
        ancestors=jnp.eye(nodes, dtype=bool).at[:, 0].set(True),
        q=jnp.broadcast_to(q, (nodes, len(q))),
    )
    # With coins that never pass, the rule reports each child's chance given that those before it failed.
    odds = without_replacement.judge(proposal, jnp.broadcast_to(p, proposal.q.shape), jnp.ones(nodes)).odds[1:]
    return (1 - jnp.cumprod(1 - odds)).at[0].set(jnp.minimum(p, q).sum())


def held_out_acceptance(target: Model, draft: Model, answers: AnswerFolder) -> Float[np.ndarray, "rows 1+k"]:
    """For each held-out answer, its length and then its sums of acceptance at each k, at temperature 1."""
    rows = (join([answers.row(*place)]) for place in answers.places(Split.HELD_OUT))
    return np.concatenate([to_host(_sums(target, draft, row, jax.random.key(row.indices[0]))) for row in rows])


def compare_acceptance(before: Float[np.ndarray, "rows 1+k"], after: Float[np.ndarray, "rows 1+k"]) -> dict[str, Any]:
    """The rates at k = 1 and k = 4, each with a 95% interval from resampling the answers in pairs."""
    resamples = np.random.default_rng(0).integers(len(before), size=(2000, len(before)))
    # The first row of each is the sample itself.
    totals = [np.array([sums.sum(0), *(sums[rows].sum(0) for rows in resamples)]) for sums in (before, after)]
    old, new = (total[:, 1:] / total[:, :1] for total in totals)

    def estimate(rates: np.ndarray) -> dict[str, Any]:
        return {
            "value": float(rates[0]),
            "interval": np.percentile(rates[1:], [2.5, 97.5]).tolist() if len(before) > 1 else None,
        }

    rates = {"before": old, "after": new, "gain": new - old}
    return {f"k={k}": {name: estimate(each[:, k - 1]) for name, each in rates.items()} for k in (1, CANDIDATES)}


@jax.jit
def _sums(target: Model, draft: Model, answer: Answers, key: Key[Array, ""]) -> Array:
    def at_positions(target: Model, draft: Model, answer: Answers, key: Array) -> Array:
        def chunk(target_hidden: Array, draft_hidden: Array, uniforms: Array) -> Array:
            p = jax.nn.softmax(target.logits(target_hidden.astype(jnp.float32)))
            q = jax.nn.softmax(fit_vocabulary(draft.logits(draft_hidden), target.vocab_size))
            return jax.vmap(jax.vmap(acceptance_at_k))(p, q, uniforms)

        draft_hidden = answer.before_each_token(hidden_states(draft, answer.sequences))
        rates = map_positions(
            chunk, answer.hidden, draft_hidden, jax.random.uniform(key, (*answer.mask.shape, CANDIDATES, 2))
        )
        return jnp.column_stack([answer.lengths, jnp.where(answer.mask[..., None], rates, 0).sum(1)])

    return placement_of(target).run(at_positions, target, draft, answer, key, batch=1)
