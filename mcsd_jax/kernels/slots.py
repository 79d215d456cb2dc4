"""Reading and writing the keys or the values of a cache.

XLA's CPU backend converts a whole array of 16-bit floats to slice it or to write into it, so there we move their bits.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PyTree

from mcsd_jax.kernels.dispatch import native_or

Stored = Float[Array, "layers batch heads positions dim"]


def read(
    stored: Stored, layer: Int[Array, ""] | int, start: Array | int, size: int
) -> Float[Array, "batch heads size dim"]:
    """Returns `size` positions of one layer, from one `start` or from one for each row."""
    if jnp.ndim(start):
        return jax.vmap(lambda row, start: read(row[:, None], layer, start, size)[0], (1, 0))(stored, start)
    _, batch, heads, _, dim = stored.shape
    corner = [jnp.asarray(index, jnp.int32) for index in (layer, 0, 0, start, 0)]
    return pick(
        lambda stored, corner: jax.lax.dynamic_slice(stored, corner, (1, batch, heads, size, dim))[0], stored, corner
    )


@functools.partial(jax.jit, inline=True)
def write(stored: Stored, new: Stored, starts: Int[Array, "batch"]) -> Stored:
    """Writes each row of `new` at its own start, or as near to that as it fits."""
    return native_or(_portable_write, _native_write, stored, new, starts)


@functools.partial(jax.jit, inline=True)
def write_around(ring: Stored, new: Stored, starts: Int[Array, "batch"], counts: Int[Array, "batch"]) -> Stored:
    """Writes the first `counts` tokens of each row of `new` into `ring` from its start on, wrapping around the end."""

    def portable(ring: Array, new: Array, starts: Array, counts: Array) -> Array:
        size, offsets = ring.shape[3], jnp.arange(new.shape[3])
        lasts = (offsets < counts[:, None]) & (offsets >= counts[:, None] - size)
        places = jnp.where(lasts, (starts[:, None] + offsets) % size, size)
        places = jnp.broadcast_to(places[:, None], new.shape[:4])
        put = jax.vmap(jax.vmap(jax.vmap(lambda head, new, places: head.at[places].set(new, mode="drop"))))
        return jax.lax.platform_dependent(
            ring, new, places, cpu=lambda ring, new, at: put(_bits(ring), _bits(new), at).view(ring.dtype), default=put
        )

    def custom_call(ring: Array, new: Array, *indices: Array) -> Array:
        like = jax.ShapeDtypeStruct(ring.shape, ring.dtype)
        call = jax.ffi.ffi_call("mcsd_write_around", like, input_output_aliases={0: 0})
        return call(ring, new, *(array.astype(jnp.int32) for array in indices))

    return native_or(portable, custom_call, ring, new, starts, counts)


def write_rows(stored: Stored, new: Stored, first: Int[Array, ""] | int) -> Stored:
    """Writes `new` at the beginning of the rows from `first` on."""
    update = functools.partial(jax.lax.dynamic_update_slice_in_dim, start_index=first, axis=1)
    return jax.lax.platform_dependent(
        stored, new, cpu=lambda stored, new: update(_bits(stored), _bits(new)).view(stored.dtype), default=update
    )


def pick(take: Callable[[Array, PyTree], Array], array: Array, indices: PyTree) -> Array:
    """Returns `take(array, indices)` without converting the whole array. With 16-bit floats there is no gradient."""

    def as_bits(array: Array, indices: PyTree) -> Array:
        # The barrier keeps the view inside a loop. Hoisted, it would be a copy.
        array, indices = jax.lax.optimization_barrier((array, indices))
        return take(_bits(array), indices).view(array.dtype)

    if not _is_small_float(array):
        return take(array, indices)
    return jax.lax.platform_dependent(array, indices, cpu=as_bits, default=take)


def _bits(array: Array) -> Array:
    return array.view(f"uint{8 * array.dtype.itemsize}") if _is_small_float(array) else array


def _is_small_float(array: Array) -> bool:
    return array.dtype.itemsize <= 2 and jnp.issubdtype(array.dtype, jnp.floating)


def _native_write(stored: Array, new: Array, starts: Array) -> Array:
    call = jax.ffi.ffi_call("mcsd_write", jax.ShapeDtypeStruct(stored.shape, stored.dtype), input_output_aliases={0: 0})
    return call(stored, new, starts.astype(jnp.int32))


def _portable_write(stored: Array, new: Array, starts: Array) -> Array:
    def update(stored: Array, new: Array, start: Array) -> Array:
        return jax.lax.dynamic_update_slice_in_dim(stored, new, start, stored.ndim - 2)

    def on_cpu(stored: Array, new: Array, starts: Array) -> Array:
        if len(starts) == 1:
            return update(_bits(stored), _bits(new), starts[0]).view(stored.dtype)
        # Its scatter transposes the whole cache, unless every axis before the positions is indexed.
        starts = jnp.broadcast_to(starts[:, None], stored.shape[:3])
        return jax.vmap(jax.vmap(jax.vmap(update)))(_bits(stored), _bits(new), starts).view(stored.dtype)

    def elsewhere(stored: Array, new: Array, starts: Array) -> Array:
        return (
            update(stored, new, starts[0]) if len(starts) == 1 else jax.vmap(update, (1, 1, 0), 1)(stored, new, starts)
        )

    return jax.lax.platform_dependent(stored, new, starts, cpu=on_cpu, default=elsewhere)
