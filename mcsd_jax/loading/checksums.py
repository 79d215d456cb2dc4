"""A checksum of every number in a weight, which does not depend on how the weight is laid out on its devices."""

import concurrent.futures
import dataclasses
import functools
import hashlib
import os

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import ArrayLike

from mcsd_jax.kernels.quantized import PANEL, Quantized
from mcsd_jax.system.hosts import to_host

_CHUNK = 2**20  # One thread hashes this many numbers at a time.


def checksum(weight: ArrayLike | Quantized) -> str:
    """Hashes the weight in chunks, on every core. All hosts call this.

    An array on one CPU is read in place. Any other is copied to the host, and freed on return.
    """
    held = jax.tree.map(_on_host, weight)
    if isinstance(held, Quantized):
        *stack, height, width = held.shape
        step = max(_CHUNK // width // PANEL, 1) * PANEL
        starts = (
            (matrix, start) for matrix in np.ndindex(*stack) for start in range(0, height, step)
        )
        tasks = [
            functools.partial(_hash_rows, held, matrix, start, step) for matrix, start in starts
        ]
    else:
        flat = held.reshape(-1)
        tasks = [
            functools.partial(_hash, flat[start : start + _CHUNK])
            for start in range(0, flat.size, _CHUNK)
        ]
    with concurrent.futures.ThreadPoolExecutor(os.cpu_count()) as pool:
        return hashlib.sha256(
            b"".join([str(held.shape).encode(), *pool.map(lambda task: task(), tasks)])
        ).hexdigest()


def _on_host(array: ArrayLike) -> np.ndarray:
    if isinstance(array, jax.Array):
        array = (
            jax.random.key_data(array)
            if jnp.issubdtype(array.dtype, jax.dtypes.prng_key)
            else array
        )
        # JAX keeps the host's copy for as long as an array lives, so we copy from a short-lived alias.
        shards = [shard.data for shard in array.addressable_shards]
        array = jax.make_array_from_single_device_arrays(array.shape, array.sharding, shards)
    whole: ArrayLike = to_host(array)
    return np.asarray(whole)


def _hash(numbers: np.ndarray) -> bytes:
    """Floats count by their values, so bfloat16 weights have the same hash after they are widened to float32."""
    if jnp.issubdtype(numbers.dtype, jnp.floating) and numbers.dtype not in (
        jnp.bfloat16,
        np.float64,
    ):
        numbers = numbers.astype(np.float32, copy=False)
        if not np.bitwise_or.reduce(numbers.view(np.uint32), axis=None) & 0xFFFF:
            numbers = numbers.astype(jnp.bfloat16)
    return hashlib.sha256(np.ascontiguousarray(numbers).view(np.uint8).data).digest()


def _hash_rows(weight: Quantized, matrix: tuple[int, ...], start: int, count: int) -> bytes:
    """Hashes `count` rows of one matrix, after undoing what `Quantized.arranged` and `Quantized.divisible` may do."""
    panels = slice(start // weight.panel, (start + count) // weight.panel)
    padding = weight.padding if start + count >= weight.shape[-2] else 0
    part = jax.tree.map(
        lambda array: array[matrix][panels],
        dataclasses.replace(weight, order=None, padding=padding),
    )
    part = part.arranged(1).as_nibbles()
    codes = part.codes.view(np.uint8)
    zero = part.coding.zero
    if part.has_nibbles:  # A table gives the two values in each byte.
        every_byte = dataclasses.replace(part, codes=np.arange(256, dtype=np.uint8))
        codes = np.asarray(every_byte.values(np.int8)).view(np.uint16).take(codes)
        zero = 0
    order = () if weight.order is None else (weight.order[matrix],)
    return b"".join(
        map(
            _hash, (codes, np.array([zero]), *map(_coarsest, (*part.scales, *part.offsets)), *order)
        )
    )


def _coarsest(factor: np.ndarray) -> np.ndarray:
    """Returns the scales or offsets of some rows without the repeated columns that a mesh may have added."""
    factor = factor.astype(np.float32)
    changes = np.flatnonzero((factor[:, 1:] != factor[:, :-1]).any(0)) + 1
    return factor[:, :: np.gcd.reduce(changes, initial=factor.shape[1])]
