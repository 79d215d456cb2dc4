"""Step 3 of a round: the rule accepts a path of one row's tree, and the target adds one more token."""

from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, Key

from mcsd_jax.core.categorical import draw
from mcsd_jax.core.keys import Purpose, uniforms
from mcsd_jax.core.proposal import Proposal
from mcsd_jax.decode.result import Origin
from mcsd_jax.kernels.platforms import map_first
from mcsd_jax.verify import Verifier


class Accepted(NamedTuple):
    """A round's new tokens for a row, before an end token or a length limit cuts them short.

    Attributes:
        path: the accepted nodes from the root down, padded by repeating the last. Token `i` follows node `path[i]`.
        tokens, logprobs, sampling_logprobs, origins: as in `Result`. Only the first `length` are meaningful.
        finite: false where the target's logits held a NaN or overflowed.
        length: the number of accepted candidates, plus one for the token that the target adds.
    """

    path: Int[Array, "*batch depth+1"]
    tokens: Int[Array, "*batch depth+1"]
    logprobs: Float[Array, "*batch depth+1"]
    sampling_logprobs: Float[Array, "*batch depth+1"]
    origins: Int[Array, "*batch depth+1"]
    finite: Bool[Array, "*batch depth+1"]
    length: Int[Array, "*batch"]


def accept_path(
    verifier: Verifier,
    max_depth: int,
    proposal: Proposal,
    logits: Float[Array, "nodes vocab"],
    policy: Float[Array, "nodes vocab"],
    p: Float[Array, "nodes vocab"],
    key: Key[Array, ""],
    round_: Int[Array, ""],
) -> Accepted:
    """Finds the path that the verifier accepts in one row's tree, and draws the token that follows it.

    `policy` is the target's logits after temperature and filters, and `p` its distribution, as in `ScoredTrees`.
    """
    coins = uniforms(key, round_, Purpose.COIN, len(p))[:, 0]
    verdict = verifier.judge(proposal, p, coins)
    chex.assert_shape(
        [verdict.node, verdict.distribution], [(), p.shape[1:]], custom_message="a verdict"
    )
    last_token = draw(verdict.distribution, uniforms(key, round_, Purpose.EMIT, 1)[0])

    path = proposal.path_to(verdict.node, max_depth + 1)
    accepted = proposal.depths[verdict.node]
    is_drafted = jnp.arange(len(path)) < accepted
    children = jnp.roll(path, -1)
    tokens = jnp.where(is_drafted, proposal.tokens[children], last_token)
    has_earlier_sibling = proposal.earlier_siblings[children].any(-1)
    origins = jnp.where(has_earlier_sibling, Origin.LATER_CANDIDATE, Origin.FIRST_CANDIDATE)
    origins = jnp.where(is_drafted, origins, Origin.TARGET).astype(jnp.int32)

    def logsumexp_on_path(scores: Float[Array, "nodes vocab"]) -> Float[Array, "depth+1"]:
        return map_first(lambda nodes: jax.nn.logsumexp(scores[nodes], axis=-1), path, accepted + 1)

    normaliser = logsumexp_on_path(logits)
    logprobs = logits[path, tokens] - normaliser
    if verifier.drawing.shares_noise:
        # With shared noise, `p` is one-hot at the sampled token, so the true probabilities have to come from the
        # filtered logits.
        sampling_logprobs = policy[path, tokens] - logsumexp_on_path(policy)
    else:
        sampling_logprobs = jnp.log(p[path, tokens])
    finite = jnp.isfinite(normaliser) & ~jnp.isnan(sampling_logprobs)
    return Accepted(path, tokens, logprobs, sampling_logprobs, origins, finite, accepted + 1)
