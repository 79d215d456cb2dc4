"""Drafts from earlier answers, after suffix decoding (Oliaro et al., arXiv 2411.04975).

Each place that matches the end of the text votes for the token that followed it. The tree grows by its likeliest node,
one at a time, and each new node is matched afresh. No token is drawn, so the drafts cannot bias the output.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PyTree

from mcsd_jax.core.arrays import ArrayInput, as_array, is_concrete, per_row, whole_number
from mcsd_jax.core.proposal import Kind, Proposal
from mcsd_jax.draft.base import Drafter
from mcsd_jax.draft.context import Context
from mcsd_jax.draft.matching import CONTEXT, GAP, Matches, context_of, longest_matches
from mcsd_jax.draft.suffix_index import SuffixIndex
from mcsd_jax.kernels.platforms import by_platform
from mcsd_jax.kernels.quantized import static
from mcsd_jax.system.errors import InputError
from mcsd_jax.system.hosts import to_host

SUFFIX = "suffix"  # A pipeline takes this in place of a draft's name.

# A node's children are chosen from what followed this many matches of its last tokens: in the row's own text, and in
# the index of earlier answers.
_OWN_MATCHES = 8
_STORED_MATCHES = 32
_CPU_NODE_COST = 0.3
_ACCELERATOR_NODE_COST = 0.03


class _Tree(NamedTuple):
    """One row's nodes, in the order in which they were added.

    `chances` holds the predicted chance that the path to each node is accepted, and 0 for a padding node.
    """

    contexts: Int[Array, "*batch size context"]  # Each starts with the node's own token.
    parents: Int[Array, "*batch size"]
    ancestors: Bool[Array, "*batch size size"]
    chances: Float[Array, "*batch size"]
    candidates: Int[Array, "*batch size matches"]  # These are each node's possible children.
    candidate_chances: Float[Array, "*batch size matches"]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class SuffixDrafter(Drafter):
    """Proposes what followed similar text, in earlier sequences and in the row's own. Make one with `build`."""

    index: SuffixIndex = dataclasses.field(repr=False)
    size: int = static()
    node_cost: float | None = static()
    learns: bool = static()
    adaptive = True

    @classmethod
    def build(
        cls,
        sequences: ArrayInput | None = None,
        *,
        lengths: ArrayInput | None = None,
        capacity: int = 2**17,
        size: int = 8,
        node_cost: float | None = None,
        learns: bool = False,
    ) -> "SuffixDrafter":
        """Indexes rows of token ids, such as `result.sequences`. It works inside `jit`.

        Args:
            lengths: the tokens in each row, as in `generate`. Negative ids always count as padding.
            capacity: it keeps this many of the latest tokens, in 12 bytes each.
            size: the most nodes in a tree, the root included.
            node_cost: what one more node adds to a call of the target, as a share of a plain step. Only a node whose
                chance of acceptance is higher is proposed. The default is 0.3 on a CPU, and 0.03 on an accelerator.
            learns: whether a `Pipeline` adds each answer that it drafts for, and so carries text between requests.
        """
        if node_cost is not None and not 0 <= node_cost <= 1:
            raise InputError(f"node_cost must be between 0 and 1, got {node_cost}")
        index = SuffixIndex.empty(whole_number(capacity, "capacity", least=CONTEXT, most=2**28))
        empty = cls(index, whole_number(size, "size", least=2, most=256), node_cost, bool(learns))
        return empty if sequences is None else empty.extended(sequences, lengths=lengths)

    def extended(
        self, sequences: ArrayInput, *, lengths: ArrayInput | None = None
    ) -> "SuffixDrafter":
        """Returns a copy with these rows added to its index. Its arrays keep their shapes, so nothing recompiles."""
        texts = _unsharded(as_array(sequences, "sequences", np.int32))
        if texts.ndim != 2:
            raise InputError(
                f"sequences must be rows of token ids, like [[1, 2, 3]]; got shape {texts.shape}"
            )
        if lengths is not None:
            lengths = _unsharded(
                per_row(as_array(lengths, "lengths", np.int32), len(texts), "lengths")
            )
            if is_concrete(lengths) and not all(
                0 <= length <= texts.shape[1] for length in lengths
            ):
                raise InputError(
                    f"lengths must be between 0 and the rows' width of {texts.shape[1]}, got {lengths}"
                )
            texts = _unsharded(jnp.where(np.arange(texts.shape[1]) < lengths[:, None], texts, GAP))
        return dataclasses.replace(self, index=self.index.extended(texts))

    def after_answering(self, prompt: Sequence[int], answer: Sequence[int]) -> "SuffixDrafter":
        """Returns a copy with this answer added to its index, so that later drafts can reuse it.

        Only the prompt's last tokens are stored with it, since long prompts would push earlier answers out of the
        index.
        """
        return self.extended(np.array([[*prompt[-CONTEXT:], *answer]], np.int32))

    @property
    def depth(self) -> int:
        return self.size - 1

    def propose(self, state: PyTree, context: Context) -> tuple[Proposal, None]:
        text = context.text
        vocab = context.target.vocab_size
        ids = jnp.where(jnp.arange(text.tokens.shape[1]) < text.length[:, None], text.tokens, vocab)
        occurs = jax.vmap(lambda ids: jnp.zeros(vocab, bool).at[ids].set(True, mode="drop"))(ids)
        roots = jax.vmap(self._root)(jax.vmap(context_of)(text.tokens, text.length), context.active)
        min_chance = self._min_chance(context)

        def grow(carried: tuple[Array, _Tree]) -> tuple[Array, _Tree]:
            last, trees = carried
            matches = jax.vmap(self._matches)(text.tokens, text.length, trees.contexts[:, last])
            noise = _noise(
                context, trees.ancestors[:, last].sum(-1, dtype=jnp.int32) - 1, matches[..., 0]
            )
            chances = jax.vmap(_chances)(matches, trees.contexts[:, last], occurs, noise)
            return last + 1, jax.vmap(functools.partial(_with_best_candidate, last, min_chance))(
                trees, matches[..., 0], chances
            )

        def goes_on(carried: tuple[Array, _Tree]) -> Bool[Array, ""]:
            last, trees = carried
            return (last < self.depth) & (trees.chances[:, last] > 0).any()

        _, trees = jax.lax.while_loop(goes_on, grow, (jnp.int32(0), roots))
        return jax.vmap(functools.partial(_proposal, vocab))(trees), None

    def _root(self, context: Int[Array, "context"], active: Bool[Array, ""]) -> _Tree:
        candidates = jnp.zeros((self.size, _OWN_MATCHES + _STORED_MATCHES), jnp.int32)
        chances = jnp.where(active & (jnp.arange(self.size) == 0), jnp.float32(1), 0)
        contexts = jnp.tile(context, (self.size, 1))
        ancestors = jnp.eye(self.size, dtype=bool)
        return _Tree(
            contexts,
            candidates[:, 0],
            ancestors,
            chances,
            candidates,
            candidates.astype(jnp.float32),
        )

    def _matches(
        self, text: Int[Array, "width"], length: Int[Array, ""], context: Int[Array, "context"]
    ) -> Matches:
        own = longest_matches(text, length, context, _OWN_MATCHES)
        stored = self.index.matches(context, _STORED_MATCHES)
        return jnp.concatenate([own, stored])

    def _min_chance(self, context: Context) -> Float[Array, ""]:
        """Returns the chance of acceptance that a node needs, to be worth its cost in the target's call.

        Rows share a call's fixed cost, so with more rows each further node is a larger part of a row's cost.
        """
        cost = by_platform(
            lambda platform: _CPU_NODE_COST if platform.cheap_loops else _ACCELERATOR_NODE_COST,
            _scalar,
        )
        cost = cost if self.node_cost is None else _scalar(self.node_cost)
        # Under every verifier but `coupled`, a seed's tokens depend on the tree. The tree's size must then ignore the
        # number of running rows, so that one row's text never depends on the others.
        rows = (
            context.active.sum(dtype=jnp.float32).clip(1) if context.drawing.shares_noise else 1.0
        )
        return rows * cost / (1 + (rows - 1) * cost)


