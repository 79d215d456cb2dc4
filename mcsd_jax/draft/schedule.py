"""A tree's levels as tables of one width, so that a loop can grow it."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int

from mcsd_jax.tree import Tree

# The draft has not seen the last accepted token, so its first call feeds that as well as the root. It numbers
# that token 0 and each node of the tree one higher than the tree does.
PREVIOUS, ROOT = 0, 1


class Schedule(NamedTuple):
    """For each draft call, the nodes that it feeds and the children that follow.

    Attributes:
        fed: how many nodes each call feeds, padding included.
        most_children: of any one node.
        starts: the first node that each call feeds. Its children begin at the next entry.
        parents: each child's parent, counted from that call's first node.
        ranks: each child's place among its siblings.
        used: false for padding.
    """

    fed: int
    most_children: int
    starts: Int[np.ndarray, "depth+1"]
    parents: Int[np.ndarray, "depth slots"]
    ranks: Int[np.ndarray, "depth slots"]
    used: Bool[np.ndarray, "depth slots"]

    @classmethod
    def of(cls, tree: Tree) -> "Schedule":
        starts = np.array([PREVIOUS, *(ROOT + tree.depths.index(level + 1) for level in range(tree.depth))], np.int32)
        slots = np.arange(max(tree.widths))
        used = slots < np.array(tree.widths)[:, None]
        children = np.where(used, starts[1:, None] + slots, starts[1:, None]) - ROOT
        return cls(
            fed=max([2, *tree.widths[:-1]]),
            most_children=max(tree.ranks) + 1,
            starts=starts,
            parents=np.array(tree.parents, np.int32)[children] + ROOT - starts[:-1, None],
            ranks=np.array(tree.ranks, np.int32)[children],
            used=used,
        )
