"""Everything about a transformer but its weights. Models that share it share compiled programs."""

import dataclasses
import functools
from collections.abc import Callable

import jax

from mcsd_jax.core.errors import InputError
from mcsd_jax.models.layers.rotary import Rotary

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
class LayerAttention:
    """The settings that may differ between layers."""

    scale: float
    rotary: Rotary | None = None
    window: int | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Architecture:
    """The defaults are Llama's."""

    family: str
    vocab_size: int
    context_length: int
    width: int
    heads: int
    kv_heads: int
    head_dim: int
    ff_width: int
    layers: tuple[LayerAttention, ...]
    activation: str
    tied_embeddings: bool
    norm_epsilon: float

    gated: bool = True
    qkv_bias: bool = False
    out_bias: bool = False
    ff_bias: bool = False

    layer_norm: bool = False  # centred and biased, rather than RMS
    norm_weights: bool = True
    norm_offset: float = 0.0  # added to the stored scale
    norm_inputs: bool = True  # each branch's input; otherwise the sum after it
    norm_outputs: bool = False  # each branch's output too
    norm_heads: bool = False  # each query and key
    final_norm: bool = True

    embedding_scale: float = 1.0
    embedding_width: int | None = None  # if projected to and from `width`
    position_offset: int | None = None  # if positions are learned: the row of position 0
    attention_softcap: float | None = None
    logit_softcap: float | None = None

    def __post_init__(self) -> None:
        if self.activation not in ACTIVATIONS:
            raise InputError(
                f"the activation {self.activation!r} is not supported; these are: {', '.join(ACTIVATIONS)}"
            )
        if not self.layers or min(self.vocab_size, self.context_length, self.width, self.kv_heads, self.ff_width) < 1:
            raise InputError("the config gives a size or a number of layers under 1")
        if self.heads % self.kv_heads:
            raise InputError(f"the config's {self.heads} heads are no multiple of its {self.kv_heads} key/value heads")

    @property
    def divisible_axes(self) -> dict[str, int]:
        """The logical axes that a mesh may split, and how many units each has."""
        return {"heads": self.heads, "kv_heads": self.kv_heads, "ff": self.ff_width, "vocab": self.vocab_size}
