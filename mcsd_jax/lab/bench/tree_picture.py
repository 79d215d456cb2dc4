"""One round's tree, drawn with its accepted path."""

from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from mcsd_jax.decode.result import Result
from mcsd_jax.lab.bench.plots import new_figure
from mcsd_jax.loading.tokenizers import Tokenizer
from mcsd_jax.system.errors import InputError
from mcsd_jax.system.hosts import to_host

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_STYLES: dict[str, dict[str, Any]] = {
    "already emitted": {"facecolor": "white", "edgecolor": "0.2"},
    "accepted": {"facecolor": "#c9ecd0", "edgecolor": "#1d7a35"},
    "discarded": {"facecolor": "0.96", "edgecolor": "0.75"},
    "the target's own": {"facecolor": "#d5e4fb", "edgecolor": "#2a5fb0"},
}


def plot_tree(result: Result, tokenizer: Tokenizer, *, row: int = 0, round: int = 0) -> "Figure":
    """Returns a matplotlib figure of one round of `generate(..., trace=True)`. It needs the `plots` extra."""
    if result.trace is None:
        raise InputError("result has no trees; call generate with trace=True")
    result = to_host(result)
    if not (0 <= row < len(result.lengths) and 0 <= round < result.stats.rounds[row]):
        raise InputError(
            f"there is no round {round} of row {row}; the rows have {result.stats.rounds.tolist()} rounds"
        )
    trace = jax.tree.map(lambda array: array[row], result.trace)
    tokens, parents, accepted = (
        each[round].tolist() for each in (trace.tokens, trace.parents, trace.accepted)
    )
    roles = {
        node: "accepted" if accepted[node] else "discarded"
        for node, token in enumerate(tokens)
        if token >= 0
    }
    roles[0] = "already emitted"
    # A round ends with one token that the target samples itself. The picture shows that token only if the answer had
    # not already ended.
    emitted = int(trace.accepted[: round + 1].sum())
    if emitted <= result.lengths[row]:
        roles[len(tokens)] = "the target's own"
        tokens.append(int(result.tokens[row, emitted - 1]))
        parents.append(int(np.flatnonzero(accepted)[-1]))
    places = _layout({node: parents[node] for node in roles})
    columns, lines = (1 + max(axis) for axis in zip(*places.values(), strict=True))

    with new_figure(max(1.3 * columns, 6.2), 0.3 * lines + 0.7) as figure:
        panel = figure.subplots()
        for node, role in roles.items():
            if node:
                ends = zip(places[parents[node]], places[node], strict=True)
                panel.plot(
                    *ends,
                    color=_STYLES[role]["edgecolor"],
                    linewidth=1 if role == "discarded" else 2,
                    zorder=1,
                )
            # The repr shows spaces, and spells out control characters.
            label = repr(tokenizer.decode([tokens[node]]))
            panel.text(
                *places[node],
                label,
                ha="center",
                va="center",
                bbox={"boxstyle": "round", **_STYLES[role]},
            )
        handles = [panel.fill([], [], label=role, **style)[0] for role, style in _STYLES.items()]
        figure.legend(handles=handles, loc="outside lower center", ncols=len(handles))
        panel.set(xlim=(-0.5, columns - 0.5), ylim=(lines - 0.5, -0.5))
        panel.set_axis_off()
    return figure


def _layout(parents: dict[int, int]) -> dict[int, tuple[int, float]]:
    """Returns each node's place in the picture, as (depth, vertical position).

    Each leaf gets a line of its own, and a parent lies midway between its first and last child.
    """
    places: dict[int, tuple[int, float]] = {}
    lines = iter(range(len(parents)))

    def place(node: int, depth: int) -> float:
        below = [place(child, depth + 1) for child, parent in parents.items() if parent == node]
        places[node] = depth, (below[0] + below[-1]) / 2 if below else next(lines)
        return places[node][1]

    place(0, 0)
    return places
