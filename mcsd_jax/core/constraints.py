"""How a compiled round asks the host which tokens a constraint allows, at every node that it drafts or scores.

A parser cannot run on the device, so these are host callbacks. A row names its constraint by a ticket, which is data,
and so one program serves every grammar. A batch with no constraint is compiled without the callbacks.
"""

import itertools
import weakref
from collections.abc import Iterator, Sequence
from typing import Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int, UInt32

from mcsd_jax.core.processors import Prefix
from mcsd_jax.kernels.host_calls import call_host

NO_TICKET = 0
_LONGEST_PATH = 128  # No tree of an engine is deeper, so the host needs only so many of each node's last tokens.


class Constraint(Protocol):
    """One answer's constraint. A `path` is the tokens that a node adds to the `length` that the answer has so far."""

    length: int

    def allowed(self, path: tuple[int, ...]) -> UInt32[np.ndarray, "words"] | None:
        """Returns a bit for each token that may follow, or None if no answer can take this path."""

    def forced(self, path: tuple[int, ...]) -> Sequence[int]:
        """Returns the tokens that have to follow."""


_BY_TICKET: weakref.WeakValueDictionary[int, Constraint] = weakref.WeakValueDictionary()
_TICKETS = itertools.count(NO_TICKET + 1)


def ticket_for(constraint: Constraint) -> int:
    """Returns a number by which rounds find `constraint`, for as long as the caller keeps it."""
    _BY_TICKET[ticket := next(_TICKETS)] = constraint
    return ticket


def allowed_tokens(tickets: Int[Array, "batch"], prefixes: Prefix, vocab_size: int) -> Bool[Array, "batch nodes vocab"]:
    """Returns the tokens that may follow each node. A node that can never be accepted allows all of them."""
    shape = (*prefixes.length.shape, -(-vocab_size // 32))

    def on_host(*arrays: np.ndarray) -> np.ndarray:
        words = np.full(shape, 2**32 - 1, np.uint32)
        for node, constraint, path in _paths(*arrays):
            if (bits := constraint.allowed(path)) is not None:
                words[node] = bits[: shape[-1]]
        return words

    words = call_host(on_host, jax.ShapeDtypeStruct(shape, np.uint32), tickets, *_ends(prefixes))
    bits = (words[..., None] >> jnp.arange(32, dtype=jnp.uint32)) & 1
    return bits.reshape(*shape[:-1], -1)[..., :vocab_size] == 1


def forced_tokens(tickets: Int[Array, "batch"], prefixes: Prefix, most: int) -> Int[Array, "batch nodes most"]:
    """Returns the tokens that have to follow each node, and then -1."""
    shape = (*prefixes.length.shape, most)

    def on_host(*arrays: np.ndarray) -> np.ndarray:
        tokens = np.full(shape, -1, np.int32)
        for node, constraint, path in _paths(*arrays):
            forced = constraint.forced(path)[:most]
            tokens[node][: len(forced)] = forced
        return tokens

    return call_host(on_host, jax.ShapeDtypeStruct(shape, np.int32), tickets, *_ends(prefixes))


def _ends(prefixes: Prefix) -> tuple[Int[Array, "batch nodes longest"], Int[Array, "batch nodes"]]:
    """Returns the last tokens of each node's text, and the length of its answer."""
    places = prefixes.length[..., None] + jnp.arange(-_LONGEST_PATH, 0)
    last = jnp.take_along_axis(prefixes.tokens, places.clip(0), axis=-1, mode="clip")
    return last, prefixes.length - prefixes.prompt_length


def _paths(
    tickets: np.ndarray, last: np.ndarray, lengths: np.ndarray
) -> Iterator[tuple[tuple[int, int], Constraint, tuple[int, ...]]]:
    """Yields the index, the constraint and the path of each node that has a constraint."""
    for row, node in np.ndindex(lengths.shape):
        constraint = _BY_TICKET.get(int(tickets[row]))
        if constraint is not None and 0 <= (depth := lengths[row, node] - constraint.length) <= _LONGEST_PATH:
            yield (row, node), constraint, tuple(last[row, node, _LONGEST_PATH - depth :].tolist())
