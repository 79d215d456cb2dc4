"""Reading a checkpoint's tensors into a model's weights on their devices, in chunks of rows and on several threads."""

import concurrent.futures
import dataclasses
import functools
import math
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from mcsd_jax.core.sharding import Placement
from mcsd_jax.kernels import hardware
from mcsd_jax.kernels.quantized import Quantized
from mcsd_jax.kernels.weight_layout import WeightBuffer, rows_per_chunk
from mcsd_jax.loading.files import CheckpointError
from mcsd_jax.loading.tensors import Index, Tensor
from mcsd_jax.models.checkpoint_tensors import assemble
from mcsd_jax.models.layers.modules import Held
from mcsd_jax.models.layout import Layout, Piece, Weight
from mcsd_jax.models.shrink import placed, takes_rounding, with_bits

Tensors = Mapping[str, Tensor]

_CACHE_LINE = 64
# We align a large array to a huge page, since the operating system uses huge pages only for aligned ranges.
_HUGE_PAGE = 2**21
# This many numbers are converted at a time, so that they stay in a processor's cache.
_CHUNK = 2**21


def read_weights(
    name: str,
    needed: Layout,
    tensors: Tensors,
    dtype: jnp.dtype,
    placement: Placement,
    *,
    bits: int | None = None,
) -> dict[str, Held]:
    """Reads every weight onto its devices. With `bits`, matrices of floats are quantised to that width."""
    for stored, tensor in tensors.items():
        if not tensor.is_weight:
            raise CheckpointError(
                f"{name}: {stored} holds {tensor.dtype}, and no quantization_config that we read says what that means"
            )
    samples = {path: _samples(path, weight, tensors) for path, weight in needed.items()}
    is_quantized = any(each is not None for own in samples.values() for each in own)
    bits = None if is_quantized else bits
    sizes = {
        path: _bytes_each(own, needed[path], dtype) for path, own in samples.items() if any(own)
    }
    check_fits(name, needed, dtype, placement, bits=bits, sizes=sizes)

    def read(path: str, weight: Weight) -> Held:
        if any(samples[path]):
            return _read_pieces(name, weight, samples[path], tensors, dtype, placement)
        # If a quantised checkpoint keeps a small tensor in float32, that tensor needs the precision, so we keep it in
        # float32 too.
        is_exact = is_quantized and tensors[weight.pieces[0].name].dtype == "float32"
        is_exact &= not takes_rounding(path, len(weight.shape)) and "embedding" not in path
        return _read_floats(
            weight, tensors, jnp.dtype("float32") if is_exact else weight.dtype_in(dtype), placement
        )

    return rounded_in_turn(
        ((path, read(path, weight)) for path, weight in needed.items()), needed, placement, bits
    )


def tensor_names(needed: Layout) -> set[str]:
    """Returns the names of the tensors that these weights are read from."""
    return {piece.name for weight in needed.values() for piece in weight.pieces}


def rounded_in_turn(
    weights: Iterable[tuple[str, Held]], needed: Layout, placement: Placement, bits: int | None
) -> dict[str, Held]:
    """Quantises each weight to `bits` before the next is read, so that only one at a time is held as floats."""
    if bits is None:
        return dict(weights)
    return {
        path: jax.block_until_ready(with_bits(path, held, needed[path], placement, bits))
        for path, held in weights
    }


def splittable(placement: Placement, needed: Layout, tensors: Tensors) -> Placement:
    """Returns `placement`, without sharding the experts if their down projections have permuted columns.

    With GPTQ's act-order, a shard of those columns would need inputs from every other device.
    """
    downs = (
        _samples(path, weight, tensors)[0]
        for path, weight in needed.items()
        if "expert_down" in path
    )
    if placement.mesh is None or not any(
        each is not None and each.order is not None for each in downs
    ):
        return placement
    return dataclasses.replace(placement, split=placement.split - {"expert_ff"})


def abstract_weights(
    needed: Layout, dtype: DTypeLike, placement: Placement
) -> dict[str, jax.ShapeDtypeStruct]:
    """Returns each weight's shape, dtype and sharding."""
    return {
        path: jax.ShapeDtypeStruct(
            weight.shape,
            weight.dtype_in(dtype),
            sharding=placement.sharding(*weight.axes_on(placement)),
        )
        for path, weight in needed.items()
    }


