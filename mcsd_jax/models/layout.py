"""Lists a transformer's weights: the shape and logical axes of each, and where a checkpoint keeps it."""

import dataclasses
import math

import numpy as np
from jaxtyping import DTypeLike, Int

from mcsd_jax.core.sharding import Placement
from mcsd_jax.models.architecture import (
    Architecture,
    Axis,
    Matrix,
    Module,
    Modules,
    PerHead,
    Plain,
    Scale,
    Stack,
    axes_of,
)
from mcsd_jax.models.families import FAMILIES
from mcsd_jax.models.families.base import Family


@dataclasses.dataclass(frozen=True)
class Piece:
    """Where one of our matrices lies in a checkpoint: a whole tensor, or a part of one, such as the keys in `qkv_proj`.

    Attributes:
        name: the tensor's name in `transformers`.
        stored_shape: the whole tensor's shape.
        transposed: whether we hold the piece with its last two axes swapped.
        start, axis: where the piece begins, and along which of the tensor's axes.
        run, period: if the tensor interleaves its pieces, this piece has `run` consecutive rows in every `period`.
            For example, a tensor with a query, a key and a value of 64 for each head has a run of 64 and a period of
            192.
    """

    name: str
    stored_shape: tuple[int, ...]
    transposed: bool = False
    start: int = 0
    axis: int = 0
    run: int = 0
    period: int = 0

    def locate(self, outputs: Int[np.ndarray, "*shape"]) -> tuple[slice, Int[np.ndarray, "*shape"]]:
        """Finds the rows `outputs` of this matrix in a checkpoint tensor that interleaves several matrices.

        Returns a slice of the tensor that covers all those rows, and each row's index within that slice.
        """
        indices = self.start + outputs // self.run * self.period + outputs % self.run
        return slice(int(indices.min()), int(indices.max()) + 1), indices - indices.min()


@dataclasses.dataclass(frozen=True)
class Weight:
    """One of the model's arrays: its shape, its logical axes for sharding, and the checkpoint's pieces that it is made
    of.

    A weight that fuses several matrices, such as key and value, stacks them along a new first axis. Concatenating them
    along a sharded axis would need collectives.
    """

    shape: tuple[int, ...]
    axes: tuple[str | None, ...]
    pieces: tuple[Piece, ...]
    exact: bool = False

    def dtype_in(self, dtype: DTypeLike) -> np.dtype:
        """Returns the dtype of this weight in a model of `dtype`."""
        return np.dtype(np.float32 if self.exact else dtype)

    def axes_on(self, placement: Placement) -> tuple[str | None, ...]:
        return placement.stored(self.axes, self.shape)


Layout = dict[str, Weight]  # The keys are the weights' paths.


def layout(architecture: Architecture) -> Layout:
    """Returns every weight by its path in the `Transformer`. Matrices are `[out, in]`."""
    weights = _weights(architecture, architecture.modules, None)
    for number, layer in enumerate(architecture.layers):
        own = _weights(architecture, layer.modules(architecture), number)
        weights |= {f"blocks.{number}.{path}": weight for path, weight in own.items()}
    return weights


