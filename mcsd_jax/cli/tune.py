"""Find the fastest plan for this device and your prompts, and write it as a config file."""

import argparse
import json
from typing import TYPE_CHECKING, Any

from mcsd_jax.cli import config, options
from mcsd_jax.system.destinations import is_within, require_writable_folder
from mcsd_jax.system.errors import InputError
from mcsd_jax.text.terminal import note

if TYPE_CHECKING:
    from mcsd_jax.decode.plan import Plan


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--out",
        type=options.output_file,
        metavar="FILE",
        help="write the config there, instead of to stdout",
    )
    parser.add_argument(
        "--work",
        type=options.path,
        metavar="FOLDER",
        help="keep the target's answers there, to use again",
    )
    parser.add_argument("--json", action="store_true", help="print the plan and the trials as JSON")
    parser.add_argument("--head", metavar="FOLDER", help="an acceptance head to try")
    options.add_models(parser)
    options.add_prompts(parser)
    options.add_sampling(
        parser.add_argument_group("sampling (default: the target's generation_config.json)")
    )


def run(arguments: argparse.Namespace) -> None:
    from mcsd_jax.system.locks import locked_file

    options.require(arguments, "target_model", "draft_model")
    with locked_file(arguments.out):
        _tune(arguments)


def _tune(arguments: argparse.Namespace) -> None:
    import yaml

    from mcsd_jax.lab.tune.search import tune_plan
    from mcsd_jax.system.files import write_text
    from mcsd_jax.system.hosts import on_first_process

    if arguments.out is not None and arguments.out.exists():
        raise InputError(f"{arguments.out} exists already; write to another file")
    if arguments.work is not None:
        on_first_process(require_writable_folder, arguments.work)
        if arguments.out is not None and is_within(arguments.work, arguments.out):
            raise InputError(
                f"--out is a file, so --work cannot be at or in {arguments.out}; name another folder"
            )
    rows = options.prompts_of(arguments)
    prompts = [row.prompt for row in rows]
    pipeline = options.pipeline_of(arguments, rows)
    batch_size = arguments.batch_size or 1
    trials = []
    if prompts:
        names = (
            "work",
            "seed",
            "progress",
            "max_new_tokens",
            "temperature",
            *options.CHAT,
            *options.SAMPLING,
        )
        tuned = tune_plan(
            pipeline, prompts, batch_size=batch_size, **options.settings_of(arguments, *names)
        )
        plan = tuned.plan
        trials = tuned.trials
        note(_table(trials, plan))
    else:
        if pipeline.planner.drafter is not None and not pipeline.planner.drafter.shapes_itself:
            pipeline.planner.measured(refresh=True)
        plan = pipeline.planner.automatic_plan(batch_size)
    text = yaml.safe_dump(_as_config(arguments, plan, batch_size), sort_keys=False)
    if arguments.out is not None:
        on_first_process(write_text, arguments.out, text)
    if arguments.json:
        print(json.dumps({"plan": plan.to_dict(), "trials": trials}, indent=1))
    elif arguments.out is None:
        print(text, end="")


def _table(trials: list[dict[str, Any]], picked: "Plan") -> str:
    """Formats each `Plan` that was tried as a row of a table.

    Settings that all the trees share move to a note below it, which keeps the rows narrow.
    """
    from mcsd_jax.decode.plan import Plan
    from mcsd_jax.lab.bench.summary import format_ratio, format_table

    names = [str(Plan.from_dict(each["plan"])).split(", ") for each in trials]
    trees = [name for name, each in zip(names, trials, strict=True) if each["plan"]["tree"]]
    shared = [part for part in trees[0][1:] if all(part in name for name in trees)]
    rows = [
        [
            ", ".join(part for part in name if part not in shared),
            f"{each['tokens_per_call']:.2f}",
            format_ratio(each["speed_up"]),
        ]
        for name, each in zip(names, trials, strict=True)
    ]
    notes = [f"every tree above has: {', '.join(shared)}", f"picked {picked}"]
    return format_table(["plan", "tokens/call", "estimated speed-up (95%)"], rows, notes)


def _as_config(arguments: argparse.Namespace, plan: "Plan", batch_size: int) -> dict[str, Any]:
    """Returns the contents of a config file for `mcsd generate` and `mcsd bench`: the plan, and the models and sampling
    settings that it was tuned for.
    """
    settings = {
        "version": config.VERSION,
        **options.settings_of(
            arguments, "target_model", "draft_model", *options.LOADING, "tokenizer", "dtype", "mesh"
        ),
        "head": arguments.head if plan.use_head else None,
        **options.settings_of(arguments, "temperature", *options.SAMPLING, *options.CHAT[1:]),
        "no_chat": None if arguments.chat else True,
        "batch_size": batch_size,
        **{
            name: value
            for name, value in vars(plan).items()
            if plan.tree and name not in ("tree_attention", "use_head", "drafter")
        },
        "tree": plan.tree or "none",
        "lookup": plan.lookup or None,
    }
    return {name.replace("_", "-"): value for name, value in settings.items() if value is not None}