def _scalar(value: float) -> Float[Array, ""]:
    return jnp.float32(value)


def _unsharded(array: Array | np.ndarray) -> Array | np.ndarray:
    """Returns the array in NumPy if it is concrete, and otherwise replicated over any Explicit mesh axes."""
    if not isinstance(array, jax.core.Tracer):
        return to_host(array)
    sharding = jax.typeof(array).sharding
    if not any(sharding.spec):
        return array
    return jax.sharding.reshard(array, sharding.update(spec=jax.P()))


def _noise(
    context: Context, depths: Int[Array, "batch"], tokens: Int[Array, "batch matches"]
) -> Float[Array, "batch matches"]:
    """Returns the Gumbel noise that the target will add to each token's logit, to help predict which it samples.

    The noise has a mean of 0, and is scaled to the logits before the temperature. It is known only under the `coupled`
    verifier; under any other, the result is zeros.
    """
    if not context.drawing.shares_noise:
        return jnp.zeros(tokens.shape, jnp.float32)
    places = context.text.length - context.text.prompt_length + depths
    gumbel = -jnp.log(context.noise(places[:, None], tokens[:, None])[:, 0])
    temperature = jnp.where(context.sampling.greedy, 0, context.sampling.temperature)
    return temperature[:, None] * (gumbel - np.euler_gamma)


