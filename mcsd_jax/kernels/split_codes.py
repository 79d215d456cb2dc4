"""Packing 5-bit and 6-bit quantised values (codes) with no wasted bits, as `SplitCodes` in `cpp/codes.h` reads them.

Each 32 codes of a row start as 8 words of 4 bytes, one code to a byte. Their low 4 bits are packed into 4 words. Their
higher bits fill a fifth word, and for 6-bit codes a sixth.
"""

import functools
import operator
from typing import Any

import numpy as np
from jaxtyping import Int8, UInt8

# A weight's arrays are NumPy's while a checkpoint is being read, and JAX's afterwards.
Held = Any

_WORDS = 8
_EACH_BYTE = 0x01010101
_NIBBLES = 15 * _EACH_BYTE


def suits(bits: int, columns: int) -> bool:
    return bits in (5, 6) and columns % (4 * _WORDS) == 0


def split(codes: Int8[Held, "*rows columns"], bits: int) -> UInt8[Held, "*rows bytes"]:
    """Packs quantised values of 5 or 6 `bits`, given one to a byte, so that each 32 of them take 20 or 24 bytes."""
    words = _words(codes, _WORDS)
    high_bits = bits - 4
    lows = [
        (first & _NIBBLES) | (second & _NIBBLES) << 4
        for first, second in zip(words[::2], words[1::2], strict=True)
    ]
    highs = [(word >> 4 & _NIBBLES) << number * high_bits % 8 for number, word in enumerate(words)]
    together = _WORDS // high_bits
    merged = [
        functools.reduce(operator.or_, highs[first : first + together])
        for first in range(0, _WORDS, together)
    ]
    return _bytes([*lows, *merged], np.uint8)


def joined(packed: UInt8[Held, "*rows bytes"], bits: int) -> Int8[Held, "*rows columns"]:
    """Unpacks quantised values of 5 or 6 `bits` to one byte each. This undoes `split`."""
    words = _words(packed, bits)
    high_bits = bits - 4

    def word(number: int) -> Held:
        low = words[number // 2] >> 4 * (number % 2) & _NIBBLES
        index, shift = divmod(number * high_bits, 8)
        return low | (words[4 + index] >> shift & (2**high_bits - 1) * _EACH_BYTE) << 4

    return _bytes([word(number) for number in range(_WORDS)], np.int8)


def _words(array: Held, count: int) -> list[Held]:
    """Views the bytes as 32-bit words, and returns `count` arrays, of which array `i` is `words[..., i::count]`."""
    groups = array.view(np.uint32).reshape(*array.shape[:-1], -1, count)
    return [groups[..., number] for number in range(count)]


def _bytes(words: list[Held], dtype: type[np.integer]) -> Held:
    groups = words[0].__array_namespace__().stack(words, axis=-1)
    return groups.reshape(*groups.shape[:-2], -1).view(dtype)
