import pytest
from hypothesis import given
from hypothesis import strategies as st

from mcsd_jax import DynamicTree, Tree
from mcsd_jax.core.tree import parse_tree

parent_lists = st.lists(st.integers(0, 99), max_size=24).map(
    lambda xs: [-1, *(x % (i + 1) for i, x in enumerate(xs))]
)


def nested(parents, node=0):
    return [nested(parents, child) for child, parent in enumerate(parents) if parent == node]


def test_k_configuration_counts_its_nodes():
    tree = Tree.parse("4x2x2")
    assert (tree.size, tree.depth, tree.widths) == (29, 3, (4, 8, 16))
    assert tree == Tree.parse((4, 2, 2)) == Tree.parse("4,2,2") == Tree(tree.parents)
    assert Tree.chain(3) == Tree.parse("1x1x1") == Tree.parse("[-1, 0, 1, 2]")


@given(parent_lists)
def test_renumbering_keeps_the_shape_and_the_order_of_siblings(parents):
    tree = Tree(parents)
    assert nested(tree.parents) == nested(parents)
    assert list(tree.depths) == sorted(tree.depths)
    assert tree.ranks[1:] == tuple(
        tree.parents[:node].count(tree.parents[node]) for node in range(1, tree.size)
    )


@given(parent_lists)
def test_text_reads_back_as_the_same_tree(parents):
    assert parse_tree(str(Tree(parents))) == Tree(parents)


def test_dynamic_tree_reads_back_and_is_no_deeper_than_its_nodes_allow():
    assert parse_tree("dynamic:size=4, beam=3") == DynamicTree(size=4, depth=3, beam=3)
    assert parse_tree(str(DynamicTree(size=20, depth=5))) == DynamicTree(size=20, depth=5)


@pytest.mark.parametrize(
    ("tree", "cause"),
    [
        ("100x100x100x100", "limit"),
        ("9" * 30, "limit"),
        ((1,) * 65, "limit"),
        ("dynamic:size=5000", "limit"),
        ("4x0", "at least 1"),
        ("4xx2", "cannot read"),
        ("", "cannot read"),
        ("dynamic:sise=4", "cannot read"),
        ((), "empty"),
        ([-1, 1], "earlier node"),
        ([-1, 0, -1], "earlier node"),
        ((2.5,), "whole numbers"),
        (None, "whole numbers"),
    ],
)
def test_bad_tree_names_the_cause(tree, cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        parse_tree(tree)