def bytes_per_device(
    needed: Layout,
    dtype: DTypeLike,
    placement: Placement,
    *,
    bits: int | None = None,
    sizes: Mapping[str, float] | None = None,
) -> int:
    """Returns the bytes of weights that each device would hold. `sizes` gives the bytes per number, for matrices that
    are quantised.
    """
    total = 0.0
    for path, weight in abstract_weights(needed, dtype, placement).items():
        each = weight.dtype.itemsize
        if bits and takes_rounding(path, weight.ndim, bits):
            # At 4 bits, every 32 numbers also have a scale and an offset.
            each = 1 if bits == 8 else 1 / 2 + each / 16
        count = math.prod(
            weight.sharding.shard_shape(weight.shape) if weight.sharding else weight.shape
        )
        total += count * (sizes or {}).get(path, each)
    return round(total)


def check_fits(
    name: str,
    weights: Layout,
    dtype: jnp.dtype,
    placement: Placement,
    *,
    bits: int | None = None,
    sizes: Mapping[str, float] | None = None,
) -> None:
    """Raises if a device reports too little free memory for its share of the weights, which `bytes_per_device`
    estimates.
    """
    needed = bytes_per_device(weights, dtype, placement, bits=bits, sizes=sizes)
    form = "as it is quantised" if sizes else f"in {bits} bits" if bits else f"in {dtype}"
    for device in hardware.local(placement.devices):
        if (free := hardware.free_memory(device)) is not None and free < needed:
            raise CheckpointError(
                f"{name} needs {needed:,} bytes per device {form}, and {device} has {free:,} free; "
                "split it over more devices with mesh=, or use a 16-bit dtype, int8 weights or a quantised checkpoint"
                + hardware.pool_advice(device)
            )


def _rows(
    piece: Piece, tensors: Tensors, matrix: tuple[int, ...], start: int, stop: int
) -> Quantized | None:
    """Returns the rows from `start` to `stop` of a `Piece` (a part of a checkpoint's tensor), still quantised, or None
    if its tensor is not quantised.
    """
    if not piece.run:
        return tensors[piece.name].rows(matrix, slice(piece.start + start, piece.start + stop))
    span, indices = piece.locate(np.arange(start, stop))
    if (rows := tensors[piece.name].rows(matrix, span)) is None:
        return None
    taken = jax.tree.map(lambda array: array[indices], dataclasses.replace(rows, order=None))
    return dataclasses.replace(taken, order=rows.order)


def _samples(path: str, weight: Weight, tensors: Tensors) -> list[Quantized | None]:
    """Returns the first row of each `Piece` (a part of a checkpoint's tensor) in `weight`, as a sample of its
    quantisation format. A piece that is not quantised gives None.
    """
    stack = len(weight.shape) - 2 - (len(weight.pieces) > 1)
    if stack < 0 or not path.endswith(".weight"):
        return [None] * len(weight.pieces)
    return [_rows(piece, tensors, (0,) * stack, 0, 1) for piece in weight.pieces]


def _bytes_each(samples: Sequence[Quantized | None], weight: Weight, dtype: jnp.dtype) -> float:
    """Returns the mean bytes that each number of a quantised weight takes, with its share of the scales."""
    rows = [None if each is None else dataclasses.replace(each, order=None) for each in samples]
    return float(
        np.mean([dtype.itemsize if row is None else row.nbytes / weight.shape[-1] for row in rows])
    )


def _read_pieces(
    name: str,
    weight: Weight,
    samples: Sequence[Any],
    tensors: Tensors,
    dtype: jnp.dtype,
    placement: Placement,
) -> Held:
    """Reads a quantised weight. Its pieces, such as fused keys and values, become one `Quantized` if they share a
    format, and otherwise stay a tuple.
    """
    if len(samples) == 1 or all(
        each and each.order is None and each.kind == samples[0].kind for each in samples
    ):
        return _read_quantized(name, weight, samples[0], tensors, dtype, placement)
    alone = [Weight(weight.shape[1:], weight.axes[1:], (piece,)) for piece in weight.pieces]
    return tuple(
        _read_quantized(name, each, sample, tensors, dtype, placement)
        if sample
        else _read_floats(each, tensors, dtype, placement)
        for each, sample in zip(alone, samples, strict=True)
    )


