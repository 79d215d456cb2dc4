"""The training loss of drafters that read the target's hidden states.

From many positions of a known text, the drafter drafts a chain of several steps, and each step is compared with the
target. This file also unrolls EAGLE-3's steps.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, UInt16

from mcsd_jax.core.arrays import take_by_row
from mcsd_jax.core.subset import columns_of
from mcsd_jax.draft.sources.dflash import DFlash
from mcsd_jax.draft.sources.eagle3 import Eagle3
from mcsd_jax.draft.sources.multi_token import MultiToken
from mcsd_jax.draft.sources.network import angles_of, attention_of
from mcsd_jax.kernels.products import linear
from mcsd_jax.lab.corpus.states import Text, stack_padded, states_of, text_bucket, unpacked
from mcsd_jax.lab.train.blocks import block_levels, block_logits
from mcsd_jax.lab.train.chains import chain_levels
from mcsd_jax.models.architecture import States
from mcsd_jax.models.layers.block import Block
from mcsd_jax.models.protocol import Model, causal
from mcsd_jax.models.scoring import map_positions

Heads = Float[Array, "batch heads tokens dim"]
Trainable = Eagle3 | DFlash | MultiToken

_STEP_DECAY = 0.8  # The paper weighs each further step by this factor.
# If a step has more logits than this, they are computed in chunks and recomputed in the backward pass, to bound
# memory.
_MAX_STORED_LOGITS = 2**24


class Batch(NamedTuple):
    """Texts, padded to one width.

    Attributes:
        roots: the positions from which a chain is drafted. The drafter's entry at position i holds token i + 1, and
            predicts token i + 2. A root whose prediction lies past the text's end does not count.
        states: the target's hidden states, packed as `states_of` describes, or None to compute them in each step.
    """

    tokens: Int[Array, "batch width"]
    lengths: Int[Array, "batch"]
    roots: Int[Array, "batch answered"]
    states: UInt16[Array | np.ndarray, "batch width packed"] | None = None

    @classmethod
    def of(cls, texts: Sequence[Text], longest_answer: int) -> "Batch":
        lengths, starts = np.array([[len(text.tokens), text.start] for text in texts], np.int32).T
        width = text_bucket(lengths.max())
        answered = min(text_bucket((lengths - starts).max()), longest_answer)
        roots = (starts - 2).clip(0)[:, None] + np.arange(answered, dtype=np.int32)
        return cls(stack_padded([text.tokens for text in texts], width), lengths, roots)  # type: ignore[arg-type]


class Scores(NamedTuple):
    """Sums over each answer's positions, with one column for each step of the drafted chains.

    Attributes:
        tokens: how many positions were scored.
        loss: the cross-entropy between the target's distribution and the drafter's.
        agreed: how often the drafter's top token is the target's.
        overlap: the chance that a draw at temperature 1 is accepted.
    """

    tokens: Float[Array, "batch steps"]
    loss: Float[Array, "batch steps"]
    agreed: Float[Array, "batch steps"]
    overlap: Float[Array, "batch steps"]


def score(
    drafter: Trainable, target: Model, rows: Float[Array, "covered width"], batch: Batch, steps: int
) -> Scores:
    """Drafts chains of `steps` tokens along the batch's texts, and compares each step's distribution with the target's.

    A drafter may cover only part of the vocabulary, and `rows` are the rows of the target's output matrix for that
    part. Where the text's next token lies outside it, the position adds no loss, and counts as a rejection.
    """
    known = (
        states_of(target, batch.tokens, drafter.layers)[1] if batch.states is None else batch.states
    )
    states, target_hidden = unpacked(known, len(drafter.layers))
    cap = getattr(getattr(target, "architecture", None), "logit_softcap", None)

    def compare(hidden: States, target_hidden: States, parents: Array) -> tuple[Array, ...]:
        if isinstance(drafter, DFlash):
            log_q = jax.nn.log_softmax(block_logits(drafter, target, hidden, parents))
        else:
            log_q = jax.nn.log_softmax(drafter.logits(target, hidden))
        logits = linear(target_hidden, rows)
        p = jax.nn.softmax(logits if cap is None else cap * jnp.tanh(logits / cap))
        return (
            -(p * log_q).sum(-1),
            p.argmax(-1) == log_q.argmax(-1),
            jnp.minimum(p, jnp.exp(log_q)).sum(-1),
        )

    by_step = []
    for step, hidden in enumerate(
        _levels(drafter, target, batch, states or [target_hidden], steps)
    ):
        predicted = batch.roots + step + 2
        counted = predicted < batch.lengths[:, None]
        covered = counted & (
            columns_of(take_by_row(batch.tokens, predicted), drafter.subset) < len(rows)
        )
        inputs = hidden, *take_by_row((target_hidden, batch.tokens), predicted - 1)
        values = (
            map_positions(compare, *inputs)
            if predicted.size * len(rows) > _MAX_STORED_LOGITS
            else compare(*inputs)
        )
        by_step.append([counted.sum(-1), *(jnp.where(covered, each, 0).sum(-1) for each in values)])
    return Scores(
        *(jnp.stack(each, axis=-1).astype(jnp.float32) for each in zip(*by_step, strict=True))
    )


def mean_loss(sums: Scores) -> Float[Array, ""]:
    """Returns the mean loss per token, summed over the steps of the chains. Later steps weigh less."""
    by_step = sums.loss.sum(0) / sums.tokens.sum(0).clip(1)
    return (by_step * _STEP_DECAY ** np.arange(len(by_step))).sum()


def _levels(
    drafter: Trainable, target: Model, batch: Batch, states: Sequence[States], steps: int
) -> Iterator[States]:
    if isinstance(drafter, DFlash):
        return block_levels(drafter, target, batch.tokens, states, batch.roots, steps)
    if isinstance(drafter, MultiToken):
        return chain_levels(drafter, target, batch.tokens, states, batch.roots, steps)
    return unroll(drafter, target, batch.tokens, states, batch.roots, steps)


def unroll(
    drafter: Eagle3,
    target: Model,
    tokens: Int[Array, "batch width"],
    states: Sequence[States],
    roots: Int[Array, "batch answered"],
    steps: int,
) -> Iterator[States]:
    """Yields the drafter's hidden states at each depth of the chains that start at `roots` and follow the text."""
    features = drafter.features(states)
    positions, _ = causal(*tokens.shape)

    def heads(block: Block, inputs: States, positions: Array) -> tuple[Heads, Heads, Heads]:
        mixer = attention_of(block)
        angles = angles_of(block, positions)
        return mixer.queries(block, inputs, angles)[0], *mixer.key_values(block, inputs, angles)

    def only_entries(_: int, block: Block, inputs: States) -> tuple[States, tuple[Heads, ...]]:
        return features, heads(block, inputs, positions)[1:]

    *_, [cached] = drafter.run(target, take_by_row(tokens, positions + 1), features, only_entries)
    visible = positions[:, None] <= roots[..., None]
    own = []

    def attend(step: int, _: int, block: Block, inputs: States) -> tuple[States, None]:
        queries, *entries = heads(block, inputs, roots + step)
        # Step 0 runs on a token of the training text, so its keys and values are in `cached` already.
        if step > 0:
            own.append(entries)
        attended = _attend(queries * attention_of(block).scale, cached, visible, tuple(own))
        return block.out(attended.swapaxes(1, 2).reshape(*roots.shape, -1)), None

    features = take_by_row(features, roots)
    for step in range(steps):
        hidden, features, _ = drafter.run(
            target, take_by_row(tokens, roots + step + 1), features, functools.partial(attend, step)
        )
        yield hidden


