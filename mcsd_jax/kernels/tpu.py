"""TPU kernels, written in Pallas. This module is imported only when one of them is tried or used."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array, Float, Int, Shaped

from mcsd_jax.kernels.platforms import largest_divisor

# A Pallas reference to a block of an array, in the chip's fast memory (VMEM).
Ref = Any

_LANES = 128
_SUBLANES = 16  # A tile of 16-bit floats has this many rows.
# Pallas double-buffers each block. These limits keep one grid step's blocks within the 16 MiB that a kernel gets on a
# v5e.
_MAX_QUERIES = 256
_MAX_KEYS = 512
# Each grid step has a fixed cost, so a step takes several small heads, up to this many channels in all.
_MAX_CHANNELS = 512
_MAX_WEIGHT_ROWS = 1024
_MAX_WEIGHT_COLUMNS = 2048


def over_cache(
    queries: Float[Array, "batch kv_heads queries dim"],
    keys: Float[Array, "batch kv_heads capacity key_dim"],
    values: Float[Array, "batch kv_heads capacity value_dim"],
    firsts: Int[Array, "batch queries"],
    lengths: Int[Array, "batch"],
    *,
    softcap: float | None,
) -> tuple[Array, Array, Array]:
    """Attends to the cached positions from `firsts` to `lengths`, reading only the blocks that hold them.

    Returns the state of each query's online softmax: the max score, the sum of weights, and the weighted sum of values.
    If a row's length exceeds the capacity, its cache is a ring buffer that has wrapped around.
    """
    batch, kv_heads, count, dim = queries.shape
    capacity, value_dim = values.shape[2:]
    heads = math.gcd(kv_heads, max(_MAX_CHANNELS // dim, 1))
    block_queries = min(_rounded_up(count, _SUBLANES), _MAX_QUERIES)
    block_keys = largest_divisor(capacity, _LANES, _MAX_KEYS)
    padding = (0, -count % block_queries)
    queries = jnp.pad(queries, [(0, 0), (0, 0), padding, (0, 0)])
    firsts = jnp.pad(firsts, [(0, 0), padding], mode="edge")

    first_blocks = jnp.where(lengths > capacity, 0, firsts.min(1) // block_keys)
    end_blocks = pl.cdiv(lengths.clip(max=capacity), block_keys)
    lap_starts = (lengths - 1) // capacity * capacity

    def of_queries(width: int) -> pl.BlockSpec:
        return pl.BlockSpec(
            (None, heads, block_queries, width), lambda row, head, part, *_: (row, head, part, 0)
        )

    def nearest_needed(
        row: Array, head: Array, _: Array, step: Array, first: Ref, end: Ref, *__: Ref
    ) -> tuple:
        # For a step outside the needed blocks we repeat the nearest needed index, so that Pallas fetches nothing new.
        block = jnp.minimum(jnp.maximum(step, first[row]), end[row] - 1)
        return row, head, jnp.maximum(block, 0), 0

    widths = 1, 1, value_dim
    grid = pltpu.PrefetchScalarGridSpec(
        num_scalar_prefetch=4,
        grid=(batch, kv_heads // heads, queries.shape[2] // block_queries, capacity // block_keys),
        in_specs=[
            pl.BlockSpec((None, block_queries, 1), lambda row, _, part, *__: (row, part, 0)),
            of_queries(dim),
            pl.BlockSpec((None, heads, block_keys, keys.shape[3]), nearest_needed),
            pl.BlockSpec((None, heads, block_keys, value_dim), nearest_needed),
        ],
        out_specs=[of_queries(width) for width in widths],
    )
    peak, mass, total = pl.pallas_call(
        functools.partial(_add_keys, capacity=capacity, softcap=softcap),
        [jax.ShapeDtypeStruct((*queries.shape[:3], width), jnp.float32) for width in widths],
        grid_spec=grid,
        compiler_params=pltpu.CompilerParams(
            dimension_semantics=("parallel", "parallel", "parallel", "arbitrary")
        ),
        name="mcsd_attention",
    )(first_blocks, end_blocks, lengths, lap_starts, firsts[..., None], queries, keys, values)
    return peak[:, :, :count], mass[:, :, :count], total[:, :, :count]


def _add_keys(
    first_blocks: Ref,
    end_blocks: Ref,
    lengths: Ref,
    lap_starts: Ref,
    firsts: Ref,
    queries: Ref,
    keys: Ref,
    values: Ref,
    peak: Ref,
    mass: Ref,
    total: Ref,
    *,
    capacity: int,
    softcap: float | None,
) -> None:
    """Adds one block of keys to the running softmax of one block of queries."""
    row = pl.program_id(0)
    step = pl.program_id(3)
    heads, block_keys, value_dim = values.shape

    @pl.when(step == 0)
    def _() -> None:
        peak[...] = jnp.full(peak.shape, jnp.finfo(jnp.float32).min)
        mass[...] = jnp.zeros(mass.shape, jnp.float32)
        total[...] = jnp.zeros(total.shape, jnp.float32)

    def scores_of(head: int) -> Array:
        if queries.shape[2] == value_dim:
            return _dot(queries[head], keys[head])
        from_latents = _dot(queries[head, :, :value_dim], values[head])
        return from_latents + _dot(queries[head, :, value_dim:], keys[head])

    @pl.when((step >= first_blocks[row]) & (step < end_blocks[row]))
    def _() -> None:
        indices = step * block_keys + jax.lax.broadcasted_iota(
            jnp.int32, (firsts.shape[0], block_keys), 1
        )
        positions = lap_starts[row] + indices
        # In a ring buffer, an index past the row's end still holds a token from one lap earlier. If the ring has not
        # wrapped yet, that position comes out negative, and so is hidden.
        visible = (
            jnp.where(positions < lengths[row], positions, positions - capacity) >= firsts[...]
        )
        for head in range(heads):
            scores = scores_of(head)
            if softcap is not None:
                scores = softcap * jnp.tanh(scores / softcap)
            scores = jnp.where(visible, scores, -jnp.inf)
            new_peak = jnp.maximum(peak[head], scores.max(1, keepdims=True))
            weights = jnp.exp(scores - new_peak)
            fading = jnp.exp(peak[head] - new_peak)
            added = jnp.dot(
                weights.astype(values.dtype), values[head], preferred_element_type=jnp.float32
            )
            mass[head] = fading * mass[head] + weights.sum(1, keepdims=True)
            total[head] = fading * total[head] + added
            peak[head] = new_peak


def scaled_product(
    inputs: Float[Array, "tokens columns"],
    codes: Shaped[Array, "rows columns"],
    scales: Float[Array, "rows groups"],
) -> Float[Array, "tokens rows"]:
    """A quantised matmul that dequantises inside the kernel. `codes` is the weight, before its `scales` are applied.

    The columns must be a multiple of 128, and a group must divide 128 or be a multiple of it.
    """
    tokens = len(inputs)
    rows, columns = codes.shape
    group = columns // scales.shape[1]
    block_rows = min(rows, _MAX_WEIGHT_ROWS)
    block_columns = largest_divisor(columns, max(group, _LANES), _MAX_WEIGHT_COLUMNS)
    inputs = jnp.pad(inputs, [(0, -tokens % _SUBLANES), (0, 0)])
    scales = scales.T.reshape(columns // block_columns, -1, rows)
    outputs = pl.pallas_call(
        _add_columns,
        jax.ShapeDtypeStruct((len(inputs), rows), jnp.float32),
        grid=(pl.cdiv(rows, block_rows), columns // block_columns),
        in_specs=[
            pl.BlockSpec((len(inputs), block_columns), lambda _, step: (0, step)),
            pl.BlockSpec((block_rows, block_columns), lambda part, step: (part, step)),
            pl.BlockSpec((None, scales.shape[1], block_rows), lambda part, step: (step, 0, part)),
        ],
        out_specs=pl.BlockSpec((len(inputs), block_rows), lambda part, _: (0, part)),
        compiler_params=pltpu.CompilerParams(dimension_semantics=("parallel", "arbitrary")),
        name="mcsd_scaled_product",
    )(inputs, codes, scales)
    return outputs[:tokens]


def _add_columns(inputs: Ref, codes: Ref, scales: Ref, outputs: Ref) -> None:
    """The body of `scaled_product`'s kernel, which adds one block of columns' share of the matmul to the outputs.

    We multiply each quantisation group's inputs by the unscaled weights and scale the result, since broadcasting a
    scale along the TPU's 128 lanes is slow. Groups narrower than that share one matmul, in which each has its own copy
    of the inputs that is 0 outside the group.
    """
    tokens, columns = inputs.shape
    group = columns // scales.shape[0]
    width = max(group, _LANES)
    lanes = jax.lax.broadcasted_iota(jnp.int32, (tokens, width), 1)
    in_group = [(lanes >= start) & (lanes < start + group) for start in range(0, width, group)]
    factors = scales[...].astype(jnp.float32)

    @pl.when(pl.program_id(1) == 0)
    def _() -> None:
        outputs[...] = jnp.zeros(outputs.shape, jnp.float32)

    total = outputs[...]
    for start in range(0, columns, width):
        own = inputs[:, start : start + width].astype(jnp.float32)
        copies = jnp.concatenate([jnp.where(mask, own, 0) for mask in in_group]).astype(
            inputs.dtype
        )
        products = _dot(copies, codes[:, start : start + width].astype(inputs.dtype))
        for copy in range(len(in_group)):
            index = start // group + copy
            total += products[copy * tokens : (copy + 1) * tokens] * factors[index : index + 1]
    outputs[...] = total


def _dot(left: Float[Array, "m k"], right: Float[Array, "n k"]) -> Float[Array, "m n"]:
    return jax.lax.dot_general(
        left, right, (((1,), (1,)), ((), ())), preferred_element_type=jnp.float32
    )


def _rounded_up(size: int, unit: int) -> int:
    return size + -size % unit
