"""Comparing ways to decode, from Python."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mcsd_jax.core.prompts import Prompt
from mcsd_jax.lab.bench import plots, reports, summary
from mcsd_jax.lab.bench.turns import time_systems
from mcsd_jax.pipeline.pipeline import Pipeline
from mcsd_jax.system.errors import InputTypeError
from mcsd_jax.system.locks import locked_file
from mcsd_jax.text.chat import as_prompts
from mcsd_jax.text.prompt_files import PromptRow

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclasses.dataclass(frozen=True, repr=False)
class Comparison:
    """The result of `compare`: every timing, and their summary. Printing it shows a table."""

    _report: reports.Report

    def table(self) -> str:
        """Returns the table in Markdown."""
        return summary.format_report(self._report)

    def plot(self, path: str | os.PathLike[str] | None = None) -> "Figure":
        """Returns a matplotlib figure, and saves it as a PNG if there is a `path`. It needs the `plots` extra."""
        figure = plots.figure_of(self._report)
        if path is not None:
            plots.save_png(figure, Path(path))
        return figure

    def to_dict(self) -> dict[str, Any]:
        """Returns what `mcsd bench` writes as JSON: the `settings`, all `runs`, and a `summary` row per system."""
        return self._report

    __repr__ = table


def compare(
    pipeline: Pipeline,
    prompts: Sequence[Prompt],
    systems: Mapping[str, Mapping[str, Any]],
    *,
    plain: bool = True,
    out: str | os.PathLike[str] | None = None,
    drift: bool | None = None,
    **settings: Any,
) -> Comparison:
    """Times each system (a named way to decode) on each prompt, with prefill included and compilation left out.

    The systems take turns, so that a change in the machine's load affects them all alike.

    Args:
        systems: maps each system's name to its own settings of `Pipeline.generate`, as in
            `{"wide": {"tree": "4x2x2"}}`. These may include a `draft`, an acceptance `head`, or both. A system with its
            own draft does not use the pipeline's head.
        plain: whether plain decoding is timed too, as the baseline. Otherwise that is the first system.
        out: a JSON file that is kept up to date, and from which an interrupted comparison goes on.
        drift: whether to report how far each system's text is from the target's distribution, which costs the target an
            untimed pass over each answer. By default it does so if any system has a custom verification rule.
        settings: the settings that all systems share. `temperature` may be a list, which gives a comparison for each.
    """
    if not (
        isinstance(systems, Mapping)
        and systems
        and all(isinstance(own, Mapping) for own in systems.values())
    ):
        raise InputTypeError(
            f"systems must map names to settings, like {{'wide': {{'tree': '4x2x2'}}}}; got {systems!r:.80}"
        )
    rows = [PromptRow(prompt, "prompts") for prompt in as_prompts(prompts)[0]]
    path = None if out is None else Path(out)
    given = settings.pop("temperature", None)
    temperatures = list(dict.fromkeys(given)) if isinstance(given, list | tuple) else [given]
    if (head := settings.pop("head", None)) is not None:
        systems = {name: {"head": head, **own} for name, own in systems.items()}
    systems = {summary.PLAIN: {"tree": "none"}, **systems} if plain else systems
    with locked_file(path):
        report = time_systems(
            pipeline, rows, systems, temperatures=temperatures, out=path, drift=drift, **settings
        )
    return Comparison(report)
