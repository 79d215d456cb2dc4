"""Which request runs in which slot of the batch."""

import heapq

from mcsd_jax.engine.generation import Generation


class SlotTable:
    """Hands out the slots of one batch, lowest first.

    Attributes:
        running: the request in each slot that is taken, oldest first.
    """

    def __init__(self, slots: int) -> None:
        self.running: dict[int, Generation] = {}
        self._slot_by_id: dict[int, int] = {}
        self._free = list(range(slots))  # This is a heap.

    @property
    def has_free_slot(self) -> bool:
        return bool(self._free)

    def take(self, generation: Generation) -> int:
        """Gives a request a free slot, and returns the slot."""
        slot = heapq.heappop(self._free)
        self.running[slot] = generation
        self._slot_by_id[generation.id] = slot
        return slot

    def release(self, id: int) -> int | None:
        """Frees a request's slot, and returns the slot, or None if the request had none."""
        slot = self._slot_by_id.pop(id, None)
        if slot is not None:
            del self.running[slot]
            heapq.heappush(self._free, slot)
        return slot
