"""Everything about a transformer but its weights. Models that share it share compiled programs."""

import dataclasses
import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple, Protocol

from jaxtyping import Array, Bool, Float, Int, PyTree

from mcsd_jax.models.cache.memories import Memory
from mcsd_jax.models.layers.rotary import Angles, Rotary
from mcsd_jax.system.errors import InputError

if TYPE_CHECKING:
    from mcsd_jax.models.layers.block import Block

States = Float[Array, "batch tokens width"]


class Axis(NamedTuple):
    """An axis of a weight, such as 8 heads (`units`) of 64 numbers (`each`). A mesh may split a named one by units."""

    name: str | None
    units: int
    each: int = 1

    @property
    def size(self) -> int:
        return self.units * self.each


class Matrix(NamedTuple):
    """Declares a `Linear`. If it fuses several of a checkpoint's matrices, `pieces` names them."""

    outputs: Axis
    inputs: Axis
    bias: bool = False
    pieces: tuple[str, ...] = ()


class Stack(NamedTuple):
    """Declares a `Linear` with a matrix for each expert."""

    experts: Axis
    outputs: Axis
    inputs: Axis
    bias: bool = False


class PerHead(NamedTuple):
    """Declares a `Constant` that is a checkpoint's matrix cut into one for each head, each perhaps transposed."""

    outputs: Axis
    inputs: Axis
    transposed: bool = False


class Scale(NamedTuple):
    """Declares a `Norm`."""

    size: int


class Plain(NamedTuple):
    """Declares a `Constant`. An `exact` one is held in float32, whatever the model's dtype."""

    axes: tuple[Axis, ...]
    exact: bool = False


Module = Matrix | Stack | PerHead | Scale | Plain
Modules = Mapping[str, Module]  # The keys are the names under which they are stored.


class Step(NamedTuple):
    """The inputs of one layer in one call of the model, besides the residual stream.

    Attributes:
        mask: None for ordinary causal text.
        cache, layer: the layer's group of the cache, and its index in that group.
        borrowed: the keys and values that the mixer's `donor` made in this call.
        embedded: this layer's embedding of the tokens, if the model has one for each layer.
        live: the tokens that are not padding, if some may be. The others have a state of 0.
    """

    positions: Int[Array, "batch tokens"]
    angles: Angles | None
    mask: Bool[Array, "batch tokens tokens"] | None
    cache: PyTree
    layer: Int[Array, ""]
    borrowed: PyTree = None
    embedded: Float[Array, "batch tokens dim"] | None = None
    live: Bool[Array, "batch tokens"] | None = None


class Part(Protocol):
    """A part of a layer is static: its weights are attributes of the `block` that it is called with."""

    def modules(self, architecture: "Architecture") -> Modules: ...


class Mixer(Part, Protocol):
    """The part of a layer that reads other tokens, such as attention."""

    @property
    def rotary(self) -> Rotary | None: ...

    @property
    def donor(self) -> int | None:
        """The layer whose keys and values this mixer reads, if it keeps none itself."""

    def memory(self, architecture: "Architecture", *, lean: bool) -> Memory: ...

    def __call__(self, block: "Block", x: States, step: Step) -> tuple[States, PyTree]:
        """Returns the update to the residual stream, and the entries for the cache."""


class FeedForward(Part, Protocol):
    """The part that takes each token alone. `stream` is `x` before the layer's norm."""

    def __call__(self, block: "Block", x: States, stream: States) -> States: ...


class Epilogue(Part, Protocol):
    """A last change to the residual stream."""

    def __call__(self, block: "Block", x: States, step: Step) -> States: ...


class LayerEmbedding(Part, Protocol):
    """Gives each layer an embedding of its own, from the tokens and their usual one."""

    def __call__(
        self, own: PyTree, tokens: Array, x: States
    ) -> Float[Array, "batch tokens layers dim"]: ...


