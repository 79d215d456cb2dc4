"""The flags that all training commands share, and the arguments that they make."""

import argparse
import dataclasses
from typing import Any

from mcsd_jax.cli.options.common import count, require, settings_of
from mcsd_jax.cli.options.models import add_models, pipeline_of
from mcsd_jax.cli.options.prompts import CHAT, add_prompts, prompts_of
from mcsd_jax.cli.request_flags import path
from mcsd_jax.system.errors import InputError


def add_training(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--out", metavar="FOLDER", help="where to save the result; it may begin gs://"
    )
    parser.add_argument(
        "--work",
        type=path,
        metavar="FOLDER",
        help="where to keep data and state; default: OUT-work",
    )
    parser.add_argument(
        "--json", action="store_true", help="print the report as JSON instead of a table"
    )
    parser.add_argument(
        "--max-prompt-tokens",
        type=count(1),
        metavar="N",
        help="leave out longer prompts; default: 512",
    )
    parser.add_argument("--epochs", type=count(1), metavar="N")
    parser.add_argument("--learning-rate", type=float, metavar="X")
    add_models(parser)
    add_prompts(parser)


def training_of(arguments: argparse.Namespace, kind: type) -> dict[str, Any]:
    """Loads the models and prompts, and returns the keyword arguments that every training function takes.

    `kind` is the dataclass of the training recipe, whose fields are read from the flags of the same names.
    """
    from mcsd_jax.lab.train.folders import checked_work_folder

    recipe = kind(**settings_of(arguments, *(field.name for field in dataclasses.fields(kind))))
    require(arguments, "target_model", "prompts", "out")
    checked_work_folder(arguments.out, arguments.work)  # A bad folder fails before any model loads.
    rows = prompts_of(arguments)
    answers = {}
    field = getattr(arguments, "answer_field", None)
    if field is not None:
        lacking = next((row for row in rows if not row.columns.get(field)), None)
        if lacking is not None:
            raise InputError(
                f"{lacking.place} has no answer under {field!r}; it has {', '.join(lacking.columns) or 'no more'}"
            )
        answers = {"answers": [row.columns[field] for row in rows]}
    pipeline = pipeline_of(arguments, rows)
    prompts = [row.prompt for row in rows]
    names = (
        "out",
        "work",
        "seed",
        "progress",
        "max_new_tokens",
        "max_prompt_tokens",
        "batch_size",
        *CHAT,
    )
    return {
        "pipeline": pipeline,
        "prompts": prompts,
        "recipe": recipe,
        **answers,
        **settings_of(arguments, *names),
    }
