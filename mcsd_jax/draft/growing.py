"""`TreeDrafter`: grows a tree one level at a time, with logits from an `Expander` and choices from a `Shape`."""

import dataclasses
import functools
from typing import NamedTuple, TypeVar

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PyTree

from mcsd_jax.core.arrays import take_by_row
from mcsd_jax.core.proposal import Kind, Proposal
from mcsd_jax.core.sampling import Prefix, node_prefixes
from mcsd_jax.core.subset import columns_of, widened
from mcsd_jax.draft.base import Drafter
from mcsd_jax.draft.context import Context, Drawn
from mcsd_jax.draft.shapes.base import PREVIOUS, ROOT, Level, Nodes, Shape
from mcsd_jax.draft.sources.base import Expander, Frontier
from mcsd_jax.kernels.platforms import by_platform
from mcsd_jax.models.prefill import Observer, Seen
from mcsd_jax.models.protocol import backbone
from mcsd_jax.models.source import Source

Arrays = TypeVar("Arrays")


class _Draws(NamedTuple):
    """The candidate children of some nodes, with the statistics by which a `Shape` chooses among them.

    `confidence` is the draft's probability for each child. `Level` explains `sharpness` and `q`.
    """

    tokens: Int[Array, "batch nodes children"]
    kinds: Int[Array, "batch nodes children"]
    confidence: Float[Array, "batch nodes children"]
    sharpness: Float[Array, "batch nodes 1"]
    q: Float[Array, "batch nodes covered"]


class _Growth(NamedTuple):
    """What the drafting loop carries from level to level.

    Attributes:
        level: the number of draft calls so far.
        growing: the rows that have not stopped drafting.
        calls: the draft calls that each row has needed.
        nodes: every node drafted so far, with padding in the space for later levels.
        q: the draft's distribution at each node that the `Expander` has run on. If all nodes of a level have the same
            children, it has one entry for each level.
        work: the `Expander`'s scratch arrays for those nodes, such as their keys and values.
    """

    level: Int[Array, ""]
    growing: Bool[Array, "batch"]
    calls: Int[Array, "batch"]
    nodes: Nodes
    q: Float[Array, "batch entries covered"]
    work: PyTree


