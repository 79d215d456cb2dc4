"""The Flax modules that hold weights. Activations are float32, whatever the weights' dtype."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from mcsd_jax.kernels.norm import rms_norm
from mcsd_jax.kernels.products import Matrices, linear, look_up
from mcsd_jax.models.architecture import Architecture, Modules, PerHead, Plain, Scale
from mcsd_jax.models.layers.lora import Lora

# A weight as a module holds it. If it fuses matrices that are quantised in different ways, it is a tuple of them.
Held = Matrices | tuple[Matrices, ...]
# A model's weights by their paths in `layout`, such as "blocks.0.query.weight". An adapter is at `MODULE.lora`.
Weights = Mapping[str, Any]


def pieces_of(held: Held) -> tuple[Matrices, ...]:
    return held if isinstance(held, tuple) else (held,)


def shape_of(held: Held) -> tuple[int, ...]:
    return (len(held), *held[0].shape) if isinstance(held, tuple) else held.shape


def _parameter(weights: Weights, path: str) -> nnx.Param | None:
    return nnx.Param(weights[path]) if path in weights else None


class Linear(nnx.Module):
    """A matrix stored `[out, in]`, which also serves as a table of embeddings."""

    def __init__(self, weights: Weights, path: str) -> None:
        self.weight = nnx.Param(weights[f"{path}.weight"])
        self.bias = _parameter(weights, f"{path}.bias")
        # `tree.map` makes new NNX variables for the adapter, so that training one model never changes another model
        # that was built from the same weights.
        self.lora: Lora | None = jax.tree.map(lambda array: array, weights.get(f"{path}.lora"))

    def __call__(
        self, inputs: Float[Array, "batch tokens in"]
    ) -> Float[Array, "batch tokens *out"]:
        if isinstance(weight := self.weight.get_value(), tuple):
            outputs = jnp.stack([linear(inputs, piece) for piece in weight], axis=2)
        else:
            outputs = linear(inputs, weight)
        if self.lora is not None:
            outputs = self.lora.added_to(outputs, inputs)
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
        weight = None if self.weight is None else self.weight.get_value()
        x = rms_norm(x, weight, epsilon=self.epsilon, offset=self.offset, centred=self.centred)
        return x if self.bias is None else x + self.bias.get_value()


class Constant(nnx.Module):
    """A weight that is neither a matrix nor a norm, such as a convolution's taps."""

    def __init__(self, weights: Weights, path: str) -> None:
        self.values = nnx.Param(weights[f"{path}.values"])

    def __call__(self) -> Float[Array, "*shape"]:
        return self.values.get_value().astype(jnp.float32)


class Declared(nnx.Module):
    """Builds a `Linear`, a `Norm` or a `Constant` for each named shape in `modules`, as an attribute of that name."""

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...

    def __init__(
        self, weights: Weights, path: str, architecture: Architecture, modules: Modules
    ) -> None:
        for name, module in modules.items():
            own = f"{path}.{name}"
            if isinstance(module, Scale):
                setattr(self, name, Norm(weights, own, architecture))
            elif isinstance(module, Plain | PerHead):
                setattr(self, name, Constant(weights, own))
            else:
                setattr(self, name, Linear(weights, own))
