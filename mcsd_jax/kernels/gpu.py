"""GPU kernels from the `tokamax` library. This module is imported only when one of them is tried or used."""

import contextlib
import functools
import logging
from collections.abc import Iterator

import jax.numpy as jnp
import qwix
import tokamax
from jaxtyping import Array, Float, Int, Shaped

# We use private modules because the public attention function has no start position for each query, and does not return
# the softmax's max and sum, which we need to merge its result with attention over the new tokens.
from tokamax._src import gpu_utils
from tokamax._src.ops.attention.api import IMPLEMENTATIONS
from tokamax._src.ops.attention.base import DotProductAttention, Mask

from mcsd_jax.kernels.platforms import ALIGNMENT, largest_divisor

_RAGGED_DOT = "mosaic"
# The library gives each head's block of this many queries to one multiprocessor, and a GPU needs about this many such
# blocks to be busy.
_QUERIES_PER_BLOCK = 128
_ENOUGH_BLOCKS = 128


def _attention() -> DotProductAttention:
    # Mosaic's kernel cannot return the softmax's max and sum on an A100 or an L4, even on jax 0.12.1, so those use
    # Triton.
    name = "triton" if gpu_utils.is_sm80() else "mosaic_gpu"
    # With a soft cap, the library's default does not subtract the max score, and so overflows float16.
    return IMPLEMENTATIONS[name].replace(use_stable_softmax=True)


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """Hides tokamax's long warning that it has no autotuning result for a shape. We time the kernel ourselves."""

    def is_relevant(record: logging.LogRecord) -> bool:
        return not str(record.msg).startswith("Autotuning cache miss")

    logger = logging.getLogger("absl")
    logger.addFilter(is_relevant)
    try:
        yield
    finally:
        logger.removeFilter(is_relevant)


@_quietly()
def over_cache(
    queries: Float[Array, "batch kv_heads queries dim"],
    keys: Float[Array, "batch kv_heads capacity dim"],
    values: Float[Array, "batch kv_heads capacity dim"],
    firsts: Int[Array, "batch queries"],
    lengths: Int[Array, "batch"],
    *,
    softcap: float | None,
) -> tuple[Array, Array, Array]:
    """Attends to the cached positions from `firsts` to `lengths`.

    Returns the state of each query's online softmax: the max score, the sum of weights, and the weighted sum of values.

    A small batch would leave most of the GPU idle. So, as in Flash-Decoding (Dao et al.), the cache is cut into spans
    that are read side by side, and their softmaxes are merged.
    """
    batch, heads, capacity, _ = keys.shape
    spans = _spans(batch * heads * -(-queries.shape[2] // _QUERIES_PER_BLOCK), capacity)
    size = capacity // spans
    origins = size * jnp.arange(spans)[:, None]
    starts = (firsts[:, None] - origins).clip(0)
    ends = jnp.broadcast_to((lengths[:, None, None] - origins).clip(max=size), starts.shape)
    # tokamax's implementations disagree about a query that sees no key. So we let such a query see one, and discard its
    # result below.
    sees_any = (starts < ends)[:, None, ..., None]
    ends = ends.clip(1)
    starts = jnp.minimum(starts, ends - 1)
    queries = jnp.repeat(queries[:, :, None], spans, axis=2)
    keys, values = (array.reshape(batch, heads, spans, size, -1) for array in (keys, values))
    # tokamax wants [positions, heads], and a transpose would copy the cache. So we pass our heads as a batch axis.
    mean, (peak, mass) = _attention()(
        *(array[..., None, :] for array in (queries, keys, values)),
        mask=Mask(k_start=starts[:, None, :, None], k_end=ends[:, None, :, None]),
        logits_scale=1.0,
        logits_soft_cap=softcap,
        return_residuals=True,
    )
    peak = jnp.where(sees_any, peak.mT, jnp.finfo(jnp.float32).min)
    highest = peak.max(2)
    mass = jnp.where(sees_any, mass.mT * jnp.exp(peak - highest[:, :, None]), 0)
    return highest, mass.sum(2), (mass * mean[..., 0, :]).sum(2)


def _spans(blocks: int, capacity: int) -> int:
    """Returns into how many equal, aligned spans to cut a cache, for a call that has this many `blocks` without."""
    tiles = capacity // ALIGNMENT if capacity % ALIGNMENT == 0 else 1
    return largest_divisor(tiles, unit=1, limit=_ENOUGH_BLOCKS // blocks)


@_quietly()
def grouped_product(
    inputs: Float[Array, "rows in"],
    counts: Int[Array, "experts"],
    matrices: Shaped[Array, "experts out in"],
    scales: Float[Array, "experts out groups"] | None = None,
) -> Float[Array, "rows out"]:
    """The matmul of a mixture of experts: the first `counts[0]` rows go to expert 0, the next to expert 1, and so on.

    If `scales` is given, `matrices` holds quantised codes.
    """
    product = functools.partial(
        tokamax.ragged_dot, inputs, group_sizes=counts, implementation=_RAGGED_DOT
    )
    if scales is None:
        return product(matrices.mT, preferred_element_type=jnp.float32)
    # The quantised kernel can only return 16-bit floats.
    return product(qwix.QArray(matrices.mT, scales.mT)).astype(jnp.float32)
