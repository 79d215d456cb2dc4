"""`Context`: what a drafter is told in each round, with the methods by which it must draw its tokens."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, Key, PyTree

from mcsd_jax.core.arrays import AnyArray
from mcsd_jax.core.categorical import draw_several, without_picks
from mcsd_jax.core.constraints import Lookahead
from mcsd_jax.core.keys import Purpose, uniforms
from mcsd_jax.core.processors import Prefix
from mcsd_jax.core.proposal import Drawing, Kind
from mcsd_jax.core.sampling import FILTERS_OFF, Sampling, fit_vocabulary, policy_logits
from mcsd_jax.core.subset import Subset, columns_of
from mcsd_jax.models.protocol import Model

# A function that returns the text leading to each node. It is called only if a penalty, a bias, a logits processor or a
# constraint needs that text.
NodeTexts = Callable[[], Prefix]
# These are the drawn children's token ids, and whether each child exists. A child is missing if the draft's
# distribution at its parent ran out of tokens to draw.
Tokens = tuple[Int[Array, "batch nodes children"], Bool[Array, "batch nodes children"]]


class DrawRequest(NamedTuple):
    """What one call of `Context.draw` asks of the sampler.

    Attributes:
        q: each node's distribution, over the `subset` if there is one.
        picks: true for a child that takes the most likely token left (a "top pick"), and false for a random draw.
        wanted: the nodes that are to get children.
        replace: whether siblings are drawn with replacement.
        step, first: the number of this call within its round, and the index of the first random number that it may use.
    """

    q: Float[Array, "batch nodes vocab"]
    picks: Bool[Array, "batch nodes children"]
    wanted: Bool[Array, "batch nodes"]
    replace: bool
    step: Int[Array, ""] | int
    first: Int[Array, ""] | int
    prefixes: NodeTexts
    subset: Subset | None


class Drawn(NamedTuple):
    """The children that `Context.draw` drew, their `Kind`s, and the draft's distribution `q` at each parent.

    The drafter must put this `q` in its `Proposal`. Under the `coupled` verifier, `q` includes the Gumbel noise that
    the target samples with, and estimates the chance that the target picks each token.
    """

    tokens: Int[Array, "batch nodes children"]
    kinds: Int[Array, "batch nodes children"]
    q: Float[Array, "batch nodes vocab"]


@dataclasses.dataclass(frozen=True)
class Context:
    """What a drafter knows of each row.

    Attributes:
        target: the target model, whose weights a drafter may borrow.
        cache: the target's KV cache, which holds every token but the root. A drafter may read it.
        text: the prompt and the answer so far. Its last token is the root.
        active: the rows that have not finished.
        sampling: the draft's own settings.
        stop_threshold: the risk of a rejection at which an adaptive drafter stops.
        node_threshold: the chance of acceptance under which a node of a dynamic tree is not worth scoring.
        drawing: how the verifier needs siblings to be drawn.
        sampler: draws the tokens. `check_drafter` and `lab.replay` replace it, to dictate which tokens are drawn.
        noise: `noise(indices, ids)` returns the random numbers with which the target samples under `coupled`, for those
            token ids at those indices in the answers. See `core.noise`.
        lookahead: what is known of the rows' constraints before drafting, if any row has one.
    """

    target: Model
    cache: PyTree
    text: Prefix
    active: Bool[Array, "batch"]
    sampling: Sampling
    stop_threshold: Float[Array, "batch"]
    drawing: Drawing
    sampler: Callable[[DrawRequest], Tokens]
    noise: Callable[
        [Int[Array, "batch nodes"], Int[Array, "*each covered"]],
        Float[Array, "batch nodes covered"],
    ]
    node_threshold: Float[Array, "batch"]
    lookahead: Lookahead | None = None

    @property
    def takes_top_picks(self) -> Bool[Array, "batch"]:
        """The rows in which a node's children are the draft's top-ranked tokens, and not random draws.

        Those are the greedy rows, and all rows under the `coupled` verifier. No shape of tree can bias their output.
        """
        return self.sampling.greedy | (self.drawing.shares_noise)

    @property
    def ignores_paths(self) -> bool:
        """Whether nodes of one level that have the same logits always get the same children, so one draw serves all.

        That holds under the `coupled` verifier, whose sampling noise depends only on a node's depth, unless a logits
        processor or a constraint makes the children depend on each node's own path.
        """
        return (
            self.drawing.shares_noise and self.sampling.processor is None and self.lookahead is None
        )

    @property
    def root(self) -> Int[Array, "batch 1"]:
        return jnp.take_along_axis(
            self.text.tokens, self.text.length[:, None] - 1, axis=1, mode="clip"
        )

    def distribution(
        self,
        logits: Float[Array, "batch nodes draft_vocab"],
        prefixes: NodeTexts | None = None,
        subset: Subset | None = None,
    ) -> Float[Array, "batch nodes vocab"]:
        """Turns a drafter's logits into its distribution `q` at each node, under the draft's sampling settings.

        `prefixes` gives the text that leads to each node. Without it, penalties ignore the drafted tokens, and
        constraints are left to the target.
        """
        vocab_size = self.target.vocab_size
        allowed = None
        if prefixes and self.lookahead is not None:
            allowed = self.lookahead.allowed(self.text, prefixes(), vocab_size)
        prefixes = prefixes or self._text_at(logits)
        return draft_distribution(logits, self.sampling, prefixes, vocab_size, subset, allowed)

    def draw(
        self,
        q: Float[Array, "batch nodes vocab"],
        step: Int[Array, ""] | int,
        children: int = 1,
        *,
        depth: Int[Array, "*nodes"] | int | None = None,
        child_counts: Int[Array, "nodes"] | None = None,
        wanted: Bool[Array, "batch nodes"] | None = None,
        prefixes: NodeTexts | None = None,
        per_step: int = 2**15,
        subset: Subset | None = None,
    ) -> Drawn:
        """Draws children for each node, in the way that the verifier needs. A greedy row gets the likeliest tokens.

        Args:
            step: numbers this round's calls of `draw` from 0. Two calls with the same step would reuse random numbers,
                and bias the output.
            depth: how far these nodes lie below the root, if that is not `step`: one number, or one for each node.
                Under `coupled` it selects the noise shared with the target, so a wrong depth lowers the acceptance
                rate.
            child_counts: how many of each node's children will be proposed, if not all.
            wanted: the nodes that are to get children, if not all.
            per_step: the most tokens that any call draws for a row.
            subset: the tokens that `q` is over, if not all.
        """
        last = jnp.full(q.shape[1], children - 1) if child_counts is None else child_counts - 1
        before_last = jnp.arange(children) < last[:, None]
        leading_picks = before_last & (self.drawing is Drawing.PICKS_THEN_ONE)
        picks = self.takes_top_picks[:, None, None] | leading_picks[None]
        if self.drawing.shares_noise:
            emitted = self.text.length - self.text.prompt_length
            places = emitted[:, None] + (step if depth is None else depth)
            times = self.noise(places, jnp.arange(q.shape[-1]) if subset is None else subset.ids)
            # This estimates the chance that the target picks each token, given the shared noise. The drafter's error is
            # in its raw logits, and does not grow or shrink with the temperature. So the noisy logits are multiplied by
            # the temperature, back to the raw scale, before the softmax.
            temperature = jnp.where(self.sampling.greedy, 1.0, self.sampling.temperature)
            temperature = temperature[:, None, None]
            q = jnp.nan_to_num(jax.nn.softmax(temperature * jnp.log(q / times)))
        wanted = (q.sum(-1) > 0) & (True if wanted is None else wanted)
        replace = self.drawing is Drawing.WITH_REPLACEMENT
        prefixes = prefixes or self._text_at(q)
        tokens, found = self.sampler(
            DrawRequest(q, picks, wanted, replace, step, step * per_step, prefixes, subset)
        )
        if self.drawing is Drawing.PICKS_THEN_ONE:
            q = jax.vmap(jax.vmap(without_picks))(q, columns_of(tokens, subset), picks & found)
        kinds = jnp.where(
            found & wanted[..., None], jnp.where(picks, Kind.FIXED, Kind.SAMPLED), Kind.VOID
        )
        return Drawn(tokens, kinds.astype(jnp.int32), q)

    def _text_at(self, nodes: Array) -> NodeTexts:
        return lambda: jax.tree.map(
            lambda array: jnp.repeat(array[:, None], nodes.shape[1], axis=1), self.text
        )


def sample_children(
    keys: Key[Array, "batch"], rounds: Int[Array, "batch"], request: DrawRequest
) -> Tokens:
    """The default sampler: draws the children that `request` asks for, from each row's key and round number."""
    _, nodes, children = request.picks.shape

    def at_row(q: Array, picks: Array, key: Array, round_: Array) -> Tokens:
        numbers = uniforms(key, round_, Purpose.DRAFT, nodes * children, request.first).reshape(
            nodes, children, 2
        )
        return jax.vmap(functools.partial(draw_several, replace=request.replace))(q, numbers, picks)

    columns, found = jax.vmap(at_row)(request.q, request.picks, keys, rounds)
    return columns if request.subset is None else request.subset.ids[columns], found


