"""The usual softmax attention, as a layer's mixer."""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from mcsd_jax.kernels.norm import rms_norm
from mcsd_jax.models.architecture import (
    Architecture,
    Axis,
    LayerWeights,
    Matrix,
    Module,
    Modules,
    Plain,
    Scale,
    States,
    Step,
)
from mcsd_jax.models.cache.attend import attend
from mcsd_jax.models.cache.memories import KeyMemory
from mcsd_jax.models.layers.rotary import Angles, Rotary, rotate

Heads = Float[Array, "batch heads tokens dim"]


@dataclasses.dataclass(frozen=True)
class QueryGrowth:
    """Llama 4's attention temperature, which keeps attention sharp in a long text.

    A query is multiplied by `1 + rate * log(1 + n)`, where `n` counts the whole `period`s before its position.
    """

    rate: float
    period: int

    def __call__(self, queries: Heads, positions: Int[Array, "batch tokens"]) -> Heads:
        periods = jnp.maximum(positions, 0) // self.period
        gains = 1 + self.rate * jnp.log1p(periods.astype(jnp.float32))
        return queries * gains[:, None, :, None]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Attention:
    """Grouped-query attention.

    Attributes:
        scale, window, softcap: as for `attend`.
        rotary: None if this layer has no rotary embedding.
        query_growth: scales each query by its position, if given.
        head_dim, kv_heads: these override the architecture's.
        norm_heads, norm_values: whether each query and key is normalised, and each value.
        norm_projections: whether the queries of all heads are normalised as one vector, and likewise the keys.
        sinks: whether each head has a learned score that takes a share of its softmax.
        gated: whether each query comes with a gate for its head's output.
        keys_as_values: whether one projection gives both the keys and the values.
        kv_source_layer: the layer whose keys and values this layer shares, or None if it makes its own.
    """

    scale: float
    rotary: Rotary | None = None
    query_growth: QueryGrowth | None = None
    window: int | None = None
    softcap: float | None = None
    head_dim: int | None = None
    kv_heads: int | None = None
    qkv_bias: bool = False
    out_bias: bool = False
    norm_heads: bool = False
    norm_values: bool = False
    norm_projections: bool = False
    sinks: bool = False
    gated: bool = False
    keys_as_values: bool = False
    # Saved files identify a model by its settings, and call this field "donor". `stored_name` keeps those files valid.
    kv_source_layer: int | None = dataclasses.field(default=None, metadata={"stored_name": "donor"})

    def memory(self, architecture: Architecture, *, only_window: bool = False) -> KeyMemory:
        slides = self.window is not None and self.window < architecture.context_length
        return KeyMemory(
            kv_heads=self.kv_heads or architecture.kv_heads,
            dim=self.head_dim or architecture.head_dim,
            window=self.window if slides and only_window else None,
        )

    def modules(self, architecture: Architecture) -> Modules:
        width = Axis(None, architecture.width)
        memory = self.memory(architecture)
        heads = Axis("heads", architecture.heads, memory.dim)
        kv_heads = Axis("kv_heads", memory.kv_heads, memory.dim)
        queries = heads._replace(each=2 * memory.dim) if self.gated else heads
        modules: dict[str, Module] = {"query": Matrix(queries, width, self.qkv_bias)}
        if self.kv_source_layer is None:
            name, pieces = ("key", ()) if self.keys_as_values else ("key_value", ("key", "value"))
            modules[name] = Matrix(kv_heads, width, self.qkv_bias, pieces)
        modules["out"] = Matrix(width, heads, self.out_bias)
        if self.sinks:
            modules["sinks"] = Plain((heads._replace(each=1),))
        if self.norm_projections:
            return modules | {"query_norm": Scale(heads.size), "key_norm": Scale(kv_heads.size)}
        if self.norm_heads:
            modules["query_norm"] = Scale(memory.dim)
            if self.kv_source_layer is None:
                modules["key_norm"] = Scale(memory.dim)
        return modules

    def queries(
        self, block: LayerWeights, x: States, angles: Angles | None
    ) -> tuple[Heads, Heads | None]:
        """Returns the queries, and their gates if the layer is `gated`."""
        queries = block.query_norm(block.query(x)) if self.norm_projections else block.query(x)
        queries = queries.reshape(*x.shape[:2], block.architecture.heads, -1).swapaxes(1, 2)
        queries, gates = jnp.split(queries, 2, axis=-1) if self.gated else (queries, None)
        queries = block.query_norm(queries) if self.norm_heads else queries
        return block.placement.constrain((rotate(queries, angles), gates), "batch", "heads")

    def key_values(
        self, block: LayerWeights, x: States, angles: Angles | None
    ) -> tuple[Heads, Heads]:
        """Returns the keys and values, in the form that the KV cache holds."""
        memory = self.memory(block.architecture)
        both = block.key(x)[:, :, None] if self.keys_as_values else block.key_value(x)
        flat_keys = both[:, :, 0]
        if self.norm_projections:
            flat_keys = block.key_norm(flat_keys)
        keys, values = (
            each.reshape(*x.shape[:2], -1, memory.dim).swapaxes(1, 2)
            for each in (flat_keys, both[:, :, -1])
        )
        keys = rotate(block.key_norm(keys) if self.norm_heads else keys, angles)
        if self.norm_values:
            values = rms_norm(values, None, epsilon=block.architecture.norm_epsilon, offset=0.0)
        copies = memory.heads(block.placement) // memory.kv_heads
        keys, values = (jnp.repeat(heads, copies, axis=1) for heads in (keys, values))
        return block.placement.constrain((keys, values), "batch", "heads")

    def __call__(
        self, block: LayerWeights, x: States, step: Step
    ) -> tuple[States, tuple[Heads, Heads]]:
        queries, gates = self.queries(block, x, step.angles)
        if self.query_growth is not None:
            queries = self.query_growth(queries, step.positions)
        entries = step.borrowed
        if self.kv_source_layer is None:
            entries = self.key_values(block, x, step.angles)
        attended = attend(
            queries,
            *entries,
            positions=step.positions,
            mask=jnp.tri(x.shape[1], dtype=bool) if step.mask is None else step.mask,
            cache=step.cache,
            layer=step.layer,
            scale=self.scale,
            window=self.window,
            softcap=self.softcap,
            sinks=block.sinks() if self.sinks else None,
            live=step.live,
            sharding=block.placement.of_heads(len(x)),
        )
        attended = attended if gates is None else attended * jax.nn.sigmoid(gates)
        return block.out(attended.swapaxes(1, 2).reshape(*x.shape[:2], -1)), entries
