"""The mixer of multi-head latent attention (DeepSeek-V2, arXiv 2405.04434)."""

import dataclasses

import jax.numpy as jnp

from mcsd_jax.kernels.grouped import linear_by_head
from mcsd_jax.kernels.norm import rms_norm
from mcsd_jax.models.architecture import (
    Architecture,
    Axis,
    LayerWeights,
    Matrix,
    Module,
    Modules,
    PerHead,
    Plain,
    States,
    Step,
)
from mcsd_jax.models.cache.attend import attend
from mcsd_jax.models.cache.memories import KeyMemory
from mcsd_jax.models.layers.attention import Heads
from mcsd_jax.models.layers.rotary import Angles, Rotary, rotate

# The RMS norms of the latent vector and of the low-rank query always use this epsilon, whatever `rms_norm_eps` is.
_EPSILON = 1e-6


@dataclasses.dataclass(frozen=True, kw_only=True)
class LatentAttention:
    """Attention whose KV cache holds one latent vector and one rotated key for each token, which all heads share.

    Each head's key and value are linear in the latent vector, and are never computed. The key's matrix is applied to
    the query instead, and the value's matrix to the weighted sum of latent vectors.

    Attributes:
        rank: the size of the latent vector.
        query_rank: the size of the queries' own bottleneck, if they have one.
        plain_dim, rotary_dim: the channels of a query or key that are not rotated, and those that are.
        interleaved: whether neighbouring channels rotate as a pair, rather than channels half a vector apart.
    """

    scale: float
    rotary: Rotary
    rank: int
    query_rank: int | None
    plain_dim: int
    rotary_dim: int
    value_dim: int
    interleaved: bool
    bias: bool

    kv_source_layer = None

    def memory(self, architecture: Architecture, *, only_window: bool) -> KeyMemory:
        return KeyMemory(1, self.rotary_dim, value_dim=self.rank)

    def modules(self, architecture: Architecture) -> Modules:
        width = Axis(None, architecture.width)
        rank = Axis(None, self.rank)
        dims = self.plain_dim + self.rotary_dim, self.plain_dim, self.value_dim
        queries, keys, values = (Axis("heads", architecture.heads, dim) for dim in dims)
        modules: dict[str, Module] = {
            "latent": Matrix(Axis(None, self.rank + self.rotary_dim), width, self.bias),
            "latent_norm": Plain((rank,)),
            "key_up": PerHead(keys, rank, transposed=True),
            "value_up": PerHead(values, rank),
            "out": Matrix(width, values, self.bias),
        }
        if self.query_rank is None:
            return modules | {"query": Matrix(queries, width)}
        narrow = Axis(None, self.query_rank)
        return modules | {
            "query_down": Matrix(narrow, width, self.bias),
            "query_down_norm": Plain((narrow,)),
            "query_up": Matrix(queries, narrow),
        }

    def __call__(
        self, block: LayerWeights, x: States, step: Step
    ) -> tuple[States, tuple[Heads, Heads]]:
        latents, keys = jnp.split(block.latent(x)[:, None], [self.rank], axis=-1)
        latents = rms_norm(latents, block.latent_norm(), epsilon=_EPSILON, offset=0.0)
        copies = self.memory(block.architecture, only_window=True).heads(block.placement)
        keys, latents = (
            jnp.repeat(each, copies, axis=1) for each in (self._rotate(keys, step.angles), latents)
        )
        entries = block.placement.constrain((keys, latents), "batch", "heads")
        attended = attend(
            self._queries(block, x, step.angles),
            *entries,
            positions=step.positions,
            mask=jnp.tri(x.shape[1], dtype=bool) if step.mask is None else step.mask,
            cache=step.cache,
            layer=step.layer,
            scale=self.scale,
            live=step.live,
            sharding=block.placement.of_heads(len(x)),
        )
        values = linear_by_head(attended, block.value_up.values.get_value())
        return block.out(values.swapaxes(1, 2).reshape(*x.shape[:2], -1)), entries

    def _queries(self, block: LayerWeights, x: States, angles: Angles | None) -> Heads:
        """Returns queries whose first channels multiply the cached latent vector, and the rest the cached RoPE key."""
        if self.query_rank is None:
            queries = block.query(x)
        else:
            narrow = rms_norm(
                block.query_down(x), block.query_down_norm(), epsilon=_EPSILON, offset=0.0
            )
            queries = block.query_up(narrow)
        queries = queries.reshape(*x.shape[:2], block.architecture.heads, -1).swapaxes(1, 2)
        plain, turning = jnp.split(queries, [self.plain_dim], axis=-1)
        parts = (
            linear_by_head(plain, block.key_up.values.get_value()),
            self._rotate(turning, angles),
        )
        return block.placement.constrain(jnp.concatenate(parts, axis=-1), "batch", "heads")

    def _rotate(self, vectors: Heads, angles: Angles | None) -> Heads:
        # `rotate` pairs channels half a vector apart, so we reorder neighbouring pairs to suit. Queries and keys are
        # reordered alike, so their dot products do not change.
        if self.interleaved:
            vectors = (
                vectors.reshape(*vectors.shape[:-1], -1, 2).swapaxes(-1, -2).reshape(vectors.shape)
            )
        return rotate(vectors, angles)
