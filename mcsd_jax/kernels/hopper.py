"""A quantised matmul for NVIDIA's Hopper GPUs, such as the H100, in Pallas. It is imported only when tried or used.

With few tokens, a matmul takes as long as reading its weight does. XLA's fused one falls far short of that limit: it
cannot split the columns, so most of the GPU idles, and it needs further kernels for the offsets.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mosaic
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import llvm
from jaxtyping import Array, Float, Shaped

from mcsd_jax.kernels.platforms import largest_divisor

# A Pallas reference to an array in global or shared memory, or in registers.
Ref = Any

_ROWS = 64  # The tensor cores multiply this many rows of a weight at once.
_TOKENS = 8  # They take tokens in multiples of this.
_COLUMNS = 256  # Each step of the pipeline copies this many columns to shared memory.
_COLUMNS_AT_ONCE = 128
_GROUPS = 8  # A copy needs 16 bytes of each row, which is this many scales.
_STAGES = 2
# An H100 has this many multiprocessors, each with this much shared memory.
_MULTIPROCESSORS = 132
_SHARED_BYTES = 227 << 10
_ENOUGH_BLOCKS = 4  # More blocks on one multiprocessor hide no more latency.

_FOR_TENSOR_CORES = plgpu.Layout.WGMMA
# These layouts let a thread load a whole word of codes at once. They are keyed by the bits in a code.
_FOR_LOADING = {4: plgpu.Layout.WGMMA_UPCAST_4X, 8: plgpu.Layout.WGMMA_UPCAST_2X}


def scaled_product(
    inputs: Float[Array, "tokens columns"],
    codes: Shaped[Array, "rows columns"],
    scales: Float[Array, "rows groups"],
    offsets: Float[Array, "rows groups"] | None,
    *,
    zero: int,
) -> Float[Array, "tokens rows"]:
    """Returns `inputs @ (scales * (codes - zero) - offsets).T` in float32.

    The rows must be a multiple of 64, and the columns of 256. A group's size must be a power of two up to 256, and hold
    at least 16 bytes of codes. The inputs, scales and offsets must have one 16-bit dtype.
    """
    tokens = len(inputs)
    rows, columns = codes.shape
    if codes.dtype == jnp.int4:
        inputs = _in_unpacked_order(inputs)
    inputs = jnp.pad(inputs, [(0, -tokens % _TOKENS), (0, 0)])
    factors = [
        jnp.pad(each, [(0, 0), (0, -each.shape[1] % _GROUPS)])
        for each in (scales, offsets)
        if each is not None
    ]
    block_rows, parts = _blocking(len(inputs), codes)
    group = columns // scales.shape[1]
    sums = plgpu.kernel(
        functools.partial(_block_product, rows=block_rows, group=group, zero=zero),
        out_type=jax.ShapeDtypeStruct((parts, rows, len(inputs)), jnp.float32),
        grid=(rows // block_rows, parts),
        grid_names=("rows", "part"),
        kernel_name="mcsd_scaled_product",
        compiler_params=plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Lane),
    )(inputs, codes, factors)
    return sums.sum(0).T[:tokens]


def _blocking(tokens: int, codes: Array) -> tuple[int, int]:
    """Returns the rows in a block, and the parts to split the columns into so that the blocks fill the GPU once."""
    rows, columns = codes.shape
    # Every block copies the inputs, so with many tokens there should be fewer blocks.
    block_rows = 2 * _ROWS if tokens > 32 and rows % (2 * _ROWS) == 0 else _ROWS
    input_bytes = tokens * _COLUMNS * 2
    code_bytes = block_rows * _COLUMNS * _bits(codes) // 8
    factor_bytes = block_rows * _GROUPS * 4
    fitting = _SHARED_BYTES // (_STAGES * (input_bytes + code_bytes + factor_bytes))
    at_once = _MULTIPROCESSORS * min(fitting, _ENOUGH_BLOCKS)
    most_parts = at_once // (rows // block_rows)
    return block_rows, largest_divisor(columns // _COLUMNS, unit=1, limit=most_parts)


def _block_product(
    inputs: Ref, codes: Ref, factors: list[Ref], sums: Ref, *, rows: int, group: int, zero: int
) -> None:
    """Multiplies one block of rows by the inputs, over one part of the columns.

    The weight is the left operand, since only that one can come from registers, where it is dequantised.
    """
    parts, _, tokens = sums.shape
    row_block = jax.lax.axis_index("rows")
    part = jax.lax.axis_index("part")
    steps = codes.shape[1] // _COLUMNS // parts
    first_step = part * steps
    groups_per_step = _COLUMNS // group
    copied_groups = max(groups_per_step, _GROUPS)

    def first_group(step: Array) -> Array:
        return (first_step + step) * groups_per_step

    of_factors = plgpu.BlockSpec(
        (rows, copied_groups),
        lambda step: (row_block, jax.lax.div(first_group(step), copied_groups)),
    )
    specs = [
        plgpu.BlockSpec(
            (tokens, _COLUMNS), lambda step: (0, first_step + step), transforms=_swizzled(inputs)
        ),
        plgpu.BlockSpec(
            (rows, _COLUMNS),
            lambda step: (row_block, first_step + step),
            transforms=_swizzled(codes),
        ),
        *[of_factors] * len(factors),
    ]

    def accumulate(total: Ref) -> Array:
        def add_step(indices: tuple[Array], inputs: Ref, codes: Ref, *factors: Ref) -> None:
            skipped: Array | int = 0
            if groups_per_step < copied_groups:
                skipped = jax.lax.rem(first_group(*indices), copied_groups)
            loaded = plgpu.load(codes, layout=_FOR_LOADING[_bits(codes)])
            width = min(group, _COLUMNS_AT_ONCE)
            for start in range(0, _COLUMNS, _COLUMNS_AT_ONCE):
                stop = start + _COLUMNS_AT_ONCE
                values = _values(loaded[:, start:stop], zero, inputs.dtype)
                weights = [
                    _scaled(
                        values[:, column : column + width],
                        *(each.at[:, skipped + (start + column) // group] for each in factors),
                    )
                    for column in range(0, _COLUMNS_AT_ONCE, width)
                ]
                plgpu.wgmma(total, jnp.concatenate(weights, axis=1), inputs.at[:, start:stop].T)
                plgpu.wgmma_wait(0)

        plgpu.emit_pipeline(add_step, grid=(steps,), in_specs=specs, max_concurrent_steps=_STAGES)(
            inputs, codes, *factors
        )
        return total[...]

    total = pl.run_scoped(accumulate, plgpu.ACC((rows, tokens), jnp.float32))
    sums[part, pl.ds(row_block * rows, rows), :] = total


def _values(codes: Array, zero: int, dtype: jnp.dtype) -> Array:
    """Returns `codes - zero` as floats, in the tensor cores' layout. Codes of 4 bits come `_in_unpacked_order`."""
    if codes.dtype == jnp.int4:
        return _unpacked(codes, zero, dtype)
    # Each kind of code has a fast conversion to only one dtype, which holds it exactly.
    nearest = jnp.bfloat16 if codes.dtype == jnp.int8 else jnp.float16
    values = plgpu.layout_cast(codes, _FOR_TENSOR_CORES).astype(nearest)
    if dtype != nearest:
        values = values.astype(jnp.float32).astype(dtype)
    return values - zero if zero else values