class _TreeWork(NamedTuple):
    """What `observe` needs in order to commit the accepted path to the drafter's state.

    `work` is the `Expander`'s scratch arrays, such as keys and values. `buffer_indices` is each proposed node's index
    in them.
    """

    work: PyTree
    buffer_indices: Int[Array, "batch size"]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class TreeDrafter(Drafter):
    """Grows a tree level by level, from the logits that an `Expander`, such as a draft model, gives for each node.

    `shape` decides which candidates are kept. It is filled in from the plan's `tree`.
    """

    expander: Expander
    shape: Shape = None  # type: ignore[assignment]
    shapes_itself = False

    @property
    def size(self) -> int:
        return self.shape.size

    @property
    def depth(self) -> int:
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
        return TreeDrafter(
            expander if vocabulary is None else expander.with_first_tokens(vocabulary), self.shape
        )

    @property
    def source(self) -> Source:
        """The name and config of the checkpoint that the drafter's weights came from."""
        return backbone(self.expander).source

    def init(self, batch: int, capacity: int) -> PyTree:
        return self.expander.init(batch, capacity)

    def observe(self, state: PyTree, seen: Seen) -> PyTree:
        if seen.path is not None:
            seen = seen._replace(
                path=take_by_row(seen.work.buffer_indices, seen.path), work=seen.work.work
            )
        return self.expander.observe(state, seen)

    def propose(self, state: PyTree, context: Context) -> tuple[Proposal, _TreeWork]:
        lengths = context.text.length
        subset = self.expander.subset
        depth = min(self.depth, self.expander.most_depth or self.depth)
        work = self.expander.begin(state, context, self.depth, self.shape.fed)
        shared_logits = self.expander.logits_by_level(work) if context.ignores_paths else None
        if shared_logits is None:
            by_level = None
            covered = context.target.vocab_size if subset is None else len(subset.ids)
            q = jnp.zeros((len(lengths), self.depth * self.shape.fed, covered), jnp.float32)
        else:
            by_level, q = self._draw_by_level(shared_logits, context)
        max_nodes = int(self._starts[-1]) + max(self.shape.fed, *self.shape.widths)
        start = _Growth(
            level=jnp.zeros((), jnp.int32),
            growing=context.active & (lengths <= self._context_length),
            calls=jnp.zeros_like(lengths),
            nodes=_initial_nodes(context.text, max_nodes),
            q=q,
            work=work,
        )
        grow = functools.partial(self._grow, state, context, by_level)

        def grown(is_loop: bool) -> _Growth:
            # A `while_loop` compiles the model once whatever the depth, and ends as soon as every row has stopped
            # drafting.
            if is_loop:
                return jax.lax.while_loop(
                    lambda growth: (growth.level < depth) & growth.growing.any(), grow, start
                )
            return jax.lax.fori_loop(0, depth, lambda _, growth: grow(growth), start, unroll=True)

        # On an accelerator, each iteration of a loop waits for the host. If every level's tokens were drawn beforehand,
        # as with DFlash, a level costs less than that wait, so the loop is unrolled.
        end = by_platform(lambda platform: platform.cheap_loops or by_level is None, grown)
        kept = self.shape.keep(end.nodes)
        nodes = take_by_row(end.nodes, kept)
        # A node that the draft network never ran on has no entry in its buffers, and gets index 0. Such a node has no
        # children, so that entry is never used.
        kept_indices = self._buffer_indices(kept)
        is_parent = nodes.parents[..., None] == kept[:, None]
        parents = is_parent.argmax(-1).astype(jnp.int32).at[:, 0].set(-1)
        q_indices = kept_indices if by_level is None else kept_indices // self.shape.fed
        proposal = Proposal(
            tokens=nodes.tokens,
            parents=parents,
            kinds=nodes.kinds,
            ancestors=jnp.take_along_axis(nodes.ancestors, kept[:, None], axis=2),
            q=widened(take_by_row(end.q, q_indices), subset),
            draft_calls=end.calls.clip(max=1) if self.expander.one_pass else end.calls,
            bounds=self.shape.bounds,
        )
        return proposal, _TreeWork(end.work, kept_indices)

    def _buffer_indices(self, nodes: Int[Array, "batch nodes"]) -> Int[Array, "batch nodes"]:
        """Returns each node's index in the `Expander`'s scratch buffer, which holds the nodes that it has run on."""
        return (nodes[..., None] == self._fed_nodes).argmax(-1)

    @property
    def _context_length(self) -> int:
        return self.expander.context_length or np.iinfo(np.int32).max

    @property
    def _starts(self) -> Int[np.ndarray, "depth+1"]:
        """The index of each level's first node, among all the nodes drafted in a round."""
        return np.cumsum([PREVIOUS, 2, *self.shape.widths[:-1]], dtype=np.int32)

    @property
    def _fed_nodes(self) -> Int[np.ndarray, "depth*fed"]:
        """The tree node at each index of the `Expander`'s scratch buffer, or -1 for padding.

        The buffer has `shape.fed` entries for each draft call.
        """
        nodes = self._starts[:-1, None] + np.arange(self.shape.fed, dtype=np.int32)
        return np.where(nodes < self._starts[1:, None], nodes, -1).ravel()

    def _draw_by_level(
        self, logits: Float[Array, "batch levels draft_vocab"], context: Context
    ) -> tuple[_Draws, Array]:
        """Draws the children of every level at once, for a drafter such as DFlash whose one pass gives all the logits.

        Growing the tree then needs no further pass over the vocabulary.
        """
        subset = self.expander.subset
        q = context.distribution(logits, subset=subset)
        drawn = context.draw(
            q, 0, self.shape.children, depth=jnp.arange(logits.shape[1]), subset=subset
        )
        return self._with_statistics(drawn, q, context), drawn.q

    def _with_statistics(
        self, drawn: Drawn, q: Float[Array, "batch nodes covered"], context: Context
    ) -> _Draws:
        # Under `coupled`, `drawn.q` includes the noise that the target samples with. It predicts acceptance better than
        # the plain `q`, so nodes are ranked by it.
        ranking = drawn.q if context.drawing.shares_noise else q
        columns = columns_of(drawn.tokens, self.expander.subset)
        confidence = jnp.take_along_axis(ranking, columns, axis=2, mode="clip")
        return _Draws(
            drawn.tokens, drawn.kinds, confidence, jnp.square(ranking).sum(-1, keepdims=True), q
        )

    def _grow(
        self, state: PyTree, context: Context, by_level: _Draws | None, growth: _Growth
    ) -> _Growth:
        """Grows the tree by one level: runs the `Expander` on the latest nodes, and draws children from its logits.

        If `by_level` is given, the children of every level were drawn beforehand, and are taken from there.
        """
        number = growth.level
        width = self.shape.fed
        subset = self.expander.subset
        start, next_start = (jnp.asarray(self._starts)[index] for index in (number, number + 1))
        fed = _window(growth.nodes, start, width, axis=1)

        fed_nodes = self._fed_nodes
        frontier = Frontier(
            tokens=fed.tokens,
            positions=fed.positions,
            mask=_window(fed.ancestors, start, width, axis=2) | jnp.eye(width, dtype=bool),
            slot=number * width,
            parent_slots=self._buffer_indices(fed.parents),
            slot_positions=growth.nodes.positions[:, fed_nodes],
            visible=fed.ancestors[..., fed_nodes] & (fed_nodes >= 0) & (fed_nodes < start),
            live=fed.live | (number == 0),
        )
        hidden, logits, work = self.expander.expand(state, growth.work, frontier, context)
        chex.assert_shape(logits, (*fed.tokens.shape, None), custom_message="an expander's logits")
        batch = len(fed.tokens)
        wanted = growth.growing[:, None] & fed.live & (fed.positions < self._context_length)
        if by_level is None:
            prefixes = functools.partial(
                node_prefixes,
                context.text,
                growth.nodes.tokens,
                growth.nodes.positions,
                fed.ancestors,
            )
            q = context.distribution(logits, prefixes, subset)
            drawn = context.draw(
                q,
                number,
                self.shape.children,
                child_counts=self.shape.child_counts(number),
                wanted=wanted,
                prefixes=prefixes,
                per_step=width * self.shape.children,
                subset=subset,
            )
            draws = self._with_statistics(drawn, q, context)
            stated_q = _write(growth.q, drawn.q, number * width, axis=1)
        else:
            draws = jax.tree.map(
                lambda levels: jnp.repeat(levels[:, number, None], width, axis=1), by_level
            )
            draws = draws._replace(kinds=jnp.where(wanted[..., None], draws.kinds, Kind.VOID))
            stated_q = growth.q
        embedded = self.expander.embed(draws.tokens.reshape(batch, -1))
        level = Level(
            number=number,
            fed=fed,
            hidden=hidden,
            q=widened(draws.q, subset),
            sharpness=draws.sharpness,
            estimated_acceptance=self.expander.acceptance(hidden),
            tokens=draws.tokens,
            live=draws.kinds != Kind.VOID,
            confidence=draws.confidence,
            embedded=embedded.reshape(*draws.tokens.shape, embedded.shape[-1]),
        )
        choice = self.shape.choose(level, context)

        parents = choice.candidates.clip(0) // self.shape.children
        flattened = [
            each.reshape(batch, -1) for each in (draws.tokens, draws.confidence, draws.kinds)
        ]
        tokens, confidence, kinds = take_by_row(flattened, choice.candidates)
        every_node = jnp.arange(fed.ancestors.shape[2])
        new_nodes = next_start + jnp.arange(parents.shape[1])[:, None]
        itself = every_node == new_nodes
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
            q=stated_q,
            work=work,
        )


def _initial_nodes(text: Prefix, room: int) -> Nodes:
    """Returns the node buffer with which a round starts: each row's last two tokens, and then empty places.

    The last token is the tree's root. The one before is there because the draft model may not have seen it yet.
    """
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
    return jax.tree.map(
        lambda array: jax.lax.dynamic_slice_in_dim(array, start, size, axis), arrays
    )


def _write(arrays: Arrays, updates: Arrays, start: Array, axis: int) -> Arrays:
    return jax.tree.map(
        lambda array, update: jax.lax.dynamic_update_slice_in_dim(
            array, update.astype(array.dtype), start, axis
        ),
        arrays,
        updates,
    )
