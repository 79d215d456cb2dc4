"""Drafts that cost nothing: the tokens that a constraint forces, such as the next key of a JSON object."""

import dataclasses

import jax
from jaxtyping import PyTree

from mcsd_jax.core.proposal import Proposal
from mcsd_jax.draft.chain import GUESSES, Chain, ChainDrafter, ChainWork
from mcsd_jax.draft.context import Context


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ForcedDrafter(ChainDrafter):
    """Adds to one round's trees the tokens that a constraint forces, such as the next key of a JSON object.

    Where they are attached depends on the tokens that were drafted. That would bias most verifiers, so this is exact
    only under `coupled`.
    """

    forced: Chain

    @property
    def depth(self) -> int:
        return self.other.depth + GUESSES

    def propose(self, state: PyTree, context: Context) -> tuple[Proposal, ChainWork]:
        return self.with_chain(*self.other.propose(state, context), self.forced)

    def bounds(self, proposal: Proposal) -> None:
        return None
