"""A drafted tree of candidate tokens, as a drafter hands it to the target and the verifier."""

import collections
import dataclasses
import enum

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from mcsd_jax.core.tree import Tree

# Limits on a tree's width. Each level, from the root down, has a pair: the max number of its nodes that have children,
# and the max number of children that one node has. The tree "4x2" has `((1, 4), (4, 2))`.
Bounds = tuple[tuple[int, int], ...]


def tree_bounds(tree: Tree) -> Bounds:
    child_counts = collections.Counter(tree.parents[1:])
    levels = [
        [count for node, count in child_counts.items() if tree.depths[node] == level]
        for level in range(tree.depth)
    ]
    return tuple((len(counts), max(counts)) for counts in levels)


class Kind(enum.IntEnum):
    """How a node got its token."""

    VOID = 0  # The node has no token, and is never accepted.
    SAMPLED = 1  # The token was drawn from its parent's `q`.
    FIXED = 2  # The token was chosen without a random draw, such as the draft's most likely one.


class Drawing(enum.Enum):
    """How a verifier needs siblings to be drawn."""

    WITH_REPLACEMENT = enum.auto()
    WITHOUT_REPLACEMENT = enum.auto()
    # All siblings but the last are the draft's most likely tokens. The last is sampled from the rest of the draft's
    # distribution.
    PICKS_THEN_ONE = enum.auto()
    # Siblings are the draft's top tokens after adding Gumbel noise. The target samples with the same noise, so the two
    # tend to agree.
    COUPLED = enum.auto()

    @property
    def shares_noise(self) -> bool:
        """Whether the drafter and the target sample with the same Gumbel noise (`core.noise`), as under `coupled`."""
        return self is Drawing.COUPLED


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Proposal:
    """The tree of candidate tokens drafted for one row, or a batch of such trees if the arrays have a leading axis.

    Node 0 is the root: the last token already emitted. A node is live if it holds a token, and void if it is only
    padding. A parent comes before its children, live siblings are adjacent and in the order drawn, and the children of
    a void node are void.

    Attributes:
        tokens: each node's token.
        parents: each node's parent, and -1 for the root. It is data, so the shape may change between rounds.
        kinds: each node's `Kind`.
        ancestors: for each node, the nodes on its path from the root, itself included: the tree attention mask.
        q: the draft's distribution at each node, from which that node's first sampled child was drawn.
        draft_calls: how many calls of a draft model it took to grow the tree, or None if the drafter runs no model.
        bounds: limits on the tree's width that are known at trace time. With them, the verifier compiles fewer steps.
    """

    tokens: Int[Array, "*batch nodes"]
    parents: Int[Array, "*batch nodes"]
    kinds: Int[Array, "*batch nodes"]
    ancestors: Bool[Array, "*batch nodes nodes"]
    q: Float[Array, "*batch nodes vocab"]
    draft_calls: Int[Array, "*batch"] | None = None
    bounds: Bounds | None = dataclasses.field(default=None, metadata={"static": True})

    @classmethod
    def of(
        cls,
        tree: Tree,
        tokens: Int[Array, "batch nodes"],
        kinds: Int[Array, "batch nodes"],
        q: Float[Array, "batch first_nodes vocab"],
        draft_calls: Int[Array, ""] | int = 0,
    ) -> "Proposal":
        """Builds a batch of proposals with the shape of `tree`.

        `q`, the draft's distribution at each node, may leave out the leaves at the end of the tree. Descendants of a
        void (padding) node are made void.
        """
        chex.assert_shape(
            [tokens, kinds], (None, tree.size), custom_message="a token and a kind for each node"
        )
        ancestors = np.eye(tree.size, dtype=bool)
        batch = len(tokens)
        for node, parent in enumerate(tree.parents[1:], 1):
            ancestors[node] |= ancestors[parent]
        has_void_ancestor = ((kinds == Kind.VOID)[:, None] & ancestors[None]).any(-1)
        kinds = jnp.where(has_void_ancestor, Kind.VOID, kinds)
        return cls(
            tokens=tokens.astype(jnp.int32),
            parents=jnp.tile(jnp.array(tree.parents, jnp.int32), (batch, 1)),
            kinds=kinds.astype(jnp.int32),
            ancestors=jnp.tile(ancestors, (batch, 1, 1)),
            q=jnp.pad(q, ((0, 0), (0, tree.size - q.shape[1]), (0, 0))),
            draft_calls=jnp.full(batch, draft_calls, jnp.int32),
            bounds=tree_bounds(tree),
        )

    @property
    def level_bounds(self) -> Bounds:
        """The max number of parents, and of children per parent, in each level of the tree.

        They are the drafter's `bounds` if it gave any, and otherwise limits that hold for any tree of this size.
        """
        size = self.tokens.shape[-1]
        loose = tuple((size // 2 if level else 1, size - 1) for level in range(size - 1))
        return loose if self.bounds is None else self.bounds

    @property
    def live(self) -> Bool[Array, "*batch nodes"]:
        """The nodes that hold a token. The others, called void, only pad the tree to its fixed size."""
        return self.kinds != Kind.VOID

    @property
    def live_width(self) -> Int[Array, ""]:
        """How many leading nodes cover every row's real tokens. All later nodes are padding in every row."""
        return jnp.where(self.live, jnp.arange(self.kinds.shape[-1]) + 1, 0).max()

    @property
    def depths(self) -> Int[Array, "*batch nodes"]:
        """Each node's distance from the root."""
        return self.ancestors.sum(-1, dtype=jnp.int32) - 1

    @property
    def earlier_siblings(self) -> Bool[Array, "*batch nodes nodes"]:
        """For each node, a mask of the siblings that the verifier tries before it. Padding nodes are left out."""
        same_parent = self.parents[..., :, None] == self.parents[..., None, :]
        return jnp.tril(same_parent & self.live[..., None, :], -1)

    def path_to(self, node: Int[Array, ""], length: int) -> Int[Array, "length"]:
        """Returns the nodes from the root down to `node`, padded to `length` by repeating `node`."""
        return jnp.nonzero(self.ancestors[node], size=length, fill_value=node)[0].astype(jnp.int32)
