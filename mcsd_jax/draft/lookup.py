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
# Look-up's guess is tried first, and accepting it rules out the draft model's own branches. So beside a draft model,
# look-up guesses only if at least this many tokens match earlier text.
_MIN_MATCH_BESIDE_A_TREE = 3
# If this many tokens match earlier text, look-up's guesses are worth more than a small tree from the draft model, so
# the draft model may be skipped.
_MIN_MATCH_FOR_A_TREE = 6
# If this many tokens match earlier text, the token that followed there is about as often right as wrong.
_EVEN_ODDS = 2.5


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class LookupDrafter(ChainDrafter):
    """Prompt look-up: finds the text's last tokens earlier in it, and proposes what followed, as a chain from the root.

    These guesses depend on no random draw, so they cannot bias the output.
    """

    @property
    def depth(self) -> int:
        return max(self.other.depth, GUESSES)

    @property
    def often_empty(self) -> bool:
        return not self.other.depth

    def propose(self, state: PyTree, context: Context) -> tuple[Proposal, ChainWork]:
        if not self.other.depth:
            return self.with_chain(*self.other.propose(state, context), _chain(context, 1))
        # On a CPU, a long match with earlier text replaces the wrapped drafter's tree. That is done only under
        # `coupled`, whose output does not depend on the tree. Otherwise a seed's tokens would differ between platforms.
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
        """Returns the limits on each level's width (`Proposal.bounds`), once the look-up chain is added.

        The root has one more child, and each further level of the chain has one more node with children.
        """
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
    """Returns a rough chance that the look-up chain is accepted up to each token, after a match of `matched` tokens.

    Longer matches are more reliable, and every right guess makes the match one token longer.
    """
    lengths = (matched[:, None] + jnp.arange(GUESSES)).astype(jnp.float32)
    return jnp.cumprod(lengths / (lengths + _EVEN_ODDS), axis=1)


def guess(
    tokens: Int[Array, "capacity"], length: Int[Array, ""]
) -> tuple[Int[Array, "guesses"], Int[Array, ""]]:
    """Finds the longest suffix of the text that also occurs earlier. Returns the tokens after it, and its length.

    Of equally long matches, it takes the latest.
    """
    scores = match_scores(tokens, length, context_of(tokens, length)[:_LONGEST_MATCH])
    start = scores.argmax()
    # If the guesses would run past the text's end, the text is repeating itself, so they wrap around to repeat again.
    places = start + jnp.arange(GUESSES) % jnp.maximum(length - start, 1)
    return jnp.take(tokens, places, mode="clip"), scores[start].astype(jnp.int32)
