"""The transformer's layers. Each is built from its weights, and computes in float32 between products."""

import math
from collections.abc import Callable, Mapping

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float, Int

from mcsd_jax.core.sharding import Placement
from mcsd_jax.kernels.norm import rms_norm
from mcsd_jax.kernels.products import linear, look_up
from mcsd_jax.models.architecture import ACTIVATIONS, Architecture, LayerAttention
from mcsd_jax.models.cache.attend import attend
from mcsd_jax.models.cache.full import Cache
from mcsd_jax.models.layers.rotary import Angles, rotate

Weights = Mapping[str, Array]  # by the paths of `layout`


def _parameter(weights: Weights, path: str) -> nnx.Param | None:
    return nnx.Param(weights[path]) if path in weights else None


class Linear(nnx.Module):
    """A matrix stored `[out, in]`, which also serves as a table of embeddings."""

    def __init__(self, weights: Weights, path: str) -> None:
        self.weight = nnx.Param(weights[f"{path}.weight"])
        self.scale = _parameter(weights, f"{path}.scale")  # per row, if the matrix is int8
        self.bias = _parameter(weights, f"{path}.bias")

    def __call__(self, inputs: Float[Array, "batch tokens in"]) -> Float[Array, "batch tokens *out"]:
        outputs = linear(inputs, self.weight.get_value(), None if self.scale is None else self.scale.get_value())
        return outputs if self.bias is None else outputs + self.bias.get_value()

    def rows(self, indices: Int[Array, "batch tokens"]) -> Float[Array, "batch tokens in"]:
        return look_up(self.weight.get_value(), indices)


class Norm(nnx.Module):
    """RMS or layer normalisation over the last axis."""

    def __init__(self, weights: Weights, path: str, architecture: Architecture) -> None:
        self.weight = _parameter(weights, f"{path}.weight")
        self.bias = _parameter(weights, f"{path}.bias")
        self.centred = architecture.layer_norm
        self.epsilon = architecture.norm_epsilon
        self.offset = architecture.norm_offset

    def __call__(self, x: Float[Array, "*leading width"]) -> Float[Array, "*leading width"]:
        if self.centred:
            x -= x.mean(-1, keepdims=True)
        weight = None if self.weight is None else self.weight.get_value()
        x = rms_norm(x, weight, epsilon=self.epsilon, offset=self.offset)
        return x if self.bias is None else x + self.bias.get_value()


def cache_heads(architecture: Architecture, placement: Placement) -> int:
    """Key/value heads as cached: repeated just enough that each device holds those that its queries read."""
    return math.lcm(architecture.kv_heads, placement.model_ways if "heads" in placement.split else 1)


class Block(nnx.Module):
    """Attention, then a feed-forward network, each added to the residual stream."""

    def __init__(
        self, weights: Weights, path: str, architecture: Architecture, attention: LayerAttention, placement: Placement
    ) -> None:
        def norm(name: str, present: bool = True) -> Norm | None:
            return Norm(weights, f"{path}.{name}", architecture) if present else None

        self.architecture, self.attention, self.placement = architecture, attention, placement
        self.attention_norm = Norm(weights, f"{path}.attention_norm", architecture)
        self.query = Linear(weights, f"{path}.query")
        self.key_value = Linear(weights, f"{path}.key_value")
        self.query_norm = norm("query_norm", architecture.norm_heads)
        self.key_norm = norm("key_norm", architecture.norm_heads)
        self.out = Linear(weights, f"{path}.out")
        self.attention_output_norm = norm("attention_output_norm", architecture.norm_outputs)
        self.ff_norm = Norm(weights, f"{path}.ff_norm", architecture)
        if architecture.gated:
            self.gate_up = Linear(weights, f"{path}.gate_up")
        else:
            self.up = Linear(weights, f"{path}.up")
        self.down = Linear(weights, f"{path}.down")
        self.ff_output_norm = norm("ff_output_norm", architecture.norm_outputs)

    def __call__(
        self,
        x: Float[Array, "batch tokens width"],
        positions: Int[Array, "batch tokens"],
        angles: Angles | None,
        mask: Bool[Array, "batch tokens tokens"],
        cache: Cache | None,
        layer: Int[Array, ""],
    ) -> tuple[Float[Array, "batch tokens width"], tuple[Array, Array]]:
        queries, keys, values = self._heads(self._before(self.attention_norm, x), angles)
        attended = attend(
            queries,
            keys,
            values,
            positions=positions,
            mask=mask,
            cache=cache,
            layer=layer,
            scale=self.attention.scale,
            window=self.attention.window,
            softcap=self.architecture.attention_softcap,
        )
        branch = self.out(attended.swapaxes(1, 2).reshape(*x.shape[:2], -1))
        x = self._add(x, branch, self.attention_norm, self.attention_output_norm)
        branch = self._feed_forward(self._before(self.ff_norm, x))
        return self._add(x, branch, self.ff_norm, self.ff_output_norm), (keys, values)

    def _heads(self, x: Array, angles: Angles | None) -> tuple[Array, Array, Array]:
        def split(projected: Array, norm: Callable[[Array], Array] | None) -> Array:
            heads = projected.reshape(*x.shape[:2], -1, self.architecture.head_dim).swapaxes(1, 2)
            return heads if norm is None else norm(heads)

        key_value = self.key_value(x)
        queries = split(self.query(x), self.query_norm)
        keys, values = split(key_value[:, :, 0], self.key_norm), split(key_value[:, :, 1], None)
        if angles is not None:
            queries, keys = rotate(queries, angles), rotate(keys, angles)
        copies = cache_heads(self.architecture, self.placement) // self.architecture.kv_heads
        keys, values = (jnp.repeat(heads, copies, axis=1) for heads in (keys, values))
        return self.placement.constrain((queries, keys, values), "batch", "heads")

    def _feed_forward(self, x: Array) -> Array:
        activation = ACTIVATIONS[self.architecture.activation]
        if not self.architecture.gated:
            return self.down(activation(self.up(x)))
        both = self.gate_up(x)
        return self.down(activation(both[:, :, 0]) * both[:, :, 1])

    def _before(self, norm: Norm, x: Array) -> Array:
        return norm(x) if self.architecture.norm_inputs else x

    def _add(self, x: Array, branch: Array, norm: Norm, output_norm: Norm | None) -> Array:
        branch = self.placement.constrain(branch, "batch")  # the branch's one all-reduce
        x += branch if output_norm is None else output_norm(branch)
        return x if self.architecture.norm_inputs else norm(x)
