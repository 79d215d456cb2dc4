"""DFlash: one pass over a block of mask tokens gives the logits of every level of a tree.

DSpark adds a correction that depends on a node's own token, and an estimate of acceptance.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from mcsd_jax.core.sampling import fit_vocabulary
from mcsd_jax.draft.context import Context
from mcsd_jax.draft.sources.base import Frontier
from mcsd_jax.draft.sources.network import (
    Network,
    angles_of,
    attention_of,
    embedding_scale,
    stored_as,
)
from mcsd_jax.kernels.quantized import static
from mcsd_jax.models.architecture import States, Step
from mcsd_jax.models.cache.full import Cache, KeyValues
from mcsd_jax.models.layers.block import Block
from mcsd_jax.models.layout import Weight
from mcsd_jax.models.prefill import Seen


class _BlockOutput(NamedTuple):
    """The output of DFlash's one pass over a block of mask tokens: a hidden state and logits for each tree level."""

    hidden: Float[Array, "batch levels width"]
    logits: Float[Array, "batch levels covered"]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class DFlash(Network):
    """A DFlash or DSpark drafter, which predicts every level of a tree in one pass over a block of mask tokens.

    Its KV cache is projected from the target's hidden states, and never holds the block's own keys.

    Attributes:
        block_size: the number of positions (rows) in a block, which holds the root token and then mask tokens.
        first_row: the row that predicts the root's children.
        causal: for each layer, whether a row cannot attend to later rows.
        embedding_scale: the factor on the block's embeddings, or None for the one that the target applies to its own.
        bigram_rank: the rank of DSpark's bigram term, which corrects a node's logits by its own token, or 0 if there is
            none.
        confidence_inputs: the input width of DSpark's acceptance estimate, or 0 if there is none. The estimate reads a
            row's hidden state, followed in some drafters by the token's bigram vector.
    """

    block_size: int = static()
    mask_token: int = static()
    first_row: int = static(default=1)
    causal: tuple[bool, ...] = static()
    embedding_scale: float | None = static(default=1.0)
    logit_scale: float = static(default=1.0)
    logit_softcap: float | None = static(default=None)
    bigram_rank: int = static(default=0)
    confidence_inputs: int = static(default=0)

    one_pass = True

    @property
    def most_depth(self) -> int:
        return self.block_size - self.first_row

    def own_layout(self) -> dict[str, Weight]:
        vocab = self.architecture.vocab_size
        rank = self.bigram_rank
        weights = {"hidden_norm.weight": stored_as("hidden_norm.weight", self.architecture.width)}
        if rank:
            weights["bigram_embedding.weight"] = stored_as(
                "markov_head.markov_w1.weight", vocab, rank
            )
            weights["bigram.weight"] = stored_as(
                "markov_head.markov_w2.weight", self.outputs or vocab, rank
            )
        if self.confidence_inputs:
            weights["confidence.weight"] = stored_as(
                "confidence_head.proj.weight", 1, self.confidence_inputs
            )
            weights["confidence.bias"] = stored_as("confidence_head.proj.bias", 1)
        return weights

    def init(self, batch: int, capacity: int) -> Cache:
        return self.empty_cache(batch, capacity)

    def observe(self, state: Cache, seen: Seen) -> Cache:
        features = self.norm("hidden_norm")(
            self.linear("fc")(jnp.concatenate(seen.states, axis=-1))
        )
        entries = [
            attention_of(block).key_values(block, features, angles_of(block, seen.positions))
            for block in self.blocks()
        ]
        return state.append(KeyValues.stack(entries), seen.counts)

    def begin(self, state: Cache, context: Context, depth: int, fed: int) -> _BlockOutput:
        rows = np.arange(self.block_size, dtype=np.int32)
        positions = state.lengths[:, None] + rows
        ahead = rows - rows[:, None]
        scale = self.embedding_scale
        if scale is None:
            scale = embedding_scale(context.target)
        tokens = jnp.where(rows == 0, context.root, self.mask_token)
        x = self.embedded(context.target, tokens) * scale
        for number, (block, causal) in enumerate(zip(self.blocks(), self.causal, strict=True)):
            reach = 1 if causal else attention_of(block).window or self.block_size
            mask = jnp.asarray(ahead < reach)[None]
            step = Step(
                positions,
                angles_of(block, positions),
                mask,
                state.for_layer(number),
                jnp.int32(number),
            )
            x = self.run_layer(number, block, x, step)
        hidden = self.norm("final_norm")(x[:, self.first_row :][:, :depth])
        logits = self.logits(context.target, hidden) * self.logit_scale
        if self.logit_softcap is not None:
            logits = self.logit_softcap * jnp.tanh(logits / self.logit_softcap)
        return _BlockOutput(hidden, logits)

    def run_layer(self, number: int, block: Block, x: States, step: Step) -> States:
        return block(x, step)[0]

    def logits_by_level(self, work: _BlockOutput) -> Float[Array, "batch levels covered"] | None:
        return None if self.bigram_rank else work.logits

    def expand(
        self, state: Cache, work: _BlockOutput, frontier: Frontier, context: Context
    ) -> tuple[Array, Array, _BlockOutput]:
        fed = frontier.tokens.shape[1]
        hidden, logits = (
            jnp.repeat(rows[:, frontier.slot // fed, None], fed, axis=1) for rows in work
        )
        if self.bigram_rank:
            vectors = self.linear("bigram_embedding").rows(frontier.tokens)
            logits += fit_vocabulary(self.linear("bigram")(vectors), logits.shape[-1])
            hidden = jnp.concatenate([hidden, vectors], axis=-1)
        return hidden, logits, work

    def acceptance(
        self, hidden: Float[Array, "batch fed width"]
    ) -> Float[Array, "batch fed"] | None:
        if not self.confidence_inputs:
            return None
        return jax.nn.sigmoid(
            self.linear("confidence")(hidden[..., : self.confidence_inputs])[..., 0]
        )
