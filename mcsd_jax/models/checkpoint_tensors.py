"""Matching a checkpoint's tensors to our weights, and cutting or joining the arrays to go from one to the other."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

import jax
import numpy as np

from mcsd_jax.models.architecture import Architecture
from mcsd_jax.models.families import FAMILIES
from mcsd_jax.models.layout import Layout, Piece, Weight, layout
from mcsd_jax.models.stored_names import OUTPUT_LAYER
from mcsd_jax.system.errors import InputError

AnyArray = TypeVar("AnyArray", np.ndarray, jax.Array)

# Older checkpoints store rotary frequencies and causal masks beside the weights. We ignore those, and compute our own.
_BUFFERS = re.compile(r".*\.(rotary_emb\.inv_freq|attn\.bias|attn\.masked_bias)")


def match_names(
    architecture: Architecture, shapes: Mapping[str, tuple[int, ...]], origin: str
) -> dict[str, str]:
    """Maps each tensor that the architecture needs to its name in `shapes`, which lists a checkpoint's tensors.

    Raises if a tensor is missing, has the wrong shape, or is not needed. `origin` names the checkpoint in the error.
    """
    family = FAMILIES[architecture.family]
    weights = layout(architecture)
    needed = {piece.name: piece for weight in weights.values() for piece in weight.pieces}
    names = {}
    for name, piece in needed.items():
        # A checkpoint that was saved without its output layer has names like `layers.0...`, with no `model.` in front.
        spellings = [name, name.removeprefix(family.prefix.partition(".")[0] + ".")]
        is_tied = architecture.tied_embeddings and piece in weights["embedding.weight"].pieces
        if name == family.output or is_tied:
            spellings.append(OUTPUT_LAYER)
        found = next((spelling for spelling in spellings if spelling in shapes), None)
        if found is None:
            raise InputError(
                f"{origin} has no tensor {name!r}, which its config needs; is it complete?"
            )
        if shapes[found] != piece.stored_shape:
            raise InputError(
                f"{origin}: {found!r} has shape {shapes[found]}, but the config needs {piece.stored_shape}"
            )
        names[name] = found
    unread = set(shapes) - {*names.values(), OUTPUT_LAYER}
    spare = sorted(
        name
        for name in unread
        if not _BUFFERS.fullmatch(name) and not re.fullmatch(family.spare, name)
    )
    if spare:
        raise InputError(
            f"{origin} has {len(spare)} tensors that its config has no place for, such as {spare[0]!r}"
        )
    return names


def assemble(
    weight: Weight,
    index: tuple[slice, ...],
    read: Callable[[str, tuple[slice, ...]], AnyArray],
    stack: Callable[[Sequence[AnyArray]], AnyArray],
) -> AnyArray:
    """Builds `weight[index]` from a checkpoint, reading only the needed part of each tensor.

    Args:
        read: returns a slice of the checkpoint's tensor of a given name.
        stack: stacks the pieces of a fused weight, as `np.stack` does.
    """
    is_fused = len(weight.pieces) > 1

    def part(piece: Piece) -> AnyArray:
        wanted = list(index[1:] if is_fused else index)
        if piece.transposed:
            wanted[-2:] = wanted[-1], wanted[-2]
        span = wanted[piece.axis]
        if piece.run:
            outputs = np.arange(span.start, span.stop)
            # The checkpoint has one matrix where we hold one for each head (`PerHead`), so `index` has one slice of
            # heads and one of rows.
            if len(wanted) > len(piece.stored_shape):
                outputs = outputs[:, None] * piece.run + np.arange(piece.run)[wanted.pop(1)]
            wanted[piece.axis], indices = piece.locate(outputs)
            array = read(piece.name, tuple(wanted)).take(indices, piece.axis)
        else:
            wanted[piece.axis] = slice(span.start + piece.start, span.stop + piece.start)
            array = read(piece.name, tuple(wanted))
        return array.swapaxes(-1, -2) if piece.transposed else array

    if not is_fused:
        return part(weight.pieces[0])
    return stack([part(piece) for piece in weight.pieces[index[0]]])


def named_tensors(
    weights: Layout,
    arrays: Mapping[str, AnyArray],
    concatenate: Callable[[list[AnyArray], int], AnyArray],
) -> dict[str, AnyArray]:
    """Converts our `arrays` to a checkpoint's tensors, under the checkpoint's names. This undoes `assemble`."""
    parts: dict[str, list[tuple[Piece, AnyArray]]] = {}
    for path, weight in weights.items():
        for index, piece in enumerate(weight.pieces):
            array = arrays[path][index] if len(weight.pieces) > 1 else arrays[path]
            if piece.transposed:
                array = array.swapaxes(-1, -2)
            parts.setdefault(piece.name, []).append((piece, array))

    def joined(found: list[tuple[Piece, AnyArray]]) -> AnyArray:
        found = sorted(found, key=lambda each: each[0].start)
        first, _ = found[0]
        shape = first.stored_shape
        axis = first.axis
        if not first.run:
            return concatenate([array for _, array in found], axis)
        runs = [
            array.reshape(*shape[:axis], -1, piece.run, *shape[axis + 1 :])
            for piece, array in found
        ]
        return concatenate(runs, axis + 1).reshape(shape)

    return {name: joined(found) for name, found in parts.items()}
