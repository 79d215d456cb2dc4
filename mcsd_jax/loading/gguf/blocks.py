"""The types of GGUF's tensors. A row is a run of blocks, whose layouts are those of `ggml-common.h` in llama.cpp.

Each function takes bytes `[rows, blocks, bytes of a block]`.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import UInt8

from mcsd_jax.kernels.quantized import Coding, Quantized
from mcsd_jax.loading.quantized.base import DOUBLED_E2M1, powers_of_two

Blocks = UInt8[np.ndarray, "rows blocks bytes"]

_NONLINEAR = Coding.of_values(
    [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113]
)


class BlockType(NamedTuple):
    """A GGUF tensor type, each of whose blocks holds `weights` numbers in `bytes` bytes.

    `decode` turns blocks into a `Quantized`. For a type of plain floats, it is the dtype's name instead.
    """

    name: str
    weights: int
    bytes: int
    decode: Callable[[Blocks], Quantized] | str


def _fields(octets: Blocks, bits: int, run: int) -> UInt8[np.ndarray, "rows fields"]:
    """Unpacks bit fields of `bits` bits each, into one byte for each field.

    GGUF packs them in runs of `run` bytes: first come the lowest fields of all the run's bytes, then the next lowest.
    """
    runs = np.ascontiguousarray(octets).reshape(len(octets), -1, run)
    # NumPy is slow on short runs of single bytes, so where we can we shift eight bytes at once, as a uint64.
    words = runs.view(np.uint64) if run % 8 == 0 else runs
    mask = np.full(words.itemsize, 2**bits - 1, np.uint8).view(words.dtype)[0]
    fields = np.empty((*words.shape[:2], 8 // bits), f"V{run}")
    for place in range(8 // bits):
        fields[..., place : place + 1] = (words >> place * bits & mask).view(fields.dtype)
    return fields.view(np.uint8).reshape(len(octets), -1)


def _half(blocks: Blocks, at: int) -> np.ndarray:
    """Returns the float16 at byte `at` of each block."""
    return blocks[..., at : at + 2].view(np.float16)[..., 0]


def _signed(octets: np.ndarray, less: int = 0) -> np.ndarray:
    return (octets.view(np.int8) - np.int8(less)).reshape(len(octets), -1)


def _q4_0(blocks: Blocks) -> Quantized:
    return Quantized.of(_fields(blocks[..., 2:], 4, 16), Coding(4, 8), (_half(blocks, 0),))


def _q4_1(blocks: Blocks) -> Quantized:
    return Quantized.of(
        _fields(blocks[..., 4:], 4, 16),
        Coding(4),
        (_half(blocks, 0),),
        offsets=(-_half(blocks, 2),),
    )


def _five_bits(blocks: Blocks) -> np.ndarray:
    high = np.unpackbits(blocks[..., :4].reshape(len(blocks), -1), axis=-1, bitorder="little")
    return _fields(blocks[..., 4:], 4, 16) | high * 16


def _q5_0(blocks: Blocks) -> Quantized:
    return Quantized.of(_five_bits(blocks[..., 2:]), Coding(5, 16), (_half(blocks, 0),))


def _q5_1(blocks: Blocks) -> Quantized:
    return Quantized.of(
        _five_bits(blocks[..., 4:]), Coding(5), (_half(blocks, 0),), offsets=(-_half(blocks, 2),)
    )


def _q8_0(blocks: Blocks) -> Quantized:
    return Quantized((_half(blocks, 0),), _signed(blocks[..., 2:]), Coding(8))


def _q2_k(blocks: Blocks) -> Quantized:
    scales = _signed(blocks[..., :16] & 15), _half(blocks, 80)
    offsets = _signed(blocks[..., :16] >> 4), _half(blocks, 82)
    return Quantized.of(_fields(blocks[..., 16:80], 2, 32), Coding(2), scales, offsets=offsets)


def _q3_k(blocks: Blocks) -> Quantized:
    codes = _fields(blocks[..., 32:96], 2, 32) | _fields(blocks[..., :32], 1, 32) * 4
    scales = _fields(blocks[..., 96:104], 4, 8) | _fields(blocks[..., 104:108], 2, 4) * 16
    return Quantized.of(codes, Coding(3, 4), (_signed(scales, 32), _half(blocks, 108)))


def _with_six_bit_factors(blocks: Blocks, codes: np.ndarray, bits: int) -> Quantized:
    """Builds a Q4_K or Q5_K weight from its codes, and from the 8 scales and 8 offsets of 6 bits in each block.

    Those take 12 bytes. The first 8 bytes hold four scales and four offsets in their low 6 bits. The other four of each
    have their low 4 bits in the last 4 bytes, and their top 2 bits in the spare bits of the first 8.
    """
    firsts = np.ascontiguousarray(blocks[..., 4:12]).view(np.uint32)
    lasts = np.ascontiguousarray(blocks[..., 12:16]).view(np.uint32)

    def factor(which: int) -> tuple[np.ndarray, np.ndarray]:
        own = firsts[..., which : which + 1]
        words = own & 0x3F3F3F3F, (lasts >> 4 * which & 0x0F0F0F0F) | (own >> 2 & 0x30303030)
        return _signed(np.concatenate(words, -1)), _half(blocks, 2 * which)

    return Quantized.of(codes, Coding(bits), factor(0), offsets=factor(1))


def _q4_k(blocks: Blocks) -> Quantized:
    return _with_six_bit_factors(blocks, _fields(blocks[..., 16:], 4, 32), 4)


def _q5_k(blocks: Blocks) -> Quantized:
    return _with_six_bit_factors(
        blocks, _fields(blocks[..., 48:], 4, 32) | _fields(blocks[..., 16:48], 1, 32) * 16, 5
    )


def _q6_k(blocks: Blocks) -> Quantized:
    codes = _fields(blocks[..., :128], 4, 64) | _fields(blocks[..., 128:192], 2, 32) * 16
    return Quantized.of(codes, Coding(6, 32), (_signed(blocks[..., 192:208]), _half(blocks, 208)))


def _iq4_nl(blocks: Blocks) -> Quantized:
    return Quantized.of(_fields(blocks[..., 2:], 4, 16), _NONLINEAR, (_half(blocks, 0),))


def _iq4_xs(blocks: Blocks) -> Quantized:
    scales = _fields(blocks[..., 4:8], 4, 1) | _fields(blocks[..., 2:4], 2, 1) * 16
    return Quantized.of(
        _fields(blocks[..., 8:], 4, 16), _NONLINEAR, (_signed(scales, 32), _half(blocks, 0))
    )


def _mxfp4(blocks: Blocks) -> Quantized:
    return Quantized.of(
        _fields(blocks[..., 1:], 4, 16), DOUBLED_E2M1, (powers_of_two(blocks[..., 0], 0.5),)
    )


TYPES = {
    0: BlockType("F32", 1, 4, "float32"),
    1: BlockType("F16", 1, 2, "float16"),
    30: BlockType("BF16", 1, 2, "bfloat16"),
    2: BlockType("Q4_0", 32, 18, _q4_0),
    3: BlockType("Q4_1", 32, 20, _q4_1),
    6: BlockType("Q5_0", 32, 22, _q5_0),
    7: BlockType("Q5_1", 32, 24, _q5_1),
    8: BlockType("Q8_0", 32, 34, _q8_0),
    10: BlockType("Q2_K", 256, 84, _q2_k),
    11: BlockType("Q3_K", 256, 110, _q3_k),
    12: BlockType("Q4_K", 256, 144, _q4_k),
    13: BlockType("Q5_K", 256, 176, _q5_k),
    14: BlockType("Q6_K", 256, 210, _q6_k),
    20: BlockType("IQ4_NL", 32, 18, _iq4_nl),
    23: BlockType("IQ4_XS", 256, 136, _iq4_xs),
    39: BlockType("MXFP4", 32, 17, _mxfp4),
}
# The types that we do not read, so that an error can name them.
OTHER_TYPES = {
    9: "Q8_1",
    15: "Q8_K",
    16: "IQ2_XXS",
    17: "IQ2_XS",
    18: "IQ3_XXS",
    19: "IQ1_S",
    21: "IQ3_S",
    22: "IQ2_S",
    24: "I8",
    25: "I16",
    26: "I32",
    27: "I64",
    28: "F64",
    29: "IQ1_M",
    34: "TQ1_0",
    35: "TQ2_0",
    31: "Q4_0_4_4",
    32: "Q4_0_4_8",
    33: "Q4_0_8_8",
    40: "NVFP4",
    41: "Q1_0",
    42: "Q2_0",
    43: "F8_E4M3",
}
