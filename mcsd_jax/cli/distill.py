"""Fine-tune a draft on the target's answers."""

import argparse
import json

from mcsd_jax.cli import options
from mcsd_jax.text.terminal import note


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_training(parser)
    group = parser.add_argument_group("recipe")
    group.add_argument(
        "--loss", choices=("kl", "tv"), help="forward KL (the default) or total variation"
    )
    group.add_argument(
        "--layers",
        type=options.count(1),
        metavar="N",
        help="first cut the draft to this many layers",
    )
    group.add_argument("--rows-per-step", type=options.count(1), metavar="N", help="default: 4")


def run(arguments: argparse.Namespace) -> None:
    from mcsd_jax.lab.bench.summary import format_estimate, format_table
    from mcsd_jax.lab.train.distill import DistillRecipe, distill

    options.require(arguments, "target_model", "draft_model")
    report = distill(**options.training_of(arguments, DistillRecipe)).report
    rows = [
        [k, *(format_estimate(**rate, digits=3) for rate in rates.values())]
        for k, rates in report["acceptance"].items()
    ]
    table = format_table(["held-out acceptance", "before (95%)", "after (95%)", "gain (95%)"], rows)
    print(json.dumps(report, indent=1) if arguments.json else table)
    note(
        f"saved to {arguments.out}: {report['training_answers']} answers, {report['held_out_answers']} held out"
    )
