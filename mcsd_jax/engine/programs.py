"""Compiles functions of the models, and calls them from the host at little cost."""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar

import jax
from jaxtyping import Array, PyTree

from mcsd_jax.core.sharding import Placement
from mcsd_jax.kernels.cached_jit import CachedJit
from mcsd_jax.kernels.options import compiler_options
from mcsd_jax.kernels.signatures import Signature, committed_devices

Arrays = TypeVar("Arrays")


def program(
    *static: str, donates: bool = False, **options: Any
) -> Callable[[Callable[..., PyTree]], CachedJit]:
    """Returns a decorator that jits a function whose first argument holds models, for a `Caller` to call.

    Args:
        static: the names of its static arguments.
        donates: whether it may write over its second argument.
        options: for `CachedJit`, such as what the program is `doing`.
    """

    def compiled(function: Callable[..., PyTree]) -> CachedJit:
        def flat(
            signature: Signature, leaves: list[Array], *arguments: PyTree, **settings: object
        ) -> PyTree:
            return function(
                jax.tree.unflatten(signature.structure.treedef, leaves), *arguments, **settings
            )

        flat.__name__ = function.__name__
        return CachedJit(flat, static, flat=True, donate_argnums=(2,) if donates else (), **options)

    return compiled


class Caller:
    """Calls jitted programs with `models` as their first argument.

    The models' pytree is flattened once here, since flattening it in every call would be slow.

    Args:
        is_dry: whether a call only compiles its program. It then returns shapes, and takes them in place of arrays.
    """

    def __init__(self, models: PyTree, placement: Placement, *, is_dry: bool = False) -> None:
        self._placement = placement
        self._is_dry = is_dry
        self.leaves, structure = jax.tree.flatten(placement.with_auto_axes(models))
        options = tuple(compiler_options(models).items())
        self._signature = dataclasses.replace(
            Signature.of(self.leaves, structure), compiler_options=options
        )

    def __call__(self, program: Any, *arguments: PyTree, **static: object) -> Any:
        with self._placement.auto_context():
            if not self._is_dry:
                return program(self._signature, self.leaves, *arguments, **static)
            results = program.compiled(self._signature, self.leaves, *arguments, **static).out_info
        is_committed = self._signature.devices or any(
            map(committed_devices, jax.tree.leaves(arguments))
        )
        return jax.tree.map(
            lambda each: _shape_of(each, each.sharding if is_committed else None), results
        )

    def working_bytes(self, program: CachedJit, *arguments: PyTree, **static: object) -> int:
        """Compiles a program, and returns the memory that it needs on a device besides its arguments."""
        need = self(program.compiled, *arguments, **static).memory_analysis()
        return need.temp_size_in_bytes + need.output_size_in_bytes if need else 0

    def placing_like(self, example: Callable[[], Arrays]) -> Callable[[Arrays], Arrays]:
        """Returns a function that puts arrays on the sharding of `example()`, or without a mesh on the models'
        device.

        XLA shards each program's results as it likes, and a new sharding of the inputs would recompile the next
        program. So results are put back on one fixed sharding.
        """
        if self._placement.mesh is not None:
            shardings = jax.tree.map(lambda array: array.sharding, example())
        else:
            shardings = next(
                (leaf.sharding for leaf in self.leaves if getattr(leaf, "committed", False)), None
            )
        if shardings is None:
            return lambda arrays: arrays
        if not self._is_dry:
            return lambda arrays: jax.device_put(arrays, shardings)
        return lambda shapes: jax.tree.map(_shape_of, shapes, jax.tree.broadcast(shardings, shapes))


def _shape_of(
    array: jax.ShapeDtypeStruct, sharding: jax.sharding.Sharding | None
) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=sharding)
