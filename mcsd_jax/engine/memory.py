"""How many rows fit, so that a batch which cannot is refused before it exhausts the memory."""

import functools
import math
from collections.abc import Callable

import jax
from jaxtyping import PyTree

from mcsd_jax.core.arrays import power_of_two, whole_number
from mcsd_jax.core.sharding import Placement
from mcsd_jax.decode.decoder import Decoder
from mcsd_jax.draft.base import Drafter
from mcsd_jax.kernels import hardware
from mcsd_jax.models.cache.groups import groups
from mcsd_jax.models.protocol import Model, devices_of, placement_of, platform_of
from mcsd_jax.planning.planner import Planner
from mcsd_jax.system.errors import InputError
from mcsd_jax.system.hosts import agreed

MOST_SLOTS = 4096
_ARRAYS_PER_NODE = 3  # Each node has logits, `p` and `q`, all as long as the vocabulary.
_USUAL_NODES = 32


def slots_for(
    planner: Planner, asked: int | None, capacity: int, *, rows: int = MOST_SLOTS, name: str = "slots"
) -> int:
    """Returns the slots that were `asked` for, or the device's usual number, halved until it fits with room to spare.

    Args:
        rows: how many requests there are, if that is known. More slots than that would stay idle.
        name: what an error calls `asked`.
    """
    if asked is not None:
        return min(whole_number(asked, name, least=1, most=MOST_SLOTS), power_of_two(rows))
    target = planner.target
    slots = min(platform_of(target).default_batch * placement_of(target).data_ways, power_of_two(rows))
    needed = functools.partial(_needed, target, planner.drafter, nodes=_USUAL_NODES, capacity=capacity)
    while slots > 1 and agreed(2 * needed(slots) > _free(target)):
        slots //= 2
    return slots


def prefix_bytes(target: Model) -> int:
    """Returns what the prefix cache may take on each device, unless the user says."""
    return agreed(int(_free(target) / 8) >> 20) << 20


def check_fits(decoder: Decoder, slots: int, capacity: int) -> None:
    """Raises unless that many rows fit the free memory. Without tree attention, each leaf has a cache of its own."""
    nodes, copies = decoder.drafter.size, 1 + len(decoder.separate_leaves or ())
    needed, free = _needed(decoder.target, decoder.drafter, slots, nodes, capacity, copies), _free(decoder.target)
    if agreed(needed > free):
        raise InputError(
            f"a batch of {slots} with room for {capacity} tokens and {nodes} nodes a row needs {needed / 1e9:.1f} GB "
            f"or more, and the limit is the {free / 1e9:.1f} GB free; use a smaller batch, tree or max_new_tokens"
        )


def _needed(target: Model, drafter: Drafter | None, slots: int, nodes: int, capacity: int, copies: int = 1) -> float:
    """Returns the least bytes on each device, with that many `copies` of the target's cache."""
    placement = placement_of(target)
    logits = 4 * _ARRAYS_PER_NODE * nodes * target.vocab_size * math.ceil(slots / placement.data_ways)
    needed = logits + copies * _cache_bytes(target.init_cache, placement, slots, capacity)
    if drafter is None:
        return needed
    return needed + _cache_bytes(drafter.init, placement_of(drafter.state_owner), slots, capacity)


def _cache_bytes(empty: Callable[[int, int], PyTree], placement: Placement, slots: int, capacity: int) -> float:
    with placement.auto_context():
        row = sum(group.bytes_per_row(capacity) for group in groups(jax.eval_shape(lambda: empty(1, 1))))
    ways = placement.model_ways if "heads" in placement.split else 1  # Heads that do not divide are replicated.
    return math.ceil(slots / placement.data_ways) * row / ways


def _free(target: Model) -> float:
    """Returns the free bytes on each device. CPUs share the host's memory."""
    devices = hardware.local(devices_of(target))
    stated = [free for device in devices if (free := hardware.free_memory(device)) is not None]
    return min(stated) if stated else hardware.free_host_memory() / len(devices)
