"""The gated delta rule (Yang et al., arXiv 2412.06464), for a whole tree at once (TreeWY, arXiv 2608.20961).

A token decays the state `S`, and then adds `key x delta`, where `delta = strength * (value - key @ S)`. So the state
at a node is the root's, decayed, plus a term for each ancestor, and all the deltas solve one triangular system.
Everything is float32. The `group` value heads that share a key head lie side by side on the last axis.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

# Sequential text is processed in chunks of this many tokens. One triangular solve gives all the updates of a chunk.
CHUNK = 64

State = Float[Array, "*heads key_dim group*value_dim"]
Values = Float[Array, "batch heads tokens group*value_dim"]

_einsum = functools.partial(jnp.einsum, precision=jax.lax.Precision.HIGHEST)


class Inputs(NamedTuple):
    queries: Float[Array, "batch heads tokens key_dim"]
    keys: Float[Array, "batch heads tokens key_dim"]
    values: Values
    decays: Float[Array, "batch heads tokens group"]  # Each is the logarithm of a decay factor.
    strengths: Float[Array, "batch heads tokens group"]


class Writes(NamedTuple):
    """The updates that some tokens make to a delta-net's recurrent state. `advanced` applies the accepted ones."""

    keys: Float[Array, "*heads tokens key_dim"]
    deltas: Float[Array, "*heads tokens group*value_dim"]
    decays: Float[Array, "*heads tokens group"]


def over_tree(
    state: State,
    inputs: Inputs,
    visible: Bool[Array, "batch tokens pending+tokens"],
    pending: Writes | None = None,
) -> tuple[Values, Values]:
    """Runs the gated delta rule over a draft tree, without changing `state`.

    Returns each token's output, and its delta: the vector that the token would write to the state under its key.

    `visible` is true for each token itself and its ancestors, and every ancestor must come earlier in the call than its
    descendants. `pending` holds the updates of earlier draft tokens that are not in `state` yet.
    """
    tokens, group = inputs.decays.shape[2:]
    keys = inputs.keys
    decays = inputs.decays
    if pending is not None:
        keys = jnp.concatenate([pending.keys, keys], 2)
        decays = jnp.concatenate([pending.decays, decays], 2)
    # `fading` is the decay factor between each ancestor and each token, as [batch, heads, group, tokens, ancestors].
    on_path = jnp.where(visible[:, None, None], decays.swapaxes(2, 3)[:, :, :, None], 0)
    fading = jnp.where(visible[:, None, None], jnp.exp(_sums_after(on_path)), 0)

    # Both keys and queries are multiplied by the state and by the ancestors' keys, so we stack them for those matmuls.
    readers = jnp.stack([inputs.keys, inputs.queries], 2)
    weights = _einsum("bhrtd,bhsd->bhrts", readers, keys)[:, :, :, None] * fading[:, :, None]
    read = (
        _by_group(_einsum("bhrtd,bhdv->bhrtv", readers, state), group)
        * jnp.exp(on_path.sum(-1))[:, :, None, ..., None]
    )
    if pending is not None:
        read += _einsum(
            "bhrgts,bhgsv->bhrgtv", weights[..., :-tokens], _by_group(pending.deltas, group)
        )

    strengths = _by_group(inputs.strengths, group)
    own = weights[..., -tokens:]
    wanted = strengths * (_by_group(inputs.values, group) - read[:, :, 0])
    deltas = _einsum("bhgts,bhgsv->bhgtv", _inverse(strengths * own[:, :, 0]), wanted)
    outputs = read[:, :, 1] + _einsum("bhgts,bhgsv->bhgtv", own[:, :, 1], deltas)
    return _side_by_side(outputs), _side_by_side(deltas)


def over_text(state: State, inputs: Inputs) -> tuple[Values, Values]:
    """Runs the gated delta rule over sequential text, a chunk at a time, so the cost is linear in the length."""
    batch, heads, tokens, _ = inputs.keys.shape
    if tokens <= CHUNK:
        return over_tree(state, inputs, jnp.tri(tokens, dtype=bool)[None])

    def chunks(array: Array) -> Array:
        padded = jnp.pad(array, [(0, 0), (0, 0), (0, -tokens % CHUNK), (0, 0)])
        return jnp.moveaxis(padded.reshape(batch, heads, -1, CHUNK, array.shape[3]), 2, 0)

    def step(state: State, chunk: Inputs) -> tuple[State, tuple[Values, Values]]:
        outputs, deltas = over_text(state, chunk)
        return advanced(state, Writes(chunk.keys, deltas, chunk.decays)), (outputs, deltas)

    _, found = jax.lax.scan(jax.checkpoint(step), state, jax.tree.map(chunks, inputs))

    def joined(by_chunk: Array) -> Array:
        padded = jnp.moveaxis(by_chunk, 0, 2).reshape(batch, heads, -1, by_chunk.shape[-1])
        return padded[:, :, :tokens]

    return jax.tree.map(joined, found)


def advanced(state: State, writes: Writes) -> State:
    """Returns the recurrent state after applying the tokens' `writes` in order. An all-zero write changes nothing."""
    decays = writes.decays.swapaxes(-1, -2)
    spread = functools.partial(jnp.repeat, repeats=state.shape[-1] // decays.shape[-2], axis=-1)
    faded = writes.deltas * spread(jnp.exp(_sums_after(decays)).swapaxes(-1, -2))
    decayed = state * spread(jnp.exp(decays.sum(-1)))[..., None, :]
    return decayed + _einsum("...td,...tv->...dv", writes.keys, faded)


def _sums_after(terms: Float[Array, "*leading tokens"]) -> Float[Array, "*leading tokens"]:
    """Returns, at each index, the sum of the later terms: `[a, b, c]` gives `[b + c, c, 0]`.

    Subtracting cumulative sums would be cheaper, but would lose a small term that follows a large one.
    """
    return _einsum("...i,ij->...j", terms, jnp.tri(terms.shape[-1], k=-1, dtype=jnp.float32))


def _inverse(lower: Float[Array, "*leading n n"]) -> Float[Array, "*leading n n"]:
    """Returns the inverse of `I + L`, where `L` is the part of `lower` strictly below its diagonal.

    Each step builds the inverses of diagonal blocks from those of blocks half their size, so there are log2(n) steps.
    """
    rows, columns = np.indices(lower.shape[-2:])
    joining_step = np.where(rows > columns, np.frexp(rows ^ columns)[1], 0)
    inverse = np.float32(rows == columns) - jnp.where(joining_step == 1, lower, 0)
    for step in range(2, joining_step.max() + 1):
        across = _einsum("...ij,...jk->...ik", jnp.where(joining_step == step, lower, 0), inverse)
        inverse -= _einsum("...ij,...jk->...ik", inverse, across)
    return inverse


def _by_group(
    array: Float[Array, "*leading tokens group*dim"], group: int
) -> Float[Array, "*leading group tokens dim"]:
    return array.reshape(*array.shape[:-1], group, -1).swapaxes(-2, -3)


def _side_by_side(array: Float[Array, "batch heads group tokens dim"]) -> Values:
    return array.swapaxes(2, 3).reshape(*array.shape[:2], array.shape[3], -1)
