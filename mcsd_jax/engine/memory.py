"""How many rows fit, so that a batch which cannot is refused before it exhausts memory."""

import math
from typing import Any

import jax

from mcsd_jax.core.arrays import whole_number
from mcsd_jax.decode.decoder import Decoder
from mcsd_jax.draft.base import Drafter
from mcsd_jax.engine.batches import bucket
from mcsd_jax.kernels import hardware
from mcsd_jax.models.cache.groups import groups
from mcsd_jax.models.prefill import Observer
from mcsd_jax.models.protocol import Model, devices_of, placement_of, platform_of
from mcsd_jax.system.errors import InputError
from mcsd_jax.system.hosts import agreed

MAX_BATCH = 4096
_ARRAYS_PER_NODE = 3  # over the vocabulary: logits, `p` and `q`
_USUAL_NODES = 32


def batch_size_for(
    target: Model, draft: Model | Drafter | None, asked: int | None, *, rows: int, slots: int, scale: int = 1
) -> int:
    """The size that was asked for, or `scale` times the device's usual one, halved until it fits with room to spare."""
    if asked is not None:
        if whole_number(asked, "batch_size", least=1) > MAX_BATCH:
            raise InputError(f"batch_size must be at most {MAX_BATCH}, which is the limit; got {asked}")
        batch = min(asked, bucket(rows))
        _check(target, draft, batch, 1, slots)
        return batch
    batch = min(scale * platform_of(target).default_batch * placement_of(target).data_ways, bucket(rows))
    while batch > 1 and agreed(2 * _needed(target, draft, batch, _USUAL_NODES, slots) > _free(target)):
        batch //= 2
    return batch


def prefix_bytes(target: Model) -> int:
    """What a cache of prefixes may take on each device, unless the user says."""
    return agreed(int(_free(target) / 8) >> 20) << 20


def check_tree(decoder: Decoder, draft: Model | Drafter | None, batch: int, slots: int) -> None:
    """Without tree attention, each leaf has a cache of its own."""
    copies = 1 + len(decoder.separate_leaves or ())
    _check(decoder.target, draft, batch, decoder.drafter.size, slots, copies)


def _check(target: Model, draft: Model | Drafter | None, batch: int, nodes: int, slots: int, copies: int = 1) -> None:
    needed, free = _needed(target, draft, batch, nodes, slots, copies), _free(target)
    if agreed(needed > free):
        raise InputError(
            f"a batch of {batch} with {slots} cache slots and {nodes} nodes a row needs {needed / 1e9:.1f} GB or more, "
            f"and the limit is the {free / 1e9:.1f} GB free; use a smaller batch, tree or max_new_tokens"
        )


def _needed(target: Model, draft: Model | Drafter | None, batch: int, nodes: int, slots: int, copies: int = 1) -> float:
    """The least bytes on each device, with that many `copies` of the target's cache."""
    logits = 4 * _ARRAYS_PER_NODE * nodes * target.vocab_size * math.ceil(batch / placement_of(target).data_ways)
    own = getattr(draft, "expander", draft)
    drafts = 0 if own is None else _cache_bytes(own, batch, slots)
    return logits + copies * _cache_bytes(target, batch, slots) + drafts


def _cache_bytes(owner: Any, batch: int, slots: int) -> float:
    empty = owner.init if isinstance(owner, Observer) else owner.init_cache
    placement = placement_of(owner)
    with placement.auto_context():
        row = sum(group.bytes_per_row(slots) for group in groups(jax.eval_shape(lambda: empty(1, 1))))
    ways = placement.model_ways if "heads" in placement.split else 1  # heads that do not divide are replicated
    return math.ceil(batch / placement.data_ways) * row / ways


def _free(target: Model) -> float:
    """On each device. CPUs share the host's memory."""
    devices = hardware.local(devices_of(target))
    stated = [free for device in devices if (free := hardware.free_memory(device)) is not None]
    return min(stated) if stated else hardware.free_host_memory() / len(devices)
