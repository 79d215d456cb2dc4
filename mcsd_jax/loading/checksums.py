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

from mcsd_jax.kernels.quantized import Quantized
from mcsd_jax.kernels.weight_layout import plain_rows, rows_per_chunk
from mcsd_jax.system.hosts import to_host

_CHUNK = 2**20  # One thread hashes this many numbers at a time.


def checksum(weight: ArrayLike | Quantized) -> str:
    """Hashes the weight in chunks, on every core. With several hosts, all of them must call this.

    An array on one CPU is read in place. Any other is copied to the host, and freed on return.
    """
    held = jax.tree.map(_on_host, weight)
    if isinstance(held, Quantized):
        *stack, height, width = held.shape
        step = rows_per_chunk(_CHUNK, width)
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
        # JAX caches an array's host copy for as long as the array lives. So we copy from a temporary array over the
        # same device buffers, whose host copy is freed with it.
        shards = [shard.data for shard in array.addressable_shards]
        array = jax.make_array_from_single_device_arrays(array.shape, array.sharding, shards)
    whole: ArrayLike = to_host(array)
    return np.asarray(whole)


def _hash(numbers: np.ndarray) -> bytes:
    """Hashes an array's values. Floats that all fit bfloat16 are hashed as bfloat16, so that a bfloat16 weight keeps
    its hash when it is loaded as float32.
    """
    if jnp.issubdtype(numbers.dtype, jnp.floating) and numbers.dtype not in (
        jnp.bfloat16,
        np.float64,
    ):
        numbers = numbers.astype(np.float32, copy=False)
        if not np.bitwise_or.reduce(numbers.view(np.uint32), axis=None) & 0xFFFF:
            numbers = numbers.astype(jnp.bfloat16)
    return hashlib.sha256(np.ascontiguousarray(numbers).view(np.uint8).data).digest()


def _hash_rows(weight: Quantized, matrix: tuple[int, ...], start: int, count: int) -> bytes:
    """Hashes `count` rows of one matrix of a stack. The hash is the same on every kind of device, and on any mesh."""
    part = plain_rows(weight, matrix, start, count)
    codes = part.codes.view(np.uint8)
    zero = part.coding.zero
    if part.has_nibbles:
        # A byte holds two 4-bit codes here, but on a mesh the same weight may hold their decoded values, one to a byte.
        # To give both one hash, we hash the values, which we look up in a table of all 256 bytes.
        every_byte = dataclasses.replace(part, codes=np.arange(256, dtype=np.uint8))
        codes = np.asarray(every_byte.values(np.int8)).view(np.uint16).take(codes)
        zero = 0
    arrays = [codes, np.array([zero])]
    arrays += [_coarsest(factor) for factor in (*part.scales, *part.offsets)]
    if weight.order is not None:
        arrays.append(weight.order[matrix])
    return b"".join(map(_hash, arrays))


def _coarsest(factor: np.ndarray) -> np.ndarray:
    """Returns scales or offsets without the repeated columns that `Quantized.divisible` adds for sharding, so that a
    weight's hash does not depend on the mesh.
    """
    factor = factor.astype(np.float32)
    changes = np.flatnonzero((factor[:, 1:] != factor[:, :-1]).any(0)) + 1
    return factor[:, :: np.gcd.reduce(changes, initial=factor.shape[1])]