def _read_quantized(
    name: str,
    weight: Weight,
    sample: Quantized,
    tensors: Tensors,
    dtype: jnp.dtype,
    placement: Placement,
) -> Quantized:
    """Reads a weight whose parts in the checkpoint all have the quantisation format of the row `sample`, and puts it on
    its devices.
    """
    *stack, height, width = weight.shape
    on_mesh = placement.mesh is not None
    buffer = WeightBuffer(sample, weight.shape, _aligned, placement.devices[0], on_mesh=on_mesh)

    def fill(matrix: tuple[int, ...], rows: slice) -> None:
        # `matrix` indexes the weight's leading axis. In a fused weight, such as keys and values, it picks one of the
        # pieces, and otherwise it picks an expert.
        is_fused = len(weight.pieces) > 1
        piece = weight.pieces[matrix[0] if is_fused else 0]
        part = _rows(piece, tensors, () if is_fused else matrix, rows.start, rows.stop)
        if part is None or part.kind != sample.kind:
            raise CheckpointError(
                f"{name}: the experts in {piece.name} are quantised in different ways, which is not supported"
            )
        buffer.write(matrix, rows.start, part)

    _in_parallel(
        [
            functools.partial(fill, matrix, rows)
            for matrix in np.ndindex(*stack)
            for rows in _chunks(height, width)
        ]
    )
    whole = buffer.finished(dtype)
    if not on_mesh:
        whole = jax.device_put(whole)
    return jax.block_until_ready(placed(whole, weight.axes_on(placement), placement))


def _read_floats(
    weight: Weight, tensors: Tensors, dtype: jnp.dtype, placement: Placement
) -> jax.Array:
    def shard(index: Index | None) -> np.ndarray:
        parts = zip(index or [slice(None)] * len(weight.shape), weight.shape, strict=True)
        bounded = [slice(*part.indices(size)[:2]) for part, size in parts]
        array = _aligned(tuple(part.stop - part.start for part in bounded), dtype)
        axis = max(array.ndim - 2, 0)

        def read(part: Index) -> np.ndarray:
            return assemble(weight, part, lambda name, at: tensors[name].read(at), _stacked)

        # A convolution's kernel is a stack of thousands of one-row matrices. We read it whole, and not one matrix at a
        # time.
        if array.shape[axis] == 1:
            array[...] = read(tuple(bounded))
            return array

        def fill(matrix: tuple[int, ...], rows: slice) -> None:
            local = *(slice(at, at + 1) for at in matrix), rows
            wanted = [
                slice(own.start + base.start, own.stop + base.start)
                for own, base in zip(local, bounded, strict=False)
            ]
            array[local] = read((*wanted, *bounded[axis + 1 :]))

        chunks = _chunks(array.shape[axis], math.prod(array.shape[axis + 1 :]))
        _in_parallel(
            [
                functools.partial(fill, matrix, rows)
                for matrix in np.ndindex(array.shape[:axis])
                for rows in chunks
            ]
        )
        return array

    sharding = placement.sharding(*weight.axes_on(placement))
    array = (
        jax.make_array_from_callback(weight.shape, sharding, shard)
        if sharding
        else jax.device_put(shard(None))
    )
    # We wait for the transfer, or the host buffers of many weights would pile up in memory.
    return array.block_until_ready()


def _stacked(arrays: Sequence[np.ndarray]) -> np.ndarray:
    # A single array needs no copy.
    return arrays[0][None] if len(arrays) == 1 else np.stack(arrays)


def _chunks(height: int, width: int) -> list[slice]:
    step = rows_per_chunk(_CHUNK, width)
    return [slice(start, min(start + step, height)) for start in range(0, height, step)]


def _in_parallel(tasks: Sequence[Callable[[], None]]) -> None:
    if len(tasks) == 1:
        return tasks[0]()
    with concurrent.futures.ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as pool:
        list(pool.map(lambda task: task(), tasks))


def _aligned(shape: tuple[int, ...], dtype: jnp.dtype) -> np.ndarray:
    """Allocates an aligned NumPy array. On a CPU, JAX then uses this memory without a copy, and so keeps its huge
    pages.
    """
    size = math.prod(shape) * dtype.itemsize
    alignment = _HUGE_PAGE if size >= _HUGE_PAGE else _CACHE_LINE
    memory = np.empty(size + alignment, np.uint8)
    return memory[-memory.ctypes.data % alignment :][:size].view(dtype).reshape(shape)
