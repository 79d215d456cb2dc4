"""Look-up drafts: guess that the text goes on as it did after the longest earlier match of its end."""

import dataclasses
import itertools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int, PyTree

from mcsd_jax.core.proposal import Bounds, Kind, Proposal
from mcsd_jax.draft.base import Drafter
from mcsd_jax.draft.context import Context
from mcsd_jax.models.prefill import Observer, Seen

GUESSES = 7  # With the root they make 8 nodes.
_LONGEST_MATCH = 8


class _Work(NamedTuple):
    work: PyTree  # This is the other drafter's work.
    origins: Int[Array, "batch size"]  # Each node's index in the other drafter's tree, or -1 for a guess.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class LookupDrafter(Drafter):
    """Adds a chain of guesses to the tree of `other`, as the root's first child.

    The guesses do not depend on any random draw, so they cannot bias the output.
    """

    other: Drafter
    adaptive = True

    @property
    def size(self) -> int:  # type: ignore[override]
        return self.other.size + GUESSES

    @property
    def depth(self) -> int:  # type: ignore[override]
        return max(self.other.depth, GUESSES)

    @property
    def layers(self) -> tuple[int, ...]:
        return self.other.layers

    @property
    def state_owner(self) -> Observer:
        return self.other.state_owner

    def init(self, batch: int, capacity: int) -> PyTree:
        return self.other.init(batch, capacity)

    def propose(self, state: PyTree, context: Context) -> tuple[Proposal, _Work]:
        proposal, work = self.other.propose(state, context)
        # An accepted guess shuts out a model's own tree, so beside one it takes a longer match.
        shortest = 3 if self.other.depth else 1
        guesses, live = jax.vmap(guess, (0, 0, None))(context.text.tokens, context.text.length, shortest)
        proposal, origins = jax.vmap(_graft)(proposal, guesses, live)
        return proposal, _Work(work, origins)

    def observe(self, state: PyTree, seen: Seen) -> PyTree:
        if seen.path is None:
            return self.other.observe(state, seen)
        path = jnp.take_along_axis(seen.work.origins, seen.path, axis=1)
        guessed = jnp.where((path < 0).any(-1), seen.counts, 0)
        positions, hidden, states, path = jax.tree.map(
            lambda array: array[:, : self.other.depth + 1], (seen.positions, seen.hidden, seen.states, path.clip(0))
        )
        own = Seen(seen.target, seen.text, positions, seen.counts - guessed, hidden, states, path, seen.work.work)
        # The other drafter never saw the guesses, so it observes them as it does a prompt. The loop runs once or not
        # at all. It stands for a cond, inside which a written cache would be copied.
        afresh = seen._replace(counts=guessed, path=None, work=None)
        return jax.lax.while_loop(
            lambda carried: carried[0],
            lambda carried: (jnp.bool(False), self.other.observe(carried[1], afresh)),
            (guessed.any(), self.other.observe(state, own)),
        )[1]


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


def _graft(
    proposal: Proposal, guesses: Int[Array, "guesses"], live: Bool[Array, "guesses"]
) -> tuple[Proposal, Int[Array, "size"]]:
    """Hangs the guesses from the root of one row's tree, and moves void nodes to the end."""
    size, chain = len(proposal.tokens), jnp.arange(GUESSES, dtype=jnp.int32)
    ancestors = jax.scipy.linalg.block_diag(proposal.ancestors, jnp.tri(GUESSES, dtype=bool)).at[:, 0].set(True)
    parents = jnp.concatenate([proposal.parents, jnp.where(chain > 0, size + chain - 1, 0)])
    kinds = jnp.concatenate([proposal.kinds, jnp.where(live, Kind.FIXED, Kind.VOID).astype(proposal.kinds.dtype)])
    origins = jnp.pad(jnp.arange(size, dtype=jnp.int32), (0, GUESSES), constant_values=-1)
    order = jnp.lexsort((origins, parents, kinds == Kind.VOID))
    grafted = dataclasses.replace(
        proposal,
        tokens=jnp.concatenate([proposal.tokens, guesses])[order],
        parents=jnp.argsort(order).astype(jnp.int32)[parents[order]].at[0].set(-1),
        kinds=kinds[order],
        ancestors=ancestors[order][:, order],
        q=proposal.q[origins[order].clip(0)],  # A guess has no sampled child, so its `q` is never read.
        bounds=_with_chain(proposal.level_bounds),
    )
    return grafted, origins[order]


def _with_chain(bounds: Bounds) -> Bounds:
    """Returns the bounds with one more child for the root, and one more parent in each level of the chain."""
    (_, of_root), *deeper = itertools.chain(bounds, [(0, 0)] * (GUESSES - len(bounds)))
    chained = [(parents + (level < GUESSES), max(children, 1)) for level, (parents, children) in enumerate(deeper, 1)]
    return ((1, of_root + 1), *chained)
