"""All the weights that a transformer's parts declare: shape, logical axes, and where a checkpoint keeps each."""

import dataclasses
import math

from mcsd_jax.core.sharding import Placement
from mcsd_jax.models.architecture import Architecture, Axis, Matrix
from mcsd_jax.models.families import FAMILIES

OUTPUT_LAYER = "lm_head.weight"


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

    def axes_on(self, placement: Placement) -> tuple[str | None, ...]:
        return placement.stored(self.axes, self.shape)


Layout = dict[str, Weight]  # by path


def layout(architecture: Architecture) -> Layout:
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

    parts = [(None, a.modules), *enumerate(layer.modules(a) for layer in a.layers)]
    for layer, modules in parts:
        for path, module in modules.items():
            if isinstance(module, Matrix):
                add(path, module.pieces or (path,), layer, "weight", module.outputs, module.inputs)
                if module.bias:
                    add(path, module.pieces or (path,), layer, "bias", module.outputs)
            else:
                for parameter in ("weight", "bias")[: a.norm_weights * (1 + a.layer_norm)]:
                    add(path, (path,), layer, parameter, (None, module.size))
    return weights


def count_parameters(weights: Layout) -> int:
    return sum(math.prod(weight.shape) for weight in weights.values())
