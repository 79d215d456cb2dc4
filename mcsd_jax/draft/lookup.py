"""Look-up drafts: guess that the text goes on as it did after the longest earlier match of its end."""

import dataclasses
import itertools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from mcsd_jax.core.proposal import Bounds, Proposal
from mcsd_jax.draft.chain import GUESSES, Chain, ChainDrafter
from mcsd_jax.draft.context import Context

_LONGEST_MATCH = 8


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class LookupDrafter(ChainDrafter):
    """Hangs its guesses from the root. They do not depend on any random draw, so they cannot bias the output."""

    @property
    def depth(self) -> int:  # type: ignore[override]
        return max(self.other.depth, GUESSES)

    def chain(self, proposal: Proposal, context: Context) -> Chain:
        # An accepted guess shuts out a model's own tree, so beside one it takes a longer match.
        shortest, text = 3 if self.other.depth else 1, context.text
        return Chain(jnp.zeros_like(text.length), *jax.vmap(guess, (0, 0, None))(text.tokens, text.length, shortest))

    def bounds(self, proposal: Proposal) -> Bounds:
        """The root gets one more child, and each level of the chain one more parent."""
        bounds = proposal.level_bounds
        (_, of_root), *deeper = itertools.chain(bounds, [(0, 0)] * (GUESSES - len(bounds)))
        chained = [(parents + (level < GUESSES), max(most, 1)) for level, (parents, most) in enumerate(deeper, 1)]
        return ((1, of_root + 1), *chained)


def guess(
    tokens: Int[Array, "capacity"], length: Int[Array, ""], shortest: int
) -> tuple[Int[Array, "guesses"], Bool[Array, "guesses"]]:
    """Returns the tokens that followed the longest match, or the latest of several, and which of them to propose."""
    ends, back = jnp.arange(len(tokens))[:, None], jnp.arange(_LONGEST_MATCH)
    same = (ends >= back) & (ends < length - 1) & (tokens[ends - back] == tokens[length - 1 - back])
    matched = jnp.cumprod(same, axis=1).sum(1)
    end = (matched * len(tokens) + ends[:, 0]).argmax()
    # A match near the end is a repetition, which is taken to go on.
    places = end + 1 + jnp.arange(GUESSES) % jnp.maximum(length - 1 - end, 1)
    live = (matched[end] >= shortest) & (jnp.arange(GUESSES) < 2 * matched[end])
    return jnp.where(live, jnp.take(tokens, places, mode="clip"), 0), live
