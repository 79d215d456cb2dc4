"""Feed-forward parts that route each token to a few experts."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from mcsd_jax.kernels.grouped import grouped_linear
from mcsd_jax.kernels.products import Matrices
from mcsd_jax.models.architecture import (
    Architecture,
    Axis,
    LayerWeights,
    Matrix,
    Modules,
    Plain,
    Stack,
    States,
)
from mcsd_jax.models.layers.dense import Dense, activation_named
from mcsd_jax.models.layers.modules import Linear
from mcsd_jax.system.errors import InputError

Shares = Float[Array, "batch tokens chosen"]
Chosen = Int[Array, "batch tokens chosen"]
Hidden = Float[Array, "rows expert_ff"]


class _Projection(NamedTuple):
    """One device's shard of one projection of all experts, with its bias and LoRA factors if it has them."""

    weight: Matrices
    bias: Float[Array, "experts out"] | None
    lora_a: Float[Array, "experts rank in"] | None = None
    lora_b: Float[Array, "experts out rank"] | None = None
    lora_scale: Float[Array, ""] | None = None

    def __call__(
        self, inputs: Float[Array, "rows in"], experts: Int[Array, "rows"]
    ) -> Float[Array, "rows out"]:
        outputs = grouped_linear(inputs, experts, self.weight)
        if self.lora_a is not None and self.lora_b is not None and self.lora_scale is not None:
            narrow = grouped_linear(inputs, experts, self.lora_a) * self.lora_scale
            outputs += grouped_linear(narrow, experts, self.lora_b)
        return outputs if self.bias is None else outputs + self.bias[experts]


