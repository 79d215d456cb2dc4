"""Pictures of reports. They need the `plots` extra."""

import contextlib
import importlib.util
import math
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from mcsd_jax.lab.bench.reports import Report
from mcsd_jax.lab.bench.summary import grouped
from mcsd_jax.system.errors import InputError
from mcsd_jax.system.files import replacing
from mcsd_jax.text.terminal import spelt_out

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_STYLE = {
    # Labels may be a user's text, in which matplotlib must not read `$` as the start of a formula.
    "text.parse_math": False,
    "text.usetex": False,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "0.92",
    "legend.frameon": False,
}


def require_matplotlib() -> None:
    if importlib.util.find_spec("matplotlib") is None:
        raise InputError(
            "pictures need matplotlib; install the plots extra, or run `pip install matplotlib`"
        )


@contextlib.contextmanager
def new_figure(width: float, height: float) -> Iterator["Figure"]:
    """Yields a figure in the project's style.

    It is made without pyplot, so a user's global settings and open figures are unaffected.
    """
    require_matplotlib()
    import matplotlib
    from matplotlib.figure import Figure

    with matplotlib.rc_context(_STYLE):  # type: ignore[arg-type]
        yield Figure(figsize=(width, height), dpi=110, layout="constrained")


def figure_of(report: Report) -> "Figure":
    """Draws the figure that suits a report of `mcsd bench`: timings, a sweep of plans, or acceptance rates."""
    return {"bench": _timings, "sweep": _sweep, "acceptance": _acceptance}[report["format"]](report)


def save_png(figure: "Figure", path: Path) -> None:
    with replacing(path) as file:
        figure.savefig(file, format="png")


def _sweep(report: Report) -> "Figure":
    """Draws SpecDec++'s trade-off: target calls per token (the verification rate) against discarded drafts per token.

    One line joins the chains of fixed length. Each tree that stops adaptively has a line through its stopping
    thresholds.
    """
    rows = [row for row in report["summary"] if report["plans"][row["system"]]["tree"] is not None]
    # With a single plan, or with no plan that stops adaptively, there is no curve to draw, so the speeds are shown
    # instead.
    if len(grouped(rows, "system")) == 1 or all(row["kind"].endswith("fixed") for row in rows):
        return _timings(report)
    temperatures = grouped(rows, "temperature")
    groups = [None, *list(rows[0]["groups"])[:4]]
    colours = {"fixed": "0.2", "head": "C3", "confidence": "C0"}

    def line_of(row: dict[str, Any]) -> str:
        tree = report["plans"][row["system"]]["tree"]
        return (
            row["kind"]
            if row["kind"].endswith("fixed")
            else f"{row['kind']} ({tree.partition(',beam')[0]})"
        )

    with new_figure(3.1 * len(groups), 3.2 * len(temperatures) + 0.9) as figure:
        grid = figure.subplots(len(temperatures), len(groups), squeeze=False)
        for panels, (temperature, own) in zip(grid, temperatures.items(), strict=True):
            lines = grouped([row | {"line": line_of(row)} for row in own], "line")
            shapes = list(
                dict.fromkeys(label.partition(",")[0] + label.partition("(")[2] for label in lines)
            )
            for panel, group in zip(panels, groups, strict=True):
                for label, members in lines.items():
                    parts = [row if group is None else row["groups"][group] for row in members]
                    shape = shapes.index(label.partition(",")[0] + label.partition("(")[2])
                    points = sorted(
                        (part["discard_rate"], part["verification_rate"]) for part in parts
                    )
                    panel.plot(
                        *zip(*points, strict=True),
                        color=colours[members[0]["kind"].rpartition(" ")[2]],
                        marker="osD^vPX*"[shape % 8],
                        linestyle="-" if label.startswith("chain") else ":",
                        markersize=4,
                        linewidth=1,
                        label=label,
                    )
                name = "all prompts" if group is None else _shown(group)
                panel.set(title=f"{name}, temperature {temperature:g}", xlabel="discard rate")
            panels[0].set_ylabel("verification rate")
        _legend(figure, grid[0, 0], len(groups))
    return figure


