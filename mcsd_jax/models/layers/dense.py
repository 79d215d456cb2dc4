"""The dense feed-forward part."""

import dataclasses
import functools
from collections.abc import Callable

import jax

from mcsd_jax.kernels.swiglu import swiglu
from mcsd_jax.models.architecture import Architecture, Axis, LayerWeights, Matrix, Modules, States
from mcsd_jax.system.errors import InputError

_tanh_gelu = functools.partial(jax.nn.gelu, approximate=True)

ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "silu": jax.nn.silu,
    "swish": jax.nn.silu,
    "relu": jax.nn.relu,
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "gelu_new": _tanh_gelu,
    "gelu_fast": _tanh_gelu,
    "gelu_pytorch_tanh": _tanh_gelu,
}


def activation_named(name: str) -> Callable[[jax.Array], jax.Array]:
    if name not in ACTIVATIONS:
        raise InputError(
            f"the activation {name!r} is not supported; these are: {', '.join(ACTIVATIONS)}"
        )
    return ACTIVATIONS[name]


@dataclasses.dataclass(frozen=True)
class Dense:
    """An MLP with one hidden layer. If it is `gated`, the activation of one projection multiplies another.

    Attributes:
        widening: the hidden layer's width, as a multiple of the architecture's `ff_width`.
        width: the hidden layer's width, if `ff_width` does not decide it.
        prefix: goes before its modules' names, such as "shared_" in a layer that has a shared expert.
    """

    activation: str
    gated: bool = True
    bias: bool = False
    widening: int = 1
    width: int | None = None
    prefix: str = ""

    def __post_init__(self) -> None:
        activation_named(self.activation)

    def modules(self, architecture: Architecture) -> Modules:
        width = Axis(None, architecture.width)
        ff = Axis("ff", self.width or self.widening * architecture.ff_width)
        name = "gate_up" if self.gated else "up"
        pieces = (f"{self.prefix}gate", f"{self.prefix}up") if self.gated else ()
        return {
            self.prefix + name: Matrix(ff, width, self.bias, pieces),
            f"{self.prefix}down": Matrix(width, ff, self.bias),
        }

    def __call__(self, block: LayerWeights, x: States, stream: States) -> States:
        activation = activation_named(self.activation)
        down = getattr(block, f"{self.prefix}down")
        if not self.gated:
            return down(activation(getattr(block, f"{self.prefix}up")(x)))
        both = getattr(block, f"{self.prefix}gate_up")(x)
        if activation is jax.nn.silu:
            return down(swiglu(both))
        return down(activation(both[:, :, 0]) * both[:, :, 1])
