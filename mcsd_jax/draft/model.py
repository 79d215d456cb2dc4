"""Drafting with a small model, one level of the tree per call."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from mcsd_jax.core.categorical import draw_several, without_picks
from mcsd_jax.core.keys import Purpose, uniforms
from mcsd_jax.core.proposal import Drawing, Kind, Proposal
from mcsd_jax.core.sampling import Prefix, Sampling, fit_vocabulary, node_prefixes, policy_logits
from mcsd_jax.draft.base import Context
from mcsd_jax.draft.shape import PREVIOUS, ROOT, Level, Nodes, Shape
from mcsd_jax.models.cache.full import Cache, KeyValues, Pending
from mcsd_jax.models.prefill import causal, prefill
from mcsd_jax.models.protocol import Model, feed

PyTree = TypeVar("PyTree")


class _Growth(NamedTuple):
    """The trees after `level` draft calls. `q` and `entries` have a slot for each node that a call may feed."""

    level: Int[Array, ""]
    growing: Bool[Array, "batch"]
    calls: Int[Array, "batch"]  # those that each row needed
    nodes: Nodes
    q: Float[Array, "batch depth*fed vocab"]
    entries: KeyValues


class _Work(NamedTuple):
    """The keys and values of the nodes fed, and the slot among them of each node proposed."""

    entries: KeyValues
    slots: Int[Array, "batch size"]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ModelDrafter:
    """Grows `shape` with `model`. Its state is the model's cache, which holds all but each row's last two tokens."""

    model: Model
    shape: Shape
    drawing: Drawing = dataclasses.field(metadata={"static": True})
    vocab_size: int = dataclasses.field(metadata={"static": True})  # the target's

    @property
    def size(self) -> int:
        return self.shape.size

    @property
    def depth(self) -> int:
        return len(self.shape.widths)

    @property
    def adaptive(self) -> bool:
        return self.shape.adaptive

    def init(self, tokens: Int[Array, "batch width"], lengths: Int[Array, "batch"], capacity: int) -> Cache:
        return prefill(self.model, tokens, self._cached(lengths), capacity)

    def catch_up(self, cache: Cache, context: Context, most: int) -> Cache:
        offsets, mask = causal(len(context.lengths), most)

        def missing(cache: Cache) -> Array:
            return jnp.where(context.active, self._cached(context.lengths) - cache.lengths, 0)

        def read(cache: Cache) -> Cache:
            positions = cache.lengths[:, None] + offsets
            _, entries = feed(self.model, _take(context.tokens, positions), positions, mask, cache)
            return cache.append(entries, missing(cache).clip(max=most))

        # A loop that runs once or not at all: written inside a cond, the cache would be copied.
        return jax.lax.while_loop(lambda cache: missing(cache).any(), read, cache)

    def propose(self, cache: Cache, context: Context) -> tuple[Proposal, _Work]:
        slots, room = self.depth * self.shape.fed, int(self._starts[-1]) + max(self.shape.fed, *self.shape.widths)
        start = _Growth(
            level=jnp.zeros((), jnp.int32),
            growing=context.active & (context.lengths <= self.model.context_length),
            calls=jnp.zeros_like(context.lengths),
            nodes=_seed(context, room),
            q=jnp.zeros((len(context.lengths), slots, self.vocab_size), jnp.float32),
            entries=cache.blank(slots),
        )
        # A loop compiles the model once whatever the depth, and lets every row stop early.
        end = jax.lax.while_loop(
            lambda growth: (growth.level < self.depth) & growth.growing.any(),
            functools.partial(self._grow, cache, context),
            start,
        )
        kept = self.shape.keep(end.nodes)
        nodes = _take(end.nodes, kept)
        # A node that was never fed has no children, so nothing reads the slot that it gets here.
        kept_slots = (kept[..., None] == self._fed_nodes).argmax(-1)
        proposal = Proposal(
            tokens=nodes.tokens,
            parents=(nodes.parents[..., None] == kept[:, None]).argmax(-1).astype(jnp.int32).at[:, 0].set(-1),
            kinds=nodes.kinds,
            ancestors=jnp.take_along_axis(nodes.ancestors, kept[:, None], axis=2),
            q=_take(end.q, kept_slots),
            draft_calls=end.calls,
            bounds=self.shape.bounds,
        )
        return proposal, _Work(end.entries, kept_slots)

    def commit(
        self,
        cache: Cache,
        work: _Work,
        context: Context,
        path: Int[Array, "batch depth+1"],
        emitted: Int[Array, "batch"],
        hidden: Any,
    ) -> Cache:
        from_root = _take(work.slots, path)
        from_previous = jnp.roll(from_root, 1, axis=1).at[:, 0].set(PREVIOUS)
        kept = work.entries.take(jnp.where(context.lengths[:, None] > 1, from_previous, from_root))
        return cache.append(kept, self._cached(context.lengths + emitted) - self._cached(context.lengths))

    def _cached(self, lengths: Int[Array, "batch"]) -> Int[Array, "batch"]:
        return (lengths - 2).clip(0, self.model.context_length)

    @property
    def _starts(self) -> Int[np.ndarray, "depth+1"]:
        """The first node of each level."""
        return np.cumsum([PREVIOUS, 2, *self.shape.widths[:-1]], dtype=np.int32)

    @property
    def _fed_nodes(self) -> Int[np.ndarray, "depth*fed"]:
        """The node that each slot of each call feeds, and -1 for padding."""
        nodes = self._starts[:-1, None] + np.arange(self.shape.fed, dtype=np.int32)
        return np.where(nodes < self._starts[1:, None], nodes, -1).ravel()

    def _grow(self, cache: Cache, context: Context, growth: _Growth) -> _Growth:
        """Feed one level to the model, and hang the next one from it."""
        number, width = growth.level, self.shape.fed
        start, next_start = (jnp.asarray(self._starts)[index] for index in (number, number + 1))
        fed = _window(growth.nodes, start, width, axis=1)

        earlier = (self._fed_nodes >= 0) & (self._fed_nodes < start)
        visible = fed.ancestors[..., self._fed_nodes] & earlier
        cache = dataclasses.replace(
            cache, pending=Pending(growth.entries, growth.nodes.positions[:, self._fed_nodes], visible)
        )
        mask = _window(fed.ancestors, start, width, axis=2) | jnp.eye(width, dtype=bool)
        hidden, entries = feed(self.model, fed.tokens, fed.positions, mask, cache)
        prefixes = functools.partial(
            node_prefixes, context.history, growth.nodes.tokens, growth.nodes.positions, fed.ancestors
        )
        q = draft_distribution(self.model.logits(hidden), context.sampling, prefixes, self.vocab_size)

        picks = self._picks(context, number)
        tokens, found = self._draw(context, number, q, picks, prefixes)
        fertile = growth.growing[:, None] & fed.live & (fed.positions < self.model.context_length) & (q.sum(-1) > 0)
        level = Level(number, fed, hidden, q, found & fertile[..., None], jnp.take_along_axis(q, tokens, axis=2))
        choice = self.shape.choose(level, context)
        if self.drawing is Drawing.PICKS_THEN_ONE:
            q = jax.vmap(jax.vmap(without_picks))(q, tokens, picks & found)

        parents = choice.candidates.clip(0) // self.shape.children
        flattened = [each.reshape(len(q), -1) for each in (tokens, level.confidence, picks)]
        tokens, confidence, picked = _take(flattened, choice.candidates)
        itself = jnp.arange(fed.ancestors.shape[2]) == next_start + jnp.arange(parents.shape[1])[:, None]
        children = Nodes(
            tokens=tokens,
            kinds=jnp.where(choice.used, jnp.where(picked, Kind.FIXED, Kind.SAMPLED), Kind.VOID),
            parents=start + parents,
            positions=_take(fed.positions, parents) + 1,
            ancestors=_take(fed.ancestors, parents) | itself,
            confidence=confidence,
            reach=choice.reach,
            priority=choice.priority,
        )
        return _Growth(
            level=number + 1,
            growing=choice.goes_on & choice.used.any(-1),
            calls=growth.calls + growth.growing,
            nodes=_write(growth.nodes, children, next_start, axis=1),
            q=_write(growth.q, q, number * width, axis=1),
            entries=_write(growth.entries, cache.encode(entries), number * width, axis=3),
        )

    def _picks(self, context: Context, level: Int[Array, ""]) -> Bool[Array, "batch fed children"]:
        """Which candidates are the draft's top picks rather than draws: in a greedy row, all."""
        before_last = jnp.arange(self.shape.children) < self.shape.broods(level)[:, None] - 1
        return context.sampling.greedy[:, None, None] | (before_last & (self.drawing is Drawing.PICKS_THEN_ONE))

    def _draw(
        self,
        context: Context,
        level: Int[Array, ""],
        q: Float[Array, "batch fed vocab"],
        picks: Bool[Array, "batch fed children"],
        prefixes: Callable[[], Prefix],
    ) -> tuple[Int[Array, "batch fed children"], Bool[Array, "batch fed children"]]:
        """Candidate children of every node fed, and whether `q` had anything left for each."""
        fed, children = self.shape.fed, self.shape.children
        draw = functools.partial(draw_several, replace=self.drawing is Drawing.WITH_REPLACEMENT)

        def draw_row(q: Array, picks: Array, key: Array, round_: Array) -> tuple[Array, Array]:
            numbers = uniforms(key, round_, Purpose.DRAFT, fed * children, first=level * fed * children)
            return jax.vmap(draw)(q, numbers.reshape(fed, children, 2), picks)

        return jax.vmap(draw_row)(q, picks, context.keys, context.rounds)


