"""The contract between a `TreeDrafter`, which grows a tree, and the source that gives its nodes their logits."""

import abc
from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from mcsd_jax.core.subset import Subset
from mcsd_jax.draft.context import Context
from mcsd_jax.models.prefill import Observer
from mcsd_jax.models.protocol import Model


class Frontier(NamedTuple):
    """The nodes to expand in one call. Each call has its own run of slots, one for each node.

    The first call has the token before the root, which gets no children, and then the root.

    Attributes:
        mask: which of these nodes each one sees.
        slot: that of the first of them.
        parent_slots: that of each one's parent.
        slot_positions, visible: the position of the node in every slot, and the earlier slots on each one's path.
        live: false for the slots that hold no node. Nothing reads their results.
    """

    tokens: Int[Array, "batch fed"]
    positions: Int[Array, "batch fed"]
    mask: Bool[Array, "batch fed fed"]
    slot: Int[Array, ""]
    parent_slots: Int[Array, "batch fed"]
    slot_positions: Int[Array, "batch slots"]
    visible: Bool[Array, "batch fed slots"]
    live: Bool[Array, "batch fed"] | None = None


class Expander(Observer, abc.ABC):
    """A pytree that gives logits. It draws nothing, so it cannot bias the output. `observe` gets paths as slots.

    Attributes:
        subset: the tokens that its logits are for, if not all.
        one_pass: whether `begin` runs its network, once for all levels.
        reads_cache: whether it attends to the target's cache, which a trial or a replay then has to fill.
    """

    subset: Subset | None = None
    one_pass = False
    reads_cache = False

    @abc.abstractmethod
    def expand(
        self, state: Any, work: Any, frontier: Frontier, context: Context
    ) -> tuple[Float[Array, "batch fed width"], Float[Array, "batch fed draft_vocab"], Any]:
        """Each node's hidden state and logits, and `work` with whatever its descendants need."""

    def begin(self, state: Any, context: Context, depth: int, fed: int) -> Any:
        """A round's `work` before the first of up to `depth` calls, each of `fed` nodes."""
        return None

    def acceptance(self, hidden: Float[Array, "batch fed width"]) -> Float[Array, "batch fed"] | None:
        """Its own estimate of the chance that a draw at each node is accepted, if it makes one."""
        return None

    def embed(self, tokens: Int[Array, "batch tokens"]) -> Float[Array, "batch tokens embedding"]:
        """What an acceptance head is told of these candidates."""
        return jnp.zeros((*tokens.shape, 0))

    @property
    def most_depth(self) -> int | None:
        """Levels past this stay empty."""
        return None

    @property
    def context_length(self) -> int | None:
        """Nodes from this position on get no children."""
        return None

    @property
    def models(self) -> tuple[Model, ...]:
        """Those that each call runs."""
        return ()
