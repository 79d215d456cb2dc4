"""Reading and writing the arrays of a KV cache.

To slice or update an array of 16-bit floats, XLA's CPU backend first converts all of it to float32. So on a CPU these
functions view the array as `uint16`, which avoids that copy.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int, PyTree

from mcsd_jax.kernels.dispatch import native_or

Stored = Float[Array, "batch heads positions dim"]
# The new keys or values of a few tokens, for every layer.
Stacked = Float[Array, "layers batch heads tokens dim"]
Index = Int[ArrayLike, ""]


def read(stored: Stored, start: Array | int, size: int) -> Float[Array, "batch heads size dim"]:
    """Reads `size` consecutive positions of cached keys or values. `start` is a scalar, or has one for each row."""
    if size == stored.shape[2]:
        return stored
    if jnp.ndim(start):
        return jax.vmap(lambda row, start: read(row[None], start, size)[0])(stored, start)
    return pick(
        lambda stored, start: jax.lax.dynamic_slice_in_dim(stored, start, size, 2),
        stored,
        jnp.asarray(start),
    )


def read_layer(stacked: Stacked, layer: Index) -> Stored:
    return pick(functools.partial(jax.lax.dynamic_index_in_dim, keepdims=False), stacked, layer)


@functools.partial(jax.jit, inline=True)
def write(stored: Stored, new: Stacked, layer: Index, starts: Int[Array, "batch"]) -> Stored:
    """Writes `new[layer]` into the cache, each row at its own start. A start too near the end is moved back to fit."""
    return native_or(
        _portable_write, functools.partial(_native, "mcsd_write"), stored, new, layer, starts
    )


@functools.partial(jax.jit, inline=True)
def write_around(
    ring: Stored,
    new: Stacked,
    layer: Index,
    starts: Int[Array, "batch"],
    counts: Int[Array, "batch"],
) -> Stored:
    """Writes the first `counts` tokens of each row of `new[layer]` into a ring buffer, from `starts` modulo its
    size.
    """
    custom_call = functools.partial(_native, "mcsd_write_around")
    return native_or(_portable_write_around, custom_call, ring, new, layer, starts, counts)


@functools.partial(jax.jit, inline=True)
def write_rows(stored: Stored, new: Stored, first: Index) -> Stored:
    """Copies the rows of `new` over the batch rows `first`, `first + 1` and so on, from position 0."""
    return _moving_bits(
        functools.partial(jax.lax.dynamic_update_slice_in_dim, axis=0), stored, new, first
    )


@functools.partial(jax.jit, inline=True)
def take_rows(stored: Stored, rows: Int[Array, "taken"]) -> Stored:
    return pick(functools.partial(jnp.take, axis=0, mode="clip"), stored, rows)


def pick(take: Callable[[Array, PyTree], Array], array: Array, indices: PyTree) -> Array:
    """Returns `take(array, indices)`, without XLA's CPU backend first converting the whole array to float32.

    If the array holds floats of 16 bits or fewer, the result has no gradient.
    """

    def as_bits(array: Array, indices: PyTree) -> Array:
        # Without the barrier, XLA would move the integer view out of the decoding loop, where it would be a full copy.
        array, indices = jax.lax.optimization_barrier((array, indices))
        return take(_bits(array), indices).view(array.dtype)

    if not _is_small_float(array):
        return take(array, indices)
    return jax.lax.platform_dependent(array, indices, cpu=as_bits, default=take)


def _bits(array: Array) -> Array:
    return array.view(f"uint{8 * array.dtype.itemsize}") if _is_small_float(array) else array


def _is_small_float(array: Array) -> bool:
    return array.dtype.itemsize <= 2 and jnp.issubdtype(array.dtype, jnp.floating)


def _moving_bits(
    update: Callable[[Array, Array, Array], Array], stored: Array, new: Array, where: Index
) -> Array:
    """Returns `update(stored, new, where)`, where `update` only copies values.

    On a CPU, 16-bit floats are viewed as integers meanwhile, or XLA would convert the whole array to float32.
    """

    def on_cpu(stored: Array, new: Array, where: Array) -> Array:
        return update(_bits(stored), _bits(new), where).view(stored.dtype)

    return jax.lax.platform_dependent(stored, new, where, cpu=on_cpu, default=update)


def _native(target: str, stored: Stored, new: Stacked, *indices: Array) -> Stored:
    call = jax.ffi.ffi_call(
        target, jax.ShapeDtypeStruct(stored.shape, stored.dtype), input_output_aliases={0: 0}
    )
    return call(stored, new, *(array.astype(jnp.int32) for array in indices))


def _portable_write(stored: Stored, new: Stacked, layer: Index, starts: Array) -> Stored:
    def at_start(stored: Array, new: Array, start: Array) -> Array:
        return jax.lax.dynamic_update_slice_in_dim(stored, new, start, stored.ndim - 2)

    if len(starts) == 1:
        return _moving_bits(at_start, stored, read_layer(new, layer), starts[0])
    # XLA's CPU scatter transposes the whole array unless every axis before the positions is indexed, so we index the
    # heads too.
    starts = jnp.broadcast_to(starts[:, None], stored.shape[:2])
    return _moving_bits(jax.vmap(jax.vmap(at_start)), stored, read_layer(new, layer), starts)


def _portable_write_around(
    ring: Stored, new: Stacked, layer: Index, starts: Array, counts: Array
) -> Stored:
    size = ring.shape[2]
    offsets = jnp.arange(new.shape[3])
    is_kept = (offsets < counts[:, None]) & (offsets >= counts[:, None] - size)
    places = jnp.where(is_kept, (starts[:, None] + offsets) % size, size)
    put = jax.vmap(jax.vmap(lambda head, new, places: head.at[places].set(new, mode="drop")))
    return _moving_bits(
        put, ring, read_layer(new, layer), jnp.broadcast_to(places[:, None], new.shape[1:4])
    )
