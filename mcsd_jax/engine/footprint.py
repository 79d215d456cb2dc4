"""A count of the memory that an engine holds on each device, besides the weights.

The temporaries are counted from shapes, so that nothing has to be compiled. `tests/gpu` holds the count to be at least
what XLA's GPU compiler plans.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
from jaxtyping import PyTree

from mcsd_jax.core.sharding import Placement
from mcsd_jax.decode.decoder import Decoder
from mcsd_jax.draft.base import Drafter
from mcsd_jax.kernels.options import compiler_options
from mcsd_jax.kernels.platforms import Platform, aligned
from mcsd_jax.kernels.quantized import Quantized
from mcsd_jax.models.cache.groups import groups
from mcsd_jax.models.prefill import prefill_chunk
from mcsd_jax.models.protocol import Model, placement_of
from mcsd_jax.models.transformer import Transformer

_USUAL_NODES = 32
_FLOAT32 = 4
# Each node of a draft tree needs this many float32 arrays of the vocabulary's size at once, under the verifier
# "coupled". Other verifiers need the second number, since they also hold the draft's and the target's distributions.
_VOCABULARY_ARRAYS_IF_COUPLED = 5
_VOCABULARY_ARRAYS = 8
_BYTES_PER_SCORE = 6  # Attention holds each score in float32, and its weight in 16 bits.
# A forward pass holds about this many float32 activations per token at the feed-forward width, and as many at the
# hidden width.
_ACTIVATIONS = 4
# XLA times each matmul on the device. For more tokens than this, it may find it faster to write a weight as floats.
_MAX_FUSED_TOKENS = 128
_WORKSPACE_BYTES = 96 << 20  # An accelerator's libraries take this as scratch space for matmuls.


class Footprint(NamedTuple):
    """The bytes that an engine needs on each device besides the weights, by purpose.

    Attributes:
        batch: the caches of the slots.
        waiting: the caches of the prompts that are being prefilled, or that wait for a slot.
        round, prefill: the temporaries of those two programs.
        move: the copies of the rows that move to this batch from another. Rows that find no room are prefilled again.
    """

    batch: float
    waiting: float
    round: float
    prefill: float
    move: float

    @property
    def total(self) -> float:
        """The peak bytes. A round, a prefill and a move of rows never overlap, so only the largest of them counts."""
        return self.batch + self.waiting + max(self.round, self.prefill, self.move)


@dataclasses.dataclass(frozen=True)
class Counter:
    """Estimates the device memory that a target, a drafter and a size of tree need.

    Attributes:
        nodes: the size of each row's tree.
        cache_copies: how many copies of the target's cache a round makes. Without tree attention, each leaf has one.
    """

    target: Model
    drafter: Drafter | None
    platform: Platform
    nodes: int = _USUAL_NODES
    is_coupled: bool = True
    cache_copies: int = 0

    @classmethod
    def of(cls, decoder: Decoder, platform: Platform) -> "Counter":
        is_coupled = decoder.verifier.drawing.shares_noise
        copies = len(decoder.separate_leaves or ())
        return cls(
            decoder.target, decoder.drafter, platform, decoder.drafter.size, is_coupled, copies
        )

    def footprint(
        self, slots: int, capacity: int, *, prefill_rows: int = 1, earlier_capacity: int = 0
    ) -> Footprint:
        """Estimates the memory for a batch of `slots` rows, whose KV caches have room for `capacity` tokens each.

        Args:
            prefill_rows: how many prompts are prefilled side by side.
            earlier_capacity: the capacity of a batch from which rows may be copied into this one, or 0 if none are.
        """
        capacity = aligned(capacity)  # A cache rounds its own up in the same way.
        rows = self._per_device(slots)
        row = self.row_bytes(capacity)
        arrays = _VOCABULARY_ARRAYS_IF_COUPLED if self.is_coupled else _VOCABULARY_ARRAYS
        round_: float = rows * self.nodes * arrays * _FLOAT32 * self.target.vocab_size
        round_ += rows * self.cache_copies * self._target_row_bytes(capacity)
        round_ += self._call_bytes(rows * self.nodes, capacity)
        # A prefill of several prompts stacks their KV caches, which makes one extra copy. On an accelerator, a prefill
        # also runs its first chunks in smaller caches, which add up to two thirds of another copy.
        copies = (prefill_rows > 1) + (
            2 / 3 if len(self.platform.stages(capacity, capacity)) > 1 else 0
        )
        prefill = copies * self._per_device(prefill_rows) * row
        chunk = prefill_chunk(self.target, self.platform, prefill_rows)
        prefill += self._call_bytes(self._per_device(prefill_rows) * chunk, capacity)
        move = rows * self.row_bytes(earlier_capacity) + row if earlier_capacity else 0
        return Footprint(
            batch=rows * row, waiting=prefill_rows * row, round=round_, prefill=prefill, move=move
        )

    def batch_bytes(self, slots: int, capacity: int) -> float:
        return self._per_device(slots) * self.row_bytes(capacity)

    def _call_bytes(self, tokens: int, capacity: int) -> float:
        """Returns the bytes of temporaries in one forward pass of the target on that many tokens."""
        # The new tokens' keys and values are held twice: for each layer alone, and stacked.
        entries = 2 * tokens * self._target_row_bytes(1)
        if not isinstance(self.target, Transformer):
            return entries
        architecture = self.target.architecture
        placement = self.target.placement
        activations = (
            tokens * _ACTIVATIONS * _FLOAT32 * (architecture.ff_width + architecture.width)
        )
        # On a CPU, attention reads the cache a block at a time, so the scores take next to no memory.
        if self.platform.cheap_loops:
            return entries + activations
        scores = tokens * capacity * _BYTES_PER_SCORE * architecture.heads / placement.ways("heads")
        is_fused = self._fuses and tokens <= _MAX_FUSED_TOKENS
        widened = 0 if is_fused else self._widened_bytes
        return entries + activations + scores + widened + _WORKSPACE_BYTES

    @functools.cached_property
    def _fuses(self) -> bool:
        return bool(compiler_options(self.target))

    @functools.cached_property
    def _widened_bytes(self) -> float:
        """The size of the largest quantised matrix as floats, which XLA writes out unless it fuses the matmul."""
        held = jax.tree.leaves(self.target, is_leaf=lambda leaf: isinstance(leaf, Quantized))
        sizes = (
            math.prod(each.shape) * each.dtype.itemsize
            for each in held
            if isinstance(each, Quantized)
        )
        return max(sizes, default=0) / placement_of(self.target).model_ways

    def _per_device(self, rows: int) -> int:
        return math.ceil(rows / placement_of(self.target).data_ways)

    def row_bytes(self, capacity: int) -> float:
        return self._target_row_bytes(capacity) + self._draft_row_bytes(capacity)

    @functools.cached_property
    def _target_row_bytes(self) -> Callable[[int], float]:
        return _cache_bytes(self.target.init_cache, placement_of(self.target))

    @functools.cached_property
    def _draft_row_bytes(self) -> Callable[[int], float]:
        if self.drafter is None:
            return lambda _: 0
        return _cache_bytes(self.drafter.init, placement_of(self.drafter.state_owner))


def _cache_bytes(
    empty: Callable[[int, int], PyTree], placement: Placement
) -> Callable[[int], float]:
    """Returns a function from a capacity to the bytes of one row on each device."""
    with placement.auto_context():
        parts = groups(jax.eval_shape(lambda: empty(1, 1)))
    ways = placement.ways("heads")  # Heads that do not divide are replicated.
    return lambda capacity: sum(group.bytes_per_row(capacity) for group in parts) / ways
