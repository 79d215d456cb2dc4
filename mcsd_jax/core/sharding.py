"""Maps logical axes, such as "batch" and "heads", to the axes of a mesh, so that layers write no `PartitionSpec`."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from mcsd_jax.core.arrays import standard_promotion, whole_number
from mcsd_jax.kernels.hardware import Device
from mcsd_jax.system.errors import InputError, InputTypeError

Axes = Mapping[str, str | Sequence[str] | None]
PyTree = TypeVar("PyTree")

_ROLES = ("data", "fsdp", "model")


def make_mesh(*, data: int = 1, model: int | None = None, fsdp: int = 1) -> Mesh:
    """Returns a mesh that splits the batch `data` ways, and the model `model` ways or over the devices left.

    An `fsdp` axis splits the batch further, and the stored weights too.
    """
    available = jax.device_count()
    data = whole_number(data, "data", least=1)
    fsdp = whole_number(fsdp, "fsdp", least=1)
    model = (
        max(available // (data * fsdp), 1)
        if model is None
        else whole_number(model, "model", least=1)
    )
    sizes = {"data": data, **({"fsdp": fsdp} if fsdp > 1 else {}), "model": model}
    if (needed := math.prod(sizes.values())) > available:
        shape = " by ".join(f"{name}={size}" for name, size in sizes.items())
        raise InputError(f"a mesh of {shape} needs {needed} devices; JAX sees {available}")
    kinds = (AxisType.Auto,) * len(sizes)
    return jax.make_mesh(tuple(sizes.values()), tuple(sizes), kinds, devices=jax.devices()[:needed])


@dataclasses.dataclass(frozen=True)
class Placement:
    """How a model's arrays are sharded on a mesh. `Placement()` means a single device, where sharding is a no-op.

    Attributes:
        mesh: the caller's mesh, with Auto or Explicit axes.
        data: the mesh axes that split the logical axis "batch".
        model: the mesh axes that split the logical axes in `split`.
        split: those of the model's logical axes whose size divides evenly. The rest are replicated.
        fsdp: those of `data` that also split each stored matrix.
    """

    mesh: Mesh | None = None
    data: tuple[str, ...] = ()
    model: tuple[str, ...] = ()
    split: frozenset[str] = frozenset()
    fsdp: tuple[str, ...] = ()

    @classmethod
    def on(
        cls, mesh: Mesh | None, axes: Axes | None = None, *, replicate: bool = False
    ) -> "Placement":
        """Builds a placement from `axes`, which names the mesh axes that serve as "data", "fsdp" and "model"."""
        if mesh is None:
            if axes is not None:
                raise InputError("axes names the axes of a mesh; pass mesh= too")
            return cls()
        if not isinstance(mesh, Mesh | jax.sharding.AbstractMesh):
            raise InputTypeError(
                f"mesh must be a jax.sharding.Mesh, as make_mesh returns; got {mesh!r}"
            )
        if axes is None:
            axes = {role: role for role in _ROLES if role in mesh.axis_names}
            if not axes.keys() - {"fsdp"} and len(axes) < len(mesh.axis_names) and not replicate:
                raise InputError(
                    f"mesh has axes {mesh.axis_names}; say which is which with axes={{'data': ..., 'model': ...}}"
                )
        if unknown := set(axes) - set(_ROLES):
            raise InputError(
                f"axes takes the keys 'data', 'fsdp' and 'model', got {sorted(unknown)}"
            )
        data, fsdp, model = (_names(axes.get(role)) for role in _ROLES)
        data += tuple(name for name in fsdp if name not in data)
        used = data + model
        if not set(used) <= set(mesh.axis_names) or len(set(used)) < len(used):
            raise InputError(
                f"axes must name each of the mesh's axes {mesh.axis_names} at most once, got {dict(axes)}"
            )
        return cls(mesh, data) if replicate else cls(mesh, data, model, fsdp=fsdp)

    def dividing(self, sizes: Mapping[str, int]) -> "Placement":
        """Returns a placement that shards each logical axis in `sizes` that divides evenly over the "model" devices."""
        return dataclasses.replace(
            self, split=frozenset(a for a, size in sizes.items() if size % self.model_ways == 0)
        )

    @property
    def devices(self) -> list[Device]:
        """The mesh's devices, or else the one that JAX puts new arrays on."""
        with jax.ensure_compile_time_eval():  # `quantize` asks for this inside a trace too.
            return list(
                self.mesh.devices.flat if self.mesh else jax.device_put(np.int8(0)).devices()
            )

    @property
    def data_ways(self) -> int:
        return math.prod(self.mesh.shape[axis] for axis in self.data) if self.mesh else 1

    @property
    def model_ways(self) -> int:
        return math.prod(self.mesh.shape[axis] for axis in self.model) if self.mesh else 1

    def ways(self, axis: str | None) -> int:
        """Returns the number of parts that a logical axis is split into."""
        return (
            math.prod(self.mesh.shape[name] for name in _names(self._spec([axis])[0]))
            if self.mesh
            else 1
        )

    def fitting(self, axes: Sequence[str | None], shape: Sequence[int]) -> list[str | None]:
        """Returns `axes`, with None for each one whose dimension in `shape` cannot be split evenly."""
        return [
            None if size % self.ways(axis) else axis
            for axis, size in zip(axes, shape, strict=False)
        ]

    def stored(self, axes: Sequence[str | None], shape: Sequence[int]) -> tuple[str | None, ...]:
        """Returns the logical axes by which a weight is stored between uses.

        With FSDP, a matrix is also sharded along its last dimension that is not yet sharded and that divides evenly.
        """
        ways = math.prod(self.mesh.shape[axis] for axis in self.fsdp) if self.mesh else 1
        stored = list(axes)
        if ways > 1 and len(shape) > 1:
            free = [
                side
                for side, size in enumerate(shape)
                if axes[side] not in self.split and size % ways == 0
            ]
            if free:
                stored[free[-1]] = "fsdp"
        return tuple(stored)

    def sharding(self, *axes: str | None) -> NamedSharding | None:
        """Returns the sharding of an array with these logical axes."""
        return NamedSharding(self.mesh, self._spec(axes)) if self.mesh else None

    def of_heads(self, batch: int) -> NamedSharding | None:
        """Returns the sharding of a `[batch, heads, ...]` array inside `run`, where all of the mesh's axes are Auto."""
        spec = self._spec([*self.fitting(["batch"], [batch]), "heads"])
        return NamedSharding(_all_auto(self.mesh), spec) if self.mesh else None

    def put(self, array: jax.Array, *axes: str | None) -> jax.Array:
        """Moves an array, traced or not, to its place on the mesh."""
        if self.mesh is None:
            return array
        if isinstance(array, np.ndarray):  # Each host takes only its own parts.
            return jax.make_array_from_callback(
                array.shape, NamedSharding(self.mesh, self._spec(axes)), array.__getitem__
            )
        if not isinstance(array, jax.core.Tracer):
            return jax.device_put(array, self.sharding(*axes))
        if AxisType.Explicit in self.mesh.axis_types:
            return jax.sharding.reshard(array, NamedSharding(self.mesh, self._explicit_spec(axes)))
        return self.constrain(array, *axes)

    def constrain(self, arrays: PyTree, *axes: str | None) -> PyTree:
        """Shards the leading dimensions of traced arrays by these logical axes, and replicates the others."""
        if self.mesh is None:
            return arrays
        mesh = _all_auto(self.mesh)

        def pin(array: jax.Array) -> jax.Array:
            even = [
                None if a == "batch" and n % self.data_ways else a
                for a, n in zip(axes, array.shape, strict=False)
            ]
            return jax.lax.with_sharding_constraint(array, NamedSharding(mesh, self._spec(even)))

        return jax.tree.map(pin, arrays)

    def summed_over(
        self,
        axis: str,
        function: Callable[..., jax.Array],
        *arguments: tuple[Any, Sequence[str | None]],
    ) -> jax.Array:
        """Runs `function` on each device's own part of the `arguments`, and sums the results across `axis`.

        This is for work that the compiler cannot split, such as a sort. Each argument is an array with its logical
        axes. The first array and the result have the batch as their first dimension.
        """
        arrays = [array for array, _ in arguments]
        if self.mesh is None:
            return function(*arrays)

        def specs(arrays: Any, axes: Sequence[str | None]) -> Any:
            return jax.tree.map(lambda array: self._spec(self.fitting(axes, array.shape)), arrays)

        return jax.shard_map(
            lambda *parts: function(*parts)[None],
            mesh=_all_auto(self.mesh),
            in_specs=tuple(specs(*argument) for argument in arguments),
            out_specs=self._spec([axis, *self.fitting(["batch"], arrays[0].shape)]),
            check_vma=False,
        )(*arrays).sum(0)

    @standard_promotion()
    def run(self, function: Callable[..., PyTree], *arguments: Any, batch: int) -> PyTree:
        """Calls `function`, which is written for Auto mesh axes, even if the caller's mesh has Explicit ones.

        Every result must have the batch as its first axis, and is sharded along it.
        """

        def pinned(*arguments: Any) -> PyTree:
            return self.constrain(function(*arguments), "batch")

        if self.mesh is None or AxisType.Explicit not in self.mesh.axis_types:
            return pinned(*arguments)
        rows = self._explicit_spec([None if batch % self.data_ways else "batch"])
        with jax.sharding.use_abstract_mesh(self.mesh.abstract_mesh):
            return jax.sharding.auto_axes(pinned, out_sharding=rows)(*arguments)

    def with_auto_axes(self, arrays: PyTree) -> PyTree:
        """Relabels concrete arrays as sharded on the all-Auto version of the mesh, for use inside `auto_context`."""

        def relabel(array: jax.Array) -> jax.Array:
            if not isinstance(sharding := getattr(array, "sharding", None), NamedSharding):
                return array
            return jax.device_put(array, sharding.update(mesh=mesh))

        if self.mesh is None:
            return arrays
        mesh = _all_auto(self.mesh)
        return jax.tree.map(relabel, arrays)

    @contextlib.contextmanager
    def auto_context(self) -> Iterator[None]:
        with (
            standard_promotion(),
            contextlib.nullcontext() if self.mesh is None else jax.set_mesh(_all_auto(self.mesh)),
        ):
            yield

    def _spec(self, axes: Sequence[str | None]) -> PartitionSpec:
        table = {"batch": self.data, "fsdp": self.fsdp, **dict.fromkeys(self.split, self.model)}
        return PartitionSpec(*(table.get(axis or "") or None for axis in axes))

    def _explicit_spec(self, axes: Sequence[str | None]) -> PartitionSpec:
        """Returns `_spec(axes)` without the mesh's Auto axes, since only Explicit ones may be in an array's type."""
        explicit = self.mesh.explicit_axes if self.mesh else ()
        return PartitionSpec(
            *(tuple(n for n in _names(part) if n in explicit) or None for part in self._spec(axes))
        )


def _all_auto(mesh: Mesh) -> Mesh:
    return mesh.update(axis_types=(AxisType.Auto,) * len(mesh.axis_names))


def _names(axes: str | Sequence[str] | None) -> tuple[str, ...]:
    return (axes,) if isinstance(axes, str) else tuple(axes or ())
