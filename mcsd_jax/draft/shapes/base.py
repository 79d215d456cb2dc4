"""The contract between `TreeDrafter`, which draws candidates, and a `Shape`, which decides which ones to keep."""

from typing import NamedTuple, Protocol

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from mcsd_jax.core.proposal import Bounds, Kind
from mcsd_jax.draft.context import Context
from mcsd_jax.draft.head import Candidate, Head
from mcsd_jax.draft.head_function import AnyHead, HeadFunction

# These are the node indices of the token before the tree's root, and of the root. The draft model may not have seen the
# former yet, so a round's first draft call runs on both. The drafted levels follow them.
PREVIOUS = 0
ROOT = 1


class Nodes(NamedTuple):
    """Some of the nodes drafted in a round. Node 0 is the token before the root, 1 is the root, and the levels follow.

    Attributes:
        confidence: the draft's probability for this node's token, at its parent.
        chance: the predicted chance that it is accepted if it is tried.
        reach: the predicted chance that the verifier gets as far as trying this node.
        priority: the rank by which a dynamic tree keeps nodes. Higher is better.
    """

    tokens: Int[Array, "batch nodes"]
    kinds: Int[Array, "batch nodes"]
    parents: Int[Array, "batch nodes"]
    positions: Int[Array, "batch nodes"]
    ancestors: Bool[Array, "batch nodes all_nodes"]
    confidence: Float[Array, "batch nodes"]
    chance: Float[Array, "batch nodes"]
    reach: Float[Array, "batch nodes"]
    priority: Float[Array, "batch nodes"]

    @property
    def live(self) -> Bool[Array, "batch nodes"]:
        return self.kinds != Kind.VOID


class Level(NamedTuple):
    """The result of one draft call: candidate children for each of the nodes that it ran on, which are `fed`.

    Attributes:
        q: the draft's distribution at each node, without the noise that the `coupled` verifier adds.
        sharpness: the sum of each node's squared probabilities, which is the expected probability of a token drawn
            there. Under `coupled` it is computed with the noise.
        estimated_acceptance: the draft network's own prediction that a token drawn at each node is accepted, if it
            makes one.
    """

    number: Int[Array, ""]  # Call 0 is the one that feeds the root.
    fed: Nodes
    hidden: Float[Array, "batch fed width"]
    q: Float[Array, "batch fed vocab"]
    sharpness: Float[Array, "batch fed 1"]
    estimated_acceptance: Float[Array, "batch fed"] | None
    tokens: Int[Array, "batch fed children"]
    live: Bool[Array, "batch fed children"]
    confidence: Float[Array, "batch fed children"]
    embedded: Float[Array, "batch fed children embedding"]


class Choice(NamedTuple):
    """The candidates that a `Shape` chose for the tree's next level. The next draft call runs on the first `Shape.fed`.

    Attributes:
        used: false where a candidate is only padding, or was pruned.
        chance, reach, priority: as in `Nodes`.
        goes_on: the rows that should draft another level.
    """

    # These index the level's candidates, flattened from `[parents, children]` to one axis.
    candidates: Int[Array, "batch chosen"]
    used: Bool[Array, "batch chosen"]
    chance: Float[Array, "batch chosen"]
    reach: Float[Array, "batch chosen"]
    priority: Float[Array, "batch chosen"]
    goes_on: Bool[Array, "batch"]


class Shape(Protocol):
    """A pytree that decides which drafted candidates stay in the tree, and when drafting stops.

    Whether a sampled node is kept may not depend on its own token, since that would bias the output.
    """

    @property
    def size(self) -> int:
        """Nodes in the proposal, the root included."""

    @property
    def widths(self) -> tuple[int, ...]:
        """Nodes drafted in each level."""

    @property
    def fed(self) -> int:
        """How many nodes each draft call runs on: at least 2, as the first takes the root and the token before it."""

    @property
    def children(self) -> int:
        """How many candidate children are drawn for each node that a draft call runs on."""

    @property
    def adaptive(self) -> bool:
        """Whether its trees are often smaller than `size`, with padding for the rest."""

    @property
    def bounds(self) -> Bounds:
        """The limits on each level's width that are known at trace time. See `Proposal.bounds`."""

    def child_counts(self, level: Int[Array, ""]) -> Int[Array, "fed"]:
        """Returns the max number of children for each node that this level's draft call runs on."""

    def choose(self, level: Level, context: Context) -> Choice:
        """Chooses the candidates that make the next level, padded to `max(widths)`."""

    def keep(self, nodes: Nodes) -> Int[Array, "batch size"]:
        """Returns the nodes to propose, in the order that `Proposal` requires."""


def survival_of(head: AnyHead | None, level: Level, context: Context) -> Float[Array, "batch fed"]:
    """Returns the predicted chance that the whole path is accepted, to each node that this draft call ran on.

    SpecDec++'s acceptance head reads a node's own hidden state, so its prediction for the node is made only here, after
    that call.
    """
    if not isinstance(head, Head) or head.judges_drawn:
        return level.fed.reach * level.fed.chance
    chance = jnp.nan_to_num(
        head(level.hidden, level.fed.confidence, context.takes_top_picks[:, None])
    )
    return level.fed.reach * jnp.where(level.number == 0, 1.0, chance)


def chances(
    head: AnyHead | None,
    default: Float[Array, "batch fed children"],
    level: Level,
    context: Context,
) -> Float[Array, "batch fed children"]:
    """Returns the chance that each candidate is accepted if it is tried.

    The acceptance `head` predicts it, if the head can do so before the draft model has run on the token
    (`judges_drawn`). Otherwise it is `default`.
    """
    if head is None or not head.judges_drawn:
        return default
    if isinstance(head, HeadFunction):
        return head.chances(level.q, level.tokens)
    greedy = context.takes_top_picks[:, None, None]
    candidate = Candidate(level.embedded, level.sharpness)
    return jnp.nan_to_num(head(level.hidden[:, :, None], level.confidence, greedy, candidate))
