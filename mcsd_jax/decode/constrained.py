"""A round under constraints, in two halves. Between them the host asks each row's parser about its tree.

A parser cannot run on the device, and a program that calls the host cannot be kept on disk. So the first half only
drafts, and the second is given a mask for every node.
"""

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int, PyTree, UInt32

from mcsd_jax.core.arrays import take_by_row
from mcsd_jax.core.constraints import Constraint, Lookahead, every_token, unpacked
from mcsd_jax.core.proposal import Kind, Proposal
from mcsd_jax.decode.decoder import Decoder
from mcsd_jax.decode.plan import COUPLED
from mcsd_jax.decode.state import State
from mcsd_jax.draft.chain import GUESSES, Chain
from mcsd_jax.draft.forced import ForcedDrafter
from mcsd_jax.verify import VERIFIERS


class Drafted(NamedTuple):
    """What the first half leaves on the device for the second."""

    proposal: Proposal
    work: PyTree


class Masks(NamedTuple):
    """What the host has found out about a round's trees.

    Attributes:
        words: a bit for each token that may follow each node. The nodes of the `forced` chain come last.
        is_legal: false for a node that its row's constraint rules out.
        forced: the tokens that have to follow each row's leading path, if forced tokens are drafted.
    """

    words: UInt32[np.ndarray, "batch nodes words"]
    is_legal: Bool[np.ndarray, "batch drafted_nodes"]
    forced: Chain | None


def draft(
    decoder: Decoder, state: State, lookahead: Lookahead
) -> tuple[Drafted, Int[Array, "batch 3 nodes"]]:
    """Runs the first half. The second value is all that the host needs: each node's token, parent and liveness."""
    proposal, work = decoder.propose(state, lookahead)
    # That rule never reads `q`, which is as large as the target's logits.
    if decoder.verifier == VERIFIERS[COUPLED]:
        proposal = dataclasses.replace(proposal, q=proposal.q[..., :0])
    nodes = jnp.stack([proposal.tokens, proposal.parents, proposal.live.astype(jnp.int32)], axis=1)
    # A weak type would be lost from the shapes for which the second half is compiled ahead.
    return jax.tree.map(
        lambda array: jnp.asarray(array, jax.typeof(array).dtype), Drafted(proposal, work)
    ), nodes


def find_masks(
    decoder: Decoder,
    constraints: Mapping[int, Constraint],
    nodes: Int[np.ndarray, "batch 3 nodes"],
    *,
    forces: bool,
) -> Masks:
    """Asks the constraints, which are by row, about the `nodes` that `draft` gave. `forces` adds forced tokens."""
    batch, _, size = nodes.shape
    words = every_token((batch, size + GUESSES * forces), decoder.target.vocab_size)
    is_legal = np.ones((batch, size), bool)
    chain_parents = np.zeros(batch, np.int32)
    chain_tokens = np.full((batch, GUESSES), -1, np.int32)
    for row, constraint in constraints.items():
        tokens, parents, live = nodes[row].tolist()
        paths: dict[int, tuple[int, ...]] = {0: ()}
        leading = 0  # This ends the path that takes each node's first legal child.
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
            if (bits := constraint.allowed(path)) is not None:
                words[row, node] = bits[: words.shape[-1]]
    chain = Chain(chain_parents, chain_tokens.clip(0), chain_tokens >= 0)  # type: ignore[arg-type]
    return Masks(words, is_legal, chain if forces else None)


def verify(decoder: Decoder, state: State, drafted: Drafted, masks: Masks) -> State:
    """Runs the second half: the target scores the trees under the masks, and the rule accepts a path."""
    proposal, work = drafted
    words = jnp.asarray(masks.words)
    if masks.forced is not None:
        # Tokens are forced only under `coupled`, which loses nothing if illegal nodes are never scored.
        proposal = dataclasses.replace(
            proposal, kinds=jnp.where(masks.is_legal, proposal.kinds, Kind.VOID)
        )
        drafter = ForcedDrafter(decoder.drafter, masks.forced)
        chain_depths = take_by_row(proposal.depths, masks.forced.parent[:, None]) + 1
        proposal, work = drafter.with_chain(proposal, work, masks.forced)
        places_in_chain = (proposal.depths - chain_depths).clip(0, GUESSES - 1)
        words = take_by_row(
            words,
            jnp.where(work.origins >= 0, work.origins, decoder.drafter.size + places_in_chain),
        )
        decoder = dataclasses.replace(decoder, drafter=drafter, separate_leaves=None)
    allowed = unpacked(words, decoder.target.vocab_size)
    return decoder.advance(state, decoder.score_proposal(state, proposal, work, allowed))
