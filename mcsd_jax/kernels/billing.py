"""Which tokens of a model's call cost time, and so which shapes of call are worth compiling.

A compiled call has a fixed shape, and fills what it does not need with padding: idle rows, and unused nodes of a tree.
XLA's kernels compute the padding like any other token, but the native CPU kernels can skip it.
"""

import enum
from typing import NamedTuple, Protocol

import numpy as np
from jaxtyping import Float

from mcsd_jax.kernels import native
from mcsd_jax.kernels.platforms import Platform

# This is either one count that holds for every round, or an array with a count for each.
Count = float | Float[np.ndarray, "*rounds"]


class _Placement(Protocol):
    @property
    def mesh(self) -> object: ...


class Billable(Protocol):
    """What the kernels have to know of a model to tell whether they can skip its padding."""

    @property
    def placement(self) -> _Placement: ...

    @property
    def keeps_zero_states(self) -> bool: ...


class Charge(NamedTuple):
    """The work that a round is charged for on one device.

    Attributes:
        rows: the rows in the target's call.
        tokens: the tokens in the target's call, over all rows.
        drafting_rows: the mean number of rows in a call of the draft.
        sampled_nodes: the nodes of each row whose logits are turned into a token.
    """

    rows: Count
    tokens: Count
    drafting_rows: Count
    sampled_nodes: Count


class Billing(enum.StrEnum):
    """Whether a model's call costs time for its whole shape, or only for the tokens that are not padding."""

    WHOLE_SHAPE = enum.auto()
    LIVE_TOKENS = enum.auto()

    @classmethod
    def of(cls, model: Billable, platform: Platform) -> "Billing":
        if platform.cheap_loops and _can_skip_padding(model) and native.load() is not None:
            return cls.LIVE_TOKENS
        return cls.WHOLE_SHAPE

    @property
    def rewards_pruning(self) -> bool:
        """Whether leaving a node out of a compiled tree makes the target's call any faster."""
        return self is Billing.LIVE_TOKENS

    def compiled_widths(self, size: int, platform: Platform) -> list[int]:
        """Returns the widths at which to compile the target, for a tree of `size` nodes that often stops early.

        There are only a few, since each width compiles the target again.
        """
        if self is Billing.LIVE_TOKENS:
            return [size]
        narrower = [width for width in platform.narrow_widths if width < size]
        return [*narrower, size]

    def timed_shape(self, tokens: int) -> int:
        """Returns the size at which to compile a call that times `tokens` tokens.

        Where padding is free, nearby sizes share a program. Elsewhere padding would make a small call seem slow.
        """
        if self is Billing.LIVE_TOKENS:
            return 1 << (tokens - 1).bit_length()
        return tokens

    def charge(
        self,
        slots: int,
        widths: tuple[int, ...],
        nodes: Float[np.ndarray, "*rounds rows"],
        levels: Float[np.ndarray, "*rounds rows"],
    ) -> Charge:
        """Returns the work that rounds are charged for, in a batch of `slots` rows that is compiled at `widths`.

        `nodes` and `levels` hold each row's live nodes and draft levels. Both are 0 for an idle row.
        """
        if self is Billing.LIVE_TOKENS:
            return Charge(
                rows=np.maximum((nodes > 0).sum(-1), 1),
                tokens=nodes.sum(-1),
                drafting_rows=levels.sum(-1) / np.maximum(levels.max(-1), 1),
                sampled_nodes=nodes.max(-1),
            )
        narrowest_fit = np.searchsorted(widths[:-1], nodes.max(-1))
        tokens = slots * np.array(widths)[narrowest_fit]
        return Charge(rows=slots, tokens=tokens, drafting_rows=slots, sampled_nodes=widths[-1])


def chunks_per_prefill_call(model: Billable, platform: Platform) -> int:
    """Returns how many of the platform's prefill chunks one call takes. A wider call is faster if padding is free."""
    return platform.joined_chunks if _can_skip_padding(model) else 1


def _can_skip_padding(model: Billable) -> bool:
    return model.placement.mesh is None and model.keeps_zero_states
