"""The parts that only Gemma 4 has."""

import dataclasses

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
from mcsd_jax.models.layers.dense import Dense, activation_named
from mcsd_jax.models.layers.experts import Experts
from mcsd_jax.models.layers.modules import Declared


@dataclasses.dataclass(frozen=True)
class PerLayerEmbedding:
    """An embedding for each layer: the token's row of a second table, plus a projection of its usual embedding."""

    vocab_size: int
    layers: int
    dim: int

    def modules(self, architecture: Architecture) -> Modules:
        all_layers = Axis(None, self.layers, self.dim)
        return {
            "embedding": Matrix(Axis("vocab", self.vocab_size), all_layers),
            "projection": Matrix(all_layers, Axis(None, architecture.width)),
            "norm": Scale(self.dim),
        }

    def __call__(
        self, own: Declared, tokens: Int[Array, "batch tokens"], x: States
    ) -> Float[Array, "batch tokens layers dim"]:
        shape = (*tokens.shape, self.layers, self.dim)
        projected = own.norm((own.projection(x) * x.shape[-1] ** -0.5).reshape(shape))
        return (projected + own.embedding.rows(tokens).reshape(shape) * self.dim**0.5) * 0.5**0.5


@dataclasses.dataclass(frozen=True)
class Ending:
    """The end of a Gemma 4 layer: adds the gated per-layer embedding, unless `dim` is 0, then scales the residual
    stream.
    """

    dim: int
    activation: str

    def modules(self, architecture: Architecture) -> Modules:
        own = Axis(None, self.dim)
        width = Axis(None, architecture.width)
        modules: dict[str, Module] = {}
        if self.dim:
            modules["own_gate"] = Matrix(own, width)
            modules["own_out"] = Matrix(width, own)
            modules["own_norm"] = Scale(width.size)
        modules["stream_scale"] = Plain((Axis(None, 1),))
        return modules

    def __call__(self, block: LayerWeights, x: States, step: Step) -> States:
        if step.embedded is not None:
            gate = activation_named(self.activation)(block.own_gate(x))
            x += block.own_norm(block.own_out(gate * step.embedded))
        return x * block.stream_scale()


@dataclasses.dataclass(frozen=True)
class BesideDense:
    """A mixture of experts and a dense MLP that run in parallel and are summed. Each has its own norms, as does the
    router.
    """

    experts: Experts
    dense: Dense

    def modules(self, architecture: Architecture) -> Modules:
        return {
            **self.dense.modules(architecture),
            **self.experts.modules(architecture),
            **dict.fromkeys(
                ("dense_output_norm", "expert_norm", "expert_output_norm"),
                Scale(architecture.width),
            ),
            "router_scale": Plain((Axis(None, architecture.width),)),
            "expert_scale": Plain((Axis(None, self.experts.count),)),
        }

    def __call__(self, block: LayerWeights, x: States, stream: States) -> States:
        normed = rms_norm(
            stream, block.router_scale(), epsilon=block.architecture.norm_epsilon, offset=0.0
        )
        shares, chosen = self.experts.route(block, normed * x.shape[-1] ** -0.5)
        routed = self.experts.mix(
            block, block.expert_norm(stream), shares * block.expert_scale()[chosen], chosen
        )
        dense, routed = block.placement.constrain((self.dense(block, x, stream), routed), "batch")
        return block.dense_output_norm(dense) + block.expert_output_norm(routed)
