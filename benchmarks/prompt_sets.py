"""The prompts that the benchmarks share."""

from pathlib import Path

from mcsd_jax.text.prompt_files import PromptRow, read_prompts

MIXED_FILES = ("alpaca_seed_tasks.jsonl", "wmt_ende.json", "gsm8k_test.jsonl", "HumanEval.jsonl.gz")

_PROGRAM = """\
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
_EDITS = (
    "Rename `totals` to `sums`.",
    "Add a docstring to each function.",
    "Add type hints.",
    "Sort the report by amount, largest first.",
    "Skip orders whose count is zero.",
    "Print the grand total at the end.",
    "Open the file as UTF-8.",
    "Rename `path` to `filename`.",
)


def mixed(folder: Path, per_file: int) -> list[PromptRow]:
    """Returns the first prompts of Alpaca, WMT, GSM8K and HumanEval, whose files are in `folder`."""
    return [row for name in MIXED_FILES for row in read_prompts(folder / name, limit=per_file)]


def edits(count: int) -> list[PromptRow]:
    """Returns up to 8 requests for a small change to a program. Their answers mostly copy the prompt."""
    return [
        PromptRow(f"```python\n{_PROGRAM}```\n{edit} Reply with the whole file.", "edits")
        for edit in _EDITS[:count]
    ]
