"""Growing a tree one level at a time: its draws, its shape and where it stops."""

import dataclasses
import functools
from typing import NamedTuple, TypeVar

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PyTree

from mcsd_jax.core.arrays import take_by_row
from mcsd_jax.core.proposal import Drawing, Kind, Proposal
from mcsd_jax.core.sampling import Prefix, node_prefixes
from mcsd_jax.core.subset import columns_of, widened
from mcsd_jax.draft.base import Drafter
from mcsd_jax.draft.context import Context
from mcsd_jax.draft.shapes.base import PREVIOUS, ROOT, Level, Nodes, Shape
from mcsd_jax.draft.sources.base import Expander, Frontier
from mcsd_jax.models.prefill import Observer, Seen
from mcsd_jax.models.protocol import backbone
from mcsd_jax.models.source import Source

Arrays = TypeVar("Arrays")


class _Growth(NamedTuple):
    """The trees after `level` draft calls. `q` and `work` have an entry for each node that any call may feed."""

    level: Int[Array, ""]
    growing: Bool[Array, "batch"]
    calls: Int[Array, "batch"]  # These are the draft calls that each row needed.
    nodes: Nodes
    q: Float[Array, "batch depth*fed covered"]
    work: PyTree


class _Work(NamedTuple):
    """The expander's work, and the index in it of each node that was proposed."""

    work: PyTree
    slots: Int[Array, "batch size"]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class TreeDrafter(Drafter):
    """Grows a tree from the logits of an `Expander`. Its `shape` is filled in from the plan's `tree`."""

    expander: Expander
    shape: Shape = None  # type: ignore[assignment]
    shapes_itself = False

    @property
    def size(self) -> int:  # type: ignore[override]
        return self.shape.size

    @property
    def depth(self) -> int:  # type: ignore[override]
        return len(self.shape.widths)

    @property
    def adaptive(self) -> bool:
        return self.shape.adaptive

    @property
    def layers(self) -> tuple[int, ...]:
        return self.expander.layers

    @property
    def state_owner(self) -> Observer:
        return self.expander

    def cheaper(self, bits: int | None, vocabulary: int | None) -> "TreeDrafter":
        expander = self.expander if bits is None else self.expander.quantized(bits)
        return TreeDrafter(expander if vocabulary is None else expander.with_first_tokens(vocabulary), self.shape)

    @property
    def source(self) -> Source:
        """Where the expander's weights came from."""
        return backbone(self.expander).source

    def init(self, batch: int, capacity: int) -> PyTree:
        return self.expander.init(batch, capacity)

    def observe(self, state: PyTree, seen: Seen) -> PyTree:
        if seen.path is not None:
            seen = seen._replace(path=take_by_row(seen.work.slots, seen.path), work=seen.work.work)
        return self.expander.observe(state, seen)

    def propose(self, state: PyTree, context: Context) -> tuple[Proposal, _Work]:
        slots, room = self.depth * self.shape.fed, int(self._starts[-1]) + max(self.shape.fed, *self.shape.widths)
        lengths, subset = context.text.length, self.expander.subset
        depth = min(self.depth, self.expander.most_depth or self.depth)
        start = _Growth(
            level=jnp.zeros((), jnp.int32),
            growing=context.active & (lengths <= self._context_length),
            calls=jnp.zeros_like(lengths),
            nodes=_seed(context.text, room),
            q=jnp.zeros(
                (len(lengths), slots, context.target.vocab_size if subset is None else len(subset.ids)), jnp.float32
            ),
            work=self.expander.begin(state, context, self.depth, self.shape.fed),
        )
        # A loop compiles the model once whatever the depth, and lets every row stop early.
        end = jax.lax.while_loop(
            lambda growth: (growth.level < depth) & growth.growing.any(),
            functools.partial(self._grow, state, context),
            start,
        )
        kept = self.shape.keep(end.nodes)
        nodes = take_by_row(end.nodes, kept)
        # A node that was never fed has no children, so nothing reads the index that it gets here.
        kept_slots = self._slots(kept)
        proposal = Proposal(
            tokens=nodes.tokens,
            parents=(nodes.parents[..., None] == kept[:, None]).argmax(-1).astype(jnp.int32).at[:, 0].set(-1),
            kinds=nodes.kinds,
            ancestors=jnp.take_along_axis(nodes.ancestors, kept[:, None], axis=2),
            q=widened(take_by_row(end.q, kept_slots), subset),
            draft_calls=end.calls.clip(max=1) if self.expander.one_pass else end.calls,
            bounds=self.shape.bounds,
        )
        return proposal, _Work(end.work, kept_slots)

    def _slots(self, nodes: Int[Array, "batch nodes"]) -> Int[Array, "batch nodes"]:
        return (nodes[..., None] == self._fed_nodes).argmax(-1)

    @property
    def _context_length(self) -> int:
        return self.expander.context_length or np.iinfo(np.int32).max

    @property
    def _starts(self) -> Int[np.ndarray, "depth+1"]:
        """The first node of each level."""
        return np.cumsum([PREVIOUS, 2, *self.shape.widths[:-1]], dtype=np.int32)

    @property
    def _fed_nodes(self) -> Int[np.ndarray, "depth*fed"]:
        """The node that is fed at each index of each call, and -1 for padding."""
        nodes = self._starts[:-1, None] + np.arange(self.shape.fed, dtype=np.int32)
        return np.where(nodes < self._starts[1:, None], nodes, -1).ravel()

    def _grow(self, state: PyTree, context: Context, growth: _Growth) -> _Growth:
        """Feeds one level to the expander, and draws the next level from its logits."""
        number, width, subset = growth.level, self.shape.fed, self.expander.subset
        start, next_start = (jnp.asarray(self._starts)[index] for index in (number, number + 1))
        fed = _window(growth.nodes, start, width, axis=1)

        frontier = Frontier(
            tokens=fed.tokens,
            positions=fed.positions,
            mask=_window(fed.ancestors, start, width, axis=2) | jnp.eye(width, dtype=bool),
            slot=number * width,
            parent_slots=self._slots(fed.parents),
            slot_positions=growth.nodes.positions[:, self._fed_nodes],
            visible=fed.ancestors[..., self._fed_nodes] & (self._fed_nodes >= 0) & (self._fed_nodes < start),
            live=fed.live | (number == 0),
        )
        hidden, logits, work = self.expander.expand(state, growth.work, frontier, context)
        chex.assert_shape(logits, (*fed.tokens.shape, None), custom_message="an expander's logits")
        prefixes = functools.partial(
            node_prefixes, context.text, growth.nodes.tokens, growth.nodes.positions, fed.ancestors
        )
        q = context.distribution(logits, prefixes, subset)
        drawn = context.draw(
            q,
            number,
            self.shape.children,
            child_counts=self.shape.child_counts(number),
            wanted=growth.growing[:, None] & fed.live & (fed.positions < self._context_length),
            prefixes=prefixes,
            per_step=width * self.shape.children,
            subset=subset,
        )
        q = drawn.q if context.drawing is Drawing.COUPLED else q  # The shape then ranks nodes by the noisy margins.
        embedded = self.expander.embed(drawn.tokens.reshape(len(q), -1))
        level = Level(
            number=number,
            fed=fed,
            hidden=hidden,
            q=q,
            prospect=self.expander.acceptance(hidden),
            live=drawn.kinds != Kind.VOID,
            confidence=jnp.take_along_axis(q, columns_of(drawn.tokens, subset), axis=2, mode="clip"),
            embedded=embedded.reshape(*drawn.tokens.shape, embedded.shape[-1]),
        )
        choice = self.shape.choose(level, context)

        parents = choice.candidates.clip(0) // self.shape.children
        flattened = [each.reshape(len(q), -1) for each in (drawn.tokens, level.confidence, drawn.kinds)]
        tokens, confidence, kinds = take_by_row(flattened, choice.candidates)
        itself = jnp.arange(fed.ancestors.shape[2]) == next_start + jnp.arange(parents.shape[1])[:, None]
        children = Nodes(
            tokens=tokens,
            kinds=jnp.where(choice.used, kinds, Kind.VOID),
            parents=start + parents,
            positions=take_by_row(fed.positions, parents) + 1,
            ancestors=take_by_row(fed.ancestors, parents) | itself,
            confidence=confidence,
            chance=choice.chance,
            reach=choice.reach,
            priority=choice.priority,
        )
        return _Growth(
            level=number + 1,
            growing=choice.goes_on & choice.used.any(-1),
            calls=growth.calls + growth.growing,
            nodes=_write(growth.nodes, children, next_start, axis=1),
            q=_write(growth.q, drawn.q, number * width, axis=1),
            work=work,
        )


