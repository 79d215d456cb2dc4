"""`Architecture`: everything about a transformer but its weights. Models with an equal one share compiled programs."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

from jaxtyping import Array, Bool, Float, Int, PyTree

from mcsd_jax.core.sharding import Placement
from mcsd_jax.models.cache.memories import Memory
from mcsd_jax.models.layers.rotary import Angles, Rotary
from mcsd_jax.system.errors import InputError

States = Float[Array, "batch tokens width"]


class Axis(NamedTuple):
    """One axis of a weight, of size `units * each`: for example 8 heads (`units`) of 64 channels (`each`).

    If the axis has a logical `name`, such as "heads", a mesh may shard it, but only between whole units.
    """

    name: str | None
    units: int
    each: int = 1

    @property
    def size(self) -> int:
        return self.units * self.each


class Matrix(NamedTuple):
    """Specifies a `Linear` module. If that fuses several matrices, such as key and value, `pieces` names them."""

    outputs: Axis
    inputs: Axis
    bias: bool = False
    pieces: tuple[str, ...] = ()


class Stack(NamedTuple):
    """Specifies the shape of a `Linear` module that has a matrix for each expert."""

    experts: Axis
    outputs: Axis
    inputs: Axis
    bias: bool = False


class PerHead(NamedTuple):
    """Specifies a weight that is one matrix in the checkpoint, and that we split into one for each attention head."""

    outputs: Axis
    inputs: Axis
    transposed: bool = False


class Scale(NamedTuple):
    """Specifies an RMS or layer norm (a `Norm` module) over vectors of this `size`."""

    size: int


class Plain(NamedTuple):
    """Specifies a weight that is a bare array (a `Constant` module). If `exact`, it is always float32."""

    axes: tuple[Axis, ...]
    exact: bool = False


Module = Matrix | Stack | PerHead | Scale | Plain
Modules = Mapping[str, Module]  # Each key becomes the name of an attribute of the layer.


class Step(NamedTuple):
    """The inputs of one layer in one call of the model, besides the residual stream.

    Attributes:
        mask: None for ordinary causal text.
        cache, layer: the cache of all layers of this kind (a `Group`), and this layer's index among them.
        borrowed: if this layer shares another layer's keys and values, those that the other layer made in this call.
        embedded: this layer's own embedding of the tokens, in a model that has one for each layer, as Gemma 4 does.
        live: true for real tokens and false for padding, or None if every token is to be computed.
    """

    positions: Int[Array, "batch tokens"]
    angles: Angles | None
    mask: Bool[Array, "batch tokens tokens"] | None
    cache: PyTree
    layer: Int[Array, ""]
    borrowed: PyTree = None
    embedded: Float[Array, "batch tokens dim"] | None = None
    live: Bool[Array, "batch tokens"] | None = None


class LayerWeights(Protocol):
    """A layer's weights, as its attention or MLP receives them: each module is an attribute, such as `query`.

    `Block` implements this.
    """

    @property
    def architecture(self) -> "Architecture": ...

    @property
    def placement(self) -> Placement: ...

    def __getattr__(self, name: str) -> Any: ...


class Part(Protocol):
    """One part of a layer, such as its attention or its MLP.

    A part holds only settings. `modules` lists the weights that it needs, and each call receives them as `block`.
    """

    def modules(self, architecture: "Architecture") -> Modules: ...


class Mixer(Part, Protocol):
    """The part of a layer that reads other tokens, such as attention."""

    @property
    def rotary(self) -> Rotary | None: ...

    @property
    def kv_source_layer(self) -> int | None:
        """The layer whose keys and values this layer reuses, or None if this layer computes its own."""

    def memory(self, architecture: "Architecture", *, only_window: bool) -> Memory:
        """Describes what the layer caches. With `only_window`, a sliding-window layer caches only its window."""

    def __call__(self, block: LayerWeights, x: States, step: Step) -> tuple[States, PyTree]:
        """Returns the update to the residual stream, and what to cache for these tokens, such as keys and values."""


class FeedForward(Part, Protocol):
    """The part of a layer that handles each token alone, such as an MLP. `stream` is `x` before it was normalised."""

    def __call__(self, block: LayerWeights, x: States, stream: States) -> States: ...


class Epilogue(Part, Protocol):
    """An optional last part of a layer, which changes the residual stream after the feed-forward part."""

    def __call__(self, block: LayerWeights, x: States, step: Step) -> States: ...


class LayerEmbedding(Part, Protocol):
    """Computes an extra embedding for each layer, from the token ids and their usual embedding `x`, as in Gemma 4."""

    def __call__(
        self, own: PyTree, tokens: Array, x: States
    ) -> Float[Array, "batch tokens layers dim"]: ...


@dataclasses.dataclass(frozen=True)
class Layer:
    """The parts of one layer: a mixer, such as attention, and a feed-forward part.

    If `parallel`, both read the layer's input, as in GPT-NeoX.
    """

    mixer: Mixer
    feed_forward: FeedForward
    epilogue: Epilogue | None = None
    parallel: bool = False

    def modules(self, architecture: "Architecture") -> Modules:
        modules: dict[str, Module] = {}
        for part in (self.mixer, self.feed_forward, self.epilogue):
            if part is not None:
                modules.update(part.modules(architecture))
        norms = []
        if architecture.norm_inputs or architecture.norm_sums:
            norms += ["attention_norm", "ff_norm"]
        if architecture.norm_outputs:
            norms += ["attention_output_norm", "ff_output_norm"]
        return modules | dict.fromkeys(norms, Scale(architecture.width))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Architecture:
    """The settings of the whole model, with Llama's as defaults. Those of an attention or an MLP are in `layers`."""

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
    # If set, the model has learned position embeddings, and position 0 uses this row of their table. OPT has 2.
    position_offset: int | None = None
    layer_embedding: LayerEmbedding | None = None
    logit_softcap: float | None = None

    def __post_init__(self) -> None:
        sizes = (self.vocab_size, self.context_length, self.width, self.kv_heads, self.ff_width)
        if not self.layers or min(sizes) < 1:
            raise InputError("the config gives a size or a number of layers under 1")
        if self.heads % self.kv_heads:
            raise InputError(
                f"the config's {self.heads} heads are no multiple of its {self.kv_heads} key/value heads"
            )

    @property
    def norm_sums(self) -> bool:
        """Whether the model is post-norm: the residual stream is normalised after each branch is added to it."""
        return not (self.norm_inputs or self.norm_outputs)

    @property
    def shape(self) -> dict[str, int]:
        """The depth, width and vocabulary size, which a drafter that reads this model's hidden states must match."""
        return {"depth": len(self.layers), "width": self.width, "vocab_size": self.vocab_size}

    @property
    def divisible_axes(self) -> dict[str, int]:
        """The logical axes that a mesh may shard, each with the max number of equal shards that all weights allow."""
        units: dict[str, int] = {}
        for modules in (self.modules, *(layer.modules(self) for layer in set(self.layers))):
            for axis in (axis for module in modules.values() for axis in axes_of(module)):
                if axis.name is not None:
                    units[axis.name] = math.gcd(units.get(axis.name, 0), axis.units)
        return units

    @property
    def modules(self) -> Modules:
        """The shapes of the modules outside the layers, such as the embedding, the final norm and the output layer."""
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
    """Returns the axes of the module's weight. If that fuses several matrices, they are the axes of a single one."""
    if isinstance(module, Scale):
        return (Axis(None, module.size),)
    if isinstance(module, PerHead):
        heads = module.outputs._replace(each=1)
        rows = Axis(None, module.outputs.each)
        if module.transposed:
            return heads, module.inputs, rows
        return heads, rows, module.inputs
    if isinstance(module, Plain):
        return module.axes
    return tuple(each for each in module if isinstance(each, Axis))
