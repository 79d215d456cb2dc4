"""Turns whatever the user gives as a draft into a `Drafter`, which is all that the rest of the package sees."""

import jax

from mcsd_jax.draft.base import Drafter
from mcsd_jax.draft.growing import TreeDrafter
from mcsd_jax.draft.head import Head
from mcsd_jax.draft.head_function import HeadLike, as_head
from mcsd_jax.draft.sources.base import Expander
from mcsd_jax.draft.sources.token_model import TokenModel
from mcsd_jax.models.protocol import Model, require_model
from mcsd_jax.system.errors import InputError, InputTypeError


def as_drafter(draft: Model | Drafter, head: HeadLike | None = None) -> Drafter:
    """Wraps a draft model in a `Drafter`, or returns a `Drafter` as it is. Raises if `head` does not fit it."""
    if isinstance(draft, Expander):
        raise InputTypeError(
            "an Expander only gives logits; pass mcsd.TreeDrafter(expander) as the draft"
        )
    if not isinstance(draft, Drafter):
        require_model(draft, "draft")
        draft = TreeDrafter(TokenModel(draft))
    if any(isinstance(leaf, Drafter | Expander) for leaf in jax.tree.leaves(draft)):
        raise InputTypeError(
            "a drafter must be a pytree; use jax.tree_util.register_dataclass, or register_static"
        )
    head = as_head(head)
    if isinstance(head, Head):
        owner = draft.state_owner
        if not isinstance(owner, TokenModel):
            raise InputError("a head is trained for a draft model; leave it out beside a Drafter")
        head.check_fits(owner.model)
    elif head is not None and draft.shapes_itself:
        raise InputError(
            f"{type(draft).__name__} shapes its own tree, so a head has nothing to decide; leave it out"
        )
    return draft
