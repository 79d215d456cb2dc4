"""The contract of a drafter."""

import dataclasses
from typing import Any, Protocol

import jax
from jaxtyping import Array, Bool, Float, Int, Key

from mcsd_jax.core.proposal import Proposal
from mcsd_jax.core.sampling import Prefix, Sampling


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Context:
    """What a drafter knows of each row.

    Attributes:
        tokens: the prompt and the answer so far.
        lengths: how many of them there are. The last is the root.
        prompt_lengths: how many of them are the prompt.
        active: the rows that have not finished.
        keys, rounds: with a purpose and a node, these fix every draw.
        sampling: the draft's own settings.
        stop_threshold: the risk of a rejection at which an adaptive drafter stops.
    """

    tokens: Int[Array, "batch capacity"]
    lengths: Int[Array, "batch"]
    prompt_lengths: Int[Array, "batch"]
    active: Bool[Array, "batch"]
    keys: Key[Array, "batch"]
    rounds: Int[Array, "batch"]
    sampling: Sampling
    stop_threshold: Float[Array, "batch"]

    @property
    def history(self) -> Prefix:
        return Prefix(self.tokens, self.lengths, self.prompt_lengths)


class Drafter(Protocol):
    """A pytree that proposes trees. It owns its state, which the loop only carries."""

    @property
    def size(self) -> int:
        """Nodes in a proposal, the root included."""

    @property
    def depth(self) -> int:
        """The most levels below the root."""

    @property
    def adaptive(self) -> bool:
        """Whether proposals often end in void nodes, so that narrower target calls are worth compiling."""

    def init(self, tokens: Int[Array, "batch width"], lengths: Int[Array, "batch"], capacity: int) -> Any:
        """The state for these prompts. Sequences never grow past `capacity`."""

    def catch_up(self, state: Any, context: Context, most: int) -> Any:
        """The state once it has read the tokens, `most` or fewer a row, that `commit` was not told of."""

    def propose(self, state: Any, context: Context) -> tuple[Proposal, Any]:
        """A tree per row, and whatever `commit` needs to know of the work done."""

    def commit(
        self,
        state: Any,
        work: Any,
        context: Context,
        path: Int[Array, "batch depth+1"],
        emitted: Int[Array, "batch"],
        hidden: Float[Array, "batch nodes width"],
    ) -> Any:
        """The state after each row emitted that many tokens along `path`. `hidden` is the target's, per node."""
