"""A user's function in the place of a trained acceptance head."""

import dataclasses
from collections.abc import Callable
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int

from mcsd_jax.core.functions import Function
from mcsd_jax.draft.head import Head
from mcsd_jax.system.errors import InputError, InputTypeError


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class HeadFunction:
    """Predicts acceptance with `function(q, token)`, where `q` is the draft's distribution at the token's parent."""

    function: Function[ArrayLike]

    judges_drawn = True

    def __call__(self, q: Float[Array, "vocab"], token: Int[Array, ""]) -> Float[Array, ""]:
        chance = self.function(q, token)
        is_numeric = isinstance(chance, jax.Array | np.ndarray | np.generic | float | int)
        if not is_numeric or jnp.shape(chance):
            found = f"shape {jnp.shape(chance)}" if is_numeric else type(chance).__name__
            raise InputError(
                f"head(q, token) must return one number, the chance of acceptance; got {found}"
            )
        # The chance is clipped to [0, 1], since a dynamic tree multiplies chances along a path, and relies on a child
        # never ranking above its parent.
        return jnp.nan_to_num(jnp.asarray(chance).astype(jnp.float32)).clip(0, 1)

    def chances(
        self, q: Float[Array, "batch nodes vocab"], tokens: Int[Array, "batch nodes children"]
    ) -> Float[Array, "batch nodes children"]:
        # `q` is not mapped over siblings, so anything that depends on it alone, such as its entropy, is computed once
        # for each parent.
        of_siblings = jax.vmap(self.__call__, (None, 0))
        return jax.vmap(jax.vmap(of_siblings))(q, tokens)


AnyHead: TypeAlias = Head | HeadFunction
HeadLike: TypeAlias = Head | Callable[[Float[Array, "vocab"], Int[Array, ""]], ArrayLike]


def as_head(head: HeadLike | None) -> AnyHead | None:
    """Wraps a user's function as an acceptance head. A trained `Head`, or None, is returned as it is."""
    if head is None or isinstance(head, Head | HeadFunction):
        return head
    if not callable(head):
        raise InputTypeError(
            f"head must be what load_head returns, or a function of q and a token; got {type(head).__name__}"
        )
    return HeadFunction(Function.of(head))
