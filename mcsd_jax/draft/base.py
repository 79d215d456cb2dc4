"""The contract of a drafter."""

import abc
from typing import TYPE_CHECKING

from jaxtyping import PyTree

from mcsd_jax.core.proposal import Proposal
from mcsd_jax.draft.context import Context
from mcsd_jax.models.prefill import Observer
from mcsd_jax.system.errors import InputTypeError


class Drafter(Observer, abc.ABC):
    """The base class of drafters: pytrees that propose a tree of candidate tokens in each round.

    A subclass defines `size`, `depth` and `propose`, and `check_drafter` tests it.

    A drafter that keeps a state also defines `init`, and `observe`, which updates the state with the accepted tokens.
    If it reads the target's hidden states, `layers` names them.

    Attributes:
        size: the nodes in a proposal, the root included.
        depth: the most levels below the root.
        shapes_itself: whether it chooses the shape of its trees. If not, a plan's `tree` does.
    """

    shapes_itself = True

    if TYPE_CHECKING:
        # These are declared read-only, so that a subclass may give each as a field, a constant or a property.
        @property
        def size(self) -> int: ...

        @property
        def depth(self) -> int: ...

    @abc.abstractmethod
    def propose(self, state: PyTree, context: Context) -> tuple[Proposal, PyTree]:
        """Returns a tree of candidates for each row, and any scratch arrays to keep until the tree is verified.

        `observe` then gets those arrays back as `seen.work`.
        """

    @property
    def adaptive(self) -> bool:
        """Whether its trees are often smaller than `size`, so the target should also be compiled for fewer nodes."""
        return False

    @property
    def often_empty(self) -> bool:
        """Whether it often proposes no token at all, so the target should also be compiled for the root alone."""
        return False

    def cheaper(self, bits: int | None, vocabulary: int | None) -> "Drafter":
        """Returns a copy with weights quantised to `bits`, which proposes only the first `vocabulary` token ids.

        Either may be None, to leave that part as it is.
        """
        if bits is not None or vocabulary is not None:
            raise InputTypeError(
                f"{type(self).__name__} cannot be quantised, or given a shorter vocabulary"
            )
        return self
