"""Time decoding on prompt files, run the papers' experiments, or time single steps with random weights."""

import argparse
import json
from typing import TYPE_CHECKING, Any

from mcsd_jax.cli import options
from mcsd_jax.system.destinations import is_within, require_writable_folder
from mcsd_jax.system.errors import InputError
from mcsd_jax.text.terminal import printable

if TYPE_CHECKING:
    from mcsd_jax.decode.plan import Plan
    from mcsd_jax.pipeline.pipeline import Pipeline

_PEERS = ("peers", "llama_cpp", "llama_cpp_plain")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--json", action="store_true", help="print the report as JSON instead of a table"
    )
    parser.add_argument(
        "--out",
        type=options.output_file,
        metavar="FILE",
        help="keep the report there as JSON, and resume from it",
    )
    parser.add_argument(
        "--plot",
        type=options.output_file,
        metavar="FILE",
        help="draw the report as a PNG; needs the plots extra",
    )
    parser.add_argument(
        "--experiment",
        choices=("time", "sweep", "acceptance", "rules"),
        default="time",
        help="time: whole answers (the default); sweep: many plans, by their calls; acceptance: against k, by rule; "
        "rules: tokens per call by rule, in the same rounds",
    )
    parser.add_argument(
        "--work",
        type=options.path,
        metavar="FOLDER",
        help="where stored answers are kept; default: OUT-work",
    )
    parser.add_argument(
        "--run-baseline",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="time plain decoding too (the default)",
    )
    parser.add_argument(
        "--compare",
        nargs="+",
        default=[],
        metavar="PLAN",
        help="the plans to run: each a tree, or settings as JSON",
    )
    parser.add_argument(
        "--peers",
        nargs="+",
        default=[],
        choices=("plain", "assisted"),
        help="time transformers too; needs PyTorch",
    )
    parser.add_argument(
        "--llama-cpp",
        nargs="+",
        default=[],
        metavar="URL",
        help="time your llama-server too: one, or one a temperature",
    )
    parser.add_argument(
        "--llama-cpp-plain",
        nargs="+",
        default=[],
        metavar="URL",
        help="likewise, a llama-server that has no draft",
    )
    group = parser.add_argument_group("step costs")
    group.add_argument(
        "--random-weights",
        action="store_true",
        help="time single steps; a model may be an architecture such as llama-3-8b, or eagle3 or dflash",
    )
    group.add_argument(
        "--context", type=options.count(1), metavar="N", help="tokens in the cache; default: 128"
    )
    group.add_argument(
        "--nodes",
        nargs="+",
        type=options.count(1, 1024),
        metavar="N",
        help="to score; default: 8 to 128",
    )
    group.add_argument(
        "--peak-bandwidth",
        type=options.count(1),
        metavar="GB/s",
        help="of one device; default: measured",
    )
    options.add_models(parser)
    options.add_prompts(parser)
    options.add_decoding(parser, several_temperatures=True)


def run(arguments: argparse.Namespace) -> None:
    from mcsd_jax.system.locks import locked_file

    options.require(arguments, "target_model")
    options.check_decoding(arguments)
    with locked_file(arguments.out):
        measure = _step_costs if arguments.random_weights else _on_prompts
        report, table = measure(arguments)
    print(json.dumps(report, indent=1) if arguments.json else printable(table))


def _on_prompts(arguments: argparse.Namespace) -> tuple[dict[str, Any], str]:
    """Runs the chosen experiment on the prompt files, draws any plot, and returns the report and its table."""
    from mcsd_jax.decode.plan import parse_plans
    from mcsd_jax.lab.bench import plots
    from mcsd_jax.system.hosts import on_first_process

    options.require(arguments, "prompts")
    options.note_unused(
        arguments, ("context", "nodes", "peak_bandwidth"), "without --random-weights"
    )
    if arguments.experiment != "time":
        options.note_unused(
            arguments,
            (*options.plan_names(arguments), *_PEERS),
            f"with --experiment {arguments.experiment}",
        )
    if arguments.plot is not None:
        if arguments.experiment == "rules":
            raise InputError("the rules experiment gives a table and no picture; leave out --plot")
        plots.require_matplotlib()
        if arguments.plot.suffix.lower() != ".png":
            raise InputError(
                f"--plot writes a PNG; give a name that ends in .png, not {arguments.plot}"
            )
        on_first_process(require_writable_folder, arguments.plot.parent)
        if any(
            other and is_within(other, arguments.plot) for other in (arguments.out, arguments.work)
        ):
            raise InputError(
                f"--out or --work is at {arguments.plot} too; give --plot another name"
            )
    names = (
        "out",
        "progress",
        "max_new_tokens",
        "seed",
        "batch_size",
        *options.CHAT,
        *options.SAMPLING,
    )
    shared = {
        "rows": options.prompts_of(arguments),
        "temperatures": options.temperatures_of(arguments),
    }
    plans = [plan for text in arguments.compare for plan in parse_plans(text)]
    shared |= options.settings_of(arguments, *names)
    measure = _time if arguments.experiment == "time" else _experiment
    report, table = measure(arguments, plans, shared)
    if arguments.plot is not None:
        on_first_process(plots.save_png, plots.figure_of(report), arguments.plot)
    return report, table


