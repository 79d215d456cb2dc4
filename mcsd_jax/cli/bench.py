"""Time speculative against plain decoding on a prompt file, or single steps with random weights."""

import argparse
import json
from pathlib import Path
from typing import Any

from mcsd_jax.cli import options
from mcsd_jax.cli.terminal import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the report as JSON instead of a table")
    parser.add_argument("--out", type=Path, metavar="FILE", help="keep the report there as JSON, and resume from it")
    parser.add_argument(
        "--run-baseline",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="time plain decoding too (the default)",
    )
    parser.add_argument(
        "--compare", nargs="+", default=[], metavar="PLAN", help="more systems: each a tree, or a plan as JSON"
    )
    parser.add_argument("--peers", action="store_true", help="time transformers too; needs the torch extra")
    group = parser.add_argument_group("step costs")
    group.add_argument(
        "--random-weights",
        action="store_true",
        help="time single steps; a model may be an architecture such as llama-3-8b",
    )
    group.add_argument(
        "--context", type=options.count(1), default=128, metavar="N", help="tokens in the cache; default: 128"
    )
    group.add_argument(
        "--peak-bandwidth", type=options.count(1), metavar="GB/s", help="of one device; default: measured"
    )
    options.add_models(parser)
    options.add_prompts(parser)
    options.add_decoding(parser, several_temperatures=True)


def run(arguments: argparse.Namespace) -> None:
    options.require(arguments, "target_model")
    options.check_decoding(arguments)
    report, table = _step_costs(arguments) if arguments.random_weights else _compare(arguments)
    print(json.dumps(report, indent=1) if arguments.json else printable(table))


def _compare(arguments: argparse.Namespace) -> tuple[dict[str, Any], str]:
    from mcsd_jax.bench import peers, summary
    from mcsd_jax.bench.compare import compare
    from mcsd_jax.pipeline.plan import Plan

    options.require(arguments, "prompts")
    rows, systems = options.prompts_of(arguments), {}
    speculates = arguments.draft_model is not None or arguments.lookup
    if arguments.run_baseline or not speculates:
        systems[summary.PLAIN] = {"plan": Plan()}
    if speculates:
        systems[summary.SPECULATIVE] = options.settings_of(arguments, *options.PLAN)
    systems |= {str(plan): {"plan": plan} for plan in map(Plan.parse, arguments.compare)}
    if arguments.peers:
        peers.require_torch()
    report = compare(
        options.pipeline_of(arguments),
        rows,
        systems,
        temperatures=options.temperatures_of(arguments),
        peers=arguments.peers,
        out=arguments.out,
        progress=arguments.progress,
        **options.settings_of(arguments, "max_new_tokens", "seed", "chat", "batch_size", *options.SAMPLING),
    )
    return report, summary.format_report(report)


def _step_costs(arguments: argparse.Namespace) -> tuple[dict[str, Any], str]:
    from mcsd_jax.bench.shapes import random_pair
    from mcsd_jax.bench.steps import format_step_costs, step_costs
    from mcsd_jax.sharding import on_first_process
    from mcsd_jax.textfiles import write_json

    if arguments.out is not None and arguments.out.exists():
        raise ValueError(f"{arguments.out} exists already; write to another file")
    mesh = options.mesh_of(arguments)
    report = step_costs(
        *random_pair(arguments.target_model, arguments.draft_model, arguments.dtype, mesh),
        tree=arguments.tree or "4x2x2",
        int8_draft=bool(arguments.int8_draft),
        batch=arguments.batch_size or 1,
        context=arguments.context,
        peak_bandwidth=arguments.peak_bandwidth and arguments.peak_bandwidth * 1e9,
    )
    if arguments.out is not None:
        on_first_process(write_json, arguments.out, report)
    return report, format_step_costs(report)
