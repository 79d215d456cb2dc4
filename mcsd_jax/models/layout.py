"""All the weights that a transformer's parts declare: shape, logical axes, and where a checkpoint keeps each."""

import collections
import dataclasses
import math

from mcsd_jax.core.sharding import Placement
from mcsd_jax.models.architecture import Architecture, Matrix, Module, Modules, Plain, Scale, Stack, axes_of
from mcsd_jax.models.families import FAMILIES

OUTPUT_LAYER = "lm_head.weight"


@dataclasses.dataclass(frozen=True)
class Piece:
    """A part of a checkpoint's tensor.

    Attributes:
        name: the tensor's name in `transformers`.
        stored_shape: the whole tensor's shape.
        transposed: whether the tensor is stored `[in, out]`.
        start, axis: where the piece begins, and along which axis, after any transposition.
    """

    name: str
    stored_shape: tuple[int, ...]
    transposed: bool = False
    start: int = 0
    axis: int = 0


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
    """Return every weight by its path in the `Transformer`. Matrices are `[out, in]`."""
    weights = _weights(architecture, architecture.modules, None)
    for number, layer in enumerate(architecture.layers):
        own = _weights(architecture, layer.modules(architecture), number)
        weights |= {f"blocks.{number}.{path}": weight for path, weight in own.items()}
    return weights


def _weights(architecture: Architecture, modules: Modules, layer: int | None) -> Layout:
    """Lay out some modules. Pieces that share a stored tensor follow each other in the order of their declaration."""
    family, weights = FAMILIES[architecture.family], {}
    lengths: collections.Counter[str] = collections.Counter()
    for path, module in modules.items():
        for parameter in _parameters(architecture, module):
            axes, pieces = axes_of(module)[: 1 if parameter == "bias" else None], []
            shape, names = tuple(axis.size for axis in axes), tuple(axis.name for axis in axes)
            transposed, along = family.conv1d and layer is not None and len(shape) == 2, int(isinstance(module, Stack))
            for role in getattr(module, "pieces", ()) or (path,):
                name = OUTPUT_LAYER if role == "output" else family.prefix + family.names[role].format(layer)
                name += f".{parameter}" if isinstance(module, Matrix | Scale) and role != "output" else ""
                pieces.append(Piece(name, shape, transposed, lengths[name], along))
                lengths[name] += shape[along]
            if len(pieces) > 1:
                shape, names = (len(pieces), *shape), (None, *names)
            weights[f"{path}.{parameter}"] = Weight(shape, names, tuple(pieces))

    def within_its_tensor(piece: Piece) -> Piece:
        shape = [lengths[piece.name] if axis == piece.axis else size for axis, size in enumerate(piece.stored_shape)]
        return dataclasses.replace(piece, stored_shape=tuple(shape[:: -1 if piece.transposed else 1]))

    return {
        path: dataclasses.replace(weight, pieces=tuple(map(within_its_tensor, weight.pieces)))
        for path, weight in weights.items()
    }


def _parameters(architecture: Architecture, module: Module) -> tuple[str, ...]:
    if isinstance(module, Scale):
        return ("weight", "bias")[: architecture.norm_weights * (1 + architecture.layer_norm)]
    return ("values",) if isinstance(module, Plain) else ("weight", "bias")[: 1 + getattr(module, "bias", False)]


def count_parameters(weights: Layout) -> int:
    return sum(math.prod(weight.shape) for weight in weights.values())
