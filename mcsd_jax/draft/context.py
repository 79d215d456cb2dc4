"""What a drafter is told in each round, and the one way in which it draws tokens."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, Key, PyTree

from mcsd_jax.core.categorical import draw_several, without_picks
from mcsd_jax.core.keys import Purpose, uniforms
from mcsd_jax.core.processors import Prefix
from mcsd_jax.core.proposal import Drawing, Kind
from mcsd_jax.core.sampling import Sampling, fit_vocabulary, policy_logits
from mcsd_jax.core.subset import Subset, columns_of
from mcsd_jax.models.protocol import Model

NodeTexts = Callable[[], Prefix]  # the text at each node, made only if something reads it
Tokens = tuple[Int[Array, "batch nodes children"], Bool[Array, "batch nodes children"]]  # and whether each exists


class DrawRequest(NamedTuple):
    """One call of `Context.draw`. Its random numbers are those from `first` on, and `q` is over any `subset`."""

    q: Float[Array, "batch nodes vocab"]
    picks: Bool[Array, "batch nodes children"]
    wanted: Bool[Array, "batch nodes"]
    replace: bool
    step: Int[Array, ""] | int
    first: Int[Array, ""] | int
    prefixes: NodeTexts
    subset: Subset | None


class Drawn(NamedTuple):
    """Children for some nodes, with their `Kind`s, and each node's `q` as its `Proposal` must state it."""

    tokens: Int[Array, "batch nodes children"]
    kinds: Int[Array, "batch nodes children"]
    q: Float[Array, "batch nodes vocab"]


@dataclasses.dataclass(frozen=True)
class Context:
    """What a drafter knows of each row.

    Attributes:
        target, cache: to borrow and to read. The cache holds every token but the root.
        text: the prompt and the answer so far. Its last token is the root.
        active: the rows that have not finished.
        sampling: the draft's own settings.
        stop_threshold: the risk of a rejection at which an adaptive drafter stops.
        drawing: how the verifier needs siblings to be drawn.
        sampler: settles the draws. A check or a replay puts its own in their place.
    """

    target: Model
    cache: PyTree
    text: Prefix
    active: Bool[Array, "batch"]
    sampling: Sampling
    stop_threshold: Float[Array, "batch"]
    drawing: Drawing
    sampler: Callable[[DrawRequest], Tokens]

    @property
    def root(self) -> Int[Array, "batch 1"]:
        return jnp.take_along_axis(self.text.tokens, self.text.length[:, None] - 1, axis=1, mode="clip")

    def distribution(
        self,
        logits: Float[Array, "batch nodes draft_vocab"],
        prefixes: NodeTexts | None = None,
        subset: Subset | None = None,
    ) -> Float[Array, "batch nodes vocab"]:
        """A `q` for each node, under the draft's settings. Without `prefixes`, penalties see only `text`."""
        prefixes = prefixes or self._text_at(logits)
        return draft_distribution(logits, self.sampling, prefixes, self.target.vocab_size, subset)

    def draw(
        self,
        q: Float[Array, "batch nodes vocab"],
        step: Int[Array, ""] | int,
        children: int = 1,
        *,
        child_counts: Int[Array, "nodes"] | None = None,
        wanted: Bool[Array, "batch nodes"] | None = None,
        prefixes: NodeTexts | None = None,
        per_step: int = 2**15,
        subset: Subset | None = None,
    ) -> Drawn:
        """Children for each node, drawn as the verifier needs. A greedy row gets the top picks.

        Args:
            step: counts a round's calls from 0. Two calls with one number would share their luck, and bias the output.
            child_counts: how many of each node's children will be proposed, if not all.
            wanted: the nodes that are to get children, if not all.
            per_step: the most tokens that any call draws for a row.
            subset: the tokens that `q` is over, if not all.
        """
        last = jnp.full(q.shape[1], children - 1) if child_counts is None else child_counts - 1
        leading = (jnp.arange(children) < last[:, None]) & (self.drawing is Drawing.PICKS_THEN_ONE)
        picks = self.sampling.greedy[:, None, None] | leading[None]
        wanted = (q.sum(-1) > 0) & (True if wanted is None else wanted)
        replace, prefixes = self.drawing is Drawing.WITH_REPLACEMENT, prefixes or self._text_at(q)
        tokens, found = self.sampler(DrawRequest(q, picks, wanted, replace, step, step * per_step, prefixes, subset))
        if self.drawing is Drawing.PICKS_THEN_ONE:
            q = jax.vmap(jax.vmap(without_picks))(q, columns_of(tokens, subset), picks & found)
        kinds = jnp.where(found & wanted[..., None], jnp.where(picks, Kind.FIXED, Kind.SAMPLED), Kind.VOID)
        return Drawn(tokens, kinds.astype(jnp.int32), q)

    def _text_at(self, nodes: Array) -> NodeTexts:
        return lambda: jax.tree.map(lambda array: jnp.repeat(array[:, None], nodes.shape[1], axis=1), self.text)


def sample_children(keys: Key[Array, "batch"], rounds: Int[Array, "batch"], request: DrawRequest) -> Tokens:
    """The real sampler."""
    _, nodes, children = request.picks.shape

    def at_row(q: Array, picks: Array, key: Array, round_: Array) -> Tokens:
        numbers = uniforms(key, round_, Purpose.DRAFT, nodes * children, request.first).reshape(nodes, children, 2)
        return jax.vmap(functools.partial(draw_several, replace=request.replace))(q, numbers, picks)

    columns, found = jax.vmap(at_row)(request.q, request.picks, keys, rounds)
    return columns if request.subset is None else request.subset.ids[columns], found


def draft_distribution(
    logits: Float[Array, "batch nodes draft_vocab"],
    sampling: Sampling,
    prefixes: NodeTexts,
    vocab_size: int,
    subset: Subset | None = None,
) -> Float[Array, "batch nodes vocab"]:
    """`q`, or zeros where it is not finite. Greedy rows get it at temperature 1, unfiltered, to rank their picks."""
    off = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0}
    plain = {name: jnp.where(sampling.greedy, value, getattr(sampling, name)) for name, value in off.items()}
    logits = fit_vocabulary(logits.astype(jnp.float32), vocab_size if subset is None else len(subset.ids))
    sampling = dataclasses.replace(sampling, **plain)  # type: ignore[arg-type]
    # Rough filters will do: any `q` is exact, if it is drawn from.
    q = jax.nn.softmax(policy_logits(logits, sampling, prefixes, rough=True, subset=subset))
    return jnp.where(jnp.isfinite(q.sum(-1, keepdims=True)), q, 0.0)
