"""The contract between a `TreeDrafter`, which grows a tree, and the source that gives its nodes their logits."""

import abc
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PyTree

from mcsd_jax.core.subset import Subset
from mcsd_jax.draft.context import Context
from mcsd_jax.models.prefill import Observer
from mcsd_jax.models.protocol import Model
from mcsd_jax.system.errors import InputTypeError


class Frontier(NamedTuple):
    """The nodes to expand in one call.

    An expander may keep something for each node that it is fed in a round, such as its keys and values. It does so in
    a buffer of `depth * fed` entries, and the fields below call an index into that buffer a slot. The first call of
    a round gets the token before the root, which has no children, and then the root.

    Attributes:
        tokens, positions: each node's token, and its position in the text.
        mask: which of these nodes each one sees.
        slot: the index of the first of these nodes. The others follow it.
        parent_slots: the index of each node's parent.
        slot_positions: the position in the text of the node at each index.
        visible: for each of these nodes, the earlier indices that lie on its path.
        live: false where a node is only padding. Nothing reads the results there.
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
    """A pytree that gives the logits of a tree's nodes. It draws nothing, so it cannot bias the output.

    A subclass must give `expand`. In its `observe`, `seen.path` holds the accepted nodes' indices, as in `Frontier`.

    Attributes:
        subset: the tokens that its logits are for, if not all.
        one_pass: whether `begin` runs its network once for all levels, so that a round counts as one draft call.
        reads_cache: whether it attends to the target's KV cache, so that code which runs it alone must fill one.
    """

    subset: Subset | None = None
    one_pass = False
    reads_cache = False

    @abc.abstractmethod
    def expand(
        self, state: PyTree, work: PyTree, frontier: Frontier, context: Context
    ) -> tuple[Float[Array, "batch fed width"], Float[Array, "batch fed draft_vocab"], PyTree]:
        """Returns each node's hidden state and logits, and `work` with whatever the node's descendants need."""

    def begin(self, state: PyTree, context: Context, depth: int, fed: int) -> PyTree:
        """Returns the scratch arrays (`work`) that `expand` carries through a round. Up to `depth` calls of `fed` nodes
        follow.
        """
        return None

    def logits_by_level(self, work: PyTree) -> Float[Array, "batch levels draft_vocab"] | None:
        """Returns the logits of each level, if `begin` has found them and all nodes of a level share them."""
        return None

    def acceptance(
        self, hidden: Float[Array, "batch fed width"]
    ) -> Float[Array, "batch fed"] | None:
        """Returns the expander's own estimate of the chance that a draw at each node is accepted, if it makes one."""
        return None

    def embed(self, tokens: Int[Array, "batch tokens"]) -> Float[Array, "batch tokens embedding"]:
        """Returns the embeddings of candidates, for an acceptance head."""
        return jnp.zeros((*tokens.shape, 0))

    @property
    def most_depth(self) -> int | None:
        """The max number of levels that it can draft, or None if there is no limit."""
        return None

    @property
    def context_length(self) -> int | None:
        """The longest text that it can read, if there is a limit. A node at or past that position gets no children."""
        return None

    @property
    def models(self) -> tuple[Model, ...]:
        """The language models that each call of `expand` runs."""
        return ()

    def check_fits(self, target: Model) -> None:
        """Raises if it cannot draft for `target`."""

    def quantized(self, bits: int) -> "Expander":
        raise InputTypeError(
            f"{type(self).__name__} cannot be quantised; leave out int8_draft and int4_draft"
        )

    def with_first_tokens(self, count: int) -> "Expander":
        raise InputTypeError(
            f"draft_vocabulary is for a draft model, not for {type(self).__name__}; leave it out"
        )
