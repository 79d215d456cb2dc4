"""The contract of a drafter."""

import abc

from jaxtyping import PyTree

from mcsd_jax.core.proposal import Proposal
from mcsd_jax.draft.context import Context
from mcsd_jax.models.prefill import Observer
from mcsd_jax.system.errors import InputTypeError


class Drafter(Observer, abc.ABC):
    """A pytree that proposes trees. A subclass gives `size`, `depth` and `propose`, and `check_drafter` tests it.

    A drafter that keeps a state also gives `init` and `observe`. If it reads the target's hidden states, `layers`
    names them.

    Attributes:
        size: the nodes in a proposal, the root included.
        depth: the most levels below the root.
        shapes_itself: whether it chooses the shape of its trees. If not, a plan's `tree` does.
    """

    size: int
    depth: int
    shapes_itself = True

    @abc.abstractmethod
    def propose(self, state: PyTree, context: Context) -> tuple[Proposal, PyTree]:
        """Returns a tree for each row, and any `work` that `observe` should get back with the accepted paths."""

    @property
    def adaptive(self) -> bool:
        """Whether proposals often end in void nodes, so that narrower calls of the target are worth compiling."""
        return False

    def cheaper(self, bits: int | None, vocabulary: int | None) -> "Drafter":
        """Returns a copy that is quantised to `bits`, and proposes only the first `vocabulary` ids. None skips each."""
        if bits is not None or vocabulary is not None:
            raise InputTypeError(
                f"{type(self).__name__} cannot be quantised, or given a shorter vocabulary"
            )
        return self
