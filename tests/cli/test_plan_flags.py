"""A plan's flags follow from its fields."""

import argparse

from mcsd_jax.cli import options
from mcsd_jax.decode.plan import Plan


def given_settings(command_line):
    parser = argparse.ArgumentParser()
    options.add_speculation(parser)
    arguments = parser.parse_args(command_line.split())
    return options.settings_of(arguments, *options.plan_names(arguments))


def test_a_flag_that_is_not_given_leaves_its_setting_to_the_planner():
    assert given_settings("") == {}


def test_each_kind_of_flag_sets_its_field():
    settings = given_settings(
        "--tree 2,2 --min-depth 3 --stop-threshold 0.5 --no-draft-forced --lookup --disable-tree-attn"
    )
    assert Plan(**settings) == Plan(
        tree="2x2",
        min_depth=3,
        stop_threshold=0.5,
        draft_forced=False,
        lookup=True,
        tree_attention=False,
    )
