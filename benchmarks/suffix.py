"""Drafts from earlier answers beside plain decoding, look-up and a draft model, on three kinds of work.

The systems take turns on each prompt, and share its seed, so all of them write the same text. Prefill is timed, and
compilation is not. Run from the repository's root.
"""

import argparse
import collections
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from tabulate import tabulate

import mcsd_jax as mcsd
from mcsd_jax.system.files import write_json
from mcsd_jax.system.timing import Stopwatch
from mcsd_jax.text.prompt_files import read_prompts

FILE = """\
import csv


def read_orders(path):
    with open(path, newline="") as file:
        return [(row["item"], int(row["count"]), float(row["price"])) for row in csv.DictReader(file)]


def total_by_item(orders):
    totals = {}
    for item, count, price in orders:
        totals[item] = totals.get(item, 0) + count * price
    return totals


def print_report(path):
    totals = total_by_item(read_orders(path))
    for item in sorted(totals):
        print(f"{item}: {totals[item]:.2f}")
"""
EDITS = (
    "Rename `totals` to `sums`.",
    "Add a docstring to each function.",
    "Add type hints.",
    "Sort the report by amount, largest first.",
    "Skip orders whose count is zero.",
    "Print the grand total at the end.",
    "Open the file as UTF-8.",
    "Rename `path` to `filename`.",
)
CASES = ("second pass", "edits", "unrelated")


def prompts_of(case: str, options: argparse.Namespace) -> tuple[list[Any], list[Any]]:
    """Returns the prompts that the suffix drafter answers beforehand, and those that are timed."""
    if case == "edits":
        return [], [
            f"```python\n{FILE}```\n{edit} Reply with the whole file."
            for edit in EDITS[: options.edits]
        ]
    if case == "unrelated":
        return [], [
            row.prompt
            for row in read_prompts(
                options.data / "alpaca_seed_tasks.jsonl", limit=options.unrelated
            )
        ]
    questions = [
        row.prompt
        for row in read_prompts(options.data / "gsm8k_test.jsonl", limit=options.questions)
    ]
    return questions, questions


def measure(
    case: str, pipe: mcsd.Pipeline, options: argparse.Namespace
) -> Iterator[dict[str, Any]]:
    earlier, prompts = prompts_of(case, options)
    shared = {
        "temperature": options.temperature,
        "max_new_tokens": options.max_new_tokens,
        "prefix_cache": False,
    }
    suffix = mcsd.Pipeline(pipe.target, mcsd.SuffixDrafter.build(learns=True), pipe.tokenizer)
    systems: dict[str, tuple[mcsd.Pipeline, dict[str, Any]]] = {
        "plain": (pipe, {"tree": "none"}),
        "look-up": (pipe, {"tree": "none", "lookup": True}),
        "suffix": (suffix, {}),
        **({} if pipe.draft is None else {"draft model": (pipe, {})}),
    }
    if earlier:
        suffix.generate(earlier, seed=1, batch_size=options.first_pass_batch, **shared)
    jobs = {
        name: own.prepare(prompts, seed=2, batch_size=1, **shared, **plan)
        for name, (own, plan) in systems.items()
    }
    for job in jobs.values():
        job.warm_up()

    totals: dict[str, collections.Counter[str]] = {name: collections.Counter() for name in jobs}
    for index in range(len(prompts)):
        for name in rotated(list(jobs), index):
            watch = Stopwatch()
            [answer] = jobs[name].run([index])
            counts = {
                "tokens": len(answer.tokens),
                "calls": answer.stats.rounds,
                "drafted": answer.stats.drafted,
            }
            totals[name].update(counts | {"seconds": watch.seconds()})
    speeds = {name: total["tokens"] / total["seconds"] for name, total in totals.items()}
    for name, total in totals.items():
        yield {
            "case": case,
            "system": name,
            "tokens": total["tokens"],
            "tokens per call": total["tokens"] / total["calls"],
            "drafted per call": total["drafted"] / total["calls"],
            "tokens/s": speeds[name],
            "over plain": speeds[name] / speeds["plain"],
            "over look-up": speeds[name] / speeds["look-up"],
        }


def rotated(names: Sequence[str], turn: int) -> list[str]:
    return [names[(turn + place) % len(names)] for place in range(len(names))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target-model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument(
        "--draft-model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="empty leaves it out"
    )
    parser.add_argument(
        "--data", type=Path, default="data", help="has gsm8k_test.jsonl and alpaca_seed_tasks.jsonl"
    )
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    sizes = {
        "questions": 32,
        "edits": len(EDITS),
        "unrelated": 16,
        "max-new-tokens": 256,
        "first-pass-batch": 8,
    }
    for name, default in (sizes | {"temperature": 0.7}).items():
        parser.add_argument(
            f"--{name}", type=type(default), default=default, help="default: %(default)s"
        )
    parser.add_argument("--out", type=Path, default="runs/suffix.json")
    options = parser.parse_args()
    pipe = mcsd.Pipeline.from_pretrained(options.target_model, options.draft_model or None)
    report: list[dict[str, Any]] = []
    for case in options.cases:
        report += (rows := list(measure(case, pipe, options)))
        write_json(options.out, report)
        print(tabulate(rows, headers="keys", floatfmt=".2f"), flush=True)


if __name__ == "__main__":
    main()
