"""Attention over the KV cache, plus new tokens that see each other through a mask, as a draft tree's nodes do."""

import functools
import importlib
from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec
from jaxtyping import Array, Bool, Float, Int

from mcsd_jax.kernels import kv_cache, trials
from mcsd_jax.kernels.dispatch import NATIVE_FLOATS, native_or
from mcsd_jax.kernels.platforms import ALIGNMENT, by_platform
from mcsd_jax.kernels.products import precision

Pair = tuple[Array, Array]  # A pair is keys and then values.
# The attention scores for one run of keys, such as the cached ones or the new ones, and those keys' values.
_Part = tuple[Float[Array, "batch kv_heads queries keys"], Float[Array, "batch kv_heads keys dim"]]

_QUERIES_AT_ONCE = 256
# With a smaller KV cache, attention is so cheap that a GPU or TPU kernel is not worth testing against plain JAX.
_MIN_CAPACITY_ON_TRIAL = 1024


class Earlier(NamedTuple):
    """The tokens from earlier calls of the model, which the current call attends to.

    Attributes:
        cached: this layer's KV cache. A token sees the positions from its entry in `firsts` up to its row's length.
        firsts: the first cached position that each token may see, which is above 0 under a sliding window.
        pending: draft tokens that are not in the cache yet, for all layers, or None. The mask says who sees them.
        layer: this layer's index in `pending`.
    """

    cached: Pair
    firsts: Int[Array, "batch tokens"]
    lengths: Int[Array, "batch"]
    pending: Pair | None
    layer: Int[Array, ""]


