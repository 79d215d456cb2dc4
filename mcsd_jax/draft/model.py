"""Drafting with a small model, one level of the tree per call."""

import dataclasses
import functools
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from mcsd_jax.categorical import draw_several
from mcsd_jax.draft.base import Context
from mcsd_jax.draft.schedule import PREVIOUS, ROOT, Schedule
from mcsd_jax.draft.stopping import Stopping
from mcsd_jax.keys import Purpose, uniforms
from mcsd_jax.models.cache import Cache, KeyValues, Pending
from mcsd_jax.models.prefill import prefill
from mcsd_jax.models.protocol import Model, feed
from mcsd_jax.proposal import Drawing, Kind, Proposal
from mcsd_jax.sampling import Sampling, fit_vocabulary, policy_logits
from mcsd_jax.tree import Tree

PyTree = TypeVar("PyTree")


class _Nodes(NamedTuple):
    """Some nodes of each row, numbered as `Schedule` does."""

    tokens: Int[Array, "batch nodes"]
    kinds: Int[Array, "batch nodes"]
    positions: Int[Array, "batch nodes"]
    ancestors: Bool[Array, "batch nodes all_nodes"]
    confidence: Float[Array, "batch nodes"]  # the parent's `q` at this token, and 0 if void
    reach: Float[Array, "batch nodes"]  # the predicted chance that the parent is accepted


class _Growth(NamedTuple):
    """The trees after `level` draft calls."""

    level: Int[Array, ""]
    growing: Bool[Array, "batch"]
    nodes: _Nodes
    q: Float[Array, "batch nodes vocab"]
    entries: KeyValues


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ModelDrafter:
    """Grows `tree` with `model`. Its state is the model's cache, which holds all but each row's last two tokens."""

    model: Model
    stopping: Stopping | None
    tree: Tree = dataclasses.field(metadata={"static": True})
    drawing: Drawing = dataclasses.field(metadata={"static": True})
    vocab_size: int = dataclasses.field(metadata={"static": True})  # the target's

    @property
    def size(self) -> int:
        return self.tree.size

    @property
    def depth(self) -> int:
        return self.tree.depth

    @property
    def adaptive(self) -> bool:
        return self.stopping is not None

    def init(self, tokens: Int[Array, "batch width"], lengths: Int[Array, "batch"], capacity: int) -> Cache:
        return prefill(self.model, tokens, self._cached(lengths), capacity)

    def propose(self, cache: Cache, context: Context) -> tuple[Proposal, KeyValues]:
        schedule = Schedule.of(self.tree)
        batch, room = len(context.lengths), ROOT + self.size + max(schedule.fed, schedule.used.shape[1])
        start = _Growth(
            level=jnp.zeros((), jnp.int32),
            growing=context.active & (context.lengths <= self.model.context_length),
            nodes=_seed(context, room),
            q=jnp.zeros((batch, room, self.vocab_size), jnp.float32),
            entries=cache.blank(room),
        )
        # A loop compiles the model once whatever the depth, and lets every row stop early.
        end = jax.lax.while_loop(
            lambda growth: (growth.level < self.depth) & growth.growing.any(),
            functools.partial(self._grow, schedule, cache, context),
            start,
        )
        tree = slice(ROOT, ROOT + self.size)
        proposal = Proposal(
            tokens=end.nodes.tokens[:, tree],
            parents=jnp.broadcast_to(jnp.array(self.tree.parents, jnp.int32), (batch, self.size)),
            kinds=end.nodes.kinds[:, tree],
            ancestors=end.nodes.ancestors[:, tree, tree],
            q=end.q[:, tree],
        )
        return proposal, end.entries

    def commit(
        self,
        cache: Cache,
        entries: KeyValues,
        context: Context,
        path: Int[Array, "batch depth+1"],
        emitted: Int[Array, "batch"],
        hidden: Any,
    ) -> Cache:
        from_root = path + ROOT
        from_previous = jnp.roll(from_root, 1, axis=1).at[:, 0].set(PREVIOUS)
        kept = entries.take(jnp.where(context.lengths[:, None] > 1, from_previous, from_root))
        return cache.append(kept, self._cached(context.lengths + emitted) - cache.lengths)

    def _cached(self, lengths: Int[Array, "batch"]) -> Int[Array, "batch"]:
        return (lengths - 2).clip(0, self.model.context_length)

    def _grow(self, schedule: Schedule, cache: Cache, context: Context, growth: _Growth) -> _Growth:
        """Feed one level to the model, and hang the next one from it."""
        level = growth.level
        start, child_start = (jnp.asarray(schedule.starts)[index] for index in (level, level + 1))
        parents, ranks, used = (
            jnp.asarray(table)[level] for table in (schedule.parents, schedule.ranks, schedule.used)
        )
        numbers = jnp.arange(growth.q.shape[1])

        fed = _window(growth.nodes, start, schedule.fed, axis=1)
        pending = Pending(growth.entries, growth.nodes.positions, fed.ancestors & (numbers < start))
        mask = _window(fed.ancestors, start, schedule.fed, axis=2) | jnp.eye(schedule.fed, dtype=bool)
        hidden, entries = feed(self.model, fed.tokens, fed.positions, mask, dataclasses.replace(cache, pending=pending))
        q = draft_distribution(self.model.logits(hidden), context.sampling, self.vocab_size)

        tokens, found = self._draw(schedule, context, level, q)
        fertile = (fed.kinds != Kind.VOID) & (fed.positions < self.model.context_length) & (q.sum(-1) > 0)
        live = used & growth.growing[:, None] & fertile[:, parents] & found[:, parents, ranks]
        tokens = tokens[:, parents, ranks]
        survival = fed.reach
        if self.stopping is not None:
            survival *= jnp.where(level == 0, 1.0, self.stopping.predict(hidden, fed.confidence, context))
        children = _Nodes(
            tokens=tokens,
            kinds=jnp.where(live, jnp.where(context.sampling.greedy[:, None], Kind.FIXED, Kind.SAMPLED), Kind.VOID),
            positions=fed.positions[:, parents] + 1,
            ancestors=fed.ancestors[:, parents] | (numbers == child_start + jnp.arange(len(used))[:, None]),
            confidence=jnp.where(live, q[jnp.arange(len(q))[:, None], parents, tokens], 0.0),
            reach=jnp.where(live, survival[:, parents], 0.0),
        )
        growing = live.any(-1)
        if self.stopping is not None:
            growing &= self.stopping.goes_on(level + 1, survival, children.reach * children.confidence, context)
        return _Growth(
            level=level + 1,
            growing=growing,
            nodes=_write(growth.nodes, children, child_start, axis=1),
            q=_write(growth.q, q, start, axis=1),
            entries=_write(growth.entries, cache.encode(entries), start, axis=3),
        )

    def _draw(
        self, schedule: Schedule, context: Context, level: Int[Array, ""], q: Float[Array, "batch fed vocab"]
    ) -> tuple[Int[Array, "batch fed children"], Bool[Array, "batch fed children"]]:
        """Candidate children of every node fed: top picks in greedy rows, and draws from `q` in the others."""
        shape = (schedule.fed, schedule.most_children)
        draw = functools.partial(draw_several, replace=self.drawing is Drawing.WITH_REPLACEMENT)

        def draw_row(q: Array, key: Array, round_: Array, greedy: Array) -> tuple[Array, Array]:
            numbers = uniforms(key, round_, Purpose.DRAFT, shape[0] * shape[1], first=level * shape[0] * shape[1])
            return jax.vmap(draw)(q, numbers.reshape(*shape, 2), jnp.full(shape, greedy))

        return jax.vmap(draw_row)(q, context.keys, context.rounds, context.sampling.greedy)


