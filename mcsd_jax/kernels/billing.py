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

# A number of rows or tokens: either one number for all decoding rounds, or an array with a number for each round.
Count = float | Float[np.ndarray, "*rounds"]


class _Placement(Protocol):
    @property
    def mesh(self) -> object: ...


class Billable(Protocol):
    """The properties of a model that decide whether the native CPU kernels can skip its padding tokens."""

    @property
    def placement(self) -> _Placement: ...

    @property
    def keeps_zero_states(self) -> bool: ...


class Charge(NamedTuple):
    """The work that takes time in one draft-and-verify round on one device. The cost model converts it to seconds.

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

    def compiled_widths(self, size: int, platform: Platform, *, often_empty: bool) -> list[int]:
        """Returns the numbers of nodes for which to compile the target's call, if draft trees have up to `size` nodes.

        A tree that stops early can then use a narrower, cheaper call. The list is short, since each width is one more
        compilation. `often_empty` says that many trees are only a root.
        """
        if self is Billing.LIVE_TOKENS:
            # Skipped padding still costs a twentieth of a step, which is a loss in a round that drafted nothing.
            return sorted({1, size}) if often_empty else [size]
        narrower = [width for width in platform.narrow_widths if width < size]
        return [*narrower, size]

    def timed_shape(self, tokens: int) -> int:
        """Returns the padded number of tokens for which to compile a call, in order to time it on `tokens` tokens.

        If the kernels skip padding, this is the next power of 2, so that nearby sizes share a program. Otherwise it is
        exactly `tokens`, since padding would make a small call seem slow.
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
        """Returns the work that takes time in each decoding round, which includes any padding that the kernels compute.

        The batch has `slots` rows, and the target is compiled for trees of each size in `widths`. `nodes` and `levels`
        hold the real size and depth of each row's draft tree. Both are 0 for an idle row.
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
    """Returns the factor by which to lengthen the platform's usual prefill chunk for this model.

    It exceeds 1 only if the kernels can skip padding, since a longer chunk then costs a short prompt nothing extra.
    """
    return platform.joined_chunks if _can_skip_padding(model) else 1


def _can_skip_padding(model: Billable) -> bool:
    return model.placement.mesh is None and model.keeps_zero_states
