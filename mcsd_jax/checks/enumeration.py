"""Computes the exact distribution of a round's output, by enumerating every draw and every coin.

There are three tokens. A fourth stands for all others, which a drafter may propose and the target never wants.
"""

import collections
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from mcsd_jax.core.arrays import standard_promotion
from mcsd_jax.core.functions import Function
from mcsd_jax.core.proposal import Drawing, Kind, Proposal
from mcsd_jax.core.tree import Tree
from mcsd_jax.system.errors import InputError
from mcsd_jax.verify.base import Verdict

VOCAB = 3
# A sequence of tokens is encoded as one integer, with a digit in this base for each token. That integer modulo `_ROWS`
# is the sequence's row in a `Table`.
_BASE = VOCAB + 2
_ROWS = 1009
_CHUNK = 256  # Proposals are judged this many at a time, so that only one shape is compiled.

# A table is a toy language model: it holds the next token's distribution after each sequence.
Table = Float[np.ndarray, "rows vocab"]
Path = tuple[int, ...]
Judge = Callable[[Proposal, Array, Array], Verdict]


class Bias(NamedTuple):
    """A counter-example to exactness: the output begins with `tokens` with the probability `chance`.

    `error` is that probability minus the target's own.
    """

    error: float
    tokens: Path
    chance: float

    def __str__(self) -> str:
        right = self.chance - self.error
        return f"the output begins {list(self.tokens)} with chance {self.chance:.5f}, and the target's with {right:.5f}"


def after(table: Table, path: Sequence[int]) -> Float[np.ndarray, "vocab"]:
    """Returns the distribution of the token that follows `path`."""
    return table[sum((token + 1) * _BASE**place for place, token in enumerate(path)) % _ROWS]


def random_table(random: np.random.Generator, kind: str) -> Table:
    """Returns random distributions. `kind` is "dense", "zeros" for one impossible token in each, or "one-hot"."""
    table = random.dirichlet(np.ones(VOCAB), _ROWS)
    if kind == "zeros":
        table[np.arange(_ROWS), random.integers(VOCAB, size=_ROWS)] = 0
    if kind == "one-hot":
        table = np.eye(VOCAB)[table.argmax(-1)]
    return table / table.sum(-1, keepdims=True)


def sibling_draws(q: np.ndarray, count: int, *, replace: bool) -> Iterator[tuple[Path, float]]:
    """Yields each way to draw `count` siblings from `q`, with its chance. A sibling is -1 once `q` is used up."""
    if count == 0 or q.sum() == 0:
        yield (-1,) * count, 1.0
        return
    for token in np.flatnonzero(q):
        left = q if replace else np.where(np.arange(len(q)) == token, 0, q)
        for rest, chance in sibling_draws(left, count - 1, replace=replace):
            yield (int(token), *rest), chance * q[token] / q.sum()


def every_proposal(
    tree: Tree, q: Table, drawing: Drawing, *, picks: int = 0
) -> tuple[Proposal, np.ndarray]:
    """Returns every way to fill `tree` with tokens drawn from the draft `q`, and the probability of each.

    Each node's first `picks` children are not random: they are the draft's most likely tokens.
    """

    def count_picks(parent: int) -> int:
        children = tree.parents.count(parent)
        return min(
            max(picks, children - 1 if drawing is Drawing.PICKS_THEN_ONE else 0), children, VOCAB
        )

    def drawn_from(parent: int, path: Path) -> np.ndarray:
        here = after(q, path).copy()
        # The UniVer verifier needs the last child to be sampled from `q` without its siblings, which are the most
        # likely tokens. The first `picks` children imitate prompt look-up's guesses, which are not removed from `q`.
        if drawing is Drawing.PICKS_THEN_ONE:
            here[np.argsort(-here)[picks : count_picks(parent)]] = 0
        return here / (here.sum() or 1)

    def ways_to_expand(
        parent: int, paths: dict[int, Path]
    ) -> Iterator[tuple[dict[int, Path], float]]:
        if (path := paths.get(parent)) is None:
            yield {}, 1.0
            return
        children = [node for node, of in enumerate(tree.parents) if of == parent]
        fixed = np.argsort(-after(q, path))[: count_picks(parent)].tolist()
        replace = drawing is Drawing.WITH_REPLACEMENT
        draws = min(
            len(children) - len(fixed), 1 if drawing is Drawing.PICKS_THEN_ONE else len(children)
        )
        for drawn, chance in sibling_draws(drawn_from(parent, path), draws, replace=replace):
            tokens = zip(children, [*fixed, *drawn], strict=False)  # Any further children are void.
            yield {node: (*path, token) for node, token in tokens if token >= 0}, chance

    # A tree is held as a dict, from each node that has a token to the tokens on the path to it.
    trees: list[tuple[dict[int, Path], float]] = [({0: ()}, 1.0)]
    for parent in sorted(set(tree.parents[1:])):
        trees = [
            (paths | more, chance * odds)
            for paths, chance in trees
            for more, odds in ways_to_expand(parent, paths)
        ]
    nodes = range(tree.size)
    ancestors = np.eye(tree.size, dtype=bool)
    for node in nodes[1:]:
        ancestors[node] |= ancestors[tree.parents[node]]
    kinds = [
        Kind.SAMPLED if n and tree.ranks[n] >= count_picks(tree.parents[n]) else Kind.FIXED
        for n in nodes
    ]
    arrays: dict[str, Any] = {
        "tokens": np.array(
            [[(0, *paths.get(node, ()))[-1] for node in nodes] for paths, _ in trees], np.int32
        ),
        "parents": np.tile(np.array(tree.parents, np.int32), (len(trees), 1)),
        "kinds": np.array(
            [[kinds[node] if node in paths else Kind.VOID for node in nodes] for paths, _ in trees],
            np.int32,
        ),
        "ancestors": np.tile(ancestors, (len(trees), 1, 1)),
        "q": np.array(
            [[drawn_from(node, paths.get(node, ())) for node in nodes] for paths, _ in trees],
            np.float32,
        ),
    }
    return Proposal(**arrays), np.array([chance for _, chance in trees])


