"""Checks that a drafter's state and proposals have the form that the decoder relies on.

Inside a compiled loop, a malformed proposal raises no error and silently changes the output.
"""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from mcsd_jax.core.proposal import Kind, Proposal
from mcsd_jax.draft.base import Drafter
from mcsd_jax.draft.context import Context
from mcsd_jax.models.cache import groups
from mcsd_jax.models.prefill import Seen
from mcsd_jax.system.errors import InputError, InputTypeError, one_line

_ODD_BATCH = (
    7  # No other axis of a state is likely to have this size, so it identifies the batch axis.
)
_CAPACITY = 64
BAD_TOKEN = -1


def require_sizes(drafter: Drafter) -> None:
    """Raises unless the drafter has a valid `size` and `depth`, which it needs if it chooses its own trees' shape."""
    size = getattr(drafter, "size", None)
    depth = getattr(drafter, "depth", None)
    if not (isinstance(size, int) and isinstance(depth, int) and 0 <= depth < size):
        raise InputError(
            f"a drafter needs a size that counts the root, and a smaller depth, both as Python integers; "
            f"got size {size!r} and depth {depth!r}"
        )


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class CheckedDrafter:
    """Wraps a user's drafter, and checks the shapes and dtypes of all that it returns."""

    drafter: Drafter

    def __getattr__(self, name: str) -> Any:
        return getattr(self.drafter, name)

    def init(self, batch: int, capacity: int) -> PyTree:
        with _naming_errors("init"):
            sample = jax.eval_shape(lambda: self.drafter.init(_ODD_BATCH, _CAPACITY))
        for leaf in jax.tree.leaves(sample, is_leaf=lambda part: isinstance(part, groups.Group)):
            if not isinstance(leaf, groups.Group) and leaf.shape[:1] != (_ODD_BATCH,):
                raise InputError(
                    "the first axis of each array in the drafter's state must be the batch; "
                    f"init({_ODD_BATCH}, {_CAPACITY}) gives one of shape {leaf.shape}"
                )
        return self.drafter.init(batch, capacity)

    def observe(self, state: PyTree, seen: Seen) -> PyTree:
        with _naming_errors("observe"):
            after = self.drafter.observe(state, seen)
        given, returned = (
            jax.tree.map(lambda array: f"{jnp.result_type(array)}{list(jnp.shape(array))}", each)
            for each in (state, after)
        )
        if jax.tree.flatten(given) != jax.tree.flatten(returned):
            raise InputError(
                f"observe must return a state like the one it is given, {given}; got {returned}"
            )
        return after

    def propose(self, state: PyTree, context: Context) -> tuple[Proposal, PyTree]:
        with _naming_errors("propose"):
            returned = self.drafter.propose(state, context)
        if not (
            isinstance(returned, tuple) and len(returned) == 2 and isinstance(returned[0], Proposal)
        ):
            raise InputError(
                f"propose must return a pair like (proposal, None), got a {type(returned).__name__}"
            )
        proposal, work = returned
        nodes = (len(context.active), self.drafter.size)
        expected: list[tuple[str, tuple[int, ...], type]] = [
            ("tokens", nodes, jnp.signedinteger),
            ("parents", nodes, jnp.signedinteger),
            ("kinds", nodes, jnp.signedinteger),
            ("ancestors", (*nodes, nodes[1]), jnp.bool),
            ("q", (*nodes, context.target.vocab_size), jnp.float32),
        ]
        if proposal.draft_calls is not None:
            expected.append(("draft_calls", nodes[:1], jnp.signedinteger))
        for name, shape, dtype in expected:
            array = jnp.asarray(getattr(proposal, name))
            if array.shape != shape or not jnp.issubdtype(array.dtype, dtype):
                raise InputError(
                    f"for {nodes[0]} rows and a size of {nodes[1]}, proposal.{name} must be "
                    f"{dtype.__name__}{list(shape)}; got {array.dtype}{list(array.shape)}"
                )
        # Traced values cannot raise an error. So wrong tokens become `BAD_TOKEN`, which `require_trees` reports on the
        # host.
        is_right = (proposal.tokens >= 0) & (proposal.tokens < context.target.vocab_size)
        is_right = jnp.asarray(is_right).at[:, :1].set(proposal.tokens[:, :1] == context.root)
        return dataclasses.replace(
            proposal, tokens=jnp.where(is_right | ~proposal.live, proposal.tokens, BAD_TOKEN)
        ), work


@contextlib.contextmanager
def _naming_errors(method: str) -> Iterator[None]:
    """Turns an error from deep inside JAX, such as a shape mismatch, into one that names the drafter's `method`."""
    try:
        yield
    except (InputError, InputTypeError):
        raise
    except (AssertionError, TypeError, ValueError, IndexError) as error:
        raise InputError(
            f"the drafter's {method} failed: {one_line(error):.400}. Arrays have the batch as their first axis; "
            "logits and q are [batch, nodes, vocab], and a proposal's tokens and kinds are [batch, size]"
        ) from error


def require_trees(proposals: Proposal, depth: int) -> None:
    """Raises unless each of a batch of proposals, on the host, is a tree as `Proposal` describes it."""
    tokens, parents, kinds, ancestors, q, live = (
        np.asarray(getattr(proposals, name))
        for name in ("tokens", "parents", "kinds", "ancestors", "q", "live")
    )
    rows = np.arange(len(parents))[:, None]
    nodes = np.arange(parents.shape[1])
    is_root = nodes == 0
    above = parents.clip(0, len(nodes) - 1)
    is_child = live & ~is_root
    paths = (ancestors[rows, above] & ~is_root[:, None]) | np.eye(len(nodes), dtype=bool)
    siblings = is_child[:, None, :] & (parents[:, :, None] == parents[:, None, :])
    earlier = np.tril(siblings, -1).any(-1)
    next_to = np.cumsum(live, 1)[:, :, None] - 1 == np.cumsum(live, 1)[:, None]
    is_distribution = (np.abs(q.sum(-1) - 1) < 1e-3) & (q >= 0).all(-1)
    for wrong, rule in (
        (~np.isin(kinds, list(Kind)), "each kind must be a mcsd.Kind"),
        (
            is_root & (~live | (tokens == BAD_TOKEN)),
            "node 0 must hold context.root, and must not be VOID",
        ),
        (live & (tokens == BAD_TOKEN), "each token must lie in the target's vocabulary"),
        (is_root & (parents != -1), "the root's parent must be -1"),
        (is_child & ((parents < 0) | (parents >= nodes)), "each node's parent must come before it"),
        (is_child & ~live[rows, above], "the children of a VOID node must be VOID"),
        (
            live & (ancestors != paths).any(-1),
            "a node's ancestors must be its parent's, and the node itself",
        ),
        (
            live & (ancestors.sum(-1) > depth + 1),
            f"no node may lie below the drafter's depth of {depth}",
        ),
        (is_child & earlier & ~(siblings & next_to).any(-1), "live siblings must stand together"),
        (
            is_child & (kinds == Kind.SAMPLED) & ~is_distribution[rows, above],
            "the q of a SAMPLED node's parent must sum to 1, and have no negative entry",
        ),
    ):
        for row, node in np.argwhere(wrong)[:1]:
            raise InputError(
                f"the proposal is wrong at node {node}: {rule}. "
                f"Its parents are {parents[row].tolist()}, and its kinds {kinds[row].tolist()}"
            )
