"""How a quantised weight is laid out in memory on each kind of device, so that no other folder needs to know.

On a single CPU the native kernels want *panels*: the bytes of 16 rows are interleaved, so that each lane of a SIMD
vector works on its own row. On an accelerator or a mesh the rows are stored one after another.
"""

import dataclasses
from collections.abc import Callable

import jax
import numpy as np
from jaxtyping import Array, Float

from mcsd_jax.kernels.hardware import Device
from mcsd_jax.kernels.platforms import Platform
from mcsd_jax.kernels.quantized import PANEL, Quantized
from mcsd_jax.kernels.rounding import rounded

_as_int4 = jax.jit(Quantized.as_int4)


def rounded_for(
    weight: Float[Array, "*stack rows columns"], bits: int, device: Device, *, on_mesh: bool
) -> Quantized:
    """Quantises a matrix of floats to `bits` bits, in the layout that suits the model's first `device`."""
    return rounded(weight, bits=bits, panel=_panel_rows(device, on_mesh))


def with_code_type_for(weight: Quantized, device: Device) -> Quantized:
    """Converts a 4-bit weight to the dtype `int4`, on a device whose compiler can dequantise that inside a matmul."""
    if Platform.of(device).holds_int4 and weight.has_nibbles:
        return _as_int4(weight)
    return weight


def rows_per_chunk(numbers: int, width: int) -> int:
    """Returns how many rows of `width` columns to process at once, for a chunk of about that many `numbers`.

    The result is a multiple of 16, so that a chunk never splits the rows that are interleaved for the CPU kernels.
    Stored checksums depend on the result, so it must not change.
    """
    return max(numbers // width // PANEL, 1) * PANEL


def plain_rows(weight: Quantized, matrix: tuple[int, ...], start: int, count: int) -> Quantized:
    """Returns `count` rows of one matrix of a stack, in a layout that is the same whichever device held them.

    `matrix` is the index in the stack. `start` and `count` must be multiples of a result of `rows_per_chunk`. Any
    permutation of the columns (`order`) is left out of the result.
    """
    panels = slice(start // weight.panel, (start + count) // weight.panel)
    has_last_row = start + count >= weight.shape[-2]
    unordered = dataclasses.replace(
        weight, order=None, padding=weight.padding if has_last_row else 0
    )
    rows = jax.tree.map(lambda array: array[matrix][panels], unordered)
    return rows.arranged(1).as_nibbles()


def plain_first_rows(
    weight: Quantized, count: int, fetch: Callable[[Array, tuple[int | None, ...]], np.ndarray]
) -> Quantized:
    """Returns at least the first `count` rows of a weight, in a layout that is the same whichever device held them.

    If the weight is a stack of matrices, such as one for each expert, only the first `count` of them are returned.

    Args:
        fetch: copies the start of an array to the host, given a size for each axis. None means the whole axis.
    """

    def start_of(array: Array) -> np.ndarray:
        leading_sizes = (count,) * (array.ndim - 1)
        return fetch(array, (*leading_sizes, None))

    rows = jax.tree.map(start_of, weight)
    has_last_panel = weight.codes.shape[-2] <= count
    rows = dataclasses.replace(rows, padding=weight.padding if has_last_panel else 0)
    return rows.arranged(1).as_nibbles()


class WeightBuffer:
    """Host memory for one quantised weight, which threads fill a chunk of rows at a time, in the device's layout.

    Args:
        sample: any row of the weight, which shows how the weight is quantised.
        shape: the weight's shape, `[*stack, rows, columns]`.
        allocate: returns an uninitialised array of a given shape and dtype.
    """

    def __init__(
        self,
        sample: Quantized,
        shape: tuple[int, ...],
        allocate: Callable[[tuple[int, ...], np.dtype], np.ndarray],
        device: Device,
        *,
        on_mesh: bool,
    ) -> None:
        *stack, height, width = shape
        sample = sample.arranged(_panel_rows(device, on_mesh))
        panels = -(-height // sample.panel)
        self._arrays = jax.tree.map(
            lambda array: allocate((*stack, panels, array.shape[-1]), array.dtype),
            dataclasses.replace(sample, order=None, padding=panels * sample.panel - height),
        )
        self._order = None if sample.order is None else np.empty((*stack, 1, width), np.int32)

    def write(self, matrix: tuple[int, ...], start: int, rows: Quantized) -> None:
        """Copies `rows` into the matrix at index `matrix` of the stack, from the row `start` on.

        `start` must be a multiple of a result of `rows_per_chunk`.
        """
        if self._order is not None:
            self._order[matrix] = np.asarray(rows.order)
        panel = self._arrays.panel
        sources = jax.tree.leaves(dataclasses.replace(rows.arranged(panel), order=None))
        first = start // panel
        for target, source in zip(jax.tree.leaves(self._arrays), sources, strict=True):
            target[matrix][first : first + len(source)] = source

    def finished(self, dtype: np.dtype) -> Quantized:
        """Returns the whole weight, still on the host, for arithmetic in `dtype`."""
        return dataclasses.replace(self._arrays, order=self._order, dtype=dtype)


def _panel_rows(device: Device, on_mesh: bool) -> int:
    """Returns how many rows of a quantised matrix to interleave in memory.

    Only our C++ CPU kernels want more than 1, for their SIMD lanes, and they never run on a mesh.
    """
    return PANEL if device.platform == "cpu" and not on_mesh else 1
