"""A multi-token head along a known text: from each root it goes on from its own outputs, as it does down a tree."""

import functools
from collections.abc import Iterator, Sequence

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from mcsd_jax.core.arrays import take_by_row
from mcsd_jax.draft.sources.multi_token import MultiToken
from mcsd_jax.draft.sources.network import angles_of
from mcsd_jax.models.architecture import States, Step
from mcsd_jax.models.layers.block import Block
from mcsd_jax.models.protocol import Model, causal


def chain_levels(
    head: MultiToken,
    target: Model,
    tokens: Int[Array, "batch width"],
    states: Sequence[States],
    roots: Int[Array, "batch chains"],
    steps: int,
) -> Iterator[States]:
    """Yields the head's hidden states at each depth of the chains that start at `roots` and follow the text.

    The head's layer is like the target's, so its attention may be gated or latent. To serve every kind, each step
    calls the layer's own mixer on the text and the chains so far, under the mask of a tree.
    """
    text_positions, _ = causal(*tokens.shape)
    fed: list[States] = []

    def attend(step: int, _: int, block: Block, inputs: States) -> tuple[States, None]:
        fed.append(inputs)
        positions = jnp.concatenate(
            [text_positions, *(roots + depth for depth in range(1, step + 1))], axis=1
        )
        mask = _tree_mask(tokens.shape[1], roots, step)
        call = Step(positions, angles_of(block, positions), mask, None, jnp.int32(0))
        outputs = block.layer.mixer(block, jnp.concatenate(fed, axis=1), call)[0]
        return outputs[:, -inputs.shape[1] :], None

    following = take_by_row(tokens, text_positions + 1)
    hidden, features, _ = head.run(
        target, following, head.features(states), functools.partial(attend, 0)
    )
    hidden, features = take_by_row((hidden, features), roots)
    yield hidden
    for step in range(1, steps):
        following = take_by_row(tokens, roots + step + 1)
        hidden, features, _ = head.run(target, following, features, functools.partial(attend, step))
        yield hidden


def _tree_mask(
    width: int, roots: Int[Array, "batch chains"], depth: int
) -> Bool[Array, "batch nodes nodes"]:
    """The nodes are the text, and then each level of the chains. A chain sees the text up to its root, and itself."""
    batch, count = roots.shape
    last_seen = jnp.concatenate([causal(batch, width)[0], *[roots] * depth], axis=1)
    in_text = np.arange(width) <= last_seen[..., None]
    in_chain = np.kron(np.tri(depth, dtype=bool), np.eye(count, dtype=bool))
    in_chain = np.pad(in_chain, [(width, 0), (0, 0)])
    return jnp.concatenate([in_text, jnp.broadcast_to(in_chain, (batch, *in_chain.shape))], axis=-1)
