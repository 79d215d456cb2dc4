"""Plain decoding: a tree that is only its root."""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import PyTree

from mcsd_jax.core.proposal import Kind, Proposal
from mcsd_jax.core.tree import Tree
from mcsd_jax.draft.base import Drafter
from mcsd_jax.draft.context import Context
from mcsd_jax.models.prefill import Observer, Seen


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class NoDrafter(Drafter):
    """Proposes nothing, so that each round emits one token from the target."""

    size = 1
    depth = 0

    def propose(self, state: PyTree, context: Context) -> tuple[Proposal, None]:
        root = context.root
        q = jnp.zeros((len(root), 1, context.target.vocab_size), jnp.float32)
        return Proposal.of(Tree([-1]), root, jnp.full_like(root, Kind.FIXED), q), None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ObservingDrafter(NoDrafter):
    """Proposes nothing, but keeps a paused drafter's state up to date, so that speculation can start again later."""

    observer: Observer

    @property
    def state_owner(self) -> Observer:
        return self.observer

    @property
    def layers(self) -> tuple[int, ...]:
        return self.observer.layers

    def init(self, batch: int, capacity: int) -> PyTree:
        return self.observer.init(batch, capacity)

    def observe(self, state: PyTree, seen: Seen) -> PyTree:
        return self.observer.observe(state, seen._replace(path=None, work=None))