def draft_distribution(
    logits: Float[Array, "batch nodes draft_vocab"], sampling: Sampling, prefixes: Callable[[], Prefix], vocab_size: int
) -> Float[Array, "batch nodes vocab"]:
    """`q`, or zeros where it is not finite. Greedy rows get it at temperature 1, unfiltered, to rank their picks."""
    off = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0}
    plain = {name: jnp.where(sampling.greedy, value, getattr(sampling, name)) for name, value in off.items()}
    logits = fit_vocabulary(logits.astype(jnp.float32), vocab_size)
    sampling = dataclasses.replace(sampling, **plain)  # type: ignore[arg-type]
    q = jax.nn.softmax(policy_logits(logits, sampling, prefixes, rough=True))  # any `q` is exact, if it is drawn from
    return jnp.where(jnp.isfinite(q.sum(-1, keepdims=True)), q, 0.0)


def _seed(context: Context, room: int) -> Nodes:
    """Each row's last two tokens, then void nodes."""
    numbers = jnp.arange(room, dtype=jnp.int32)
    positions = context.lengths[:, None] - 1 - ROOT + numbers
    is_root = jnp.broadcast_to(numbers == ROOT, positions.shape)
    sees_previous = is_root[:, :, None] & (numbers == PREVIOUS) & (context.lengths > 1)[:, None, None]
    certain = is_root.astype(jnp.float32)
    return Nodes(
        tokens=jnp.take_along_axis(context.tokens, positions.clip(0), axis=1, mode="clip"),
        kinds=jnp.where(is_root, Kind.FIXED, Kind.VOID).astype(jnp.int32),
        parents=jnp.full_like(positions, PREVIOUS),
        positions=positions,
        ancestors=jnp.eye(room, dtype=bool) | sees_previous,
        confidence=certain,
        reach=certain,
        priority=certain,
    )


def _take(arrays: PyTree, indices: Int[Array, "batch taken"]) -> PyTree:
    take = jax.vmap(functools.partial(jnp.take, axis=0, mode="clip"))
    return jax.tree.map(lambda array: take(array, indices), arrays)


def _window(arrays: PyTree, start: Array, size: int, axis: int) -> PyTree:
    return jax.tree.map(lambda array: jax.lax.dynamic_slice_in_dim(array, start, size, axis), arrays)


def _write(arrays: PyTree, updates: PyTree, start: Array, axis: int) -> PyTree:
    return jax.tree.map(
        lambda array, update: jax.lax.dynamic_update_slice_in_dim(array, update.astype(array.dtype), start, axis),
        arrays,
        updates,
    )
