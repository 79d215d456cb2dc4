"""The part of the target's vocabulary that a drafter covers."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int


class Subset(NamedTuple):
    """A drafter's reduced vocabulary, as a mapping between the columns of its logits and the target's token ids.

    Attributes:
        ids: the target's token id for each column of the drafter's logits.
        columns: the column for each of the target's token ids, or `len(ids)` for a token that the drafter lacks.
    """

    ids: Int[Array, "covered"]
    columns: Int[Array, "vocab"]

    @classmethod
    def of(cls, ids: Int[np.ndarray, "covered"], vocab_size: int) -> "Subset":
        columns = np.full(vocab_size, len(ids), np.int32)
        columns[ids] = np.arange(len(ids))
        return cls(jnp.asarray(ids, jnp.int32), jnp.asarray(columns))


def widened(
    values: Float[Array, "*nodes covered"], subset: Subset | None, fill: float = 0.0
) -> Float[Array, "*nodes vocab"]:
    """Scatters values over a drafter's reduced vocabulary into the whole one, with `fill` for the other tokens."""
    if subset is None:
        return values
    return jnp.take(values, subset.columns, axis=-1, mode="fill", fill_value=fill)


def over_all_tokens(
    change: Callable[[Array], Array], logits: Float[Array, "*nodes covered"], subset: Subset | None
) -> Float[Array, "*nodes covered"]:
    """Applies a `change`, which expects logits over the whole vocabulary, to the logits of a subset."""
    if subset is None:
        return change(logits)
    return change(widened(logits, subset, -np.inf))[..., subset.ids]


def columns_of(tokens: Int[Array, "*shape"], subset: Subset | None) -> Int[Array, "*shape"]:
    return tokens if subset is None else subset.columns[tokens]
