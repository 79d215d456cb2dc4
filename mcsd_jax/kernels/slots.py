"""Reading and writing the keys or the values of a cache.

XLA's CPU backend converts a whole array of 16-bit floats to slice it or to write into it, so there it moves their bits.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from mcsd_jax.kernels.dispatch import native_or

Slots = Float[Array, "layers batch heads slots dim"]


def read(
    slots: Slots, layer: Int[Array, ""] | int, start: Array | int, size: int
) -> Float[Array, "batch heads size dim"]:
    """`size` slots of one layer, from one `start` or from one for each row."""
    if jnp.ndim(start):
        return jax.vmap(lambda row, start: read(row[:, None], layer, start, size)[0], (1, 0))(slots, start)
    _, batch, heads, _, dim = slots.shape
    corner = [jnp.asarray(index, jnp.int32) for index in (layer, 0, 0, start, 0)]
    return pick(
        lambda slots, corner: jax.lax.dynamic_slice(slots, corner, (1, batch, heads, size, dim))[0], slots, corner
    )


@functools.partial(jax.jit, inline=True)
def write(slots: Slots, new: Slots, starts: Int[Array, "batch"]) -> Slots:
    """`slots` with each row of `new` at its own start, or as near it as it fits."""
    return native_or(_portable_write, _native_write, slots, new, starts)


@functools.partial(jax.jit, inline=True)
def write_around(ring: Slots, new: Slots, starts: Int[Array, "batch"], counts: Int[Array, "batch"]) -> Slots:
    """`ring` with each row's first `counts` of `new` from its start on, going round as often as it takes."""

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


def write_rows(slots: Slots, new: Slots, first: Int[Array, ""] | int) -> Slots:
    """`slots` with `new` at the start of the rows from `first` on."""
    update = functools.partial(jax.lax.dynamic_update_slice_in_dim, start_index=first, axis=1)
    return jax.lax.platform_dependent(
        slots, new, cpu=lambda slots, new: update(_bits(slots), _bits(new)).view(slots.dtype), default=update
    )


def pick(take: Callable[[Array, Any], Array], array: Array, indices: Any) -> Array:
    """`take(array, indices)`, for a small part of a large array. With 16-bit floats it has no gradient."""

    def as_bits(array: Array, indices: Any) -> Array:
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


def _native_write(slots: Array, new: Array, starts: Array) -> Array:
    call = jax.ffi.ffi_call("mcsd_write", jax.ShapeDtypeStruct(slots.shape, slots.dtype), input_output_aliases={0: 0})
    return call(slots, new, starts.astype(jnp.int32))


def _portable_write(slots: Array, new: Array, starts: Array) -> Array:
    def update(slots: Array, new: Array, start: Array) -> Array:
        return jax.lax.dynamic_update_slice_in_dim(slots, new, start, slots.ndim - 2)

    def on_cpu(slots: Array, new: Array, starts: Array) -> Array:
        if len(starts) == 1:
            return update(_bits(slots), _bits(new), starts[0]).view(slots.dtype)
        # Its scatter transposes the whole cache, unless every axis before the slots is indexed.
        starts = jnp.broadcast_to(starts[:, None], slots.shape[:3])
        return jax.vmap(jax.vmap(jax.vmap(update)))(_bits(slots), _bits(new), starts).view(slots.dtype)

    def elsewhere(slots: Array, new: Array, starts: Array) -> Array:
        return update(slots, new, starts[0]) if len(starts) == 1 else jax.vmap(update, (1, 1, 0), 1)(slots, new, starts)

    return jax.lax.platform_dependent(slots, new, starts, cpu=on_cpu, default=elsewhere)