def _weights(architecture: Architecture, modules: Modules, layer: int | None) -> Layout:
    """Returns the weights of one layer's modules, or of those outside the layers if `layer` is None.

    In the code, a role is a key of `Family.names`, which gives a tensor's name in the checkpoint. A module has one
    role, its own name, unless it fuses several matrices: `key_value` has the roles "key" and "value".
    """
    family = FAMILIES[architecture.family]
    roles = {path: getattr(module, "pieces", ()) or (path,) for path, module in modules.items()}
    declared = [
        (path, parameter)
        for path in modules
        for parameter in _parameters(architecture, modules[path])
    ]
    tensors: dict[str, dict[str, Piece]] = {}
    for path, parameter in declared:
        for role in roles[path]:
            piece = _alone(family, role, modules[path], parameter, layer)
            tensors.setdefault(piece.name, {})[role] = piece
    tensors = {name: _side_by_side(family, pieces) for name, pieces in tensors.items()}

    def weight(path: str, parameter: str) -> Weight:
        module = modules[path]
        axes = _axes(module, parameter)
        axes = (Axis(None, len(roles[path])), *axes) if len(roles[path]) > 1 else axes
        pieces = tuple(
            tensors[_name(family, role, module, parameter, layer)][role] for role in roles[path]
        )
        shape = tuple(axis.size for axis in axes)
        names = tuple(axis.name for axis in axes)
        return Weight(shape, names, pieces, exact=isinstance(module, Plain) and module.exact)

    return {f"{path}.{parameter}": weight(path, parameter) for path, parameter in declared}


def _name(family: Family, role: str, module: Module, parameter: str, layer: int | None) -> str:
    if role == "output":
        return family.output
    name = family.prefix + family.names[role].format(layer)
    if isinstance(module, Matrix | Scale):
        return f"{name}.{parameter}"
    return f"{name}_bias" if parameter == "bias" else name


def _alone(family: Family, role: str, module: Module, parameter: str, layer: int | None) -> Piece:
    """Returns where a matrix lies in its checkpoint tensor, assuming that it fills the tensor.

    For matrices that share a fused tensor, `_side_by_side` then corrects the offsets.
    """
    name = _name(family, role, module, parameter, layer)
    if isinstance(module, PerHead):
        return Piece(
            name,
            (module.outputs.size, module.inputs.size),
            module.transposed,
            run=module.outputs.each,
        )
    axes = _axes(module, parameter)
    outputs = int(isinstance(module, Stack))
    shape = tuple(axis.size for axis in axes)
    run = axes[outputs].each if role in family.interleaved else 0
    is_conv1d = family.conv1d and layer is not None
    transposed = is_conv1d if isinstance(module, Matrix) else family.transposed_experts
    if transposed and parameter == "weight" and isinstance(module, Matrix | Stack):
        return Piece(
            name, (*shape[:-2], shape[-1], shape[-2]), transposed=True, axis=outputs + 1, run=run
        )
    return Piece(name, shape, axis=outputs, run=run)


def _side_by_side(family: Family, pieces: dict[str, Piece]) -> dict[str, Piece]:
    """Works out where each matrix starts in a checkpoint tensor that fuses several, such as `qkv_proj`.

    The matrices come in the order of `family.interleaved` if that lists them, and otherwise in the order of `pieces`.
    """
    length = sum(piece.stored_shape[piece.axis] for piece in pieces.values())
    period = sum(piece.run for piece in pieces.values())
    start = 0
    placed = {}
    for role in [role for role in family.interleaved if role in pieces] or pieces:
        piece = pieces[role]
        shape = tuple(
            length if axis == piece.axis else size for axis, size in enumerate(piece.stored_shape)
        )
        placed[role] = dataclasses.replace(piece, stored_shape=shape, start=start, period=period)
        start += piece.run or piece.stored_shape[piece.axis]
    return placed


def _axes(module: Module, parameter: str) -> tuple[Axis, ...]:
    axes = axes_of(module)
    if parameter == "bias" and not isinstance(module, Scale):
        return axes[:-1]  # A matrix's bias has no axis for the inputs.
    return axes


def _parameters(architecture: Architecture, module: Module) -> tuple[str, ...]:
    """Returns the names of the arrays that a module holds."""
    if isinstance(module, Scale):
        if not architecture.norm_weights:
            return ()
        return ("weight", "bias") if architecture.layer_norm else ("weight",)
    if isinstance(module, Plain | PerHead):
        return ("values",)
    return ("weight", "bias") if module.bias else ("weight",)


def count_parameters(weights: Layout) -> int:
    return sum(math.prod(weight.shape) for weight in weights.values())
