"""The contract of a drafter."""

import abc
from typing import Any

from mcsd_jax.core.proposal import Proposal
from mcsd_jax.draft.context import Context
from mcsd_jax.models.prefill import Observer
from mcsd_jax.models.protocol import Model


class Drafter(Observer, abc.ABC):
    """A pytree that proposes trees. A subclass gives `size`, `depth` and `propose`; `check_drafter` tests it.

    One that keeps a state also gives `init` and `observe`, and in `layers` names the target's states that it reads.

    Attributes:
        size: nodes in a proposal, the root included.
        depth: the most levels below the root.
    """

    size: int
    depth: int

    @abc.abstractmethod
    def propose(self, state: Any, context: Context) -> tuple[Proposal, Any]:
        """A tree for each row, and whatever `observe` needs to know of the work done."""

    @property
    def adaptive(self) -> bool:
        """Whether proposals often end in void nodes, so that narrower target calls are worth compiling."""
        return False

    @property
    def model_calls(self) -> tuple[tuple[Model, int], ...]:
        """The models that each of its `draft_calls` runs, with the tokens fed for each row, to price a plan by."""
        return ()
