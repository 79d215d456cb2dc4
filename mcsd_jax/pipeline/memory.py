"""How many rows fit, so that a batch which cannot is refused before it exhausts memory."""

import math

import jax

from mcsd_jax.arrays import whole_number
from mcsd_jax.decode.decoder import Decoder
from mcsd_jax.kernels import hardware
from mcsd_jax.models.protocol import Model, devices_of, placement_of, platform_of
from mcsd_jax.pipeline.batches import bucket
from mcsd_jax.sharding import agreed

MAX_BATCH = 4096
_ARRAYS_PER_NODE = 3  # over the vocabulary: logits, `p` and `q`
_USUAL_NODES = 32


def batch_size_for(
    target: Model, draft: Model | None, asked: int | None, *, rows: int, slots: int, scale: int = 1
) -> int:
    """The size that was asked for, or `scale` times the device's usual one, halved until it fits with room to spare."""
    if asked is not None:
        if whole_number(asked, "batch_size", least=1) > MAX_BATCH:
            raise ValueError(f"batch_size must be at most {MAX_BATCH}, which is the limit; got {asked}")
        batch = min(asked, bucket(rows))
        _check(target, draft, batch, 1, slots)
        return batch
    batch = min(scale * platform_of(target).default_batch * placement_of(target).data_ways, bucket(rows))
    while batch > 1 and agreed(2 * _needed(target, draft, batch, _USUAL_NODES, slots) > _free(target, draft)):
        batch //= 2
    return batch


def check_tree(decoder: Decoder, batch: int, slots: int) -> None:
    """Without tree attention, each leaf has a cache of its own."""
    copies = 1 + len(decoder.separate_leaves or ())
    _check(decoder.target, None, batch, decoder.drafter.size, slots * copies)


def _check(target: Model, draft: Model | None, batch: int, nodes: int, slots: int) -> None:
    needed, free = _needed(target, draft, batch, nodes, slots), _free(target, draft)
    if agreed(needed > free):
        raise ValueError(
            f"a batch of {batch} with {slots} cache slots and {nodes} nodes a row needs {needed / 1e9:.1f} GB or more, "
            f"and the limit is the {free / 1e9:.1f} GB free; use a smaller batch, tree or max_new_tokens"
        )


def _needed(target: Model, draft: Model | None, batch: int, nodes: int, slots: int) -> float:
    """The least bytes on each device."""
    row = 4.0 * _ARRAYS_PER_NODE * nodes * target.vocab_size
    for model in (target,) if draft is None else (target, draft):
        with placement_of(model).auto_context():
            slot = jax.eval_shape(lambda model=model: model.init_cache(1, 1).blank(1))
        row += 2 * slots * slot.keys.size * slot.keys.dtype.itemsize / placement_of(model).model_ways
    return math.ceil(batch / placement_of(target).data_ways) * row


def _free(target: Model, draft: Model | None) -> float:
    if (free := hardware.free_memory(hardware.local(devices_of(target))[0])) is not None:
        return free
    return hardware.host_memory() - sum(getattr(leaf, "nbytes", 0) for leaf in jax.tree.leaves((target, draft)))
