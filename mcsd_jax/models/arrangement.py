"""Maps each layer of a transformer to its group of the cache. Layers that cache the same kind of state share a
group.
"""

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

    For example, full-attention layers form one group and sliding-window layers another. The model's cache is a single
    `Group`, or a tuple if there are several. The new keys and values from a model call have the same structure.

    Attributes:
        members: for each group, what its layers cache, and those layers' numbers.
    """

    members: dict[Memory, list[int]]

    @classmethod
    def of(cls, architecture: Architecture, *, only_window: bool = True) -> "Arrangement":
        """Groups the layers of an architecture.

        Args:
            only_window: whether sliding-window layers cache only their window. A drafter turns this off, since its
                cache can be cut back to an earlier length only if it has every token.
        """
        members: dict[Memory, list[int]] = {}
        for number, layer in enumerate(architecture.layers):
            if layer.mixer.kv_source_layer is None:
                memory = layer.mixer.memory(architecture, only_window=only_window)
                members.setdefault(memory, []).append(number)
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
        """Returns the part of `cache` that a layer reads, and the layer's index among those with its kind of cache."""
        group, layers = next(
            (group, layers) for group, layers in enumerate(self.members.values()) if layer in layers
        )
        index = layers.index(layer)
        if cache is None:
            return None, index
        return groups(cache)[group].for_layer(index), index

    def stack(self, by_layer: Sequence[PyTree], dtype: DTypeLike) -> PyTree:
        """Stacks the layers' new keys and values, or recurrent updates, into one set for each kind of cache."""
        members = self.members.items()
        return _joined(
            [
                memory.stack([by_layer[layer] for layer in layers], dtype)
                for memory, layers in members
            ]
        )


def _joined(parts: list[PyTree]) -> PyTree:
    return parts[0] if len(parts) == 1 else tuple(parts)
