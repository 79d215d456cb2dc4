"""Drafts that cost nothing: the tokens that a constraint forces, such as the next key of a JSON object."""

import dataclasses

import jax
import jax.numpy as jnp

from mcsd_jax.core.constraints import forced_tokens
from mcsd_jax.core.proposal import Proposal
from mcsd_jax.core.sampling import node_prefixes
from mcsd_jax.draft.chain import GUESSES, Chain, ChainDrafter
from mcsd_jax.draft.context import Context


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ForcedDrafter(ChainDrafter):
    """Continues the other drafter's leading path, which takes each node's first child, with the tokens forced there.

    Where the chain hangs depends on what was drafted, so this is exact only under `coupled`.
    """

    @property
    def depth(self) -> int:  # type: ignore[override]
        return self.other.depth + GUESSES

    def chain(self, proposal: Proposal, context: Context) -> Chain:
        assert context.tickets is not None
        is_first = proposal.live & ~proposal.earlier_siblings.any(-1)
        is_leading = (is_first[:, None] | ~proposal.ancestors).all(-1)
        end = jnp.where(is_leading, proposal.depths, -1).argmax(-1).astype(jnp.int32)
        path = jnp.take_along_axis(proposal.ancestors, end[:, None, None], axis=1)
        prefixes = node_prefixes(
            context.text, proposal.tokens, context.text.length[:, None] - 1 + proposal.depths, path
        )
        forced = forced_tokens(context.tickets, prefixes, GUESSES)[:, 0]
        return Chain(end, forced.clip(0), forced >= 0)

    def bounds(self, proposal: Proposal) -> None:
        return None
