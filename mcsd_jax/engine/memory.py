"""Chooses batch sizes that fit in memory, and refuses a batch that would not fit before anything is allocated."""

import itertools
from collections.abc import Callable, Sequence

from mcsd_jax.core.arrays import power_of_two, whole_number
from mcsd_jax.decode.decoder import Decoder
from mcsd_jax.decode.plan import Plan
from mcsd_jax.engine.footprint import Counter
from mcsd_jax.engine.shapes import MIN_CAPACITY
from mcsd_jax.kernels import hardware
from mcsd_jax.models.protocol import Model, devices_of, placement_of, platform_of
from mcsd_jax.planning.planner import Planner
from mcsd_jax.system.errors import InputError
from mcsd_jax.system.hosts import agreed

MOST_SLOTS = 4096
_PREFIX_SHARE = 1 / 8  # The prefix cache may take this much of the free memory.


def slots_for(
    planner: Planner,
    asked: int | None,
    capacity: int,
    *,
    rows: int = MOST_SLOTS,
    name: str = "slots",
) -> int:
    """Returns the batch size: `asked` if given, or else the device's default, halved until it fits in memory.

    The default also leaves room for the prefix cache.

    Args:
        rows: how many requests there are, if that is known. More slots than that would stay idle.
        name: what an error calls `asked`.
    """
    if asked is not None:
        return min(whole_number(asked, name, least=1, most=MOST_SLOTS), power_of_two(rows))
    target = planner.target
    slots = min(
        platform_of(target).default_batch * placement_of(target).data_ways, power_of_two(rows)
    )
    counter = Counter(target, planner.drafter, platform_of(target))
    while slots > 1 and not _fits_beside_prefixes(counter, slots, capacity):
        slots //= 2
    return slots


def prefill_rows_for(decoder: Decoder, slots: int, capacity: int, most: int) -> int:
    """Returns how many prompts may be prefilled side by side: `most`, halved until they fit beside the batch."""
    counter = Counter.of(decoder, platform_of(decoder.target))
    prefill_rows = most
    while prefill_rows > 1 and not _fits_beside_prefixes(counter, slots, capacity, prefill_rows):
        prefill_rows //= 2
    return prefill_rows


def rows_that_can_move(counter: Counter, capacities: Sequence[int], growth: float) -> int:
    """Returns how many rows' KV caches fit in memory as copies, while the batch is replaced by one of another size.

    Args:
        growth: the bytes by which the new batch is larger than the old one.
    """
    room = _free(counter.target) - max(growth, 0)
    return agreed(
        sum(held <= room for held in itertools.accumulate(map(counter.row_bytes, capacities)))
    )


def prefix_bytes(target: Model) -> int:
    """Returns the default limit of the prefix cache, in bytes on each device."""
    mebibytes = int(_free(target) * _PREFIX_SHARE) >> 20
    return agreed(mebibytes) << 20


def slots_and_plan(
    planner: Planner,
    slots: int,
    capacity: int,
    plan_for: Callable[[int], Plan],
    *,
    may_shrink: bool,
) -> tuple[int, Plan]:
    """Returns a batch size that fits in memory, and the plan for that size.

    `slots_for` had to guess the tree's size. With `may_shrink`, `slots` is halved until the real plan fits.
    """
    plan = plan_for(slots)
    while may_shrink and slots > 1 and not fits(planner.decoder(plan, 1), slots, capacity):
        slots //= 2
        plan = plan_for(slots)
    return slots, plan


def fits(decoder: Decoder, slots: int, capacity: int) -> bool:
    """Returns whether that many rows fit the free memory, with one prompt being prefilled beside them."""
    counter = Counter.of(decoder, platform_of(decoder.target))
    return bool(agreed(_needed(counter, slots, capacity) <= _free(decoder.target)))


def check_fits(decoder: Decoder, slots: int, capacity: int) -> None:
    if not fits(decoder, slots, capacity):
        counter = Counter.of(decoder, platform_of(decoder.target))
        needed = _needed(counter, slots, capacity)
        free = _free(decoder.target)
        raise InputError(
            f"a batch of {slots} with room for {capacity} tokens and {counter.nodes} nodes a row needs "
            f"{needed / 1e9:.1f} GB, and the limit is the {free / 1e9:.1f} GB free; use a smaller batch, tree or "
            f"max_new_tokens{hardware.pool_advice(devices_of(decoder.target)[0])}"
        )


def _fits_beside_prefixes(
    counter: Counter, slots: int, capacity: int, prefill_rows: int = 1
) -> bool:
    room = (1 - _PREFIX_SHARE) * _free(counter.target)
    return bool(agreed(_needed(counter, slots, capacity, prefill_rows) <= room))


def _needed(counter: Counter, slots: int, capacity: int, prefill_rows: int = 1) -> float:
    earlier_capacity = capacity // 2 if capacity > MIN_CAPACITY else 0
    return counter.footprint(
        slots, capacity, prefill_rows=prefill_rows, earlier_capacity=earlier_capacity
    ).total


def _free(target: Model) -> float:
    """Returns the free bytes on each device. CPUs share the host's memory."""
    devices = hardware.local(devices_of(target))
    reported = [hardware.free_memory(device) for device in devices]
    stated = [free for free in reported if free is not None]
    return min(stated) if stated else hardware.free_host_memory() / len(devices)
