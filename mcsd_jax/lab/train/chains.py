"""Runs a multi-token prediction head along a known text, for training.

From each starting position, or root, the head drafts a chain: it is fed the text's next token and its own last hidden
state, as in decoding.
"""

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

    The head's layer is built like the target's, so its attention may be gated or latent. To support every kind, no
    KV cache is used: each step calls the layer's own attention on the text and all the chains so far, under a tree
    mask.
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
    """Returns the attention mask over the text's `width` tokens, followed by `depth` levels of the chains.

    A token of a chain sees the text up to the chain's root, and its own chain up to itself.
    """
    batch, count = roots.shape
    last_seen = jnp.concatenate([causal(batch, width)[0], *[roots] * depth], axis=1)
    in_text = np.arange(width) <= last_seen[..., None]
    in_chain = np.kron(np.tri(depth, dtype=bool), np.eye(count, dtype=bool))
    in_chain = np.pad(in_chain, [(width, 0), (0, 0)])
    return jnp.concatenate([in_text, jnp.broadcast_to(in_chain, (batch, *in_chain.shape))], axis=-1)
