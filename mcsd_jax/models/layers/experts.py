"""Feed-forward parts that route each token to a few experts."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from mcsd_jax.kernels.grouped import grouped_linear
from mcsd_jax.kernels.products import Matrices
from mcsd_jax.models.architecture import Architecture, Axis, Matrix, Modules, Stack, States
from mcsd_jax.models.layers.block import Block
from mcsd_jax.models.layers.dense import Dense, activation_named
from mcsd_jax.system.errors import InputError

Shares = Float[Array, "batch tokens chosen"]
Chosen = Int[Array, "batch tokens chosen"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Experts:
    """A mixture of experts. A mesh splits every expert's width, so devices have equal work under any routing.

    Attributes:
        count, chosen: the number of experts, and the number that each token goes to.
        normalised: whether the chosen experts' shares sum to 1.
    """

    count: int
    chosen: int
    width: int
    activation: str
    normalised: bool = True

    def __post_init__(self) -> None:
        activation_named(self.activation)
        if not 1 <= self.chosen <= self.count:
            raise InputError(f"the config routes each token to {self.chosen} of {self.count} experts")

    def modules(self, architecture: Architecture) -> Modules:
        experts, width, ff = Axis(None, self.count), Axis(None, architecture.width), Axis("expert_ff", self.width)
        return {
            "router": Matrix(experts, width),
            "expert_gate": Stack(experts, ff, width),
            "expert_up": Stack(experts, ff, width),
            "expert_down": Stack(experts, width, ff),
        }

    def __call__(self, block: Block, x: States, stream: States) -> States:
        return self.mix(block, x, *self.route(block, x))

    def route(self, block: Block, x: States) -> tuple[Shares, Chosen]:
        shares, chosen = jax.lax.top_k(jax.nn.softmax(block.router(x)), self.chosen)
        return shares / shares.sum(-1, keepdims=True) if self.normalised else shares, chosen

    def mix(self, block: Block, x: States, shares: Shares, chosen: Chosen) -> States:
        gate, up, down = (each.weight.get_value() for each in (block.expert_gate, block.expert_up, block.expert_down))
        return block.placement.summed_over(
            "expert_ff",
            functools.partial(_mix, activation_named(self.activation)),
            *((array, ["batch"]) for array in (x, shares, chosen)),
            *((weight, [None, "expert_ff"]) for weight in (gate, up)),
            (down, [None, None, "expert_ff"]),
        )


@dataclasses.dataclass(frozen=True)
class WithShared:
    """Routed experts, plus a shared expert that every token goes to, scaled by a gate."""

    experts: Experts
    shared: Dense

    def modules(self, architecture: Architecture) -> Modules:
        gate = Matrix(Axis(None, 1), Axis(None, architecture.width))
        return {**self.experts.modules(architecture), **self.shared.modules(architecture), "shared_router": gate}

    def __call__(self, block: Block, x: States, stream: States) -> States:
        return self.experts(block, x, stream) + jax.nn.sigmoid(block.shared_router(x)) * self.shared(block, x, stream)


def _mix(
    activation: Callable[[Array], Array],
    x: States,
    shares: Shares,
    chosen: Chosen,
    gate: Matrices,
    up: Matrices,
    down: Matrices,
) -> States:
    order = jnp.argsort(chosen.ravel())
    experts, rows = chosen.ravel()[order], x.reshape(-1, x.shape[-1])[order // chosen.shape[-1]]
    inner = activation(grouped_linear(rows, experts, gate)) * grouped_linear(rows, experts, up)
    outputs = grouped_linear(inner, experts, down)[jnp.argsort(order)]
    return (outputs.reshape(*chosen.shape, -1) * shares[..., None]).sum(2)
