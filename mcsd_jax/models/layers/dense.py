"""The dense feed-forward part."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax

from mcsd_jax.core.errors import InputError
from mcsd_jax.models.architecture import Architecture, Matrix, Modules, States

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


@dataclasses.dataclass(frozen=True)
class Dense:
    """Up, through the activation, and down. If it is gated, the activation of one projection multiplies another."""

    activation: str
    gated: bool = True
    bias: bool = False

    def __post_init__(self) -> None:
        if self.activation not in ACTIVATIONS:
            raise InputError(
                f"the activation {self.activation!r} is not supported; these are: {', '.join(ACTIVATIONS)}"
            )

    def modules(self, architecture: Architecture) -> Modules:
        width, ff = (None, architecture.width), ("ff", architecture.ff_width)
        name, pieces = ("gate_up", ("gate", "up")) if self.gated else ("up", ())
        return {name: Matrix(ff, width, self.bias, pieces), "down": Matrix(width, ff, self.bias)}

    def __call__(self, block: Any, x: States) -> States:
        activation = ACTIVATIONS[self.activation]
        if not self.gated:
            return block.down(activation(block.up(x)))
        both = block.gate_up(x)
        return block.down(activation(both[:, :, 0]) * both[:, :, 1])
