"""A fixed tree, which may stop early (SpecDec++, Huang et al., arXiv 2405.19715).

Stopping only decides whether nodes get children. Tokens already drawn stay, so the output is exact with any head.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from mcsd_jax.core.proposal import Bounds, tree_bounds
from mcsd_jax.core.tree import Tree
from mcsd_jax.draft.context import Context
from mcsd_jax.draft.head_function import AnyHead
from mcsd_jax.draft.shapes.base import ROOT, Choice, Level, Nodes, chances, survival_of


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class FixedShape:
    """Drafts the fixed `tree`. If `adaptive`, a row stops early once acceptance down to its latest level is unlikely.

    The chance of that is the sum, over the level's nodes, of the product of the predicted acceptances along each node's
    path.

    Attributes:
        head: predicts each token's acceptance. Without one, the drafter's own estimate or probability serves.
        min_depth: levels that are always drafted.
    """

    head: AnyHead | None
    min_depth: int
    tree: Tree = dataclasses.field(metadata={"static": True})
    adaptive: bool = dataclasses.field(metadata={"static": True})

    @property
    def size(self) -> int:
        return self.tree.size

    @property
    def widths(self) -> tuple[int, ...]:
        return self.tree.widths

    @property
    def fed(self) -> int:
        return max([2, *self.widths[:-1]])

    @property
    def children(self) -> int:
        return max(self.tree.ranks) + 1

    @property
    def bounds(self) -> Bounds:
        return tree_bounds(self.tree)

    def child_counts(self, level: Int[Array, ""]) -> Int[Array, "fed"]:
        parents = jnp.asarray(self._candidates())[level] // self.children
        return (parents == jnp.arange(self.fed)[:, None]).sum(-1)

    def choose(self, level: Level, context: Context) -> Choice:
        batch = len(level.live)
        candidates = jnp.asarray(self._candidates())[level.number]
        used = (candidates >= 0) & level.live.reshape(batch, -1)[:, candidates]
        survival = survival_of(self.head, level, context)
        reach = jnp.where(used, survival[:, candidates // self.children], 0.0)
        own = level.confidence
        if level.estimated_acceptance is not None:
            own = level.estimated_acceptance[..., None] + 0 * level.confidence
        chance = chances(self.head, own, level, context).reshape(batch, -1)[:, candidates]
        deepest = reach * chance if self.head is None or self.head.judges_drawn else survival
        is_likely = deepest.sum(-1) >= 1 - context.stop_threshold
        goes_on = is_likely | (level.number + 1 < self.min_depth)
        return Choice(
            candidates=jnp.broadcast_to(candidates, used.shape),
            used=used,
            chance=chance,
            reach=reach,
            priority=reach,
            goes_on=goes_on | (not self.adaptive),
        )

    def keep(self, nodes: Nodes) -> Int[Array, "batch size"]:
        return jnp.broadcast_to(ROOT + jnp.arange(self.size), (len(nodes.tokens), self.size))

    def _candidates(self) -> Int[np.ndarray, "depth chosen"]:
        """Returns which drawn candidate fills each node of each level of the fixed tree.

        An entry is `parent * children + rank`, where `parent` indexes the nodes of that level's draft call, and `rank`
        is the node's place among its siblings. Padding is -1.
        """
        tree = self.tree
        table = np.full((len(self.widths), max(self.widths)), -1, np.int32)
        firsts = [-ROOT, *map(tree.depths.index, range(1, tree.depth + 1))]
        for node in range(1, tree.size):
            level = tree.depths[node] - 1
            parent = tree.parents[node] - firsts[level]
            table[level, node - firsts[level + 1]] = parent * self.children + tree.ranks[node]
        return table
