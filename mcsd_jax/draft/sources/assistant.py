"""Gemma 4's assistants: a few narrow layers that attend to the target's own keys and values.

An assistant keeps no KV cache, so a node learns of its ancestors only through its parent's output. Every node is given
the root's position.
"""

import dataclasses
import math
from typing import cast

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from mcsd_jax.draft.context import Context
from mcsd_jax.draft.sources.base import Frontier
from mcsd_jax.draft.sources.network import (
    Network,
    angles_of,
    attention_input,
    attention_of,
    embedding_scale,
    stored_as,
)
from mcsd_jax.kernels.quantized import static
from mcsd_jax.models.architecture import States, Step
from mcsd_jax.models.arrangement import Arrangement
from mcsd_jax.models.cache.attend import attend
from mcsd_jax.models.layers.attention import Attention
from mcsd_jax.models.layers.block import Block
from mcsd_jax.models.layout import Weight
from mcsd_jax.models.prefill import Seen
from mcsd_jax.models.protocol import Model
from mcsd_jax.models.transformer import Transformer
from mcsd_jax.system.errors import InputError

Features = Float[Array, "batch nodes target_width"]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class Assistant(Network):
    """Gemma 4's "assistant" drafter. It reads the target's KV cache, and keeps only the target's last hidden state.

    Attributes:
        clusters: the number of equal groups that the vocabulary is split into, or 0 to score every token. With
            clusters, `subset` lists all the tokens, one cluster after another.
        chosen: the number of clusters whose tokens are scored at each node.
    """

    clusters: int = static(default=0)
    chosen: int = static(default=0)

    reads_cache = True

    def own_layout(self) -> dict[str, Weight]:
        width = self.architecture.width
        vocab = self.architecture.vocab_size
        table = "embed_tokens.weight" if self.architecture.tied_embeddings else "lm_head.weight"
        weights = {
            "fc.weight": stored_as("pre_projection.weight", width, 2 * self.target_width),
            "back.weight": stored_as("post_projection.weight", self.target_width, width),
            "output.weight": stored_as(table, vocab, width, axis="vocab"),
        }
        centroids = stored_as("masked_embedding.centroids.weight", self.clusters, width)
        return weights | ({"router.weight": centroids} if self.clusters else {})

    def check_fits(self, target: Model) -> None:
        super().check_fits(target)
        for layer in self.architecture.layers:
            _layer_with_shared_kv(target, cast(Attention, layer.mixer))

    def init(self, batch: int, capacity: int) -> Float[Array, "batch target_width"]:
        return jnp.zeros((batch, self.target_width), jnp.float32)

    def observe(self, state: Array, seen: Seen) -> Array:
        return seen.latest(seen.hidden, state)

    def begin(self, state: Array, context: Context, depth: int, fed: int) -> Features:
        # Each node reads its parent's hidden state from this buffer. The root reads index 0, so the buffer is filled
        # with the target's last hidden state.
        return jnp.repeat(state[:, None], depth * fed, axis=1)

    def expand(
        self, state: Array, work: Features, frontier: Frontier, context: Context
    ) -> tuple[Array, Array, Features]:
        target = cast(Transformer, context.target)
        embedded = self.embedded(target, frontier.tokens.clip(0)) * embedding_scale(target)
        features = jnp.take_along_axis(work, frontier.parent_slots[..., None], axis=1)
        x = self.linear("fc")(jnp.concatenate([embedded, features], axis=-1))
        positions = jnp.broadcast_to(context.text.length[:, None] - 1, frontier.tokens.shape)
        for block in self.blocks():
            group, place = Arrangement.of(target.architecture).place(
                context.cache, _layer_with_shared_kv(target, attention_of(block))
            )
            step = Step(positions, angles_of(block, positions), None, group, jnp.int32(place))
            x = block.after_mixer(x, _attend(block, attention_input(block, x), step))
            x = x if block.layer.epilogue is None else block.layer.epilogue(block, x, step)
        hidden = self.norm("final_norm")(x)
        work = jax.lax.dynamic_update_slice_in_dim(
            work, self.linear("back")(hidden), frontier.slot, axis=1
        )
        return hidden, self.logits(target, hidden), work

    def logits(self, target: Model, hidden: States) -> Float[Array, "batch tokens covered"]:
        if self.subset is None:
            return super().logits(target, hidden)
        members: Int[Array, "clusters size"] = self.subset.ids.reshape(self.clusters, -1)
        _, best = jax.lax.top_k(self.linear("router")(hidden), self.chosen)
        scores = (self.linear("output").rows(members[best]) * hidden[:, :, None, None]).sum(-1)

        def scatter(best: Int[Array, "chosen"], scores: Float[Array, "chosen size"]) -> Array:
            return jnp.full(members.shape, -jnp.inf, jnp.float32).at[best].set(scores)

        logits = jax.vmap(jax.vmap(scatter))(best, scores)
        return self.placement.constrain(logits.reshape(*hidden.shape[:2], -1), "batch")


def _layer_with_shared_kv(target: Model, mixer: Attention) -> int:
    """Returns the target's layer whose KV cache the drafter's attention `mixer` reads.

    That is the last layer that caches keys of the same kind, sliding-window or full.
    """
    theirs = getattr(target, "architecture", None)
    if theirs is not None and theirs.family.startswith("gemma4"):
        for number, other in reversed([*enumerate(layer.mixer for layer in theirs.layers)]):
            if other.kv_source_layer is None and (other.window is None, other.head_dim) == (
                mixer.window is None,
                mixer.head_dim,
            ):
                return number
    raise InputError(
        "a Gemma 4 assistant reads its target's keys, and these do not fit; use the Gemma 4 model that it is for"
    )


def _attend(block: Block, x: States, step: Step) -> States:
    """Attends only to the target's KV cache. `attend` requires keys for the new tokens, so it is given masked zeros."""
    mixer = attention_of(block)
    batch, tokens, _ = x.shape
    cached_heads = step.cache.layers[0].keys.shape[1]
    queries, _ = mixer.queries(block, x, step.angles)
    # On a mesh the cache may hold repeated KV heads, so the queries are repeated until they divide among those.
    copies = math.lcm(queries.shape[1], cached_heads) // queries.shape[1]
    none = jnp.zeros((batch, cached_heads, tokens, mixer.head_dim), jnp.float32)
    attended = attend(
        jnp.repeat(queries, copies, axis=1),
        none,
        none,
        positions=step.positions,
        mask=jnp.zeros((), bool),
        cache=step.cache,
        layer=step.layer,
        scale=mixer.scale,
        # The query is at the root's position, one past the last cached token. Adding 2 lets it see that token, and a
        # whole sliding window before that token.
        window=mixer.window and mixer.window + 2,
    )
    return block.out(attended[:, ::copies].swapaxes(1, 2).reshape(batch, tokens, -1))  # type: ignore[attr-defined]
