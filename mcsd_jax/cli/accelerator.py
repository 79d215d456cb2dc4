"""Try this device with random weights: check exactness, and time steps at 16, 8 and 4 bits."""

import argparse

from mcsd_jax.cli import options
from mcsd_jax.text.terminal import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--target-model", default="llama-3-8b", metavar="SHAPE", help="default: %(default)s"
    )
    parser.add_argument(
        "--draft-model", default="llama-3.2-1b", metavar="SHAPE", help="default: %(default)s"
    )
    parser.add_argument(
        "--nodes",
        type=options.count(2, 256),
        default=32,
        metavar="N",
        help="of a tree; default: 32",
    )
    parser.add_argument(
        "--minutes", type=options.count(1), default=9, metavar="N", help="to end within; default: 9"
    )
    parser.add_argument(
        "--peak-bandwidth", type=options.count(1), metavar="GB/s", help="default: measured"
    )
    parser.add_argument(
        "--out",
        type=options.output_file,
        metavar="FILE",
        help="keep the report there as JSON, and resume from it",
    )


def run(arguments: argparse.Namespace) -> None:
    from mcsd_jax.lab.bench.accelerator import format_trial, try_device
    from mcsd_jax.system.locks import locked_file

    with locked_file(arguments.out):
        report = try_device(
            arguments.target_model,
            arguments.draft_model,
            nodes=arguments.nodes,
            minutes=arguments.minutes,
            peak_bandwidth=arguments.peak_bandwidth and arguments.peak_bandwidth * 1e9,
            out=arguments.out,
        )
    print(printable(format_trial(report)))
    if failed := [each["check"] for each in report["checks"] if not each["passed"]]:
        raise RuntimeError(f"on this device, a check failed: {failed[0]}")
