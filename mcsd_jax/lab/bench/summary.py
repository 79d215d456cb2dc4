"""Summarises the runs of a report, and formats the summary as a Markdown table.

A run is one system's measurement on one batch of prompts.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
from tabulate import tabulate

from mcsd_jax.decode.plan import Plan
from mcsd_jax.lab.bench.drift import FIGURES, drift_figures
from mcsd_jax.lab.bench.llama_cpp import LLAMA_CPP_PLAIN
from mcsd_jax.lab.corpus.intervals import bootstrap
from mcsd_jax.text.terminal import spelt_out

PLAIN = "plain"
SPECULATIVE = "speculative"

_MARKUP = re.compile(r"[\\|<`]|(?<!\w)[_*](?=\S)|(?<=\])\(")
_COUNTS = ("seconds", "tokens", "rounds", "levels", "drafted", "accepted", "surplus")

Run = Mapping[str, Any]
Row = TypeVar("Row", bound=Run)


def summarise(runs: Sequence[Run], *, baseline: str) -> list[dict[str, Any]]:
    """Returns a summary row for each temperature and benchmarked system. A row's `against` field has its speed relative
    to each other system.
    """
    summary = []
    for temperature, at_temperature in grouped(runs, "temperature").items():
        systems = grouped(at_temperature, "system")
        for name, own in systems.items():
            against = {
                other: speed_ratio(own, theirs)
                for other, theirs in systems.items()
                if other != name
            }
            speed_up = 1.0 if name == baseline else against[baseline]["ratio"]
            by_group = {
                group: figures(part)
                | {"speed_up": speed_ratio(part, grouped(systems[baseline], "group")[group])}
                for group, part in grouped(own, "group").items()
            }
            row = {
                "temperature": temperature,
                "system": name,
                "baseline": baseline,
                "speed_up": speed_up,
            }
            summary.append(
                row | figures(own) | drift_figures(own) | {"against": against, "groups": by_group}
            )
    return summary


def named_plans(plans: Iterable[Plan]) -> dict[str, Plan]:
    """Gives each distinct plan a unique name.

    If two plans print alike, as prompt look-up does under two verification rules, the second name also lists the fields
    that differ.
    """
    named: dict[str, Plan] = {}
    for plan in dict.fromkeys(plans):
        name = str(plan)
        if name in named:
            differences = (
                f"{key} {value}"
                for key, value in vars(plan).items()
                if value != vars(named[name])[key]
            )
            name = ", ".join([name, *differences])
        named[name] = plan
    return named


def grouped(runs: Iterable[Row], field: str) -> dict[Any, list[Row]]:
    """Groups the runs by their value of `field`, in order of first appearance."""
    groups = defaultdict(list)
    for run in runs:
        groups[run[field]].append(run)
    return dict(groups)


def figures(runs: Sequence[Run]) -> dict[str, Any]:
    """Returns a system's rates over all of its runs, such as tokens per second and per target call.

    A rate is None if the system does not report the counts that it needs, as `transformers` may not, or if its divisor
    is 0.
    """
    total = {name: sum(run[name] for run in runs) for name in _COUNTS if name in runs[0]}

    def share(numerator: float | None, denominator: str) -> float | None:
        if numerator is None or not total.get(denominator):
            return None
        return numerator / total[denominator]

    speeds = [run["tokens"] / run["seconds"] for run in runs]
    drafts = "drafted" in total
    return {
        "tokens": total["tokens"],
        "tokens_per_second": share(total["tokens"], "seconds"),
        "tokens_per_second_range": [min(speeds), max(speeds)],
        "tokens_per_call": share(total["tokens"], "rounds"),
        "tokens_per_call_with_surplus": share(
            total["tokens"] + total["surplus"] if drafts else None, "rounds"
        ),
        "acceptance_rate": share(total.get("accepted"), "levels"),
        "discard_rate": share(total["drafted"] - total["accepted"] if drafts else None, "tokens"),
        "verification_rate": share(total["rounds"], "tokens"),
    }


def speed_ratio(ours: Sequence[Run], theirs: Sequence[Run]) -> dict[str, Any]:
    """Returns our tokens per second divided by theirs, with a 95% interval. The bootstrap draws the same prompts for
    both systems.
    """
    counts = np.array(
        [[[run["tokens"], run["seconds"]] for run in runs] for runs in (ours, theirs)]
    )
    if not counts[1, :, 0].all():
        return {"ratio": None, "interval": None}

    def ratio(prompts: np.ndarray) -> np.ndarray:
        tokens, seconds = np.moveaxis(counts[:, prompts].sum(2), -1, 0)
        return (tokens[0] / seconds[0]) / (tokens[1] / seconds[1])

    return dict(zip(("ratio", "interval"), bootstrap(ratio, len(ours)), strict=True))


def format_report(report: Mapping[str, Any]) -> str:
    """Returns the report as Markdown, which reads well in a terminal too."""
    rows = [
        [
            f"{row['temperature']:g}",
            row["system"],
            format_estimate(row["tokens_per_second"], row["tokens_per_second_range"]),
            "1"
            if row["system"] == row["baseline"]
            else format_ratio(row["against"][row["baseline"]]),
            _number(row["tokens_per_call"]),
            _number(row["tokens_per_call_with_surplus"]),
            _number(row["acceptance_rate"]),
        ]
        for row in report["summary"]
    ]
    header = [
        "temperature",
        "system",
        "tokens/s (range)",
        "speed-up (95%)",
        "tokens/call",
        "with surplus",
        "acceptance",
    ]
    notes = [
        f"{row['system']} against {other} at temperature {row['temperature']:g}: {format_ratio(ratio)}"
        for row in report["summary"]
        for other, ratio in row["against"].items()
        if (row["system"] == SPECULATIVE and other != row["baseline"])
        or (row["system"], other) == (PLAIN, LLAMA_CPP_PLAIN)
    ]
    notes += [
        f"{name} ran in {dtype}, its fastest dtype here"
        for name, dtype in report.get("peer_dtypes", {}).items()
    ]
    notes += [
        *(
            f"{name}: compilation {seconds:.1f} s, working memory {report['working_bytes'][name] / 1e9:.2f} GB"
            for name, seconds in report["compile_seconds"].items()
        ),
        f"peak memory {report['peak_memory_bytes'] / 1e9:.2f} GB, weights {report['weight_bytes'] / 1e9:.2f} GB",
        format_setting(report),
    ]
    if any(FIGURES[0] in row for row in report["summary"]):
        header += ["excess surprise, nats/token (95%)", "tokens ruled out (95%)"]
        for cells, row in zip(rows, report["summary"], strict=True):
            cells.extend(_format_drift(row.get(name)) for name in FIGURES)
        notes.insert(
            0, "the last two columns are 0 for the target's own text, but for chance and rounding"
        )
    return format_by_set(report["summary"]) + format_table(header, rows, notes)


def _format_drift(figure: Mapping[str, Any] | None) -> str:
    return "" if figure is None else format_estimate(figure["mean"], figure["interval"], digits=3)


def format_by_set(summary: Sequence[Mapping[str, Any]]) -> str:
    """Returns a table with each system's figures on each set of prompts, to go above the table of totals.

    With only one set, returns an empty string.
    """
    # Plain decoding is left out, since its tokens per target call and its speed-up are 1 on every set.
    plain = {row["baseline"] for row in summary} & {PLAIN, str(Plan())}
    rows = [
        [
            f"{row['temperature']:g}",
            row["system"],
            group,
            _number(part["tokens_per_call"]),
            "1" if row["system"] == row["baseline"] else format_ratio(part["speed_up"]),
        ]
        for row in summary
        if len(row["groups"]) > 1 and row["system"] not in plain
        for group, part in row["groups"].items()
    ]
    if not rows:
        return ""
    header = ["temperature", "system", "set", "tokens/call", "speed-up (95%)"]
    return format_table(header, rows) + "\n\n"


def format_setting(report: Mapping[str, Any]) -> str:
    line = (
        "{prompts} prompts, batch {batch_size}, {dtype}, {kernels} kernels, jax {jax}, {hardware}"
    )
    return line.format_map(report["settings"])


def format_estimate(
    value: float, interval: Sequence[float] | None, *, digits: int = 2, unit: str = ""
) -> str:
    """Formats a value with its interval, if it has one: "1.50x (1.40 to 1.60)"."""
    text = f"{value:.{digits}f}{unit}"
    if not interval:
        return text
    return f"{text} ({interval[0]:.{digits}f} to {interval[1]:.{digits}f})"


def format_table(
    header: Sequence[str], rows: Sequence[Sequence[str]], notes: Sequence[str] = ()
) -> str:
    """Returns a Markdown table and a list of notes. Cells are escaped, since they may hold a user's text."""
    rows = [
        [spelt_out(_MARKUP.sub(r"\\\g<0>", cell), one_line=True) for cell in row] for row in rows
    ]
    table = tabulate(rows, header, "github", disable_numparse=True)
    return "\n".join([table, "", *(f"- {note}" for note in notes)]) if notes else table


def _number(value: float | None) -> str:
    return "" if value is None else f"{value:.2f}"


def format_ratio(ratio: Mapping[str, Any] | None, *, digits: int = 2) -> str:
    if ratio is None or ratio["ratio"] is None:
        return ""
    return format_estimate(ratio["ratio"], ratio["interval"], digits=digits, unit="x")
