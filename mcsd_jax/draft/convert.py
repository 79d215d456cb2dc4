"""Turns whatever the user gives as a draft into a `Drafter`, which is all that the rest of the package sees."""

import jax

from mcsd_jax.draft.base import Drafter
from mcsd_jax.draft.growing import TreeDrafter
from mcsd_jax.draft.head import Head
from mcsd_jax.draft.sources.base import Expander
from mcsd_jax.draft.sources.token_model import TokenModel
from mcsd_jax.models.protocol import Model, require_model
from mcsd_jax.system.errors import InputError, InputTypeError


def as_drafter(draft: Model | Drafter, head: Head | None = None) -> Drafter:
    """Wraps a draft model, and returns a drafter as it is. Raises unless the acceptance `head` fits it."""
    if isinstance(draft, Expander):
        raise InputTypeError("an Expander only gives logits; pass mcsd.TreeDrafter(expander) as the draft")
    if not isinstance(draft, Drafter):
        require_model(draft, "draft")
        draft = TreeDrafter(TokenModel(draft))
    if any(isinstance(leaf, Drafter | Expander) for leaf in jax.tree.leaves(draft)):
        raise InputTypeError("a drafter must be a pytree; use jax.tree_util.register_dataclass, or register_static")
    if head is not None:
        if not isinstance(head, Head):
            raise InputTypeError(f"head must be what load_head returns, got {type(head).__name__}")
        if not isinstance(owner := draft.state_owner, TokenModel):
            raise InputError("a head is trained for a draft model; leave it out beside a Drafter")
        head.check_fits(owner.model)
    return draft
