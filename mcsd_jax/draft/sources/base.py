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
    """The tree nodes that one draft call runs on, to get the logits for their children.

    An `Expander` may keep something for each node that it runs on in a round, such as its keys and values. It does so
    in a buffer with `fed` entries for each level, where `fed` is the number of nodes in one call. An index into that
    buffer is called a slot. A round's first call runs on the token before the root, which has no children, and on the
    root.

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
    """A pytree, such as a draft model, that gives the logits at a tree's nodes.

    It does not sample from them, so it cannot bias the output.

    A subclass must define `expand`. In its `observe`, `seen.path` holds the accepted nodes' slots, as `Frontier`
    describes them.

    Attributes:
        subset: the tokens that its logits are for, if not all.
        one_pass: whether `begin` runs its network once for all levels, so that a round counts as one draft call.
        reads_cache: whether it attends to the target's KV cache. If so, code that runs it without the target, as to
            time it, must supply such a cache.
    """

    subset: Subset | None = None
    one_pass = False
    reads_cache = False

    @abc.abstractmethod
    def expand(
        self, state: PyTree, work: PyTree, frontier: Frontier, context: Context
    ) -> tuple[Float[Array, "batch fed width"], Float[Array, "batch fed draft_vocab"], PyTree]:
        """Runs one draft call on the nodes of `frontier`, and returns their hidden states, their logits and `work`.

        `work` is the round's scratch arrays, updated with what the nodes' descendants need, such as keys and values.
        """

    def begin(self, state: PyTree, context: Context, depth: int, fed: int) -> PyTree:
        """Starts a round, and returns the scratch arrays (`work`) that each call of `expand` passes to the next.

        Up to `depth` calls follow, of `fed` nodes each.
        """
        return None

    def logits_by_level(self, work: PyTree) -> Float[Array, "batch levels draft_vocab"] | None:
        """Returns one set of logits for each tree level, if `begin` computed them all in one pass, as DFlash does.

        It returns None if nodes of one level can have different logits.
        """
        return None

    def acceptance(
        self, hidden: Float[Array, "batch fed width"]
    ) -> Float[Array, "batch fed"] | None:
        """Returns the network's own estimate that a token drawn at each node is accepted, or None if it makes none."""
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
        """The draft language models that `expand` runs. An EAGLE-like network, which is only a few layers, has none."""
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
