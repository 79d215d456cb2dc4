"""Everything about a transformer but its weights. Models that share it share compiled programs."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

from jaxtyping import Array, Bool, Float, Int

from mcsd_jax.core.errors import InputError
from mcsd_jax.models.layers.rotary import Angles, Rotary

Axis = tuple[str | None, int]  # a logical name, if a mesh may split it, and a size
States = Float[Array, "batch tokens width"]


class Matrix(NamedTuple):
    """Declares a `Linear`. If it fuses several of a checkpoint's matrices, `pieces` names them."""

    outputs: Axis
    inputs: Axis
    bias: bool = False
    pieces: tuple[str, ...] = ()


class Scale(NamedTuple):
    """Declares a `Norm`."""

    size: int


Modules = Mapping[str, Matrix | Scale]  # by the names under which they are stored


class Step(NamedTuple):
    """What a mixer is told of a call. `layer` is its place in the cache."""

    positions: Int[Array, "batch tokens"]
    angles: Angles | None
    mask: Bool[Array, "batch tokens tokens"]
    cache: Any
    layer: Int[Array, ""]


class Mixer(Protocol):
    """The part of a layer that reads other tokens. It is static: its weights are attributes of the `block`."""

    @property
    def rotary(self) -> Rotary | None: ...

    def modules(self, architecture: "Architecture") -> Modules: ...

    def __call__(self, block: Any, x: States, step: Step) -> tuple[States, Any]:
        """Its branch, and its entries for the cache."""


class FeedForward(Protocol):
    """The part that takes each token alone."""

    def modules(self, architecture: "Architecture") -> Modules: ...

    def __call__(self, block: Any, x: States) -> States: ...


@dataclasses.dataclass(frozen=True)
class Layer:
    mixer: Mixer
    feed_forward: FeedForward

    def modules(self, architecture: "Architecture") -> Modules:
        norms = ("attention_norm", "ff_norm", *("attention_output_norm", "ff_output_norm") * architecture.norm_outputs)
        parts = {**self.mixer.modules(architecture), **self.feed_forward.modules(architecture)}
        return parts | dict.fromkeys(norms, Scale(architecture.width))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Architecture:
    """The defaults are Llama's. What belongs to one part of a layer is a setting of that part, and never goes here."""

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

    layer_norm: bool = False  # centred and biased, rather than RMS
    norm_weights: bool = True
    norm_offset: float = 0.0  # added to the stored scale
    norm_inputs: bool = True  # each branch's input; otherwise the sum after it
    norm_outputs: bool = False  # each branch's output too
    final_norm: bool = True

    embedding_scale: float = 1.0
    embedding_width: int | None = None  # if projected to and from `width`
    position_offset: int | None = None  # if positions are learned: the row of position 0
    logit_softcap: float | None = None

    def __post_init__(self) -> None:
        if not self.layers or min(self.vocab_size, self.context_length, self.width, self.kv_heads, self.ff_width) < 1:
            raise InputError("the config gives a size or a number of layers under 1")
        if self.heads % self.kv_heads:
            raise InputError(f"the config's {self.heads} heads are no multiple of its {self.kv_heads} key/value heads")

    @property
    def shape(self) -> dict[str, int]:
        """What a drafter that reads its states has to fit."""
        return {"depth": len(self.layers), "width": self.width, "vocab_size": self.vocab_size}

    @property
    def divisible_axes(self) -> dict[str, int]:
        """The logical axes that a mesh may split, and how many units each has."""
        return {"heads": self.heads, "kv_heads": self.kv_heads, "ff": self.ff_width, "vocab": self.vocab_size}

    @property
    def modules(self) -> Modules:
        """Those outside the layers."""
        width, embedded, vocab = (
            (None, self.width),
            (None, self.embedding_width or self.width),
            ("vocab", self.vocab_size),
        )
        modules: dict[str, Matrix | Scale] = {"embedding": Matrix(vocab, embedded)}
        if self.position_offset is not None:
            modules["position_embedding"] = Matrix((None, self.context_length + self.position_offset), width)
        if self.embedding_width:
            modules |= {"project_in": Matrix(width, embedded), "project_out": Matrix(embedded, width)}
        if self.final_norm:
            modules["final_norm"] = Scale(self.width)
        if not self.tied_embeddings:
            modules["output"] = Matrix(vocab, embedded)
        return modules