def draft_distribution(
    logits: Float[Array, "batch nodes draft_vocab"], sampling: Sampling, vocab_size: int
) -> Float[Array, "batch nodes vocab"]:
    """`q`, or zeros where it is not finite. Greedy rows get the plain softmax, which ranks their picks."""
    plain = Sampling().for_batch(len(logits))
    sampling = jax.tree.map(lambda off, value: jnp.where(sampling.greedy, off, value), plain, sampling)
    q = jax.nn.softmax(policy_logits(fit_vocabulary(logits.astype(jnp.float32), vocab_size), sampling))
    return jnp.where(jnp.isfinite(q.sum(-1, keepdims=True)), q, 0.0)


def _seed(context: Context, room: int) -> _Nodes:
    """Each row's last two tokens, then void nodes."""
    numbers = jnp.arange(room, dtype=jnp.int32)
    positions = context.lengths[:, None] - 1 - ROOT + numbers
    is_root = jnp.broadcast_to(numbers == ROOT, positions.shape)
    sees_previous = is_root[:, :, None] & (numbers == PREVIOUS) & (context.lengths > 1)[:, None, None]
    return _Nodes(
        tokens=jnp.take_along_axis(context.tokens, positions.clip(0), axis=1, mode="clip"),
        kinds=jnp.where(is_root, Kind.FIXED, Kind.VOID).astype(jnp.int32),
        positions=positions,
        ancestors=jnp.eye(room, dtype=bool) | sees_previous,
        confidence=is_root.astype(jnp.float32),
        reach=is_root.astype(jnp.float32),
    )


def _window(arrays: PyTree, start: Array, size: int, axis: int) -> PyTree:
    return jax.tree.map(lambda array: jax.lax.dynamic_slice_in_dim(array, start, size, axis), arrays)


def _write(arrays: PyTree, updates: PyTree, start: Array, axis: int) -> PyTree:
    return jax.tree.map(
        lambda array, update: jax.lax.dynamic_update_slice_in_dim(array, update.astype(array.dtype), start, axis),
        arrays,
        updates,
    )