def bias(judge: Judge, proposals: Proposal, chances: np.ndarray, p: Table) -> Bias:
    """Measures a verifier's bias: returns the output prefix whose probability is furthest from the target's.

    An output is one speculative round, decided by the verifier's function `judge`, and then plain sampling from the
    target `p`. Its distribution is summed exactly over all `proposals`, weighted by their `chances`.
    """
    vocab = proposals.q.shape[-1]
    p = np.pad(p, ((0, 0), (0, vocab - VOCAB)))
    emitted = collections.Counter[int]()
    longest = 0
    for start in range(0, len(chances), _CHUNK):
        rows = np.arange(start, start + _CHUNK)
        weights = np.where(rows < len(chances), chances.take(rows, mode="clip"), 0)[:, None]
        some = jax.tree.map(
            lambda array, rows=rows: np.asarray(array).take(rows, 0, mode="clip"), proposals
        )
        depths = some.ancestors.sum(-1) - 1
        digits = np.where(
            (depths > 0) & some.live, (some.tokens + 1) * _BASE ** (depths - 1).clip(0), 0
        )
        codes = (some.ancestors * digits[:, None]).sum(-1) * some.live
        nodes, last, odds, agree = jax.device_get(
            _judge_with_every_coin(Function.of(judge), some, p[codes % _ROWS].astype(np.float32))
        )
        if (~agree & (weights * odds > 1e-6)).any():
            raise InputError(
                "the rule uses a coin otherwise than as `coin < odds`, with the odds that its verdict states"
            )
        path, depth = (np.take_along_axis(each, nodes, 1)[..., None] for each in (codes, depths))
        outputs, places = np.unique(
            path + np.arange(1, vocab + 1) * _BASE**depth, return_inverse=True
        )
        masses = np.where(odds[..., None] == 0, 0, (weights * odds)[..., None] * last)
        emitted.update(
            dict(zip(outputs.tolist(), np.bincount(places.ravel(), masses.ravel()), strict=True))
        )
        longest = max(longest, int(depths[some.live].max()) + 1)
    return _worst_start(emitted, p, longest)


def _worst_start(emitted: collections.Counter[int], p: Table, length: int) -> Bias:
    """Extends each output to `length` tokens by sampling from `p`, and returns the prefix with the largest error."""
    codes = np.zeros((), int)
    got = np.zeros(())
    right = np.ones(())
    for place in range(length):
        following = p[codes % _ROWS]
        codes = codes[..., None] + np.arange(1, p.shape[1] + 1) * _BASE**place
        got = got[..., None] * following + np.vectorize(emitted.__getitem__, otypes=[float])(codes)
        right = right[..., None] * following
    starts = []
    for size in range(1, length + 1):
        chance, errors = (
            each.sum(tuple(range(size, length)))
            for each in (got, np.nan_to_num(got - right, nan=np.inf))
        )
        tokens = tuple(map(int, np.unravel_index(np.abs(errors).argmax(), errors.shape)))
        starts.append(Bias(float(errors[tokens]), tokens, float(chance[tokens])))
    return max(starts, key=lambda start: abs(start.error))


@jax.jit
@standard_promotion()
def _judge_with_every_coin(
    judge: Judge, proposals: Proposal, p: Float[Array, "rows nodes vocab"]
) -> tuple[Array, ...]:
    """Returns the rule's verdict for each outcome of its random accept-or-reject tests, and that outcome's chance.

    Each test must be `coin < odds`, where `coin` is a uniform random number. To check that, the rule is run with coins
    of 0 and 1, and again with coins just either side of the odds that it stated. The last array says whether both runs
    chose the same node.
    """
    passes = np.array(
        [(True, *rest) for rest in itertools.product([True, False], repeat=p.shape[1] - 1)]
    )

    def judge_one(proposal: Proposal, p: Array, passing: Array) -> tuple[Array, ...]:
        def toss(coins: Array, _: None) -> tuple[Array, tuple[Array, ...]]:
            node, distribution, odds = judge(proposal, p, coins)
            near_odds = (
                jnp.where(passing, 0.999 * odds, 0.999 * odds + 0.001)
                .astype(jnp.float32)
                .at[0]
                .set(0.999)
            )
            return near_odds, (node, distribution, odds)

        _, (nodes, distributions, odds) = jax.lax.scan(
            toss, jnp.where(passing, 0.0, 1.0).astype(jnp.float32), length=2
        )
        return (
            nodes[0],
            distributions[0],
            jnp.where(passing, odds[0], 1 - odds[0])[1:].prod(),
            nodes[0] == nodes[1],
        )

    return jax.vmap(jax.vmap(judge_one, (None, None, 0)), (0, 0, None))(
        proposals, p, jnp.asarray(passes)
    )
