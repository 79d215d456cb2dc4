import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import mcsd_jax as mcsd
from mcsd_jax import Tree, Verifier
from mcsd_jax.checks.enumeration import bias, every_proposal, random_table
from mcsd_jax.checks.verifier import ROUNDING, TREES
from mcsd_jax.core.proposal import Drawing, Kind, Proposal
from mcsd_jax.verify import VERIFIERS

KINDS = ["dense", "zeros", "one-hot"]


def tables(seed, p_kind, q_kind):
    rng = np.random.default_rng(seed)
    p = random_table(rng, p_kind)
    return p, p if q_kind == "equal" else random_table(rng, q_kind)


@pytest.mark.parametrize("name", VERIFIERS)
def test_output_has_the_target_distribution(name):
    assert mcsd.check_verifier(name, trees=TREES[2:]) is None


@pytest.mark.parametrize("name", VERIFIERS)
@settings(max_examples=20)
@given(
    seed=st.integers(0, 999),
    parents=st.tuples(*(st.integers(0, node) for node in range(5)))
    .map(lambda p: Tree([-1, *p]))
    .filter(lambda t: t.depth <= 3),
    kinds=st.tuples(st.sampled_from(KINDS), st.sampled_from([*KINDS, "equal"])),
    picks=st.integers(0, 3),
)
def test_any_tree_with_fixed_picks_before_its_draws_is_exact(name, seed, parents, kinds, picks):
    # The noise has settled `p` by then.
    kinds = ("one-hot", kinds[1]) if name == "coupled" else kinds
    verifier, (p, q) = VERIFIERS[name], tables(seed, *kinds)
    assert (
        abs(
            bias(
                verifier.judge, *every_proposal(parents, q, verifier.drawing, picks=picks), p
            ).error
        )
        < ROUNDING
    )


@pytest.mark.parametrize(
    ("rule", "drawing"),
    [
        ("with_replacement", Drawing.WITHOUT_REPLACEMENT),
        ("without_replacement", Drawing.WITH_REPLACEMENT),
        ("traversal", Drawing.WITH_REPLACEMENT),
    ],
)
def test_enumeration_rejects_a_rule_that_assumes_the_wrong_q(rule, drawing):
    with pytest.raises(
        ValueError, match=r"is not exact: the output begins \[\d\] with chance .* The tree is 2,"
    ):
        mcsd.check_verifier(Verifier(drawing, VERIFIERS[rule].judge), trees=["2"])


def test_check_is_not_deceived_by_a_rule_whose_coins_do_not_follow_its_odds():
    def lenient(proposal, p, coins):
        return VERIFIERS["without_replacement"].judge(proposal, p, coins**2)

    with pytest.raises(ValueError, match="uses a coin otherwise"):
        mcsd.check_verifier(Verifier("without_replacement", lenient))


def one_level(tokens, q):
    nodes = len(tokens) + 1
    return Proposal(
        tokens=jnp.array([0, *tokens]),
        parents=jnp.array([-1] + [0] * len(tokens)),
        kinds=jnp.full(nodes, Kind.SAMPLED),
        ancestors=jnp.eye(nodes, dtype=bool).at[:, 0].set(True),
        q=jnp.array([q] * nodes),
    )


@pytest.mark.parametrize("name", VERIFIERS)
def test_coin_of_zero_rejects_an_impossible_token(name):
    verdict = VERIFIERS[name].judge(
        one_level([1], [0.5, 0.5]), jnp.array([[1.0, 0.0]] * 2), jnp.zeros(2)
    )
    assert (int(verdict.node), verdict.distribution.tolist()) == (0, [1.0, 0.0])


@pytest.mark.parametrize("name", ["with_replacement", "without_replacement", "traversal", "univer"])
def test_rejection_by_rounding_alone_keeps_p(name):
    verdict = VERIFIERS[name].judge(
        one_level([1], [0.25, 0.75]), jnp.array([[0.25, 0.75]] * 2), jnp.ones(2)
    )
    assert (int(verdict.node), verdict.distribution.tolist()) == (0, [0.25, 0.75])


def test_rule_may_name_its_drawing_and_any_other_value_is_refused():
    judge = VERIFIERS["with_replacement"].judge
    assert Verifier("with_replacement", judge) == VERIFIERS["with_replacement"]
    for drawing in ("replace", True, 1, None):
        with pytest.raises(ValueError, match="drawing must be one of"):
            Verifier(drawing, judge)
