"""Train an acceptance head, which tells drafting when to stop."""

import argparse
import json

from mcsd_jax.cli import options
from mcsd_jax.text.terminal import note


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_training(parser)
    options.add_sampling(
        parser.add_argument_group("sampling to train for, besides greedy (default: temperature 1)")
    )
    group = parser.add_argument_group("recipe")
    group.add_argument(
        "--judges",
        choices=("drawn", "fed"),
        help="a token as it is drawn (the default), or once fed",
    )
    group.add_argument(
        "--blocks", type=options.count(0), metavar="N", help="residual blocks; default: 3"
    )
    group.add_argument(
        "--rejection-weight", type=float, metavar="X", help="default: 1; the paper: 6"
    )
    group.add_argument(
        "--mixing-ratio",
        type=float,
        metavar="X",
        help="feed the draft a mix, as the paper does with 0.15",
    )
    group.add_argument(
        "--no-calibration", dest="calibrate", action="store_false", help="as in the paper"
    )
    group.add_argument(
        "--no-confidence",
        dest="use_confidence",
        action="store_false",
        help="read the hidden state alone, as in the paper",
    )
    group.add_argument(
        "--draws",
        type=options.count(1),
        metavar="N",
        help="drafted tokens per position; default: 4",
    )


def run(arguments: argparse.Namespace) -> None:
    from mcsd_jax.core.sampling import Sampling
    from mcsd_jax.lab.bench.summary import format_table
    from mcsd_jax.lab.train.head import HeadRecipe, train_head

    options.require(arguments, "target_model", "draft_model")
    sampling = Sampling(**options.settings_of(arguments, "temperature", *options.SAMPLING))
    report = train_head(sampling=sampling, **options.training_of(arguments, HeadRecipe)).report
    rows = [
        [mode, name, f"{scores['loss']:.3f}", f"{scores['calibration_error']:.3f}"]
        for mode, predictors in report["held_out"].items()
        for name, scores in predictors.items()
    ]
    table = format_table(["decoding", "predictor", "held-out loss", "calibration error"], rows)
    print(json.dumps(report, indent=1) if arguments.json else table)
    note(
        f"saved to {arguments.out}: {report['training_examples']} examples, {report['held_out_examples']} held out"
    )