def _timings(report: Report) -> "Figure":
    """Draws tokens per target call and speed-up as dot plots.

    Each system gets a row with a dot for each set of prompts. If there are many sets, each set gets a row instead.
    """
    others = [row for row in report["summary"] if row["system"] != row["baseline"]]
    rows = others or report["summary"]
    temperatures = grouped(rows, "temperature")
    systems = list(grouped(rows, "system"))
    groups = list(rows[0]["groups"])
    by_set = len(groups) > max(len(systems), 4)
    lines, series = (groups, systems) if by_set else (systems, groups)
    with new_figure(
        3.5 + 5 * len(temperatures), 1.4 + len(lines) * (0.2 + 0.08 * len(series))
    ) as figure:
        panels = figure.subplots(1, 2 * len(temperatures), sharey=True)
        for (calls, speed), (temperature, own) in zip(
            panels.reshape(-1, 2), temperatures.items(), strict=True
        ):
            for number, name in enumerate(series):
                figures = {row["system"]: row["groups"] for row in own}
                parts = [figures[name][line] if by_set else figures[line][name] for line in lines]
                places = np.arange(len(lines)) + 0.6 * ((number + 0.5) / len(series) - 0.5)
                style = f"C{number % 10}"
                calls.plot(
                    [part["tokens_per_call"] for part in parts],
                    places,
                    "o",
                    color=style,
                    label=name,
                    ms=4,
                )
                speed.plot(
                    [part["speed_up"]["ratio"] for part in parts], places, "o", color=style, ms=4
                )
                for part, place in zip(parts, places, strict=True):
                    if interval := part["speed_up"]["interval"]:
                        speed.plot(interval, [place] * 2, color=style, linewidth=1)
            speed.axvline(1, color="0.4", linewidth=0.8)
            calls.set(xlabel="tokens per call", title=f"temperature {temperature:g}")
            speed.set(xlabel="speed-up (95%)", title=f"temperature {temperature:g}")
        panels[0].set_yticks(
            range(len(lines)), [textwrap.fill(_shown(line), 42) for line in lines], parse_math=False
        )
        figure.suptitle(f"against: {rows[0]['baseline']}", fontsize="medium")
        panels[0].set_ylim(len(lines) - 0.5, -0.5)
        _legend(figure, panels[0], min(len(series), 4))
    return figure


def _acceptance(report: Report) -> "Figure":
    """Plots the acceptance rate against the number of candidates, with a subplot for each set of prompts, and a line
    for each verification rule.
    """
    sets = grouped(report["summary"], "group")
    sampled = {row["temperature"] for row in report["summary"]} - {0}
    columns = min(len(sets), 4)
    with new_figure(3.1 * max(columns, 2), 3 * math.ceil(len(sets) / columns) + 0.7) as figure:
        panels = figure.subplots(
            math.ceil(len(sets) / columns), columns, sharey=True, squeeze=False
        ).ravel()
        for panel, (group, rows) in zip(panels, sets.items(), strict=False):
            for row in rows:
                label = row["rule"]
                if len(sampled) > 1:
                    label += f", temperature {row['temperature']:g}"
                ks = range(1, len(row["rates"]) + 1)
                dashed = row["rule"].startswith("bound")
                [line] = panel.plot(
                    ks, row["rates"], "--" if dashed else ".-", linewidth=1, label=label
                )
                if row["intervals"] is not None and not dashed:
                    panel.fill_between(
                        ks, *row["intervals"], color=line.get_color(), alpha=0.07, linewidth=0
                    )
            panel.set(title=_shown(group), xlabel="candidates, k")
        for panel in panels[len(sets) :]:
            panel.remove()
        panels[0].set_ylabel(
            f"acceptance, sampled at temperature {min(sampled):g}"
            if len(sampled) == 1
            else "acceptance"
        )
        _legend(figure, panels[0], max(columns, 2))
    return figure


def _legend(figure: "Figure", panel: "Axes", columns: int) -> None:
    lines = panel.get_lines()
    legend = figure.legend(lines, ["label"] * len(lines), loc="outside lower center", ncols=columns)
    # The labels are set afterwards, since `figure.legend` would drop one that begins with an underscore.
    for text, line in zip(legend.get_texts(), lines, strict=True):
        text.set_text(_shown(str(line.get_label())))


def _shown(name: str) -> str:
    return spelt_out(name, one_line=True)
