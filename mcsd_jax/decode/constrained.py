"""A round under constraints such as a JSON schema, split into two compiled programs.

A grammar's parser cannot run on the device, and JAX cannot cache a program that calls back to the host. So `draft` only
drafts, `find_masks` asks each row's parser about its tree on the host, and `verify` gets a mask for each node.
"""

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int, PyTree, UInt32

from mcsd_jax.core.arrays import AnyArray, take_by_row
from mcsd_jax.core.constraints import Constraint, Lookahead, every_token, unpacked
from mcsd_jax.core.proposal import Kind, Proposal
from mcsd_jax.decode.decoder import Decoder
from mcsd_jax.decode.state import State
from mcsd_jax.draft.chain import GUESSES, Chain
from mcsd_jax.draft.forced import ForcedDrafter
from mcsd_jax.verify import is_drafter_invariant


class Drafted(NamedTuple):
    """The drafted trees and the drafter's scratch arrays, which stay on the device between `draft` and `verify`."""

    proposal: Proposal
    work: PyTree


class Masks(NamedTuple):
    """What each row's constraint allows at each node of a round's tree, as the host's parsers found it.

    Attributes:
        words: a bit for each token that may follow each node. The nodes of the `forced` chain come last.
        is_legal: false for a node that its row's constraint rules out.
        forced: a chain of the tokens that the constraint forces, or None if those are not drafted. It continues the
            path that takes the first legal child at each level.
    """

    words: UInt32[np.ndarray, "batch nodes words"]
    is_legal: Bool[np.ndarray, "batch drafted_nodes"]
    forced: Chain | None


def draft(
    decoder: Decoder, state: State, lookahead: Lookahead
) -> tuple[Drafted, Int[Array, "batch 3 nodes"]]:
    """Drafts the trees, which is the first half of a round under constraints such as a JSON schema.

    The second result is all that the host's parsers need: each node's token, its parent, and whether it is a real node
    rather than padding.
    """
    proposal, work = decoder.propose(state, lookahead)
    # The draft's distributions `q` are as large as the target's logits, so they are dropped if the verifier never reads
    # them.
    if is_drafter_invariant(decoder.verifier):
        proposal = dataclasses.replace(proposal, q=proposal.q[..., :0])
    nodes = jnp.stack([proposal.tokens, proposal.parents, proposal.live.astype(jnp.int32)], axis=1)
    # `verify` is compiled ahead of time from shapes and dtypes, which do not record JAX's weak types. So every array is
    # given an explicit dtype, to match that signature.
    drafted = jax.tree.map(
        lambda array: jnp.asarray(array, jax.typeof(array).dtype), Drafted(proposal, work)
    )
    return drafted, nodes


def find_masks(
    decoder: Decoder,
    constraints: Mapping[int, Constraint],
    nodes: Int[np.ndarray, "batch 3 nodes"],
    *,
    forces: bool,
) -> Masks:
    """Asks each row's constraint which tokens may follow each of the `nodes` that `draft` returned.

    `constraints` is keyed by row, and a row without one allows every token. With `forces`, tokens that a constraint
    leaves no choice about are added as a further chain of candidates.
    """
    batch, _, size = nodes.shape
    masked_nodes = size + GUESSES if forces else size
    words = every_token((batch, masked_nodes), decoder.target.vocab_size)
    is_legal = np.ones((batch, size), bool)
    chain_parents: AnyArray = np.zeros(batch, np.int32)
    chain_tokens: AnyArray = np.full((batch, GUESSES), -1, np.int32)
    for row, constraint in constraints.items():
        tokens, parents, live = nodes[row].tolist()
        paths: dict[int, tuple[int, ...]] = {0: ()}
        # This follows the first legal child at each level. Any forced tokens are attached below the node where it ends.
        leading = 0
        for node, parent in enumerate(parents):
            if not (live[node] and parent in paths):
                continue
            if constraint.allows(paths[parent], tokens[node]):
                paths[node] = (*paths[parent], tokens[node])
                leading = node if parent == leading else leading
        is_legal[row] = [node in paths for node in range(size)]
        if forces:
            forced = constraint.forced(paths[leading])[:GUESSES]
            chain_parents[row] = leading
            chain_tokens[row, : len(forced)] = forced
            paths |= {
                size + step: (*paths[leading], *forced[: step + 1]) for step in range(len(forced))
            }
        for node, path in paths.items():
            bits = constraint.allowed(path)
            if bits is not None:
                words[row, node] = bits[: words.shape[-1]]
    chain = Chain(chain_parents, chain_tokens.clip(0), chain_tokens >= 0)
    return Masks(words, is_legal, chain if forces else None)


def verify(decoder: Decoder, state: State, drafted: Drafted, masks: Masks) -> State:
    """Finishes a constrained round: the target scores the trees under the masks, and the verifier accepts a path."""
    proposal, work = drafted
    words = jnp.asarray(masks.words)
    if masks.forced is not None:
        # Dropping the nodes that break the constraint would bias most verifiers. It is safe here, since forced tokens
        # are drafted only under `coupled`, whose output does not depend on the tree.
        proposal = dataclasses.replace(
            proposal, kinds=jnp.where(masks.is_legal, proposal.kinds, Kind.VOID)
        )
        drafter = ForcedDrafter(decoder.drafter, masks.forced)
        chain_depths = take_by_row(proposal.depths, masks.forced.parent[:, None]) + 1
        proposal, work = drafter.with_chain(proposal, work, masks.forced)
        places_in_chain = (proposal.depths - chain_depths).clip(0, GUESSES - 1)
        # Adding the chain of forced tokens has reordered the nodes, so their masks are reordered to match.
        old_nodes = jnp.where(
            work.origins >= 0, work.origins, decoder.drafter.size + places_in_chain
        )
        words = take_by_row(words, old_nodes)
        decoder = dataclasses.replace(decoder, drafter=drafter, separate_leaves=None)
    allowed = unpacked(words, decoder.target.vocab_size)
    return decoder.advance(state, decoder.score_proposal(state, proposal, work, allowed))
