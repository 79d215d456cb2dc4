"""Look-up drafts: guess that the text goes on as it did after the longest earlier match of its end."""

import dataclasses
import itertools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PyTree

from mcsd_jax.core.proposal import Bounds, Drawing, Proposal
from mcsd_jax.draft.chain import GUESSES, Chain, ChainDrafter, ChainWork
from mcsd_jax.draft.context import Context
from mcsd_jax.draft.matching import context_of, match_scores
from mcsd_jax.kernels.platforms import by_platform

_LONGEST_MATCH = 8
# An accepted guess shuts out a model's own tree, so beside one it takes a longer match.
_MIN_MATCH_BESIDE_A_TREE = 3
# From this length on, the guesses are worth more than a small tree and its draft calls.
_MIN_MATCH_FOR_A_TREE = 6
# After a match of this many tokens, the next guess is about as often right as wrong.
_EVEN_ODDS = 2.5


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class LookupDrafter(ChainDrafter):
    """Hangs its guesses from the root. They do not depend on any random draw, so they cannot bias the output."""

    @property
    def depth(self) -> int:  # type: ignore[override]
        return max(self.other.depth, GUESSES)

    def propose(self, state: PyTree, context: Context) -> tuple[Proposal, ChainWork]:
        if not self.other.depth:
            return self.with_chain(*self.other.propose(state, context), _chain(context, 1))
        # Under another rule, the platform would decide which tokens a seed gives.
        is_coupled = context.drawing is Drawing.COUPLED
        replaces = by_platform(lambda platform: is_coupled and not platform.cheap_nodes, jnp.bool)
        chain = _chain(
            context, jnp.where(replaces, _MIN_MATCH_FOR_A_TREE, _MIN_MATCH_BESIDE_A_TREE)
        )
        rests = replaces & chain.live[:, 0]
        proposal, work = self.other.propose(
            state, dataclasses.replace(context, active=context.active & ~rests)
        )
        proposal, work = self.with_chain(proposal, work, chain)
        # Where the other drafter rested, it has not even seen the root.
        return proposal, work._replace(origins=jnp.where(rests[:, None], -1, work.origins))

    def bounds(self, proposal: Proposal) -> Bounds:
        """The root gets one more child, and each level of the chain one more parent."""
        bounds = proposal.level_bounds
        (_, of_root), *deeper = itertools.chain(bounds, [(0, 0)] * (GUESSES - len(bounds)))
        chained = [
            (parents + (level < GUESSES), max(most, 1))
            for level, (parents, most) in enumerate(deeper, 1)
        ]
        return ((1, of_root + 1), *chained)


def _chain(context: Context, min_match: Int[Array, ""] | int) -> Chain:
    tokens, matched = jax.vmap(guess)(context.text.tokens, context.text.length)
    is_long = (matched[:, None] >= min_match) & (jnp.arange(GUESSES) < 2 * matched[:, None])
    live = is_long & (_chances(matched) >= context.node_threshold[:, None])
    return Chain(jnp.zeros_like(matched), jnp.where(live, tokens, 0), live)


def _chances(matched: Int[Array, "batch"]) -> Float[Array, "batch guesses"]:
    """Returns a rough chance that each guess is accepted. Every right guess makes the match one token longer."""
    lengths = (matched[:, None] + jnp.arange(GUESSES)).astype(jnp.float32)
    return jnp.cumprod(lengths / (lengths + _EVEN_ODDS), axis=1)


def guess(
    tokens: Int[Array, "capacity"], length: Int[Array, ""]
) -> tuple[Int[Array, "guesses"], Int[Array, ""]]:
    """Returns the tokens that followed the longest match, or the latest of several, and the length of that match."""
    scores = match_scores(tokens, length, context_of(tokens, length)[:_LONGEST_MATCH])
    start = scores.argmax()
    # A match near the end is a repetition, which is taken to go on.
    places = start + jnp.arange(GUESSES) % jnp.maximum(length - start, 1)
    return jnp.take(tokens, places, mode="clip"), scores[start].astype(jnp.int32)