def _unpacked(codes: Array, zero: int, dtype: jnp.dtype) -> Array:
    """Converts 4-bit codes to floats in pairs, with a shift, a mask and a subtraction, as Marlin does (Frantar et al.).

    A code that is written into the lowest bits of the float `base` adds itself to it. One mask does that for two codes
    of a word, which lie 4 columns apart. So the columns come out in another order, and no thread has to swap any.
    """
    # The 8 flips a code's sign bit, which makes it count from 0.
    base = 2 ** jnp.finfo(dtype).nmant + 8
    base_bits = int(np.array([base, base], dtype).view(np.uint32)[0])

    @plgpu.inline_mgpu(
        arg_types=(_FOR_LOADING[4],),
        return_type=plgpu.ShapeDtypeStruct(codes.shape, dtype, layout=_FOR_TENSOR_CORES),
    )
    def plus_base(_: object, codes: mosaic.FragmentedArray) -> mosaic.FragmentedArray:
        word_type = ir.IntegerType.get_signless(32)
        pair_type = ir.VectorType.get([2], mosaic.utils.dtype_to_ir_type(dtype))

        def pair(word: ir.Value, index: int) -> ir.Value:
            # This is `word >> 4 * index & 0x000F000F ^ base_bits`, which would otherwise take three instructions.
            code = f"shr.u32 $0, $1, {4 * index}; lop3.b32 $0, $0, 0x000F000F, {base_bits}, 0x6A;"
            bits = llvm.inline_asm(word_type, [mosaic.utils.bitcast(word, word_type)], code, "=r,r")
            return mosaic.utils.bitcast(bits, pair_type)

        # In both layouts, a thread's registers go by columns, and then by the two rows that it holds.
        pairs = [
            [pair(word, index) for word in of_two_rows]
            for of_two_rows in codes.registers.reshape(-1, 2)
            for index in range(4)
        ]
        layout = mosaic.WGMMA_LAYOUT
        registers = np.array(pairs, object).reshape(layout.registers_shape(codes.shape))
        return mosaic.FragmentedArray(_registers=registers, _layout=layout, _is_signed=None)

    return plus_base(codes) - (base + zero)


def _in_unpacked_order(inputs: Float[Array, "tokens columns"]) -> Float[Array, "tokens columns"]:
    """Reorders each 32 columns as `_unpacked` does: from (word, half, pair) to (pair, word, half)."""
    return jnp.moveaxis(inputs.reshape(len(inputs), -1, 4, 2, 4), -1, 2).reshape(inputs.shape)


def _scaled(values: Array, scales: Ref, offsets: Ref | None = None) -> Array:
    """Dequantises some columns of one group, given its scale and its offset in each row."""

    def across_columns(factors: Ref) -> Array:
        by_row = plgpu.load(factors, layout=_FOR_TENSOR_CORES.reduce(1), optimized=False)
        return jax.lax.broadcast_in_dim(by_row, values.shape, [0])

    scaled = values * across_columns(scales)
    return scaled if offsets is None else scaled - across_columns(offsets)


def _swizzled(array: Ref) -> tuple[plgpu.Transform, ...]:
    """Returns the arrangement in shared memory that the tensor cores need, and that avoids bank conflicts."""
    return plgpu.TilingTransform((8, 128 * 8 // _bits(array))), plgpu.SwizzleTransform(128)


def _bits(array: Ref) -> int:
    return jax.dtypes.itemsize_bits(array.dtype)
