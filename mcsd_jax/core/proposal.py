"""A drafted tree: where drafters and verifiers meet."""

import collections
import dataclasses
import enum

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from mcsd_jax.core.tree import Tree

# For each level from the root down: the most nodes in it that have children, and the most children that one has.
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
    FIXED = 2  # The token was chosen without a draw, as a top pick is.


class Drawing(enum.Enum):
    """How a verifier needs siblings to be drawn."""

    WITH_REPLACEMENT = enum.auto()
    WITHOUT_REPLACEMENT = enum.auto()
    # The top picks come first, and then one draw from the rest of `q`.
    PICKS_THEN_ONE = enum.auto()
    # All are top picks, after the noise by which the target picks its own token.
    COUPLED = enum.auto()


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Proposal:
    """One row's tree, or with a leading axis a batch of them.

    Node 0 is the root. A parent comes before its children, live siblings stand together in the order drawn, and
    the children of a void node are void.

    Attributes:
        tokens: each node's token.
        parents: each node's parent, and -1 for the root. It is data, so the shape may change between rounds.
        kinds: each node's `Kind`.
        ancestors: for each node, the nodes on its path from the root, itself included: the tree attention mask.
        q: at each node, the distribution from which its first sampled child was drawn.
        draft_calls: the calls of a model that the tree took, if it took any.
        bounds: limits on the tree's width that are known before it is drawn. They save a rule some steps.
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
        """Builds proposals with the shape of `tree`. `q` may end with the last node that has children."""
        chex.assert_shape(
            [tokens, kinds], (None, tree.size), custom_message="a token and a kind for each node"
        )
        ancestors = np.eye(tree.size, dtype=bool)
        batch = len(tokens)
        for node, parent in enumerate(tree.parents[1:], 1):
            ancestors[node] |= ancestors[parent]
        kinds = jnp.where(
            ((kinds == Kind.VOID)[:, None] & ancestors[None]).any(-1), Kind.VOID, kinds
        )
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
        """The `bounds` if they are known, and otherwise bounds that hold for any tree of this size."""
        size = self.tokens.shape[-1]
        loose = tuple((size // 2 if level else 1, size - 1) for level in range(size - 1))
        return loose if self.bounds is None else self.bounds

    @property
    def live(self) -> Bool[Array, "*batch nodes"]:
        """The nodes that hold a token."""
        return self.kinds != Kind.VOID

    @property
    def live_width(self) -> Int[Array, ""]:
        """How many leading nodes it takes to cover the live ones of every row."""
        return jnp.where(self.live, jnp.arange(self.kinds.shape[-1]) + 1, 0).max()

    @property
    def depths(self) -> Int[Array, "*batch nodes"]:
        """Each node's distance from the root."""
        return self.ancestors.sum(-1, dtype=jnp.int32) - 1

    @property
    def earlier_siblings(self) -> Bool[Array, "*batch nodes nodes"]:
        """For each node, its live siblings that are tried before it."""
        return jnp.tril(
            (self.parents[..., :, None] == self.parents[..., None, :]) & self.live[..., None, :], -1
        )

    def path_to(self, node: Int[Array, ""], length: int) -> Int[Array, "length"]:
        """Returns the nodes from the root down to `node`, padded to `length` by repeating `node`."""
        return jnp.nonzero(self.ancestors[node], size=length, fill_value=node)[0].astype(jnp.int32)
