"""Train an EAGLE-3 drafter, which reads the target's hidden states."""

import argparse
import json

from mcsd_jax.cli import options
from mcsd_jax.text.terminal import note


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_training(parser)
    parser.add_argument(
        "--answer-field",
        metavar="NAME",
        help="learn from this column, not from the target's answers",
    )
    parser.add_argument(
        "--export", type=options.path, metavar="FOLDER", help="also write SpecForge's layout there"
    )
    parser.add_argument(
        "--no-keep-states",
        dest="keep_states",
        action="store_false",
        help="save disk: run the target in each epoch",
    )
    group = parser.add_argument_group("recipe")
    group.add_argument(
        "--layers", nargs="+", type=options.count(0), metavar="N", help="of the target, to read"
    )
    group.add_argument(
        "--vocabulary", type=options.count(1), metavar="N", help="tokens to draft; default: 32000"
    )
    group.add_argument(
        "--ff-width", type=options.count(1), metavar="N", help="default: twice the target's width"
    )
    group.add_argument(
        "--steps",
        type=options.count(1),
        metavar="N",
        help="levels that the loss covers; default: 5",
    )
    group.add_argument("--rows-per-step", type=options.count(1), metavar="N", help="default: 4")


def run(arguments: argparse.Namespace) -> None:
    from mcsd_jax.lab.bench.summary import format_table
    from mcsd_jax.lab.train.drafter import DrafterRecipe, train_drafter

    options.note_unused(arguments, ("draft_model", "translate_draft"), "when training a drafter")
    arguments.draft_model = None
    arguments.translate_draft = None
    report = train_drafter(
        **options.training_of(arguments, DrafterRecipe),
        **options.settings_of(arguments, "export", "keep_states"),
    ).report
    rows = [
        [str(row["depth"]), f"{row['greedy']:.3f}", f"{row['sampled']:.3f}"]
        for row in report["held_out"]
    ]
    table = format_table(["depth", "held-out acceptance, greedy", "at temperature 1"], rows)
    print(json.dumps(report, indent=1) if arguments.json else table)
    note(
        f"saved to {arguments.out}: {report['training_texts']} texts, {report['held_out_texts']} held out"
    )
