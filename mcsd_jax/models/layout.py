"""The one table of a transformer's weights: shape, logical axes, and where a checkpoint keeps each."""

import dataclasses
import math
from collections.abc import Iterator

from mcsd_jax.models.architecture import Architecture
from mcsd_jax.models.families import FAMILIES

OUTPUT_LAYER = "lm_head.weight"

Axis = tuple[str | None, int]  # a logical name, if a mesh may split it, and a size


@dataclasses.dataclass(frozen=True)
class Piece:
    """Some rows of a checkpoint's tensor.

    Attributes:
        name: the tensor's name in `transformers`.
        stored_shape: its shape there.
        transposed: whether it is stored `[in, out]`.
        start: the first row, after any transposition.
    """

    name: str
    stored_shape: tuple[int, ...]
    transposed: bool = False
    start: int = 0


@dataclasses.dataclass(frozen=True)
class Weight:
    """One of our arrays. Several pieces stack along a new first axis, so that fusing them never crosses a split."""

    shape: tuple[int, ...]
    axes: tuple[str | None, ...]
    pieces: tuple[Piece, ...]


def layout(architecture: Architecture) -> dict[str, Weight]:
    """Every weight by its path in the `Transformer`. Matrices are `[out, in]`."""
    a, family = architecture, FAMILIES[architecture.family]
    weights: dict[str, Weight] = {}

    def add(path: str, roles: tuple[str, ...], layer: int | None, parameter: str, *axes: Axis) -> None:
        shape, names = tuple(size for _, size in axes), tuple(name for name, _ in axes)
        pieces = tuple(piece(role, layer, parameter, shape) for role in roles)
        if len(pieces) > 1:
            shape, names = (len(pieces), *shape), (None, *names)
        weights[f"{path}.{parameter}" if layer is None else f"blocks.{layer}.{path}.{parameter}"] = Weight(
            shape, names, pieces
        )

    def piece(role: str, layer: int | None, parameter: str, shape: tuple[int, ...]) -> Piece:
        if role == "output":
            return Piece(OUTPUT_LAYER, shape)
        name = f"{family.prefix}{family.names[role].format(layer)}.{parameter}"
        if not family.conv1d or layer is None:
            return Piece(name, shape)
        fused, start = ("query", "key", "value"), 0
        if role in fused:
            start, shape = fused.index(role) * shape[0], (len(fused) * shape[0], *shape[1:])
        return Piece(name, shape[::-1], transposed=len(shape) == 2, start=start)

    def linear(path: str, out: Axis, in_: Axis, bias: bool = False, layer: int | None = None) -> None:
        roles = {"key_value": ("key", "value"), "gate_up": ("gate", "up")}.get(path, (path,))
        add(path, roles, layer, "weight", out, in_)
        if bias:
            add(path, roles, layer, "bias", out)

    def norm(path: str, size: int, layer: int | None = None) -> None:
        for parameter in ("weight", "bias")[: a.norm_weights * (1 + a.layer_norm)]:
            add(path, (path,), layer, parameter, (None, size))

    width: Axis = (None, a.width)
    embedded: Axis = (None, a.embedding_width or a.width)
    heads, ff = ("heads", a.heads * a.head_dim), ("ff", a.ff_width)

    linear("embedding", ("vocab", a.vocab_size), embedded)
    if a.position_offset is not None:
        linear("position_embedding", (None, a.context_length + a.position_offset), width)
    if a.embedding_width:
        linear("project_in", width, embedded)
        linear("project_out", embedded, width)
    for layer in range(len(a.layers)):
        linear("query", heads, width, a.qkv_bias, layer)
        linear("key_value", ("kv_heads", a.kv_heads * a.head_dim), width, a.qkv_bias, layer)
        linear("out", width, heads, a.out_bias, layer)
        linear("gate_up" if a.gated else "up", ff, width, a.ff_bias, layer)
        linear("down", width, ff, a.ff_bias, layer)
        for path, size in _layer_norms(a):
            norm(path, size, layer)
    if a.final_norm:
        norm("final_norm", a.width)
    if not a.tied_embeddings:
        linear("output", ("vocab", a.vocab_size), embedded)
    return weights


def count_parameters(architecture: Architecture) -> int:
    return sum(math.prod(weight.shape) for weight in layout(architecture).values())


def _layer_norms(a: Architecture) -> Iterator[tuple[str, int]]:
    yield from (("attention_norm", a.width), ("ff_norm", a.width))
    if a.norm_outputs:
        yield from (("attention_output_norm", a.width), ("ff_output_norm", a.width))
    if a.norm_heads:
        yield from (("query_norm", a.head_dim), ("key_norm", a.head_dim))
