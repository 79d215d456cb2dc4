"""Giving a running model new weights, as after a training step, without compiling anything again."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from mcsd_jax.kernels.quantized import Quantized
from mcsd_jax.kernels.rounding import BITS, rounded
from mcsd_jax.models.layers.lora import Lora
from mcsd_jax.models.lora import merge_lora
from mcsd_jax.models.params import from_params
from mcsd_jax.models.transformer import Transformer
from mcsd_jax.system.errors import InputError
from mcsd_jax.system.hosts import to_host


def with_weights_of(old: PyTree, new: PyTree, name: str) -> PyTree:
    """Returns `old` with a copy of the values of `new`. The dtypes and shardings of `old` stay, so nothing recompiles.

    Args:
        new: a model or drafter with the same shapes as `old`, or a mapping of arrays as for `from_params`.
        name: what to call the model in an error, such as "target".
    """
    if isinstance(new, Mapping) and isinstance(old, Transformer):
        new = from_params(old.source.config, new)
    if (
        isinstance(old, Transformer)
        and isinstance(new, Transformer)
        and new.architecture == old.architecture
    ):
        if new.adapters and not old.adapters:
            new = merge_lora(new)
        old_weights = old.weights
        weights = {
            path: _held_like(old_weights.get(path), each, name)
            for path, each in new.weights.items()
        }
        new = Transformer(new.architecture, weights, new.source, new.placement)
    differing = sorted(_shapes(old) ^ _shapes(new))
    if differing:
        raise InputError(
            f"the new {name} differs from the old in its weight {differing[0][0]}; make a new pipeline"
        )
    if getattr(new, "architecture", None) != getattr(old, "architecture", None):
        raise InputError(
            f"the new {name} has another architecture than the old; make a new pipeline"
        )

    def like(old: object, new: jax.Array) -> jax.Array:
        if not isinstance(old, jax.Array):
            return new
        if old.committed:  # We copy, since a training step may donate the caller's array.
            return jax.device_put(new.astype(old.dtype), old.sharding, may_alias=False)
        return jnp.array(to_host(new) if getattr(new, "committed", False) else new, old.dtype)

    old_leaves, structure = jax.tree.flatten(old)
    pairs = zip(old_leaves, jax.tree.leaves(new), strict=True)
    return jax.tree.unflatten(structure, [like(*pair) for pair in pairs])


def _shapes(model: PyTree) -> set[tuple[str, tuple[int, ...]]]:
    """Returns the path and the shape of each of the model's arrays."""
    leaves, _ = jax.tree.flatten_with_path(model)
    return {(jax.tree_util.keystr(path), np.shape(leaf)) for path, leaf in leaves}


def _held_like(old: PyTree, new: PyTree, name: str) -> PyTree:
    """Quantises the weight `new` if `old` is quantised. If `new` is quantised already, their formats must match."""
    if isinstance(old, Lora) and (old.alpha, old.pieces) != (new.alpha, new.pieces):
        raise InputError(
            f"the new {name}'s adapter has another alpha or other modules; make a new pipeline"
        )
    if isinstance(old, tuple) and isinstance(new, tuple):
        return tuple(_held_like(*pair, name) for pair in zip(old, new, strict=True))
    if not isinstance(old, Quantized) or isinstance(new, tuple):
        return new
    if not isinstance(new, Quantized) and old.coding.bits in BITS:
        new = rounded(new.astype(old.dtype), bits=old.coding.bits)
    if not isinstance(new, Quantized) or new.kind != old.kind:
        raise InputError(f"the new {name} is not quantised as the old one is; make a new pipeline")
    return new.held_like(old)
