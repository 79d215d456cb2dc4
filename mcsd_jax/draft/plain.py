"""Plain decoding: a tree that is only its root."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from mcsd_jax.core.proposal import Kind, Proposal
from mcsd_jax.draft.base import Context


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class NoDrafter:
    """Proposes nothing, so that each round emits one token from the target."""

    vocab_size: int
    size = 1
    depth = 0
    adaptive = False

    def init(self, *_: Any, **__: Any) -> None:
        return None

    def catch_up(self, *_: Any, **__: Any) -> None:
        return None

    def propose(self, state: None, context: Context) -> tuple[Proposal, None]:
        root = jnp.take_along_axis(context.tokens, context.lengths[:, None] - 1, axis=1, mode="clip")
        return Proposal(
            tokens=root,
            parents=jnp.full_like(root, -1),
            kinds=jnp.full_like(root, Kind.FIXED),
            ancestors=jnp.ones((len(root), 1, 1), bool),
            q=jnp.zeros((len(root), 1, self.vocab_size), jnp.float32),
        ), None

    def commit(self, *_: Any, **__: Any) -> None:
        return None
