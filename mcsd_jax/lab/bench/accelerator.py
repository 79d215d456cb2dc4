"""A short trial of a device, with random weights: whether decoding is exact there, and what its steps cost."""

import concurrent.futures
import functools
import gc
import statistics
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from mcsd_jax.core.sharding import Placement
from mcsd_jax.core.tree import DynamicTree
from mcsd_jax.lab.bench import exactness, reports
from mcsd_jax.lab.bench.operations import costliest_operations
from mcsd_jax.lab.bench.shapes import drafter_design, random_drafter, random_model
from mcsd_jax.lab.bench.steps import (
    Step,
    bytes_read,
    drafting_bytes,
    measured_bandwidth,
    rounds,
    scoring,
    time_in_turns,
)
from mcsd_jax.lab.bench.summary import format_table
from mcsd_jax.loading.files import CheckpointError
from mcsd_jax.models.transformer import Transformer
from mcsd_jax.system.notes import say
from mcsd_jax.system.timing import Stopwatch

BITS = (16, 4, 8)  # the most telling first, in case time runs out
DRAFTERS = ("eagle3", "dflash")
_PLAIN, _CONTEXT, _REPEATS = "plain step", 512, 7


def try_device(
    target: str, draft: str, *, nodes: int, minutes: float, peak_bandwidth: float | None, out: Path | None
) -> reports.Report:
    """A width that would not end within the `minutes` is left out. A later run with the same `out` adds it."""
    watch, tree = Stopwatch(), DynamicTree(size=nodes, depth=min(6, nodes - 1), beam=max(nodes // 4, 1))
    settings = reports.environment(exactness.small_model()) | {"target": target, "draft": draft, "tree": str(tree)}
    report = reports.open_report(out, "accelerator", settings | {"context": _CONTEXT}, widths={})
    if "checks" not in report:
        say("checking that decoding is exact")
        report["checks"] = exactness.run_checks()
        source = "given" if peak_bandwidth else "measured"
        report["bandwidth"] = {"bytes_per_second": peak_bandwidth or measured_bandwidth(), "from": source}
        reports.save(out, report)
    longest = 0.0
    for bits in (bits for bits in BITS if str(bits) not in report["widths"]):
        if (began := watch.seconds()) + longest > 60 * minutes:
            break
        say(f"timing {target} at {bits} bits")
        try:
            found = _time_width(target, draft, bits, tree, report["bandwidth"]["bytes_per_second"])
        except CheckpointError as error:
            if "bytes per device" not in str(error):
                raise
            found = {"left_out": str(error).partition(";")[0]}
        report["widths"][str(bits)], longest = found, max(longest, watch.seconds() - began)
        reports.save(out, report)
        gc.collect()  # the next model needs this one's memory
    return report


def _time_width(name: str, draft: str, bits: int, tree: DynamicTree, bandwidth: float) -> dict[str, Any]:
    target = random_model(name, "auto", Placement(), bits=None if bits == 16 else bits)
    drafts: dict[str, Any] = {draft: random_model(draft, "auto", Placement())}
    drafts |= {kind: random_drafter(drafter_design(kind, target.architecture), target) for kind in DRAFTERS}  # type: ignore[arg-type]
    tokens = np.random.default_rng(0).integers(target.vocab_size, size=(1, _CONTEXT), dtype=np.int32)
    round_of = functools.partial(rounds, tokens, (_REPEATS + 4) * (tree.depth + 1), tree, "traversal", target)
    makers: dict[str, Callable[[], Step]] = {_PLAIN: functools.partial(round_of, None)}
    makers[f"score {tree.size} nodes"] = functools.partial(scoring, target, tokens.shape, tree.size)
    read = dict.fromkeys(makers, bytes_read(target))
    for kind, each in drafts.items():
        makers[f"round with {kind}"] = functools.partial(round_of, each)
        read[f"round with {kind}"] = bytes_read(target) + drafting_bytes(each, tree.depth, target)
    steps = _compiled(makers)
    seconds = {step: statistics.median(times) for step, times in time_in_turns(steps, _REPEATS).items()}
    return {
        "weight_bytes": _weight_bytes(target),
        "steps": [
            {
                "step": step,
                "seconds": seconds[step],
                "plain_steps": seconds[step] / seconds[_PLAIN],
                "bandwidth_share": read[step] / seconds[step] / bandwidth,
                "operations": costliest_operations(steps[step]),
            }
            for step in steps
        ],
    }


def _weight_bytes(model: Transformer) -> int:
    return sum(weight.nbytes for weight in model.weights.values())


def _compiled(makers: Mapping[str, Callable[[], Step]]) -> dict[str, Step]:
    """Compiling is most of the trial's time, and XLA can do several programs at once."""
    steps = {name: make() for name, make in makers.items()}
    with concurrent.futures.ThreadPoolExecutor(len(steps)) as pool:
        list(pool.map(lambda step: step(), steps.values()))
    return steps


def format_trial(report: Mapping[str, Any]) -> str:
    checks = [
        f"- {'ok' if each['passed'] else 'FAILED'}: {each['check']} ({each['found']})" for each in report["checks"]
    ]
    rows: list[Sequence[str]] = []
    notes = []
    for bits in map(str, sorted(BITS, reverse=True)):
        width = report["widths"].get(bits, {"left_out": "time ran out; run the command again to add it"})
        notes.append(f"- {bits} bits: " + (width.get("left_out") or f"{width['weight_bytes'] / 1e9:.2f} GB of weights"))
        for step in width.get("steps", ()):
            costliest = ", ".join(f"{each['name']} {each['share']:.0%}" for each in step["operations"][:3])
            costs = f"{1e3 * step['seconds']:.2f}", f"{step['plain_steps']:.2f}", f"{step['bandwidth_share']:.0%}"
            rows.append([bits, step["step"], *costs, costliest])
    bandwidth = report["bandwidth"]
    notes.append(
        f"- weights read, as a share of the {bandwidth['from']} {bandwidth['bytes_per_second'] / 1e9:.0f} GB/s"
    )
    notes.append("- " + ", ".join(f"{name} {value}" for name, value in report["settings"].items()))
    table = format_table(["bits", "step", "ms", "plain steps", "memory bandwidth", "costliest operations"], rows)
    return "\n".join([*checks, "", table, "", *notes])