def draft_distribution(
    logits: Float[Array, "batch nodes draft_vocab"],
    sampling: Sampling,
    prefixes: NodeTexts,
    vocab_size: int,
    subset: Subset | None = None,
    allowed: Bool[Array, "batch nodes whole_vocab"] | None = None,
) -> Float[Array, "batch nodes vocab"]:
    """Returns the draft's distribution `q` at each node, or zeros where its logits are not finite.

    A greedy row gets `q` at temperature 1 with no filter, so that its second and third best tokens can be ranked.
    """
    off = {"temperature": 1.0, **FILTERS_OFF}
    plain: dict[str, AnyArray] = {
        name: jnp.where(sampling.greedy, value, getattr(sampling, name))
        for name, value in off.items()
    }
    logits = fit_vocabulary(
        logits.astype(jnp.float32), vocab_size if subset is None else len(subset.ids)
    )
    sampling = dataclasses.replace(sampling, **plain)
    # An approximate top-k or top-p will do, since the output is exact for any `q` that the tokens were really drawn
    # from.
    q = jax.nn.softmax(
        policy_logits(logits, sampling, prefixes, rough=True, subset=subset, allowed=allowed)
    )
    return jnp.where(jnp.isfinite(q.sum(-1, keepdims=True)), q, 0.0)