def _chances(
    matches: Matches,
    context: Int[Array, "context"],
    occurs: Bool[Array, "vocab"],
    noise: Float[Array, "matches"],
) -> Float[Array, "matches"]:
    """Returns the chance that each match's token comes next, or 0 where an earlier match has the same token.

    Each match is a place in earlier text, and votes for the token that followed there. Its vote weighs more if the
    match is long, and if the tokens around it occur in the row's text, which suggests the same topic. The constants are
    fitted to SmolLM2 135M's answers to GSM8K's training questions. They affect only which tokens are drafted.
    """
    tokens = matches[:, 0]
    is_token = (matches >= 0) & (matches < len(occurs))
    agrees = (matches[:, 1:] == context) & is_token[:, 1:]
    length = jnp.cumprod(agrees, axis=1, dtype=jnp.float32).sum(1)
    foreign = (~(is_token & jnp.take(occurs, matches, mode="clip"))).astype(jnp.float32)
    weights = length**1.38 * jnp.exp(
        0.3 * (jnp.arange(len(tokens)) < _OWN_MATCHES)
        - 2.3 * foreign[:, 1:].mean(1)
        - foreign[:, 0]
    )
    weights = jnp.where(is_token[:, 0], weights, 0)
    same = tokens[:, None] == tokens
    is_repeat = jnp.tril(same, -1).any(1)
    votes = jnp.where(is_repeat, 0, jnp.where(same, weights, 0).sum(1))
    odds = votes**1.23 * jnp.exp(0.4 * noise.clip(max=50))
    odds_of_another = 1.2 * weights.sum() ** 0.59
    return jnp.where(votes > 0, odds / (odds.sum() + odds_of_another), 0)


def _with_best_candidate(
    last: Int[Array, ""],
    min_chance: Float[Array, ""],
    tree: _Tree,
    tokens: Int[Array, "matches"],
    chances: Array,
) -> _Tree:
    """Records the candidate children of the `last` node, and adds the likeliest candidate of any node to the tree."""
    candidates = tree.candidates.at[last].set(tokens)
    candidate_chances = tree.candidate_chances.at[last].set(tree.chances[last] * chances)
    parent, candidate = jnp.divmod(candidate_chances.argmax().astype(jnp.int32), len(tokens))
    chance = candidate_chances[parent, candidate]
    node = last + 1
    return _Tree(
        contexts=tree.contexts.at[node].set(
            jnp.roll(tree.contexts[parent], 1).at[0].set(candidates[parent, candidate])
        ),
        parents=tree.parents.at[node].set(parent),
        ancestors=tree.ancestors.at[node].set(tree.ancestors[parent] | tree.ancestors[node]),
        chances=tree.chances.at[node].set(jnp.where(chance > min_chance, chance, 0)),
        candidates=candidates,
        candidate_chances=candidate_chances.at[parent, candidate].set(0),
    )


def _proposal(vocab: int, tree: _Tree) -> Proposal:
    """Turns one row's tree into a `Proposal`, sorted by parent so that siblings are adjacent. Padding goes last."""
    size = len(tree.parents)
    live = (tree.chances > 0).at[0].set(True)
    order = jnp.argsort(jnp.where(live, tree.parents, size), stable=True)
    new_indices = jnp.argsort(order).astype(jnp.int32)
    parents = new_indices[jnp.where(live, tree.parents, 0)[order]].at[0].set(-1)
    # A padding node becomes a child of the root, so that its attention mask and its depth are still valid.
    ancestors = jnp.where(live[:, None], tree.ancestors, jnp.eye(size, dtype=bool))
    ancestors = ancestors.at[:, 0].set(True)
    return Proposal(
        tokens=jnp.where(live, tree.contexts[:, 0], 0)[order],
        parents=parents,
        kinds=jnp.where(live, Kind.FIXED, Kind.VOID).astype(jnp.int32)[order],
        ancestors=ancestors[order][:, order],
        q=jnp.zeros((size, vocab), jnp.float32),  # No node is sampled, so nothing reads it.
    )
