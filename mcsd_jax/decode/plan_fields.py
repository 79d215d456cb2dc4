"""The fields of a `Plan`, each with the command-line flag that sets it.

This module does not import JAX, so that `mcsd --help` can list the flags at once.
"""

import dataclasses
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from mcsd_jax.verify import Verifier


class Flag(NamedTuple):
    """How the command line sets a field. The kind of value that the flag takes follows from the field's type.

    Attributes:
        help: the text that `--help` shows.
        switch: the name of a flag that flips a boolean from its default, in place of a pair `--x` and `--no-x`.
    """

    help: str
    switch: str | None = None


def _flag(help: str, switch: str | None = None) -> dict[str, Flag]:
    return {"flag": Flag(help, switch)}


@dataclasses.dataclass(frozen=True, kw_only=True)
class PlanFields:
    """The fields of a plan, unchecked. `Plan` explains and checks each of them."""

    tree: str | None = dataclasses.field(
        default=None,
        metadata=_flag(
            "auto, none, 4x2x2, chain:5, parents such as [-1,0,0,1], or dynamic:size=16"
        ),
    )
    verifier: "str | Verifier" = dataclasses.field(
        default="without_replacement",
        metadata=_flag(
            "coupled (the default), traversal, univer, without_replacement, with_replacement, naive or "
            "naive_without_replacement"
        ),
    )
    stop_threshold: float | None = dataclasses.field(
        default=None, metadata=_flag("stop drafting at this risk of a rejection")
    )
    min_depth: int = dataclasses.field(default=2, metadata=_flag("levels that are always drafted"))
    tree_attention: bool = dataclasses.field(
        default=True,
        metadata=_flag("score each candidate as its own sequence", switch="--disable-tree-attn"),
    )
    use_head: bool = False
    int8_draft: bool = dataclasses.field(
        default=False, metadata=_flag("quantise the draft to 8 bits")
    )
    draft_vocabulary: int | None = dataclasses.field(
        default=None, metadata=_flag("draft only the N lowest token ids")
    )
    lookup: bool = dataclasses.field(
        default=False, metadata=_flag("also draft from the text so far", switch="--lookup")
    )
    drafter: str | None = None
    tail_rows: int | None = dataclasses.field(
        default=None, metadata=_flag("speculate only on a batch's last N rows")
    )
    int4_draft: bool = dataclasses.field(
        default=False, metadata=_flag("quantise the draft to 4 bits")
    )
    node_threshold: float | None = dataclasses.field(
        default=None, metadata=_flag("leave out nodes less likely than this")
    )
    adaptive: bool = dataclasses.field(
        default=False, metadata=_flag("let the plan follow the work")
    )
    draft_forced: bool = dataclasses.field(
        default=True, metadata=_flag("draft what a constraint forces")
    )