@jax.checkpoint
def _attend(
    queries: Heads,
    cached: Sequence[Heads],
    visible: Bool[Array, "batch tokens width"],
    own: Sequence[Sequence[Heads]],
) -> Heads:
    """Computes attention for one step of all the chains.

    Each query sees the text's `cached` keys and values up to its chain's root, as `visible` marks, and the keys and
    values of its own chain's later steps, in `own`.
    """
    keys, values, *others = (
        jnp.repeat(each, len(queries[0]) // len(each[0]), axis=1)
        for each in jax.tree.leaves((cached, own))
    )
    own = list(zip(others[::2], others[1::2], strict=True))
    scores = jnp.where(visible[:, None], jnp.einsum("bhqd,bhkd->bhqk", queries, keys), -jnp.inf)
    later = [(queries * own_keys).sum(-1, keepdims=True) for own_keys, _ in own]
    peak = jax.lax.stop_gradient(
        functools.reduce(jnp.maximum, later, scores.max(-1, keepdims=True))
    )
    weights, *others = (jnp.exp(each - peak) for each in (scores, *later))
    total = jnp.einsum("bhqk,bhkd->bhqd", weights, values) + sum(
        w * v for w, (_, v) in zip(others, own, strict=True)
    )
    return total / (weights.sum(-1, keepdims=True) + sum(others))