class _Softmax(NamedTuple):
    """The running state of an online softmax, as in FlashAttention, over the keys seen so far.

    Attributes:
        peak: the max score.
        mass: the sum of `exp(score - peak)`.
        total: the sum of `exp(score - peak) * value`.
    """

    peak: Float[Array, "batch kv_heads queries 1"]
    mass: Float[Array, "batch kv_heads queries 1"]
    total: Float[Array, "batch kv_heads queries dim"]

    @property
    def mean(self) -> Float[Array, "batch kv_heads queries dim"]:
        return self.total / self.mass

    def merge(self, other: "_Softmax") -> "_Softmax":
        peak = jnp.maximum(self.peak, other.peak)
        mine = jnp.exp(self.peak - peak)
        theirs = jnp.exp(other.peak - peak)
        return _Softmax(
            peak, mine * self.mass + theirs * other.mass, mine * self.total + theirs * other.total
        )

    def with_sinks(self, sinks: Float[Array, "heads"] | None) -> "_Softmax":
        """Adds each head's attention sink: one more key with a learned score, whose value is 0."""
        if sinks is None:
            return self
        _, kv_heads, queries, _ = self.peak.shape
        scores = jnp.repeat(sinks, kv_heads * queries // len(sinks)).reshape(kv_heads, queries, 1)
        return self.merge(_Softmax(scores, jnp.ones_like(scores), jnp.zeros_like(scores)))


@functools.partial(jax.jit, static_argnames=("window", "softcap", "wraps", "sharding"), inline=True)
def attention(
    queries: Float[Array, "batch heads tokens dim"],
    own: Pair,
    mask: Bool[Array, "batch tokens pending+tokens"],
    earlier: Earlier | None,
    sinks: Float[Array, "heads"] | None = None,
    *,
    window: int | None,
    softcap: float | None,
    wraps: bool = False,
    sharding: NamedSharding | None = None,
) -> Float[Array, "batch heads tokens value_dim"]:
    """Attends to the `earlier` tokens, and to the call's `own` keys and values under `mask`.

    The queries must be scaled already, and all keys and values must have one dtype. No token sees more than `window`
    positions. A cache that `wraps` is a ring, which keeps position p at index p modulo its capacity.

    A head's sink is the score of one more key, whose value is 0. Queries that are wider than the values mean
    DeepSeek's latent attention, in which a token's whole key is its value followed by its stored key.

    On a mesh, a GPU or TPU kernel is used only if `sharding` says how the batch and the heads are split.
    """
    portable = functools.partial(_portable, window=window, softcap=softcap, wraps=wraps)
    if earlier is None or own[0].dtype.name not in NATIVE_FLOATS:
        return portable(queries, own, mask, earlier, sinks)
    operands = queries, own, mask, earlier, sinks
    kernels = [
        trials.Kernel(
            name="attention",
            platform=platform,
            run=functools.partial(_with_kernel, platform=platform, softcap=softcap, wraps=wraps),
            twin=portable,
            examples=functools.partial(_examples, window=window, wraps=wraps),
            runs_on=trials.suits_library,
            settings=f"{window=}, {softcap=}, {wraps=}",
            shardings=None if sharding is None else _shardings(sharding, earlier, sinks),
        )
        for platform in _platforms_with_kernel(queries, earlier, wraps)
    ]
    return native_or(
        portable, functools.partial(_native, softcap=softcap), *operands, on_trial=kernels
    )


def _native(
    queries: Array,
    own: Pair,
    mask: Array,
    earlier: Earlier,
    sinks: Array | None,
    *,
    softcap: float | None,
) -> Array:
    pending = earlier.pending or [
        jnp.zeros((1, *array.shape[:2], 0, array.shape[3]), array.dtype) for array in own
    ]
    indices = (
        array.astype(jnp.int32) for array in (earlier.layer, earlier.firsts, earlier.lengths)
    )
    call = jax.ffi.ffi_call(
        "mcsd_attention", jax.ShapeDtypeStruct((*queries.shape[:3], own[1].shape[3]), jnp.float32)
    )
    sinks = jnp.zeros(0, jnp.float32) if sinks is None else sinks
    return call(
        queries,
        *own,
        *pending,
        *earlier.cached,
        *indices,
        mask,
        sinks,
        softcap=np.float32(softcap or 0),
    )


def _portable(
    queries: Array,
    own: Pair,
    mask: Array,
    earlier: Earlier | None,
    sinks: Array | None,
    *,
    window: int | None,
    softcap: float | None,
    wraps: bool,
) -> Array:
    """Attention in plain JAX, which runs on any device and can be differentiated."""
    keys, values = _uncached(own, earlier)
    grouped = queries.reshape(*keys.shape[:2], -1, queries.shape[3])
    if earlier is None:
        return _without_cache(queries, (keys, values), mask, sinks, softcap)
    # `apart` adds an optimisation barrier. Without that, XLA merges this matmul with the one over the KV cache, and
    # copies the whole cache to do so.
    new = _masked(_scores(grouped, keys, values, apart=True), mask, softcap), values
    cached, firsts, lengths, *_ = earlier
    capacity = cached[0].shape[2]

    def of_span(start: Array | int, size: int) -> _Part:
        numbers = jnp.reshape(start, (-1, 1, 1)) + jnp.arange(size)
        if wraps:
            last = lengths[:, None, None] - 1
            visible = last - (last - numbers) % capacity >= firsts[..., None].clip(0)
        else:
            visible = (numbers >= firsts[..., None]) & (numbers < lengths[:, None, None])
        keys, values = (kv_cache.read(array, start, size) for array in cached)
        return _masked(_scores(grouped, keys, values), visible, softcap), values

    def add_block(block: Array, so_far: _Softmax) -> _Softmax:
        return so_far.merge(_softmax(of_span(block * ALIGNMENT, ALIGNMENT)))

    def over_cache(by_blocks: bool) -> _Softmax:
        if by_blocks:  # Only the blocks in use are read.
            first_block = firsts.min().clip(0) // ALIGNMENT
            end_block = -(-lengths.max() // ALIGNMENT)
            return jax.lax.fori_loop(first_block, end_block, add_block, _softmax(new))
        # If the sliding window is much shorter than the cache, copying the window out is cheaper than reading it all.
        if window is not None and 3 * window < capacity and not wraps:
            return _softmax(new, of_span((lengths - window).clip(0), window))
        return _softmax(new, of_span(0, capacity))

    softmax = by_platform(
        lambda platform: platform.cheap_loops and capacity > ALIGNMENT and not wraps, over_cache
    )
    return softmax.with_sinks(sinks).mean.reshape(*queries.shape[:3], -1)


def _uncached(own: Pair, earlier: Earlier | None) -> Pair:
    """Returns the keys and values that are not in the KV cache: earlier draft tokens', then the `own` ones."""
    keys, values = own
    if earlier is not None and earlier.pending is not None:
        pending = [kv_cache.read_layer(array, earlier.layer) for array in earlier.pending]
        keys, values = (jnp.concatenate(pair, axis=2) for pair in zip(pending, own, strict=True))
    # A masked token gets the weight 0, but 0 * NaN is NaN, so a NaN in its value would reach every other token.
    # We move such a NaN into the token's key instead, where the mask does hide it.
    finite = jnp.isfinite(values)
    keeps_key = finite if keys.shape == values.shape else finite.all(-1, keepdims=True)
    keys = jnp.where(keeps_key, keys, jnp.nan)
    return keys, jnp.where(finite, values, 0)


def _platforms_with_kernel(queries: Array, earlier: Earlier, wraps: bool) -> tuple[str, ...]:
    """Returns the accelerators for which we have an attention kernel that supports these shapes and dtypes."""
    _, values = earlier.cached
    capacity = values.shape[2]
    if (
        values.dtype.itemsize != 2
        or not isinstance(capacity, int)
        or capacity < _MIN_CAPACITY_ON_TRIAL
    ):
        return ()
    is_latent = queries.shape[3] != values.shape[3]
    return ("tpu",) if wraps or is_latent else ("tpu", "gpu")


def _with_kernel(
    queries: Array,
    own: Pair,
    mask: Array,
    earlier: Earlier,
    sinks: Array | None,
    *,
    platform: str,
    softcap: float | None,
    wraps: bool,
) -> Array:
    """Attends to the KV cache with the kernel in `tpu.py` or `gpu.py`, and to the new tokens in plain JAX."""
    over_cache = importlib.import_module(f"mcsd_jax.kernels.{platform}").over_cache
    keys, values = _uncached(own, earlier)
    grouped = queries.reshape(*keys.shape[:2], -1, queries.shape[3]).astype(keys.dtype)
    firsts = jnp.tile(earlier.firsts.clip(0), (1, queries.shape[1] // keys.shape[1]))
    lengths = earlier.lengths if wraps else earlier.lengths.clip(max=earlier.cached[0].shape[2])
    cached = _Softmax(*over_cache(grouped, *earlier.cached, firsts, lengths, softcap=softcap))
    new = _softmax((_masked(_scores(grouped, keys, values), mask, softcap), values))
    return new.merge(cached).with_sinks(sinks).mean.reshape(*queries.shape[:3], -1)


def _examples(
    queries: Array,
    own: Pair,
    mask: Array,
    earlier: Earlier,
    sinks: Array | None,
    *,
    window: int | None,
    wraps: bool,
) -> Iterator[trials.Operands]:
    """Yields random operands of these shapes, on which to test a kernel against plain JAX.

    The first set has typical row lengths. The others have edge cases, such as an empty or a full cache.
    """
    batch, _, tokens, dim = queries.shape
    capacity = earlier.cached[0].shape[2]
    random = np.random.default_rng(0)
    # Large queries make the softmax sharp, so that the result changes visibly if one key is wrongly seen or missed.
    # We round the queries to the cache's dtype here, since a compiler may or may not skip that rounding.
    rounded_queries = trials.noise(jax.ShapeDtypeStruct(queries.shape, own[0].dtype), 3 * dim**-0.5)
    queries = rounded_queries.astype(queries.dtype)
    own, cached, pending, sinks = trials.noise((own, earlier.cached, earlier.pending, sinks))
    itself = np.eye(tokens, mask.shape[2], mask.shape[2] - tokens, dtype=bool)
    mask_of_tree = (random.random(mask.shape) < 0.5) | itself

    def with_lengths(lengths: np.ndarray, *, with_padding: bool) -> trials.Operands:
        positions = lengths[:, None] + random.integers(8, size=(batch, tokens))
        firsts = np.zeros_like(positions) if window is None else positions - window + 1
        if with_padding:  # A token of padding sees none of the cache.
            firsts[:, 1::3] = 2**30
        stored = cached, firsts.astype(np.int32), lengths.astype(np.int32), pending, np.int32(0)
        return queries, own, mask_of_tree, Earlier._make(stored), sinks

    # The engine doubles a cache when it is full, so a typical row's length is between half the capacity and all of it.
    yield with_lengths(
        np.linspace(capacity // 2, capacity, batch + 2, dtype=int)[1:-1], with_padding=False
    )
    edges = [0, 1, 3, ALIGNMENT + 1, capacity // 2, capacity]
    if wraps:
        edges += [capacity + 1, 5 * capacity // 2]
    for start in range(0, len(edges), batch):
        yield with_lengths(np.resize(np.roll(edges, -start), batch), with_padding=True)


def _shardings(sharding: NamedSharding, earlier: Earlier, sinks: Array | None) -> trials.Operands:
    """Returns the sharding of each operand, given that of the queries."""
    batch, heads = (*sharding.spec, None, None)[:2]

    def split(*axes: str | tuple[str, ...] | None) -> NamedSharding:
        return NamedSharding(sharding.mesh, PartitionSpec(*axes))

    pair = (sharding, sharding)
    pending = earlier.pending and (split(None, batch, heads),) * 2
    of_earlier = pair, split(batch), split(batch), pending, split()
    return (
        sharding,
        pair,
        split(batch),
        Earlier._make(of_earlier),
        None if sinks is None else split(heads),
    )


def _without_cache(
    queries: Array, own: Pair, mask: Array, sinks: Array | None, softcap: float | None
) -> Array:
    """Attention with no KV cache. A long text goes a block of queries at a time, so the full score matrix never
    exists.
    """
    keys, values = own

    def of_block(queries: Array, mask: Array) -> Array:
        grouped = queries.reshape(*keys.shape[:2], -1, queries.shape[3])
        scores = _masked(_scores(grouped, keys, values), mask, softcap)
        return _softmax((scores, values)).with_sinks(sinks).mean.reshape(*queries.shape[:3], -1)

    def blocks(array: Array) -> Array:
        padding = [(0, 0)] * (array.ndim - 2) + [(0, -tokens % _QUERIES_AT_ONCE), (0, 0)]
        padded = jnp.pad(array, padding, mode="edge")
        by_block = padded.reshape(*array.shape[:-2], -1, _QUERIES_AT_ONCE, array.shape[-1])
        return jnp.moveaxis(by_block, -3, 0)

    tokens = queries.shape[2]
    if tokens <= 2 * _QUERIES_AT_ONCE:
        return of_block(queries, mask)
    attended = jax.lax.map(
        jax.checkpoint(lambda block: of_block(*block)), (blocks(queries), blocks(mask))
    )
    joined = jnp.moveaxis(attended, 0, 2).reshape(*queries.shape[:2], -1, values.shape[3])
    return joined[:, :, :tokens]


def _scores(grouped: Array, keys: Array, values: Array, *, apart: bool = False) -> Array:
    """Returns the attention scores, `queries @ keys.T`.

    In DeepSeek's latent attention, a token's whole key is `concatenate([value, key])`. We multiply by those two parts
    separately, since concatenating them would copy the cache.
    """
    product = functools.partial(_product, "bhqd,bhkd->bhqk", apart=apart)
    dim = values.shape[3]
    if grouped.shape[3] == dim:
        return product(grouped, keys)
    return product(grouped[..., :dim], values) + product(grouped[..., dim:], keys)


def _masked(
    scores: Float[Array, "batch kv_heads group*tokens keys"],
    visible: Bool[Array, "batch tokens keys"],
    softcap: float | None,
) -> Float[Array, "batch kv_heads group*tokens keys"]:
    if softcap is not None:
        scores = softcap * jnp.tanh(scores / softcap)
    group = scores.shape[2] // visible.shape[1]
    visible = jnp.tile(visible, (1, group, 1))
    return jnp.where(visible[:, None], scores, -jnp.inf)


def _softmax(*parts: _Part) -> _Softmax:
    """Takes one softmax over several `(scores, values)` parts, such as those of the cached and the new tokens."""
    joined = jax.lax.stop_gradient(jnp.concatenate([scores for scores, _ in parts], axis=-1))
    peak = joined.max(-1, keepdims=True, initial=jnp.finfo(jnp.float32).min)
    weighted = [(jnp.exp(scores - peak), values) for scores, values in parts]
    masses = [weights.sum(-1, keepdims=True) for weights, _ in weighted]
    totals = [_product("bhqk,bhkd->bhqd", weights, values) for weights, values in weighted]
    return _Softmax(peak, *(functools.reduce(jnp.add, each) for each in (masses, totals)))


def _product(subscripts: str, computed: Array, stored: Array, *, apart: bool = False) -> Array:
    """An einsum of `computed` queries or attention weights with `stored` keys or values. The result is float32.

    The operands are multiplied in the dtype of `stored`, or on a CPU in float32. `apart` stops XLA from merging this
    matmul with another.
    """

    def in_stored_type(computed: Array, stored: Array) -> Array:
        computed = computed.astype(stored.dtype)
        operands = jax.lax.optimization_barrier(computed) if apart else computed, stored
        return jnp.einsum(
            subscripts, *operands, precision=precision(stored), preferred_element_type=jnp.float32
        )

    # XLA's CPU backend has no fast batched matmul for 16-bit floats, so a CPU multiplies in float32.
    def widened(computed: Array, stored: Array) -> Array:
        return in_stored_type(computed, stored.astype(jnp.float32))

    return jax.lax.platform_dependent(computed, stored, cpu=widened, default=in_stored_type)
