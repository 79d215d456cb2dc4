"""A short trial of a device, with random weights: whether decoding is exact there, and what its steps cost."""

import concurrent.futures
import functools
import gc
import operator
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from mcsd_jax.core.sharding import Placement
from mcsd_jax.core.tree import DynamicTree
from mcsd_jax.draft.growing import TreeDrafter
from mcsd_jax.lab.bench import exactness, reports
from mcsd_jax.lab.bench.operations import costliest_operations
from mcsd_jax.lab.bench.shapes import drafter_design, random_drafter, random_model, shape_config
from mcsd_jax.lab.bench.steps import (
    bytes_read,
    drafting_bytes,
    format_bandwidth,
    measured_bandwidth,
    rounds,
    scoring,
    time_in_turns,
)
from mcsd_jax.lab.bench.summary import format_table
from mcsd_jax.loading.files import CheckpointError
from mcsd_jax.models.families import describe
from mcsd_jax.models.transformer import Transformer
from mcsd_jax.system.notes import say
from mcsd_jax.system.timing import Stopwatch

BITS = (16, 4, 8)  # The most telling come first, in case time runs out.
DRAFTERS = ("eagle3", "dflash")
_PLAIN, _CONTEXT, _REPEATS = "plain step", 512, 7


def try_device(
    target: str, draft: str, *, nodes: int, minutes: float, peak_bandwidth: float | None, out: Path | None
) -> reports.Report:
    """Runs the trial. A bit width that would not end in time is left out, and a later run with `out` adds it."""
    watch, tree = Stopwatch(), DynamicTree(size=nodes, depth=min(6, nodes - 1), beam=max(nodes // 4, 1))
    for name in (target, draft):  # A name or a config that cannot be used fails here, and only memory fails later.
        describe(shape_config(name))
    settings = reports.environment(exactness.small_model()) | {"target": target, "draft": draft, "tree": str(tree)}
    report = reports.open_report(
        out,
        "accelerator",
        settings | {"context": _CONTEXT},
        adds_timings=lambda report: len(report["widths"]) < len(BITS),
        widths={},
    )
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
            found = {"left_out": str(error).partition(";")[0]}
        report["widths"][str(bits)], longest = found, max(longest, watch.seconds() - began)
        reports.save(out, report)
        gc.collect()  # The next model needs this one's memory.
    return report


def _time_width(name: str, draft: str, bits: int, tree: DynamicTree, bandwidth: float) -> dict[str, Any]:
    target = random_model(name, "auto", Placement(), bits=None if bits == 16 else bits)
    drafts: dict[str, Transformer | TreeDrafter] = {draft: random_model(draft, "auto", Placement())}
    drafts |= {kind: random_drafter(drafter_design(kind, target.architecture), target) for kind in DRAFTERS}  # type: ignore[arg-type]
    tokens = np.random.default_rng(0).integers(target.vocab_size, size=(1, _CONTEXT), dtype=np.int32)
    round_of = functools.partial(rounds, tokens, (_REPEATS + 4) * (tree.depth + 1), tree, "coupled", target)
    steps = {_PLAIN: round_of(None), f"score {tree.size} nodes": scoring(target, tokens.shape, tree.size)}
    read = dict.fromkeys(steps, bytes_read(target))
    for kind, each in drafts.items():
        steps[f"round with {kind}"] = round_of(each)
        read[f"round with {kind}"] = bytes_read(target) + drafting_bytes(each, tree.depth, target)
    # Compiling is most of the trial's time, and XLA can compile several programs at once.
    with concurrent.futures.ThreadPoolExecutor(len(steps)) as pool:
        list(pool.map(operator.call, steps.values()))
    seconds = {step: statistics.median(times) for step, times in time_in_turns(steps, _REPEATS).items()}
    return {
        "weight_bytes": sum(weight.nbytes for weight in target.weights.values()),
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


def format_trial(report: Mapping[str, Any]) -> str:
    checks = [
        f"- {'ok' if each['passed'] else 'FAILED'}: {each['check']} ({each['found']})" for each in report["checks"]
    ]
    rows: list[Sequence[str]] = []
    notes = []
    for bits in map(str, sorted(BITS, reverse=True)):
        width = report["widths"].get(bits, {"left_out": "time ran out; run the command again to add it"})
        notes.append(f"{bits} bits: " + (width.get("left_out") or f"{width['weight_bytes'] / 1e9:.2f} GB of weights"))
        for step in width.get("steps", ()):
            costliest = ", ".join(f"{each['name']} {each['share']:.0%}" for each in step["operations"][:3])
            costs = f"{1e3 * step['seconds']:.2f}", f"{step['plain_steps']:.2f}", f"{step['bandwidth_share']:.0%}"
            rows.append([bits, step["step"], *costs, costliest])
    notes += [format_bandwidth(report), ", ".join(f"{name} {value}" for name, value in report["settings"].items())]
    header = ["bits", "step", "ms", "plain steps", "memory bandwidth", "costliest operations"]
    return "\n".join([*checks, "", format_table(header, rows, notes)])