def _pipeline(arguments: argparse.Namespace, shared: dict[str, Any]) -> "Pipeline":
    from mcsd_jax.lab.bench.reports import stored_settings

    return options.pipeline_of(arguments, shared["rows"], stored_settings(arguments.out))


def _time(
    arguments: argparse.Namespace, plans: "list[Plan]", shared: dict[str, Any]
) -> tuple[dict[str, Any], str]:
    """Times end-to-end generation under each `Plan` and by each other engine. Returns the report and its table."""
    from mcsd_jax.lab.bench import llama_cpp, peers, summary
    from mcsd_jax.lab.bench.turns import time_systems

    own = options.settings_of(arguments, *options.plan_names(arguments))
    systems = {}
    if own or (arguments.draft_model is not None and not plans):
        systems[summary.SPECULATIVE] = own
    systems |= {name: {"plan": plan} for name, plan in summary.named_plans(plans).items()}
    if arguments.run_baseline or not systems:
        systems = {summary.PLAIN: {"tree": "none"}, **systems}
    wanted = [{"plain": peers.PLAIN, "assisted": peers.ASSISTED}[name] for name in arguments.peers]
    if wanted:
        peers.require_torch()
    servers = {
        llama_cpp.LLAMA_CPP: arguments.llama_cpp,
        llama_cpp.LLAMA_CPP_PLAIN: arguments.llama_cpp_plain,
    }
    report = time_systems(
        _pipeline(arguments, shared),
        systems=systems,
        peers=wanted,
        servers={name: urls for name, urls in servers.items() if urls},
        **shared,
    )
    return report, summary.format_report(report)


def _experiment(
    arguments: argparse.Namespace, plans: "list[Plan]", shared: dict[str, Any]
) -> tuple[dict[str, Any], str]:
    """Runs the `acceptance`, `sweep` or `rules` experiment, and returns the report and its table."""
    from mcsd_jax.lab.bench import acceptance, rules, sweep

    options.require(arguments, "draft_model" if arguments.experiment == "acceptance" else "compare")
    pipeline = _pipeline(arguments, shared)
    if arguments.experiment == "acceptance":
        report = acceptance.acceptance(pipeline, work=arguments.work, **shared)
        return report, acceptance.format_acceptance(report)
    if arguments.experiment == "sweep":
        report = sweep.sweep(pipeline, plans=plans, work=arguments.work, **shared)
        return report, sweep.format_sweep(report)
    report = rules.compare_rules(pipeline, plans=plans, **shared)
    return report, rules.format_rules(report)


def _step_costs(arguments: argparse.Namespace) -> tuple[dict[str, Any], str]:
    """Times single steps of models with random weights, and returns the report and its table."""
    from mcsd_jax.decode.plan import Plan
    from mcsd_jax.lab.bench.shapes import random_pair
    from mcsd_jax.lab.bench.steps import format_step_costs, step_costs
    from mcsd_jax.system.files import write_json
    from mcsd_jax.system.hosts import on_first_process

    if arguments.out is not None and arguments.out.exists():
        raise InputError(f"{arguments.out} exists already; write to another file")
    options.note_unused(arguments, ("prompts", "compare", "plot", *_PEERS), "with --random-weights")
    mesh = options.mesh_of(arguments)
    bits = 8 if arguments.int8_target else None
    report = step_costs(
        *random_pair(
            arguments.target_model, arguments.draft_model, arguments.dtype, mesh, target_bits=bits
        ),
        tree=arguments.tree or "4x2x2",
        draft_bits=Plan(**options.settings_of(arguments, "int4_draft", "int8_draft")).draft_bits,
        batch=arguments.batch_size or 1,
        **options.settings_of(arguments, "context", "nodes", "verifier"),
        peak_bandwidth=arguments.peak_bandwidth and arguments.peak_bandwidth * 1e9,
    )
    if arguments.out is not None:
        on_first_process(write_json, arguments.out, report)
    return report, format_step_costs(report)
