"""`Quantized`, the one class for quantised weights. It holds every supported format exactly, in NumPy or JAX arrays."""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
import ml_dtypes
import numpy as np
from jaxtyping import Array, ArrayLike, DTypeLike, Float, Int, PyTree, Shaped, UInt8

from mcsd_jax.kernels import split_codes
from mcsd_jax.kernels.kv_cache import pick
from mcsd_jax.kernels.split_codes import Held

PANEL = 16  # The native CPU kernels process this many rows at once, from a "panel" that interleaves them.
_WORD = 4  # In a panel, 4 bytes of row 0's codes are followed by 4 bytes of row 1's, and so on.
_INT4_SHIFT = 8  # Subtracting this maps codes of 0 to 15 onto int4's range, -8 to 7.
_MIN_GROUP = 16  # The native kernels need each scale to cover a multiple of this many columns.


@dataclasses.dataclass(frozen=True)
class Coding:
    """Maps a quantised weight's stored numbers (codes) to unscaled values: `code - zero`, or `table[code] - zero`.

    Codes of 8 bits are signed, or are floats. Narrower ones count from 0.
    """

    bits: int
    zero: int = 0
    table: tuple[int, ...] = ()

    @classmethod
    def of_values(cls, values: Sequence[int]) -> "Coding":
        """Returns the 4-bit format in which the stored number `i` means `values[i]`.

        Where it can, this shifts the table so that no entry is negative, since the kernels are fastest that way.
        """
        zero = -min(values) if max(values) - min(values) < 128 else 0
        return cls(4, zero, tuple(value + zero for value in values))

    @property
    def largest(self) -> int:
        """The largest magnitude that a quantised value can have, before it is scaled."""
        ends = self.table or ((-128, 127) if self.bits == 8 else (0, 2**self.bits - 1))
        return max(abs(end - self.zero) for end in ends)


