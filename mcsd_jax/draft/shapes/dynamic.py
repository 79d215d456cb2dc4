"""A dynamic tree, which spends its nodes where acceptance is likeliest, as in EAGLE-2 (arXiv 2406.16858).

Each level keeps its candidates of highest priority, and the proposal is the best `size` nodes of all levels.

Dropping a sampled token because of its own probability would bias the output. So a sampled node's priority uses only
what was known before its draw, and never exceeds its parent's or an earlier sibling's. A token then affects only nodes
that rank below it, and cannot affect whether it is kept itself. A top pick is not random, and so is ranked by its own
probability. Under `coupled` every node is a top pick.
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

    There is one linear formula for the draft's top-ranked tokens, and one for sampled tokens. Both are fitted to
    SmolLM2 135M drafting for 1.7B. They affect only the tree's shape, and never the output's distribution.
    """
    return jnp.where(is_top_pick, confidence, 0.2 + 0.78 * confidence)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class DynamicShape:
    """Grows a dynamic tree level by level, until a level's best node is too unlikely to be accepted.

    Attributes:
        head: predicts the acceptance of each token, in place of `typical_acceptance`.
        min_depth: levels that are always drafted.
    """

    head: AnyHead | None
    min_depth: int | Int[Array, ""]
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

        # This computes the expected draft probability of each child before it is drawn, given that its earlier
        # siblings' tokens are taken. Ranking a sampled child by its actual probability would bias the output.
        mass = _before_each(jnp.cumsum(level.confidence, axis=-1), 0.0)
        squares = _before_each(jnp.cumsum(level.confidence**2, axis=-1), 0.0)
        expected = (level.sharpness - squares) / jnp.maximum(1 - mass, 1e-3)
        before_draw = typical_acceptance(expected.clip(0, 1), is_top_pick)
        chance = typical_acceptance(level.confidence, is_top_pick)
        if level.estimated_acceptance is not None:
            correction = jnp.where(
                is_top_pick, 1.0, level.estimated_acceptance[..., None] / before_draw[..., :1]
            )
            before_draw = jnp.minimum(before_draw * correction, 1.0)
            chance = jnp.minimum(chance * correction, 1.0)
        chance = chances(self.head, chance, level, context)

        # A sampled child is tried only if its earlier siblings are rejected, and is then accepted less often, by the
        # factor `discount`. Children that are the draft's top-ranked tokens need neither correction, since at most one
        # of them can be the target's token.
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
        # `top_k` breaks a tie in favour of the earlier node, so a child is never kept without its earlier siblings.
        best, candidates = jax.lax.top_k(priority.reshape(batch, -1), self.widths[0])

        reach = jnp.take_along_axis(reach.reshape(batch, -1), candidates, axis=1)
        chance = jnp.take_along_axis(chance.reshape(batch, -1), candidates, axis=1)
        # Only the level's best node decides whether to go on, since every node of a further level would rank below it.
        is_likely = reach[:, 0] * chance[:, 0] >= 1 - context.stop_threshold
        goes_on = is_likely | (level.number + 1 < self.min_depth)
        # The root's first child is always scored, since the draft call that found it is already paid for.
        is_first = (level.number == 0) & (jnp.arange(best.shape[1]) == 0)
        used = best >= jnp.where(is_first, 0.0, context.node_threshold[:, None])
        return Choice(candidates, used, chance, reach, best, goes_on)

    def keep(self, nodes: Nodes) -> Int[Array, "batch size"]:
        best, kept = jax.lax.top_k(jnp.where(nodes.live, nodes.priority, -1.0)[:, ROOT:], self.size)
        kept = kept + ROOT
        room = nodes.tokens.shape[1]
        # Sorting by parent, and then by node, puts siblings together and padding nodes last, as `Proposal` requires.
        parents = jnp.where(best >= 0, jnp.take_along_axis(nodes.parents, kept, axis=1), room)
        by_parent = parents * room + kept
        return jnp.sort(by_parent, axis=1) % room


def _before_each(
    totals: Float[Array, "batch fed children"], first: float
) -> Float[Array, "batch fed children"]:
    """Turns inclusive running totals over siblings into exclusive ones. The first sibling gets `first`."""
    return jnp.roll(totals, 1, axis=-1).at[..., 0].set(first)
