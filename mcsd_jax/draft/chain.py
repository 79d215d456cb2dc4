"""Adds a chain of guessed tokens, which cost no call of a model, to another drafter's tree."""

import abc
import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int, PyTree

from mcsd_jax.core.proposal import Bounds, Kind, Proposal
from mcsd_jax.draft.base import Drafter
from mcsd_jax.kernels.platforms import update_if
from mcsd_jax.models.prefill import Observer, Seen

GUESSES = 7  # With the root they make 8 nodes.


class Chain(NamedTuple):
    """A run of tokens guessed without a model, as by prompt look-up, to attach to a drafted tree.

    The run starts as the first child of the node `parent`. Tokens whose `live` is false are padding.
    """

    parent: Int[Array, "*batch"]
    tokens: Int[Array, "*batch guesses"]
    live: Bool[Array, "*batch guesses"]


class ChainWork(NamedTuple):
    work: PyTree  # This is the other drafter's work.
    # This is each node's index in the wrapped drafter's own tree, or -1 if that drafter never saw the node.
    origins: Int[Array, "batch size"]


@dataclasses.dataclass(frozen=True)
class ChainDrafter(Drafter):
    """Wraps the drafter `other`, and adds to its tree a chain of tokens guessed without a model, as by look-up.

    A subclass's `propose` finds the guesses, and calls `with_chain`.
    """

    other: Drafter
    adaptive = True

    @abc.abstractmethod
    def bounds(self, proposal: Proposal) -> Bounds | None:
        """Returns the limits on the tree's width (`Proposal.bounds`) once the chain is added to `proposal`."""

    @property
    def size(self) -> int:
        return self.other.size + GUESSES

    @property
    def layers(self) -> tuple[int, ...]:
        return self.other.layers

    @property
    def state_owner(self) -> Observer:
        return self.other.state_owner

    def init(self, batch: int, capacity: int) -> PyTree:
        return self.other.init(batch, capacity)

    def with_chain(
        self, proposal: Proposal, work: PyTree, chain: Chain
    ) -> tuple[Proposal, ChainWork]:
        """Returns the wrapped drafter's `proposal` with `chain` added, and the scratch arrays that `observe` needs."""
        grafted, origins = jax.vmap(_graft)(proposal, chain)
        return dataclasses.replace(grafted, bounds=self.bounds(proposal)), ChainWork(work, origins)

    def observe(self, state: PyTree, seen: Seen) -> PyTree:
        if seen.path is None:
            return self.other.observe(state, seen)
        path = jnp.take_along_axis(seen.work.origins, seen.path, axis=1)
        # This is a row's number of new tokens if its accepted path includes a token of the added chain, and otherwise
        # 0.
        guessed = jnp.where((path < 0).any(-1), seen.counts, 0)
        positions, hidden, states, path = jax.tree.map(
            lambda array: array[:, : self.other.depth + 1],
            (seen.positions, seen.hidden, seen.states, path.clip(0)),
        )
        from_tree = Seen(
            seen.target,
            seen.text,
            positions,
            seen.counts - guessed,
            hidden,
            states,
            path,
            seen.work.work,
        )
        # The wrapped drafter has no keys or values for the chain's tokens. So where one was accepted, it reads the
        # round's new tokens afresh, as it would a prompt.
        as_prompt = seen._replace(counts=guessed, path=None, work=None)
        return update_if(
            guessed.any(),
            lambda state: self.other.observe(state, as_prompt),
            self.other.observe(state, from_tree),
        )


def _graft(proposal: Proposal, chain: Chain) -> tuple[Proposal, Int[Array, "size"]]:
    """Adds a `chain`, such as prompt look-up's, to one row's tree as a further branch, and moves the padding last.

    The second value is each node's index in the old tree, or -1 for a node of the chain.
    """
    size = len(proposal.tokens)
    steps = jnp.arange(GUESSES, dtype=jnp.int32)
    ancestors = jax.scipy.linalg.block_diag(proposal.ancestors, jnp.tri(GUESSES, dtype=bool))
    ancestors = ancestors.at[size:, :size].set(proposal.ancestors[chain.parent])
    parents = jnp.concatenate(
        [proposal.parents, jnp.where(steps > 0, size + steps - 1, chain.parent)]
    )
    kinds = jnp.concatenate(
        [proposal.kinds, jnp.where(chain.live, Kind.FIXED, Kind.VOID).astype(proposal.kinds.dtype)]
    )
    origins = jnp.pad(jnp.arange(size, dtype=jnp.int32), (0, GUESSES), constant_values=-1)
    order = jnp.lexsort((origins, parents, kinds == Kind.VOID))
    grafted = dataclasses.replace(
        proposal,
        tokens=jnp.concatenate([proposal.tokens, chain.tokens])[order],
        parents=jnp.argsort(order).astype(jnp.int32)[parents[order]].at[0].set(-1),
        kinds=kinds[order],
        ancestors=ancestors[order][:, order],
        # A guessed token has no sampled child, so its draft distribution `q` is never read, and it can take the root's.
        q=proposal.q[origins[order].clip(0)],
    )
    return grafted, origins[order]
