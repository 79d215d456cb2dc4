"""Which group of the cache each of a transformer's layers uses."""

import dataclasses
from collections.abc import Sequence

from jaxtyping import DTypeLike, PyTree

from mcsd_jax.core.sharding import Placement
from mcsd_jax.models.architecture import Architecture
from mcsd_jax.models.cache.groups import groups
from mcsd_jax.models.cache.memories import Memory


@dataclasses.dataclass(frozen=True)
class Arrangement:
    """The layers, grouped by what they keep in the cache.

    A cache is a single group, or a tuple if there are several. A call's entries come in the same form.

    Attributes:
        members: the numbers of each group's layers.
    """

    members: dict[Memory, list[int]]

    @classmethod
    def of(cls, architecture: Architecture, *, lean: bool = True) -> "Arrangement":
        """A drafter turns `lean` off, so that its sliding layers keep every token and its cache can be cut short."""
        members: dict[Memory, list[int]] = {}
        for number, layer in enumerate(architecture.layers):
            if layer.mixer.donor is None:
                members.setdefault(layer.mixer.memory(architecture, lean=lean), []).append(number)
        return cls(members)

    def empty(self, batch: int, capacity: int, dtype: DTypeLike, placement: Placement) -> PyTree:
        members = self.members.items()
        return _joined(
            [
                memory.empty(len(layers), batch, capacity, dtype, placement)
                for memory, layers in members
            ]
        )

    def place(self, cache: PyTree, layer: int) -> tuple[PyTree, int]:
        """Returns a layer's view of its group of `cache`, and its index in that group."""
        group, layers = next(each for each in enumerate(self.members.values()) if layer in each[1])
        index = layers.index(layer)
        return None if cache is None else groups(cache)[group].for_layer(index), index

    def stack(self, by_layer: Sequence[PyTree], dtype: DTypeLike) -> PyTree:
        members = self.members.items()
        return _joined(
            [
                memory.stack([by_layer[layer] for layer in layers], dtype)
                for memory, layers in members
            ]
        )


def _joined(parts: list[PyTree]) -> PyTree:
    return parts[0] if len(parts) == 1 else tuple(parts)
