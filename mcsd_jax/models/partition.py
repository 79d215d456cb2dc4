"""Telling Flax how a model's variables are sharded, for `nnx.get_partition_spec` and `nnx.eval_shape`."""

import dataclasses

import jax
from flax import nnx

from mcsd_jax.core.sharding import Placement
from mcsd_jax.models.architecture import Architecture
from mcsd_jax.models.layers.modules import Held
from mcsd_jax.models.layout import Weight, layout

LogicalAxes = tuple[str | None, ...]


def annotate(model: nnx.Module, architecture: Architecture, placement: Placement) -> None:
    """Records the mesh and the partition spec in each variable's metadata. It moves no array."""
    if placement.mesh is None:
        return
    # `keep_tokens` and `quantize` can add a separate output layer to a model with tied embeddings, so we list the
    # weights as if they were untied.
    weights = layout(dataclasses.replace(architecture, tied_embeddings=False))
    for path, variable in nnx.iter_graph(model):
        if not isinstance(variable, nnx.Param):
            continue
        name = ".".join(map(str, path))
        if isinstance(variable, nnx.LoRAParam):
            module, _, factor = name.rpartition(".lora.")
            a_axes, b_axes = factor_axes(weights[f"{module}.weight"], placement)
            axes = a_axes if factor == "a" else b_axes
        else:
            axes = _shared_axes(variable.get_value(), weights[name], placement)
        if sharding := placement.sharding(*axes):
            # `nnx.eval_shape` reads the `shape` of any variable that has a mesh. A tuple of quantised matrices has no
            # `shape`, so we record no mesh for it.
            mesh = None if isinstance(variable.get_value(), tuple) else sharding.mesh
            variable.set_metadata(
                out_sharding=tuple(sharding.spec), mesh=mesh, eager_sharding=False
            )


def factor_axes(weight: Weight, placement: Placement) -> tuple[LogicalAxes, LogicalAxes]:
    """Returns the logical axes of LoRA's factors: `a` is sharded like the weight's inputs, and `b` like its outputs."""
    *leading, outputs, inputs = weight.axes_on(placement)
    if len(weight.pieces) == 1:
        leading = [None, *leading]
    whole = [None] * len(leading)
    return (*whole, None, inputs), (*whole, outputs, None)


def _shared_axes(held: Held, weight: Weight, placement: Placement) -> LogicalAxes:
    """Returns logical axes by which all of a weight's arrays can be sharded.

    A quantised weight has several arrays, such as values and scales, but Flax records only one partition spec for it.
    """
    axes = weight.axes_on(placement)
    if isinstance(held, tuple):
        axes = axes[1:]
    for array in jax.tree.leaves(held):
        axes = tuple(placement.fitting(axes, array.shape))
    return axes