def _seed(text: Prefix, room: int) -> Nodes:
    """Returns the nodes with which a round starts: each row's last two tokens, and then void nodes."""
    numbers = jnp.arange(room, dtype=jnp.int32)
    positions = text.length[:, None] - 1 - ROOT + numbers
    is_root = jnp.broadcast_to(numbers == ROOT, positions.shape)
    sees_previous = is_root[:, :, None] & (numbers == PREVIOUS) & (text.length > 1)[:, None, None]
    certain = is_root.astype(jnp.float32)
    return Nodes(
        tokens=jnp.take_along_axis(text.tokens, positions.clip(0), axis=1, mode="clip"),
        kinds=jnp.where(is_root, Kind.FIXED, Kind.VOID).astype(jnp.int32),
        parents=jnp.full_like(positions, PREVIOUS),
        positions=positions,
        ancestors=jnp.eye(room, dtype=bool) | sees_previous,
        confidence=certain,
        chance=certain,
        reach=certain,
        priority=certain,
    )


def _window(arrays: Arrays, start: Array, size: int, axis: int) -> Arrays:
    return jax.tree.map(lambda array: jax.lax.dynamic_slice_in_dim(array, start, size, axis), arrays)


def _write(arrays: Arrays, updates: Arrays, start: Array, axis: int) -> Arrays:
    return jax.tree.map(
        lambda array, update: jax.lax.dynamic_update_slice_in_dim(array, update.astype(array.dtype), start, axis),
        arrays,
        updates,
    )
