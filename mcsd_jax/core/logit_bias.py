"""A logit bias as arrays of a fixed width, so that changing it never recompiles."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from mcsd_jax.core.arrays import AnyArray, as_array, is_concrete, power_of_two
from mcsd_jax.core.processors import Prefix, numpy_for
from mcsd_jax.system.errors import InputError, InputTypeError

_ALWAYS = np.iinfo(np.int32).max  # This `until` makes an entry apply however long the answer is.


class Bias(NamedTuple):
    """A logit bias for each row: `values` is added to the logits of `ids` while the answer has under `until` tokens.

    Entries from a user's `logit_bias` always apply. Those from `min_new_tokens` forbid the end tokens until that
    length. Padding entries have an `until` of 0, and never apply.
    """

    ids: Int[Array, "batch entries"]
    values: Float[Array, "batch entries"]
    until: Int[Array, "batch entries"]

    @classmethod
    def of(cls, given: Any, batch: int, name: str) -> "Bias":
        """Builds a bias from one mapping of ids to values, or from a mapping for each row."""
        if isinstance(given, Bias):
            return jax.tree.map(
                lambda array: numpy_for(array).broadcast_to(array, (batch, array.shape[1])), given
            )
        rows = [given] if isinstance(given, Mapping) else given
        if not isinstance(rows, list | tuple) or not all(
            isinstance(row, Mapping | None) for row in rows
        ):
            raise InputTypeError(
                f"{name} must map token ids to numbers, like {{13: -5.0}}; got {given!r:.80}"
            )
        if rows is given and len(rows) != batch:
            raise InputError(
                f"{name} must be one mapping or one per row ({batch}), got {len(rows)}"
            )
        entries = [
            [(_token_id(key, name), value, _ALWAYS) for key, value in (row or {}).items()]
            for row in rows
        ]
        width = power_of_two(max(map(len, entries), default=0), 16)
        padded = [row + [(0, 0.0, 0)] * (width - len(row)) for row in entries]
        dtypes: tuple[Any, ...] = np.int32, np.float32, np.int32
        ids, values, until = (
            as_array([[entry[part] for entry in row] for row in padded], name, dtype).reshape(
                len(rows), width
            )
            for part, dtype in enumerate(dtypes)
        )
        if is_concrete(values) and not np.all(np.asarray(values) < np.inf):
            raise InputError(
                f"{name} must hold finite numbers, or -inf to rule a token out; got {given!r:.80}"
            )
        return cls.of(cls(ids, values, until), batch, name)

    @classmethod
    def ruling_out(cls, ids: Int[AnyArray, "entries"], until: Int[AnyArray, "batch"]) -> "Bias":
        """Returns a bias that forbids the tokens `ids` until each row's answer has `until` tokens."""
        numpy = numpy_for(ids, until)
        return cls(*numpy.broadcast_arrays(ids[None], np.float32(-np.inf), until[:, None]))

    @property
    def valid(self) -> Bool[Array, "batch"]:
        """Whether each row's bias is valid: no value is NaN or +inf, and no `until` is negative."""
        return ((self.values < np.inf) & (self.until >= 0)).all(-1)

    def joined(self, other: "Bias | None") -> "Bias":
        """Returns a bias with the entries of both."""
        if other is None:
            return self
        return jax.tree.map(lambda *both: numpy_for(*both).concatenate(both, 1), self, other)

    def as_dict(self, row: int) -> dict[int, float]:
        """Returns one row's bias as the user gave it."""
        entries = zip(*(np.asarray(array[row]).tolist() for array in self), strict=True)
        return {token: value for token, value, until in entries if until == _ALWAYS}

    def add_to(
        self, logits: Float[Array, "batch nodes vocab"], prefixes: Prefix
    ) -> Float[Array, "batch nodes vocab"]:
        def at_node(logits: Array, answered: Array, bias: Bias) -> Array:
            added = jnp.where(jnp.maximum(answered, 0) < bias.until, bias.values, 0.0)
            return logits.at[bias.ids].add(added, mode="drop")

        return jax.vmap(jax.vmap(at_node, (0, 0, None)))(
            logits, prefixes.length - prefixes.prompt_length, self
        )


def _token_id(key: object, name: str) -> int:
    """Accepts an id as text too, since that is how JSON writes a key."""
    if not (text := str(key)).isdecimal():
        raise InputError(f"{name} must have token ids as its keys, got {key!r}")
    return int(text[:18])
