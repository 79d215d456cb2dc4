"""A GPU's kernels, from `tokamax`. This module is imported only when one of them goes on trial or serves."""

import contextlib
import functools
import logging
from collections.abc import Iterator

import jax.numpy as jnp
import qwix
import tokamax
from jaxtyping import Array, Float, Int, Shaped

# The public function gives no query a first key of its own, and does not return the softmax's peak and mass.
from tokamax._src import gpu_utils
from tokamax._src.ops.attention.api import IMPLEMENTATIONS
from tokamax._src.ops.attention.base import DotProductAttention, Mask

_RAGGED_DOT = "mosaic"


def _attention() -> DotProductAttention:
    # To return the peak and mass on an A100 or an L4, Mosaic's kernel calls a function that jax 0.12.1 still lacks.
    name = "triton" if gpu_utils.is_sm80() else "mosaic_gpu"
    # Under a soft cap the default takes no peak from the scores, and so overflows float16.
    return IMPLEMENTATIONS[name].replace(use_stable_softmax=True)


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """Hides the library's long warning that it has not been tuned for a shape, since the trial has timed that shape."""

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
    """Returns the peak, mass and total of each query's softmax over the positions from `firsts` to `lengths`."""
    # The back ends differ on a query that sees no key, so such a query is shown one, and its result is dropped.
    sees_any = (firsts < lengths[:, None])[:, None, :, None]
    ends = jnp.broadcast_to(lengths.clip(1)[:, None], firsts.shape)
    starts = jnp.minimum(firsts, ends - 1)
    # The library wants positions before heads. Each head becomes a batch of one head, since a transpose would copy.
    mean, (peak, mass) = _attention()(
        *(array[:, :, :, None] for array in (queries, keys, values)),
        mask=Mask(k_start=starts[:, None, None], k_end=ends[:, None, None]),
        logits_scale=1.0,
        logits_soft_cap=softcap,
        return_residuals=True,
    )
    peak = jnp.where(sees_any, peak.mT, jnp.finfo(jnp.float32).min)
    mass = jnp.where(sees_any, mass.mT, 0)
    return peak, mass, mass * mean[:, :, :, 0]


@_quietly()
def grouped_product(
    inputs: Float[Array, "rows in"],
    counts: Int[Array, "experts"],
    matrices: Shaped[Array, "experts out in"],
    scales: Float[Array, "experts out groups"] | None = None,
) -> Float[Array, "rows out"]:
    """Multiplies each expert's `counts` rows by its matrix, which holds codes if there are `scales`."""
    product = functools.partial(
        tokamax.ragged_dot, inputs, group_sizes=counts, implementation=_RAGGED_DOT
    )
    if scales is None:
        return product(matrices.mT, preferred_element_type=jnp.float32)
    # The kernel for codes writes only 16 bits.
    return product(qwix.QArray(matrices.mT, scales.mT)).astype(jnp.float32)