@dataclasses.dataclass(frozen=True)
class Layer:
    """The parts of one layer. If it is `parallel`, the feed-forward part reads the layer's input, as the mixer does."""

    mixer: Mixer
    feed_forward: FeedForward
    epilogue: Epilogue | None = None
    parallel: bool = False

    def modules(self, architecture: "Architecture") -> Modules:
        norms = ("attention_norm", "ff_norm") * (architecture.norm_inputs or architecture.norm_sums)
        norms += ("attention_output_norm", "ff_output_norm") * architecture.norm_outputs
        parts = (
            part.modules(architecture)
            for part in (self.mixer, self.feed_forward, self.epilogue)
            if part
        )
        return {name: each for part in parts for name, each in part.items()} | dict.fromkeys(
            norms, Scale(architecture.width)
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class Architecture:
    """The settings of the whole model, with Llama's as defaults. A setting of one part of a layer goes in that part."""

    family: str
    vocab_size: int
    context_length: int
    width: int
    heads: int
    kv_heads: int
    head_dim: int
    ff_width: int
    layers: tuple[Layer, ...]
    tied_embeddings: bool
    norm_epsilon: float

    layer_norm: bool = False  # A layer norm is centred and has a bias. The default is an RMS norm.
    norm_weights: bool = True
    norm_offset: float = 0.0  # This is added to the stored scale.
    norm_inputs: bool = True  # If set, each branch's input is normalised.
    norm_outputs: bool = False  # If set, each branch's output is normalised.
    final_norm: bool = True

    embedding_scale: float = 1.0
    embedding_width: int | None = None  # If set, embeddings are projected to and from `width`.
    # If set, positions are learned, and this is the row of position 0.
    position_offset: int | None = None
    layer_embedding: LayerEmbedding | None = None
    logit_softcap: float | None = None

    def __post_init__(self) -> None:
        if (
            not self.layers
            or min(self.vocab_size, self.context_length, self.width, self.kv_heads, self.ff_width)
            < 1
        ):
            raise InputError("the config gives a size or a number of layers under 1")
        if self.heads % self.kv_heads:
            raise InputError(
                f"the config's {self.heads} heads are no multiple of its {self.kv_heads} key/value heads"
            )

    @property
    def norm_sums(self) -> bool:
        """Whether the residual stream is normalised after each branch is added, as it is if the branch has no norm."""
        return not (self.norm_inputs or self.norm_outputs)

    @property
    def shape(self) -> dict[str, int]:
        """The sizes that a drafter must fit, if it reads this model's hidden states."""
        return {"depth": len(self.layers), "width": self.width, "vocab_size": self.vocab_size}

    @property
    def divisible_axes(self) -> dict[str, int]:
        """The logical axes that a mesh may split, each with the most equal parts that all its weights have."""
        units: dict[str, int] = {}
        for modules in (self.modules, *(layer.modules(self) for layer in set(self.layers))):
            for axis in (axis for module in modules.values() for axis in axes_of(module)):
                if axis.name is not None:
                    units[axis.name] = math.gcd(units.get(axis.name, 0), axis.units)
        return units

    @property
    def modules(self) -> Modules:
        """The modules outside the layers."""
        width = Axis(None, self.width)
        embedded = Axis(None, self.embedding_width or self.width)
        vocab = Axis("vocab", self.vocab_size)
        modules: dict[str, Module] = {"embedding": Matrix(vocab, embedded)}
        if self.position_offset is not None:
            modules["position_embedding"] = Matrix(
                Axis(None, self.context_length + self.position_offset), width
            )
        if self.layer_embedding is not None:
            modules |= {
                f"by_layer.{name}": each
                for name, each in self.layer_embedding.modules(self).items()
            }
        if self.embedding_width:
            modules |= {
                "project_in": Matrix(width, embedded),
                "project_out": Matrix(embedded, width),
            }
        if self.final_norm:
            modules["final_norm"] = Scale(self.width)
        if not self.tied_embeddings:
            modules["output"] = Matrix(vocab, embedded)
        return modules


def axes_of(module: Module) -> tuple[Axis, ...]:
    """Returns the axes of the module's weight, or of each piece of a fused one."""
    if isinstance(module, Scale):
        return (Axis(None, module.size),)
    if isinstance(module, PerHead):
        matrix = Axis(None, module.outputs.each), module.inputs
        return module.outputs._replace(each=1), *matrix[:: -1 if module.transposed else 1]
    return (
        module.axes
        if isinstance(module, Plain)
        else tuple(each for each in module if isinstance(each, Axis))
    )
