"""The paper's baseline: draw a token from `p`, and accept the first child that equals it."""

import dataclasses

import jax.numpy as jnp
from jaxtyping import Array, Float

from mcsd_jax.core.proposal import Kind, Proposal
from mcsd_jax.verify.base import Verdict
from mcsd_jax.verify.walk import walk


def judge(
    proposal: Proposal, p: Float[Array, "nodes vocab"], coins: Float[Array, "nodes"]
) -> Verdict:
    """Accepts a child only when the target's own sample is the same token, and ignores the draft's distribution."""
    fixed = dataclasses.replace(proposal, kinds=jnp.where(proposal.live, Kind.FIXED, Kind.VOID))
    return walk(fixed, p, coins, next_q=lambda q, _: q)