def _operands(
    stack: Linear, axes: list[str | None], bias_share: float = 1
) -> list[tuple[Matrices | None, list[str | None]]]:
    """Returns the weight, bias and LoRA factors of one projection of all experts, each paired with its logical axes.

    `Placement.summed_over` shards them by those axes, and each device makes a `_Projection` of its shards.

    `axes` are those of the weight, and the bias is multiplied by `bias_share`.
    """
    bias = None if stack.bias is None else stack.bias.get_value()
    if bias is not None and bias_share != 1:
        bias = bias.astype(jnp.float32) * bias_share
    projection = _Projection(stack.weight.get_value(), bias)
    if (lora := stack.lora) is not None:
        projection = projection._replace(
            lora_a=lora.a.get_value()[0],
            lora_b=lora.b.get_value()[0],
            lora_scale=jnp.float32(lora.scale),
        )
    of_outputs = axes[:2]
    of_inputs = [None, None, *axes[2:]]
    return list(zip(projection, [axes, of_outputs, of_inputs, of_outputs, []], strict=True))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Experts:
    """A mixture of experts. A mesh shards each expert's hidden width, so that devices have equal work under any
    routing.

    Attributes:
        count, chosen: the number of experts, and the number that each token goes to.
        normalised: whether the routing weights (shares) of the chosen experts are scaled to sum to 1.
        bias: whether the router and the experts' matrices have biases.
    """

    count: int
    chosen: int
    width: int
    activation: str
    normalised: bool = True
    bias: bool = False

    def __post_init__(self) -> None:
        activation_named(self.activation)
        if not 1 <= self.chosen <= self.count:
            raise InputError(
                f"the config routes each token to {self.chosen} of {self.count} experts"
            )

    def modules(self, architecture: Architecture) -> Modules:
        experts = Axis(None, self.count)
        width = Axis(None, architecture.width)
        ff = Axis("expert_ff", self.width)
        return {
            "router": Matrix(experts, width, self.bias),
            "expert_gate": Stack(experts, ff, width, self.bias),
            "expert_up": Stack(experts, ff, width, self.bias),
            "expert_down": Stack(experts, width, ff, self.bias),
        }

    def __call__(self, block: LayerWeights, x: States, stream: States) -> States:
        return self.mix(block, x, *self.route(block, x))

    def route(self, block: LayerWeights, x: States) -> tuple[Shares, Chosen]:
        shares, chosen = jax.lax.top_k(jax.nn.softmax(block.router(x)), self.chosen)
        if self.normalised:
            shares = shares / shares.sum(-1, keepdims=True)
        return shares, chosen

    def activate(self, gate: Hidden, up: Hidden) -> Hidden:
        return activation_named(self.activation)(gate) * up

    def mix(self, block: LayerWeights, x: States, shares: Shares, chosen: Chosen) -> States:
        by_output: list[str | None] = [None, "expert_ff"]
        # The devices' results are summed afterwards, so each device adds only its fraction of the down projection's
        # bias.
        share = 1 / block.placement.ways("expert_ff")
        return block.placement.summed_over(
            "expert_ff",
            self._mix_on_device,
            *((array, ["batch"]) for array in (x, shares, chosen)),
            *_operands(block.expert_gate, by_output),
            *_operands(block.expert_up, by_output),
            *_operands(block.expert_down, [None, None, "expert_ff"], bias_share=share),
        )

    def _mix_on_device(self, x: States, shares: Shares, chosen: Chosen, *operands: Any) -> States:
        size = len(_Projection._fields)
        gate, up, down = (
            _Projection(*operands[start : start + size]) for start in range(0, len(operands), size)
        )
        order = jnp.argsort(chosen.ravel())
        experts = chosen.ravel()[order]
        rows = x.reshape(-1, x.shape[-1])[order // chosen.shape[-1]]
        hidden = self.activate(gate(rows, experts), up(rows, experts))
        outputs = down(hidden, experts)[jnp.argsort(order)]
        # Keep this as a single sum. XLA in jax 0.10.2 can miscompile two sums that share one broadcast of `shares`.
        return (outputs.reshape(*chosen.shape, -1) * shares[..., None]).sum(2)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ClampedExperts(Experts):
    """The experts of gpt-oss: `gate * sigmoid(slope * gate) * (up + 1)`, after clamping `gate` and `up` at `limit`."""

    limit: float
    slope: float

    def activate(self, gate: Hidden, up: Hidden) -> Hidden:
        gate = gate.clip(max=self.limit)
        up = up.clip(-self.limit, self.limit)
        return super().activate(self.slope * gate, (up + 1) / self.slope)


@dataclasses.dataclass(frozen=True, kw_only=True)
class BalancedExperts(Experts):
    """DeepSeek-V3's experts. Router scores are sigmoids, and a learned bias affects which experts win but not their
    weights.

    Attributes:
        groups, chosen_groups: the experts form equal groups, and a token chooses only within its best few groups.
        scale: multiplies the routing weights.
    """

    groups: int
    chosen_groups: int
    scale: float

    def __post_init__(self) -> None:
        super().__post_init__()
        size, left_over = divmod(self.count, self.groups)
        if (
            left_over
            or size < 2
            or self.chosen_groups > self.groups
            or self.chosen > self.chosen_groups * size
        ):
            raise InputError(
                f"with n_group {self.groups} and topk_group {self.chosen_groups}, "
                f"a token cannot go to {self.chosen} of {self.count} experts"
            )

    def modules(self, architecture: Architecture) -> Modules:
        # Two experts' routing biases can differ by less than 16-bit floats resolve, so they stay in float32.
        return {
            **super().modules(architecture),
            "router_offsets": Plain((Axis(None, self.count),), exact=True),
        }

    def route(self, block: LayerWeights, x: States) -> tuple[Shares, Chosen]:
        scores = jax.nn.sigmoid(block.router(x))
        ranks = scores + block.router_offsets()
        if self.chosen_groups < self.groups:  # A group ranks by the sum of its two best experts.
            by_group = ranks.reshape(*ranks.shape[:-1], self.groups, -1)
            _, best = jax.lax.top_k(jax.lax.top_k(by_group, 2)[0].sum(-1), self.chosen_groups)
            is_open = (best[..., None] == jnp.arange(self.groups)).any(-2)
            ranks = jnp.where(is_open[..., None], by_group, -jnp.inf).reshape(ranks.shape)
        _, chosen = jax.lax.top_k(ranks, self.chosen)
        shares = jnp.take_along_axis(scores, chosen, axis=-1, mode="clip")
        if self.normalised:
            shares = shares / (shares.sum(-1, keepdims=True) + 1e-20)
        return self.scale * shares, chosen


@dataclasses.dataclass(frozen=True)
class WithShared:
    """Routed experts, plus a shared expert for every token. If `gated`, a sigmoid scales the shared one's output."""

    experts: Experts
    shared: Dense
    gated: bool = True

    def modules(self, architecture: Architecture) -> Modules:
        gate = (
            {"shared_router": Matrix(Axis(None, 1), Axis(None, architecture.width))}
            if self.gated
            else {}
        )
        return {**self.experts.modules(architecture), **self.shared.modules(architecture), **gate}

    def __call__(self, block: LayerWeights, x: States, stream: States) -> States:
        routed = self.experts(block, x, stream)
        shared = self.shared(block, x, stream)
        return routed + (jax.nn.sigmoid(block.shared_router(x)) * shared if self.gated else shared)
