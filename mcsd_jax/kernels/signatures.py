"""A hashable summary of a function's array arguments, by which its compiled programs are looked up."""

import dataclasses
from collections.abc import Sequence

import jax
import numpy as np

from mcsd_jax.kernels import hardware
from mcsd_jax.system.structures import Structure


def committed_devices(leaf: object) -> set[hardware.Device]:
    """Returns the devices that an array is committed to, or an empty set if JAX is free to move the array.

    A `ShapeDtypeStruct` counts as committed if it has a sharding.
    """
    sharding = getattr(leaf, "sharding", None)
    if sharding is None or not getattr(leaf, "committed", True):
        return set()
    return sharding.device_set


@dataclasses.dataclass(frozen=True)
class Signature:
    """The pytree structure, array types and devices of some arguments.

    It is the key by which compiled programs are looked up. Make a model's signature once and reuse it, so that each
    call need not visit the model's hundreds of arrays.

    Attributes:
        types: the shape, dtype and weak typing of each leaf.
        devices: the devices that any of the arrays are committed to.
        is_concrete: whether none of the arrays is a tracer.
        compiler_options: the XLA options that `mcsd.compiler_options` gives for the arrays, as (name, value) pairs.
    """

    structure: Structure
    types: tuple[tuple[tuple[int, ...], np.dtype, bool], ...]
    devices: frozenset[hardware.Device]
    is_concrete: bool
    compiler_options: tuple[tuple[str, bool | int], ...] = ()

    @classmethod
    def of(cls, leaves: Sequence[jax.Array], structure: jax.tree_util.PyTreeDef) -> "Signature":
        is_concrete = not any(isinstance(leaf, jax.core.Tracer) for leaf in leaves)
        placed = map(committed_devices, leaves) if is_concrete else ()
        types = tuple((each.shape, each.dtype, each.weak_type) for each in map(jax.typeof, leaves))
        return cls(Structure(structure), types, frozenset().union(*placed), is_concrete)

    def __hash__(self) -> int:
        # Hashing a model's hundreds of leaves would be slow. Any collision is settled by `__eq__`.
        return hash((len(self.types), self.types[:32]))
