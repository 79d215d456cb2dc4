"""Attention over a cached prefix and a masked set of new tokens."""

import functools

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding
from jaxtyping import Array, Bool, Float, Int

from mcsd_jax.core.arrays import standard_promotion, whole_number
from mcsd_jax.kernels.attention import Earlier, attention
from mcsd_jax.models.cache.full import Cache

# No cache reaches this position, so a padding token whose window starts here sees nothing in the cache.
_NEVER = 2**30


@standard_promotion()
def attend(
    queries: Float[Array, "batch heads tokens dim"],
    keys: Float[Array, "batch kv_heads tokens dim"],
    values: Float[Array, "batch kv_heads tokens dim"],
    *,
    positions: Int[Array, "batch tokens"],
    mask: Bool[Array, "batch tokens tokens"],
    cache: Cache | None,
    layer: Int[Array, ""] | int,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Float[Array, "heads"] | None = None,
    live: Bool[Array, "batch tokens"] | None = None,
    sharding: NamedSharding | None = None,
) -> Float[Array, "batch heads tokens dim"]:
    """Attends to one `layer` of the KV cache, and to the new tokens that `mask` allows.

    The result can be differentiated only if `cache` is None.

    Args:
        scale: multiplies the scores; the default is `dim ** -0.5`.
        window: each token sees only this many positions, its own included.
        softcap: bounds the scores with a tanh.
        sinks: a score for each head, which takes its share of the softmax and adds nothing to the output.
        live: true for real tokens. A padding token gets zeros, and a kernel may skip it.
        sharding: how a mesh with Auto axes splits the batch and the heads. A GPU's or TPU's kernel needs it there.
    """
    batch, _, tokens, dim = queries.shape
    queries = queries.astype(jnp.float32) * (dim**-0.5 if scale is None else scale)
    positions = jnp.broadcast_to(positions, (batch, tokens))
    mask = jnp.broadcast_to(mask, (batch, tokens, tokens))
    firsts = jnp.zeros_like(positions) if window is None else positions - window + 1
    firsts = firsts if live is None else jnp.where(live, firsts, _NEVER)
    pending = None if cache is None else cache.pending
    key_positions = positions
    if pending is not None:
        key_positions = jnp.concatenate([pending.positions, positions], axis=1)
        mask = jnp.concatenate([pending.visible, mask], axis=2)
    # The window is applied by position and not by index, since a tree's nodes are not in the order of their positions.
    if window is not None:
        mask &= key_positions[:, None, :] >= firsts[:, :, None]
    mask = mask if live is None else mask & live[..., None]

    def with_cache(cache: Cache, index: int) -> Array:
        own = keys.astype(cache.dtype), values.astype(cache.dtype)
        held = None if pending is None else (pending.entries.keys, pending.entries.values)
        stored = cache.layers[index]
        earlier = Earlier(
            (stored.keys, stored.values), firsts, cache.lengths, held, jnp.asarray(layer)
        )
        return attention(
            queries,
            own,
            mask,
            earlier,
            sinks,
            window=window,
            softcap=softcap,
            wraps=cache.wraps,
            sharding=sharding,
        )

    if cache is None:
        attended = attention(
            queries, (keys, values), mask, None, sinks, window=window, softcap=softcap
        )
    elif len(cache.layers) == 1:
        attended = with_cache(cache, 0)
    # If the model uses `lax.scan` over its layers, `layer` is traced, so the layer's arrays must be chosen at run time.
    elif isinstance(layer, jax.core.Tracer):
        branches = [
            functools.partial(with_cache, cache, index) for index in range(len(cache.layers))
        ]
        attended = jax.lax.switch(layer, branches)
    else:
        attended = with_cache(
            cache, whole_number(layer, "layer", least=0, most=len(cache.layers) - 1)
        )
    return attended if live is None else jnp.where(live[:, None, :, None], attended, 0)
