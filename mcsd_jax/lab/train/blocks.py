"""Runs a DFlash drafter along a known text, for training.

DFlash drafts a whole block of tokens in one pass. Here the blocks that start at many positions of the text run in
parallel, and each attends to the text only up to its own starting position, its root.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from mcsd_jax.core.arrays import take_by_row
from mcsd_jax.core.sampling import fit_vocabulary
from mcsd_jax.draft.sources.dflash import DFlash
from mcsd_jax.draft.sources.dflash2 import DFlash2
from mcsd_jax.draft.sources.network import angles_of, attention_of, embedding_scale
from mcsd_jax.kernels.attention import attention
from mcsd_jax.models.architecture import LayerWeights, States, Step
from mcsd_jax.models.layers.attention import Attention, Heads
from mcsd_jax.models.layers.block import Block
from mcsd_jax.models.protocol import Model, causal


class _SharedTextAttention(Attention):
    """Attention for many draft blocks that all attend to one text, whose keys and values are in `step.borrowed`.

    Each draft block arrives as a separate row of `x`. The blocks of one text are joined into a single row here, so
    that the text's keys and values need not be copied for each block.
    """

    def __call__(
        self, block: LayerWeights, x: States, step: Step
    ) -> tuple[States, tuple[Heads, Heads]]:
        assert step.mask is not None
        joined = x.reshape(*step.positions.shape, -1)
        queries, _ = self.queries(block, joined, step.angles)
        own = self.key_values(block, joined, step.angles)
        keys, values = (
            jnp.concatenate(pair, axis=2) for pair in zip(step.borrowed, own, strict=True)
        )
        attended = attention(
            queries * self.scale, (keys, values), step.mask, None, window=None, softcap=self.softcap
        )
        return block.out(attended.swapaxes(1, 2).reshape(*x.shape[:2], -1)), own


def block_levels(
    drafter: DFlash,
    target: Model,
    tokens: Int[Array, "batch width"],
    states: Sequence[States],
    roots: Int[Array, "batch blocks"],
    steps: int,
) -> Iterator[States]:
    """Drafts a block from each of the `roots`, and yields the hidden states of the blocks' first drafted position, then
    their second, and so on for `steps` positions.

    A root is the last position that the target has read, so its block begins with the token after it.
    """
    batch, count = roots.shape
    rows = np.arange(drafter.block_size, dtype=np.int32)
    positions = (roots[..., None] + 1 + rows).reshape(batch, -1)
    text_positions, _ = causal(*tokens.shape)
    features = drafter.norm("hidden_norm")(drafter.linear("fc")(jnp.concatenate(states, axis=-1)))

    fed = jnp.where(rows == 0, take_by_row(tokens, roots + 1)[..., None], drafter.mask_token)
    scale = embedding_scale(target) if drafter.embedding_scale is None else drafter.embedding_scale
    x = drafter.embedded(target, fed.reshape(batch * count, -1)) * scale
    for number, block in enumerate(drafter.blocks()):
        mixer = attention_of(block)
        text = mixer.key_values(block, features, angles_of(block, text_positions))
        mask = _visible(
            roots, positions, tokens.shape[1], mixer.window, is_causal=drafter.causal[number]
        )
        settings = {field.name: getattr(mixer, field.name) for field in dataclasses.fields(mixer)}
        block.layer = dataclasses.replace(block.layer, mixer=_SharedTextAttention(**settings))
        step = Step(
            positions, angles_of(block, positions), mask, None, jnp.int32(number), borrowed=text
        )
        run: Callable[[Block, States, Step], States] = jax.checkpoint(
            functools.partial(drafter.run_layer, number)
        )
        x = run(block, x, step)
    hidden = drafter.norm("final_norm")(x).reshape(batch, count, drafter.block_size, -1)
    for level in range(steps):
        yield hidden[:, :, drafter.first_row + level]


def block_logits(
    drafter: DFlash, target: Model, hidden: States, parents: Int[Array, "batch blocks"]
) -> Float[Array, "batch blocks covered"]:
    """Returns the drafter's logits at one position of each block.

    `parents` are the text's tokens just before that position, on which DFlash 2 and DSpark condition.
    """
    logits = drafter.logits(target, hidden) * drafter.logit_scale
    cap = drafter.logit_softcap
    if cap is not None:
        logits = cap * jnp.tanh(logits / cap)
    if isinstance(drafter, DFlash2):
        return _with_selector(drafter, logits, hidden, parents)
    if drafter.bigram_rank:
        vectors = drafter.linear("bigram_embedding").rows(parents)
        logits += fit_vocabulary(drafter.linear("bigram")(vectors), logits.shape[-1])
    return logits


def _with_selector(
    drafter: DFlash2,
    logits: Float[Array, "batch blocks covered"],
    hidden: States,
    parents: Int[Array, "batch blocks"],
) -> Float[Array, "batch blocks covered"]:
    """Applies DFlash 2's selector, which rescores the top-k tokens given the previous token.

    Their total probability is unchanged.

    In decoding, tokens outside the top k get no probability. Here they keep theirs, so that the loss has a
    gradient that can move them into the top k.
    """
    best, columns = jax.lax.top_k(logits, min(drafter.selector_top_k, logits.shape[-1]))
    candidates = columns if drafter.subset is None else drafter.subset.ids[columns]
    edges = drafter.linear("predecessor").rows(parents) * drafter.linear("selector")(hidden)
    scores = best + (edges[:, :, None] * drafter.linear("successor").rows(candidates)).sum(-1)
    shared_out = jax.nn.log_softmax(scores) + jax.nn.logsumexp(best, axis=-1, keepdims=True)
    return jnp.put_along_axis(logits, columns, shared_out, axis=-1, inplace=False)


def _visible(
    roots: Int[Array, "batch blocks"],
    positions: Int[Array, "batch rows"],
    width: int,
    window: int | None,
    *,
    is_causal: bool,
) -> Bool[Array, "batch rows width+rows"]:
    """Returns the attention mask for the tokens of all the blocks.

    Its columns are the text, which a block sees up to its root, and then the blocks' tokens, of which a block sees only
    its own.
    """
    owners = np.arange(roots.shape[1]).repeat(positions.shape[1] // roots.shape[1])
    in_text = np.arange(width) <= roots[:, owners, None]
    ahead = positions[:, None, :] - positions[:, :, None]
    in_block = (owners[:, None] == owners) & ((ahead <= 0) | (not is_causal))
    if window is not None:
        in_text &= np.arange(width) > positions[..., None] - window
        in_block &= abs(ahead) < window
    return jnp.concatenate([in_text, in_block], axis=-1)
