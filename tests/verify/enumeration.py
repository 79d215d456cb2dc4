"""The exact distribution of a round's output, by enumerating every draw and every coin."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np

from mcsd_jax.core.proposal import Drawing, Kind, Proposal

VOCAB, DEPTH = 3, 3
PATHS = (VOCAB + 1) ** (DEPTH + 1)


def code(path):
    """A number for each sequence of tokens."""
    return sum((token + 1) * (VOCAB + 1) ** place for place, token in enumerate(path))


def random_table(rng, kind):
    """A distribution after each sequence."""
    table = rng.dirichlet(np.ones(VOCAB), PATHS)
    if kind == "zeros":
        table[np.arange(PATHS), rng.integers(VOCAB, size=PATHS)] = 0
    if kind == "one-hot":
        table = np.eye(VOCAB)[table.argmax(-1)]
    return table / table.sum(-1, keepdims=True)


def sibling_draws(q, count, drawing):
    """Each way to draw `count` siblings from `q`, with its chance. A void one is None."""
    if count == 0 or q.sum() == 0:
        yield (None,) * count, 1.0
        return
    for token in np.flatnonzero(q):
        left = q if drawing is Drawing.WITH_REPLACEMENT else np.where(np.arange(VOCAB) == token, 0, q)
        for rest, chance in sibling_draws(left, count - 1, drawing):
            yield (int(token), *rest), chance * q[token] / q.sum()


def every_proposal(tree, q, drawing, *, picks=0):
    """All the trees that a drafter may draw, and their chances. Each node's first `picks` children are top picks."""

    def count_picks(parent):
        brood = tree.parents.count(parent)
        return min(max(picks, brood - 1 if drawing is Drawing.PICKS_THEN_ONE else 0), brood, VOCAB)

    def drawn_from(parent, path):
        here = q[code(path)].copy()
        if drawing is Drawing.PICKS_THEN_ONE:  # the first `picks` stay in it, as a look-up's guess does
            here[np.argsort(-here)[picks : count_picks(parent)]] = 0
        return here / (here.sum() or 1)

    trees = [({0: ()}, 1.0)]  # each live node's path
    for parent in sorted(set(tree.parents[1:])):
        children, grown = [node for node, of in enumerate(tree.parents) if of == parent], []
        for paths, chance in trees:
            if parent not in paths:
                grown.append((paths, chance))
                continue
            here = q[code(paths[parent])]
            fixed = np.argsort(-here)[: count_picks(parent)].tolist()
            for drawn, odds in sibling_draws(drawn_from(parent, paths[parent]), len(children) - len(fixed), drawing):
                tokens = zip(children, [*fixed, *drawn], strict=True)
                grown.append((paths | {n: (*paths[parent], t) for n, t in tokens if t is not None}, chance * odds))
        trees = grown
    ancestors = np.eye(tree.size, dtype=bool)
    for node in range(1, tree.size):
        ancestors[node] |= ancestors[tree.parents[node]]
    nodes, kinds = (
        range(tree.size),
        [
            Kind.FIXED if rank < count_picks(parent) else Kind.SAMPLED
            for rank, parent in zip(tree.ranks, tree.parents, strict=True)
        ],
    )
    proposals = Proposal(
        tokens=np.array([[(0, *paths.get(node, ()))[-1] for node in nodes] for paths, _ in trees], np.int32),
        parents=np.tile(np.array(tree.parents, np.int32), (len(trees), 1)),
        kinds=np.array(
            [[kinds[node] if node in paths else Kind.VOID for node in nodes] for paths, _ in trees], np.int32
        ),
        ancestors=np.tile(ancestors, (len(trees), 1, 1)),
        q=np.array([[drawn_from(node, paths.get(node, ())) for node in nodes] for paths, _ in trees], np.float32),
    )
    return proposals, np.array([chance for _, chance in trees])


@functools.partial(jax.jit, static_argnums=0)
def _judge_with_every_coin(judge, proposals, p):
    passes = np.array([(True, *rest) for rest in itertools.product([True, False], repeat=p.shape[1] - 1)])

    def judge_one(proposal, p, passing):
        verdict = judge(proposal, p, jnp.where(passing, 0.0, 1.0))
        return verdict.node, verdict.distribution, jnp.where(passing, verdict.odds, 1 - verdict.odds)[1:].prod()

    return jax.vmap(jax.vmap(judge_one, (None, None, 0)), (0, 0, None))(proposals, p, passes)


def bias(judge, proposals, chances, p, rows=256):
    """The largest error, over all sequences of `DEPTH + 1` tokens, of a round followed by plain sampling from `p`."""
    emitted = np.zeros(PATHS)
    for start in range(0, len(chances), rows):  # in chunks of one shape, which compile once
        chunk = np.arange(start, start + rows).clip(max=len(chances) - 1)
        weights = np.where(np.arange(start, start + rows) < len(chances), chances[chunk], 0)
        some = jax.tree.map(lambda array, chunk=chunk: np.asarray(array)[chunk], proposals)
        depths = some.ancestors.sum(-1) - 1
        digits = np.where((depths > 0) & some.live, (some.tokens + 1) * (VOCAB + 1) ** (depths - 1).clip(0), 0)
        codes = (some.ancestors * digits[:, None]).sum(-1) * some.live
        nodes, last, odds = map(np.asarray, _judge_with_every_coin(judge, some, p[codes].astype(np.float32)))
        path, depth = np.take_along_axis(codes, nodes, 1), np.take_along_axis(depths, nodes, 1)
        for token in range(VOCAB):
            np.add.at(emitted, path + (token + 1) * (VOCAB + 1) ** depth, weights[:, None] * odds * last[..., token])
    errors = []
    for sequence in itertools.product(range(VOCAB), repeat=DEPTH + 1):
        steps = [p[code(sequence[:place]), token] for place, token in enumerate(sequence)]
        got = sum(emitted[code(sequence[:length])] * np.prod(steps[length:]) for length in range(1, DEPTH + 2))
        errors.append(abs(got - np.prod(steps)))
    return np.max(errors)
