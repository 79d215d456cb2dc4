"""The modules that hold weights. Each computes in float32 between products."""

from collections.abc import Mapping

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from mcsd_jax.kernels.norm import rms_norm
from mcsd_jax.kernels.products import linear, look_up, widened_linear
from mcsd_jax.models.architecture import Architecture, Modules, Plain, Scale

Weights = Mapping[str, Array]  # by the paths of `layout`


def _parameter(weights: Weights, path: str) -> nnx.Param | None:
    return nnx.Param(weights[path]) if path in weights else None


class Linear(nnx.Module):
    """A matrix stored `[out, in]`, which also serves as a table of embeddings."""

    def __init__(self, weights: Weights, path: str) -> None:
        self.weight = nnx.Param(weights[f"{path}.weight"])
        # An int8 matrix has a factor for each row: a `scale` if its inputs are rounded to int8 too, or else a `gain`.
        self.scale, self.gain = _parameter(weights, f"{path}.scale"), _parameter(weights, f"{path}.gain")
        self.bias = _parameter(weights, f"{path}.bias")

    def __call__(self, inputs: Float[Array, "batch tokens in"]) -> Float[Array, "batch tokens *out"]:
        if self.gain is not None:
            outputs = widened_linear(inputs, self.weight.get_value(), self.gain.get_value())
        else:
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


class Constant(nnx.Module):
    """An array that its part uses as it sees fit."""

    def __init__(self, weights: Weights, path: str) -> None:
        self.values = nnx.Param(weights[f"{path}.values"])

    def __call__(self) -> Float[Array, "*shape"]:
        return self.values.get_value().astype(jnp.float32)


class Declared(nnx.Module):
    """Has an attribute for each of some `modules`."""

    def __init__(self, weights: Weights, path: str, architecture: Architecture, modules: Modules) -> None:
        for name, module in modules.items():
            own = f"{path}.{name}"
            if isinstance(module, Scale):
                setattr(self, name, Norm(weights, own, architecture))
            else:
                setattr(self, name, (Constant if isinstance(module, Plain) else Linear)(weights, own))
