"""Look-up drafts: find the text's last tokens earlier in it, and guess what followed there."""

import dataclasses
import itertools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PyTree

from mcsd_jax.core.proposal import Bounds, Proposal
from mcsd_jax.draft.chain import GUESSES, Chain, ChainDrafter, ChainWork
from mcsd_jax.draft.context import Context
from mcsd_jax.draft.matching import context_of, match_scores
from mcsd_jax.kernels.platforms import by_platform

_LONGEST_MATCH = 8
# Accepting a guess rules out the draft model's own branches. So beside a draft model, we guess only after a match of
# this many tokens.
_MIN_MATCH_BESIDE_A_TREE = 3
# After a match this long, the guesses are worth more than a small tree and its draft calls, and may replace them.
_MIN_MATCH_FOR_A_TREE = 6
# After a match of this many tokens, the next guess is about as often right as wrong.
_EVEN_ODDS = 2.5


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class LookupDrafter(ChainDrafter):
    """Adds look-up guesses below the root. They depend on no random draw, so they cannot bias the output."""

    @property
    def depth(self) -> int:
        return max(self.other.depth, GUESSES)

    def propose(self, state: PyTree, context: Context) -> tuple[Proposal, ChainWork]:
        if not self.other.depth:
            return self.with_chain(*self.other.propose(state, context), _chain(context, 1))
        # On a CPU, a long match skips the other drafter. That is done only if the rule's output does not depend on the
        # tree, or a seed's tokens would differ between platforms.
        shares_noise = context.drawing.shares_noise
        replaces_tree = by_platform(
            lambda platform: shares_noise and not platform.cheap_nodes, jnp.bool
        )
        chain = _chain(
            context, jnp.where(replaces_tree, _MIN_MATCH_FOR_A_TREE, _MIN_MATCH_BESIDE_A_TREE)
        )
        skips_tree = replaces_tree & chain.live[:, 0]
        proposal, work = self.other.propose(
            state, dataclasses.replace(context, active=context.active & ~skips_tree)
        )
        proposal, work = self.with_chain(proposal, work, chain)
        # Where the other drafter was skipped, it has no keys or values even for the root, so every node is marked as
        # unseen by it.
        return proposal, work._replace(origins=jnp.where(skips_tree[:, None], -1, work.origins))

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
    """Finds the longest earlier match of the text's end. Returns the tokens that followed it, and its length.

    Of equally long matches, it takes the latest.
    """
    scores = match_scores(tokens, length, context_of(tokens, length)[:_LONGEST_MATCH])
    start = scores.argmax()
    # If the guesses would run past the text's end, the text is repeating itself, so they wrap around to repeat again.
    places = start + jnp.arange(GUESSES) % jnp.maximum(length - start, 1)
    return jnp.take(tokens, places, mode="clip"), scores[start].astype(jnp.int32)
