"""Print the log-probabilities of the endings in a file, as JSON Lines."""

import argparse
import itertools
import json

from mcsd_jax.cli import options

_ROWS_AT_ONCE = 64  # Results appear after each group of this many rows.
_SHOWN = "total", "tokens", "logprobs", "greedy"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--ending-field", metavar="NAME", help="the column that holds an ending, or a list of them"
    )
    parser.add_argument(
        "--chat", action="store_true", help="put each text context in the chat template"
    )
    parser.add_argument(
        "--keep-columns", action="store_true", help="also print the other columns of each row"
    )
    options.add_config(parser)
    options.add_target(parser)
    options.add_prompt_files(parser)


def run(arguments: argparse.Namespace) -> None:
    from tqdm.auto import tqdm

    from mcsd_jax.text.prompt_files import read_endings

    options.require(arguments, "target_model", "prompts")
    rows = options.read_files(
        arguments, read_endings, ending_field=arguments.ending_field, row_settings=False
    )
    pipeline = options.pipeline_of(arguments, ())
    settings = options.settings_of(arguments, *options.CHAT)
    for row, endings in rows:  # Every row is checked before any is scored.
        pipeline.scored_texts(row.prompt, endings, name=row.place, **settings)
    for first in tqdm(
        range(0, len(rows), _ROWS_AT_ONCE), unit="group", disable=not arguments.progress
    ):
        group = rows[first : first + _ROWS_AT_ONCE]
        pairs = [(row.prompt, ending) for row, endings in group for ending in endings]
        scores = iter(
            pipeline.score(*map(list, zip(*pairs, strict=True)), progress=False, **settings)
        )
        for index, (row, endings) in enumerate(group, first):
            own = zip(endings, itertools.islice(scores, len(endings)), strict=True)
            scored = [
                {"ending": ending, **{name: getattr(score, name) for name in _SHOWN}}
                for ending, score in own
            ]
            line: dict[str, object] = {"index": index, "prompt": row.prompt, "scores": scored}
            if arguments.keep_columns:
                line["columns"] = row.columns
            print(json.dumps({**line, "version": 1}))