def static(**options: Any) -> Any:
    """Declares a dataclass field that is part of the pytree's structure, and is no leaf."""
    return dataclasses.field(metadata={"static": True}, **options)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Quantized:
    """Quantised matrices `[*stack, rows, columns]`, in which `weight = scale * value(code) - offset`.

    A code is the small number that is stored for one weight, and `coding` gives its value. A panel is a set of rows
    whose bytes are interleaved, so that a CPU's SIMD instructions can work on all of them at once.

    Attributes:
        scales, offsets: each is a tuple of up to two arrays that are multiplied together, the finer one first. Such
            an array has one number for each group of neighbouring columns in a row. `offsets` may be empty.
        codes: int8 or float8, or uint8 with two 4-bit codes (nibbles) in each byte, the first in the low half. On an
            accelerator, nibbles are held as int4, less 8. In panels, codes of 5 or 6 bits are packed by `split_codes`.
        order: if the columns are permuted, as by GPTQ's act-order, the input that each column multiplies.
        dtype: the dtype of the arithmetic.
        panel: 1 for plain rows, or `PANEL` if each stored row interleaves that many rows for the native CPU kernels.
        padding: the number of rows that were added to fill the last panel.
        rounded_here: whether we quantised the weight from floats, rather than read it from a quantised checkpoint.
    """

    scales: tuple[Shaped[Held, "*stack rows _groups"], ...]
    codes: Shaped[Held, "*stack rows bytes"]
    coding: Coding = static()
    offsets: tuple[Shaped[Held, "*stack rows _groups"], ...] = ()
    order: Int[Held, "*stack 1 columns"] | None = None
    dtype: np.dtype = static(default=np.dtype("float32"))
    panel: int = static(default=1)
    padding: int = static(default=0)
    rounded_here: bool = static(default=False)

    @classmethod
    def of(
        cls,
        codes: UInt8[ArrayLike, "*stack rows columns"],
        coding: Coding,
        scales: tuple[Held, ...],
        **rest: Any,
    ) -> Self:
        """Builds a weight from quantised `codes`, given one to a byte. Codes of up to 4 bits are packed in pairs."""
        given: Held = codes
        if coding.bits > 4 or given.shape[-1] % 2:
            return cls(scales, given.view(np.int8), coding, **rest)
        pairs = given.view(np.uint16)
        return cls(scales, (pairs | pairs >> 4).astype(np.uint8), coding, **rest)

    @property
    def shape(self) -> tuple[int, ...]:
        *stack, panels, size = self.codes.shape
        stored_bits = 8
        if self.has_nibbles:
            stored_bits = 4
        elif self.has_split_codes:
            stored_bits = self.coding.bits
        return *stack, panels * self.panel - self.padding, size // self.panel * 8 // stored_bits

    @property
    def ndim(self) -> int:
        return self.codes.ndim

    @property
    def nbytes(self) -> int:
        return bytes_of(self)

    @property
    def sharding(self) -> PyTree:
        """The sharding of each array. Without this attribute, `nnx.eval_shape` would replace the weight with one
        array.
        """
        return jax.tree.map(lambda array: getattr(array, "sharding", None), self)

    @property
    def has_nibbles(self) -> bool:
        return self.codes.dtype == np.uint8 and self.coding.bits <= 4

    @property
    def has_split_codes(self) -> bool:
        return self.codes.dtype == np.uint8 and self.coding.bits > 4

    @property
    def has_int4(self) -> bool:
        return self.codes.dtype == ml_dtypes.int4

    @property
    def stored_zero(self) -> int:
        """The zero point: the stored number that dequantises to 0. It applies after any look-up table."""
        return self.coding.zero - _INT4_SHIFT * self.has_int4

    @property
    def groups(self) -> int:
        """The number of quantisation groups in a row. If the scales and offsets differ, the finest counts."""
        return max(factor.shape[-1] for factor in (*self.scales, *self.offsets)) // self.panel

    @property
    def scales_whole_rows(self) -> bool:
        """Whether each row has one scale and nothing else, so that a matmul can scale its outputs instead."""
        return self.groups == 1 and not self.offsets and len(self.scales) == 1

    @property
    def kind(self) -> tuple[object, ...]:
        """Identifies the format. Matrices of the same `kind` and width can be stacked in one `Quantized`."""
        factors = [
            [(each.dtype, each.shape[-1] // self.panel) for each in own]
            for own in (self.scales, self.offsets)
        ]
        # One format must have the same `kind` on every device, so we undo any device-specific packing of the dtype.
        dtype = self.codes.dtype
        if self.has_int4:
            dtype = np.uint8
        elif self.has_split_codes:
            dtype = np.int8
        return self.coding, np.dtype(dtype), factors, self.order is None

    def values(self, dtype: DTypeLike = np.float32) -> Float[Array, "*stack rows columns"]:
        """Returns the quantised values, less the zero point but unscaled, with the columns in their stored order."""
        codes = self.arranged(1).codes
        if self.has_nibbles:
            codes = _split_nibbles(codes)
        if self.coding.table:
            codes = _entries(self.coding.table, codes)
        zero = self.stored_zero
        return codes.astype(dtype) - np.array(zero, dtype) if zero else codes.astype(dtype)

    def as_int4(self) -> "Quantized":
        """Converts packed 4-bit values to int4, the only 4-bit type that XLA can dequantise inside a matmul."""
        if not self.has_nibbles or self.coding.table or self.panel > 1:
            return self
        codes = _split_nibbles(self.codes).astype(np.int8) - np.int8(_INT4_SHIFT)
        return dataclasses.replace(self, codes=codes.astype(ml_dtypes.int4))

    def as_nibbles(self) -> "Quantized":
        """Converts int4 values back to uint8 bytes that each hold two of them. This undoes `as_int4`."""
        if not self.has_int4:
            return self
        codes = (self.codes.astype(np.int8) + np.int8(_INT4_SHIFT)).astype(np.uint8)
        return dataclasses.replace(self, codes=codes[..., ::2] | codes[..., 1::2] << 4)

    def held_like(self, other: "Quantized") -> "Quantized":
        """Returns the same weights in the memory layout of `other`, which must have the same quantisation format."""
        if other.has_int4:
            return self.arranged(1).as_int4()
        return self.as_nibbles().arranged(other.panel)

    def by_group(
        self,
    ) -> tuple[Float[Array, "*stack rows groups"], Float[Array, "*stack rows groups"] | None]:
        """Returns float32 `(scales, offsets)` for each group, such that `weight = scale * stored_code - offset`.

        The offsets include the coding's zero point, and are None if there is nothing to subtract.
        """
        scales = self.for_each_group(self.scales)
        terms = [self.for_each_group(self.offsets)] if self.offsets else []
        if self.stored_zero:
            terms.append(self.stored_zero * scales)
        offsets = functools.reduce(operator.add, terms) if terms else None
        return scales, offsets

    def for_each_group(self, factors: Sequence[Held]) -> Float[Array, "*stack rows groups"]:
        """Multiplies out the `scales` or the `offsets`, to one float32 for each of the finest groups."""
        product = _product(factors)
        return product.repeat(self.groups // product.shape[-1], -1)

    def floats(self) -> Float[Array, "*stack rows columns"]:
        """Dequantises to float32. Unlike `dequantized`, this leaves GPTQ's act-order columns permuted."""
        plain = self.arranged(1)
        weights = _by_group(operator.mul, plain.values(), _product(plain.scales))
        return (
            _by_group(operator.sub, weights, _product(plain.offsets)) if plain.offsets else weights
        )

    def dequantized(self) -> Float[Array, "*stack rows columns"]:
        """Dequantises to float32, and undoes any permutation of the columns, such as GPTQ's act-order."""
        weights = self.floats()
        if self.order is None:
            return weights
        return weights.__array_namespace__().take_along_axis(
            weights, self.order.argsort(-1), axis=-1
        )

    def take(self, indices: Int[Array, "*shape"]) -> "Quantized":
        """Returns some rows of a single matrix."""
        indices = indices.clip(0, self.shape[0] - 1)

        def rows(array: Array, unit: int) -> Array:
            def own(array: Array, indices: Array) -> Array:
                if self.panel == 1:
                    return array[indices]
                by_row = array.reshape(len(array), -1, self.panel, unit)[
                    indices // self.panel, :, indices % self.panel
                ]
                return by_row.reshape(*indices.shape, -1)

            return pick(own, array, indices)

        order = None if self.order is None else self.order.reshape(*[1] * indices.ndim, -1)
        return self._with_arrays(rows, panel=1, padding=0, order=order)._with_codes_joined()

    def first_rows(self, count: int) -> "Quantized":
        panels = min(-(-count // self.panel), self.codes.shape[-2])
        padding = panels * self.panel - min(count, self.shape[-2])
        return self._with_arrays(lambda array, _: array[..., :panels, :], padding=padding)

    @property
    def suits_panels(self) -> bool:
        return self.shape[-1] // self.groups % _MIN_GROUP == 0

    def arranged(self, panel: int) -> "Quantized":
        """Returns the same weights as plain rows (`panel=1`), or interleaved for the native CPU kernels
        (`panel=PANEL`).

        A weight whose quantisation groups are too small for those kernels stays as plain rows.
        """
        if panel == self.panel or not self.suits_panels:
            return self
        *stack, rows, _ = self.shape
        padding = -rows % panel

        def rearranged(array: Held, unit: int) -> Held:
            if panel == 1:
                swapped = array.reshape(*array.shape[:-1], -1, self.panel, unit).swapaxes(-2, -3)
                return swapped.reshape(*stack, rows + self.padding, -1)[..., :rows, :]
            if padding:
                array = array.__array_namespace__().pad(
                    array, [*[(0, 0)] * len(stack), (0, padding), (0, 0)]
                )
            words = (
                array.view(np.uint32) if unit == _WORD and isinstance(array, np.ndarray) else array
            )
            shape = *stack, (rows + padding) // panel, panel, array.shape[-1] // unit, -1
            return words.reshape(shape).swapaxes(-2, -3).reshape(*shape[:-3], -1).view(array.dtype)

        if panel == 1:
            return self._with_arrays(rearranged, panel=1, padding=0)._with_codes_joined()
        return self._with_codes_split()._with_arrays(rearranged, panel=panel, padding=padding)

    def divisible(self, ways: int) -> "Quantized":
        """Returns the same weights in a form whose columns can be sharded over `ways` devices.

        Quantisation groups are split, by repeating their scales and offsets, so that no group spans two devices.
        """

        def refined(factor: Array) -> Array:
            groups = factor.shape[-1]
            return factor if groups == 1 else factor.repeat(ways // math.gcd(ways, groups), -1)

        scales, offsets = (tuple(map(refined, each)) for each in (self.scales, self.offsets))
        if self.codes.shape[-1] % ways == 0:
            return dataclasses.replace(self, scales=scales, offsets=offsets)
        # A shard would end between two 4-bit values that share a byte, so we unpack the values to one byte each.
        codes = self.values().astype(np.int8)
        return dataclasses.replace(
            self, scales=scales, offsets=offsets, codes=codes, coding=Coding(8)
        )

    def _with_codes_split(self) -> "Quantized":
        if not split_codes.suits(self.coding.bits, self.shape[-1]):
            return self
        return dataclasses.replace(self, codes=split_codes.split(self.codes, self.coding.bits))

    def _with_codes_joined(self) -> "Quantized":
        if not self.has_split_codes:
            return self
        return dataclasses.replace(self, codes=split_codes.joined(self.codes, self.coding.bits))

    def _with_arrays(self, change: Callable[[Array, int], Array], **changes: Any) -> "Quantized":
        """Replaces the codes, scales and offsets by `change(array, unit)`, and other fields by `changes`.

        `unit` is how many consecutive items of one row stay together when rows are interleaved for the CPU kernels.
        """
        scales, offsets = (
            tuple(change(factor, 1) for factor in each) for each in (self.scales, self.offsets)
        )
        return dataclasses.replace(
            self, codes=change(self.codes, _WORD), scales=scales, offsets=offsets, **changes
        )


def bytes_of(arrays: PyTree) -> int:
    """Returns the bytes that some arrays take on a device, where two int4 share a byte."""
    leaves = jax.tree.leaves(arrays)
    return sum(
        array.size // 2 if array.dtype == ml_dtypes.int4 else array.size * array.dtype.itemsize
        for array in leaves
    )


def _split_nibbles(codes: UInt8[Held, "*rows bytes"]) -> UInt8[Held, "*rows 2*bytes"]:
    return (codes[..., None] >> np.array([0, 4], np.uint8) & 15).reshape(*codes.shape[:-1], -1)


def _entries(table: tuple[int, ...], codes: Held) -> Held:
    """Computes `table[codes]` with selects and shifts, since an accelerator cannot fuse a gather into a matmul."""
    words = np.array(table, np.int8).view(np.uint32)
    where = codes.__array_namespace__().where
    word = where(
        codes < 8, where(codes < 4, words[0], words[1]), where(codes < 12, words[2], words[3])
    )
    return (word << (24 - 8 * (codes & 3)).astype(np.uint32)).view(np.int32) >> 24


def _by_group(combine: Callable[[Held, Held], Held], array: Held, factor: Held) -> Held:
    return combine(array.reshape(*factor.shape, -1), factor[..., None]).reshape(array.shape)


def _product(factors: Sequence[Held]) -> Held:
    return functools.reduce(
        functools.partial(_by_group, operator.mul), (each.astype(np.float32) for each in factors)
    )
