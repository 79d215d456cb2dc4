"""A tree that spends its nodes where acceptance is likeliest.

Each level keeps its candidates of highest priority, and the proposal is the best `size` of all levels, as in
EAGLE-2 (arXiv 2406.16858). Dropping a sampled token for its own score would bias the output, so a sampled node's
priority uses only what was known before its draw, and never exceeds its parent's or an earlier sibling's. A token
then sways only nodes that rank below it, and so has no say in whether it is kept itself. A top pick
was not drawn, and so is ranked by its own probability. Under `coupled` every node is a top pick.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from mcsd_jax.core.proposal import Bounds
from mcsd_jax.core.tree import DynamicTree
from mcsd_jax.draft.context import Context
from mcsd_jax.draft.head_function import AnyHead
from mcsd_jax.draft.shapes.base import ROOT, Choice, Level, Nodes, chances, survival_of


def typical_acceptance(
    confidence: Float[Array, "*nodes"], is_top_pick: Bool[Array, "*nodes"]
) -> Float[Array, "*nodes"]:
    """The chance that a candidate is accepted if it is tried, from the draft's probability for it.

    Both lines are fitted to SmolLM2 135M drafting for 1.7B. They steer only where the nodes go.
    """
    return jnp.where(is_top_pick, confidence, 0.2 + 0.78 * confidence)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class DynamicShape:
    """Grows `tree`, until the leading node of a level is too unlikely to be accepted.

    Attributes:
        head: predicts the acceptance of each token, in place of `typical_acceptance`.
        min_depth: levels that are always drafted.
    """

    head: AnyHead | None
    min_depth: int
    tree: DynamicTree = dataclasses.field(metadata={"static": True})
    adaptive = False  # There are nearly always enough candidates to fill the tree.

    @property
    def size(self) -> int:
        return min(self.tree.size, 1 + sum(self.widths))

    @property
    def widths(self) -> tuple[int, ...]:
        return (min(self.tree.beam * self.children, self.tree.size - 1),) * self.tree.depth

    @property
    def fed(self) -> int:
        return max(self.tree.beam, 2)

    @property
    def children(self) -> int:
        return self.tree.children

    @property
    def bounds(self) -> Bounds:
        children = min(self.children, self.size - 1)
        parents = min(self.tree.beam, max((self.size - 1) // 2, 1))
        return ((1, children), *[(parents, children)] * (self.tree.depth - 1))

    def child_counts(self, level: Int[Array, ""]) -> Int[Array, "fed"]:
        return jnp.full(self.fed, self.children)

    def choose(self, level: Level, context: Context) -> Choice:
        batch = len(level.live)
        is_top_pick = context.takes_top_picks[:, None, None]

        # This is the expected `q` of a token that is drawn from what its earlier siblings left.
        mass, squares = (
            _before_each(jnp.cumsum(level.confidence**power, axis=-1), 0.0) for power in (1, 2)
        )
        expected = (level.sharpness - squares) / jnp.maximum(1 - mass, 1e-3)
        before_draw, chance = (
            typical_acceptance(each, is_top_pick)
            for each in (expected.clip(0, 1), level.confidence)
        )
        if level.prospect is not None:
            correction = jnp.where(
                is_top_pick, 1.0, level.prospect[..., None] / before_draw[..., :1]
            )
            before_draw, chance = (
                jnp.minimum(each * correction, 1.0) for each in (before_draw, chance)
            )
        chance = chances(self.head, chance, level, context)

        # Top picks exclude one another. A sampled child is tried only if the earlier ones fail, and then fares worse.
        discount = 0.8 ** np.arange(self.children, dtype=np.float32)
        tried = _before_each(jnp.cumprod(1 - discount * chance, axis=-1), 1.0)
        reach = survival_of(self.head, level, context)[..., None] * jnp.where(
            is_top_pick, 1.0, tried * discount
        )
        priority = jnp.minimum(
            reach * jnp.where(is_top_pick, chance, before_draw), level.fed.priority[..., None]
        )
        in_beam = (jnp.arange(self.fed) < self.tree.beam) | (level.number == 0)
        priority = jax.lax.cummin(jnp.where(level.live & in_beam[:, None], priority, -1.0), axis=2)
        # A tie goes to the earlier node.
        best, candidates = jax.lax.top_k(priority.reshape(batch, -1), self.widths[0])

        reach, chance = (
            jnp.take_along_axis(each.reshape(batch, -1), candidates, axis=1)
            for each in (reach, chance)
        )
        # Only the leader decides, since whatever another level adds ranks below it.
        likely = (reach[:, 0] * chance[:, 0] >= 1 - context.stop_threshold) | (
            level.number + 1 < self.min_depth
        )
        # The root's first child is always scored, since the draft call that found it is already paid for.
        is_first = (level.number == 0) & (jnp.arange(best.shape[1]) == 0)
        used = best >= jnp.where(is_first, 0.0, context.node_threshold[:, None])
        return Choice(candidates, used, chance, reach, best, likely)

    def keep(self, nodes: Nodes) -> Int[Array, "batch size"]:
        best, kept = jax.lax.top_k(jnp.where(nodes.live, nodes.priority, -1.0)[:, ROOT:], self.size)
        kept = kept + ROOT
        room = nodes.tokens.shape[1]
        by_parent = (
            jnp.where(best >= 0, jnp.take_along_axis(nodes.parents, kept, axis=1), room) * room
            + kept
        )
        return jnp.sort(by_parent, axis=1) % room


def _before_each(
    totals: Float[Array, "batch fed children"], first: float
) -> Float[Array, "batch fed children"]:
    """Shifts running totals over siblings by one, so that each leaves out its own term."""
    return jnp.roll(totals, 1, axis=-1).at[..., 0].set(first)
