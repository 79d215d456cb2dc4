"""A short trial of a device, with random weights: whether decoding is exact there, and what its steps cost."""

import concurrent.futures
import functools
import gc
import operator
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from mcsd_jax.core.sharding import Placement
from mcsd_jax.core.tree import DynamicTree
from mcsd_jax.draft.growing import TreeDrafter
from mcsd_jax.kernels.options import compiler_options
from mcsd_jax.kernels.quantized import bytes_of
from mcsd_jax.lab.bench import exactness, kernel_trials, reports
from mcsd_jax.lab.bench.operations import costliest_operations
from mcsd_jax.lab.bench.prediction import GPUS, predict_round
from mcsd_jax.lab.bench.shapes import drafter_design, random_drafter, random_model, shape_config
from mcsd_jax.lab.bench.steps import (
    Rounds,
    Scoring,
    bytes_read,
    drafting_bytes,
    format_bandwidth,
    measured_bandwidth,
    room_for_timing,
    time_steps,
)
from mcsd_jax.lab.bench.summary import format_table
from mcsd_jax.loading.files import CheckpointError
from mcsd_jax.models.families import describe
from mcsd_jax.models.transformer import Transformer
from mcsd_jax.system.errors import one_line
from mcsd_jax.system.notes import say
from mcsd_jax.system.timing import Stopwatch

# The most informative bit widths come first, in case time runs out.
BITS = (16, 4, 8)
DRAFTERS = ("eagle3", "dflash")
_PLAIN = "plain step"
_CONTEXT = 512
_REPEATS = 7


def try_device(
    target: str,
    draft: str,
    *,
    nodes: int,
    minutes: float,
    peak_bandwidth: float | None,
    out: Path | None,
) -> reports.Report:
    """Checks exactness on this device, times its steps with 16-, 4- and 8-bit weights, and returns the report.

    A bit width that would not finish within the `minutes` is left out. A later run with the same `out` adds it.
    """
    watch = Stopwatch()
    tree = DynamicTree(size=nodes, depth=min(6, nodes - 1), beam=max(nodes // 4, 1))
    # A bad name or config fails here, before any work. After this, only a lack of memory can stop a model from
    # being built.
    for name in (target, draft):
        describe(shape_config(name))
    settings: dict[str, Any] = reports.environment(exactness.small_model()) | {
        "target": target,
        "draft": draft,
        "tree": str(tree),
    }
    settings["context"] = _CONTEXT
    report = reports.open_report(
        out, "accelerator", settings, adds_timings=_is_unfinished, widths={}
    )
    # A finished report is returned unchanged. It may come from another device, so we must not add timings to it.
    if not _is_unfinished(report):
        return report
    if "checks" not in report:
        say("checking that decoding is exact")
        report["checks"] = exactness.run_checks()
        source = "given" if peak_bandwidth else "measured"
        report["bandwidth"] = {
            "bytes_per_second": peak_bandwidth or measured_bandwidth(),
            "from": source,
        }
        reports.save(out, report)
    if "trials" not in report:
        report["kept_program"] = exactness.check_program_cache()
        report["trials"] = kernel_trials.hold_trials(describe(shape_config(target)), nodes)
        reports.save(out, report)
    longest = 0.0
    for bits in (bits for bits in BITS if str(bits) not in report["widths"]):
        began = watch.seconds()
        if began + longest > 60 * minutes:
            break
        say(f"timing {target} at {bits} bits")
        try:
            found = _time_width(target, draft, bits, tree, report["bandwidth"]["bytes_per_second"])
        except CheckpointError as error:
            found = {"left_out": str(error).partition(";")[0]}
        report["widths"][str(bits)] = found
        longest = max(longest, watch.seconds() - began)
        reports.save(out, report)
        gc.collect()  # The next model needs this one's memory.
    return report


def _is_unfinished(report: reports.Report) -> bool:
    return len(report["widths"]) < len(BITS)


def _time_width(
    name: str, draft: str, bits: int, tree: DynamicTree, bandwidth: float
) -> dict[str, Any]:
    """Times the steps of a random target whose weights have this many `bits`, and returns that part of the report."""
    target = random_model(name, "auto", Placement(), bits=None if bits == 16 else bits)
    drafts: dict[str, Transformer | TreeDrafter] = {draft: random_model(draft, "auto", Placement())}
    for kind in DRAFTERS:
        design = drafter_design(kind, target.architecture)
        assert design is not None
        drafts[kind] = random_drafter(design, target)
    tokens = np.random.default_rng(0).integers(
        target.vocab_size, size=(1, _CONTEXT), dtype=np.int32
    )
    # Two more repeats leave room for the rounds that compile and that are profiled.
    room = room_for_timing(target, tree.depth, _REPEATS + 2)
    round_of = functools.partial(Rounds, tokens, room, tree, "coupled", target)
    scoring = functools.partial(Scoring, target, tokens.shape, tree.size)
    steps: dict[str, Rounds | Scoring] = {
        _PLAIN: round_of(None),
        f"score {tree.size} nodes": scoring(),
    }
    if options := compiler_options(target):
        steps[f"score {tree.size} nodes, without the options"] = scoring(with_options=False)
    read = dict.fromkeys(steps, bytes_read(target))
    for kind, each in drafts.items():
        steps[f"round with {kind}"] = round_of(each)
        read[f"round with {kind}"] = bytes_read(target) + drafting_bytes(each, tree.depth, target)
    # Compiling is most of the trial's time, and XLA can compile several programs at once.
    with concurrent.futures.ThreadPoolExecutor(len(steps)) as pool:
        list(pool.map(operator.call, steps.values()))
    seconds = {
        step: statistics.median(times)
        for step, times in time_steps(target, steps, _REPEATS).items()
    }
    return {
        "weight_bytes": bytes_of(target.weights),
        "compiler_options": options,
        "steps": [
            {
                "step": step,
                "seconds": seconds[step],
                "predicted_seconds": _predicted_seconds(steps[step], target.vocab_size, tree.depth),
                "plain_steps": seconds[step] / seconds[_PLAIN],
                "bandwidth_share": read[step] / seconds[step] / bandwidth,
                "operations": costliest_operations(steps[step]),
            }
            for step in steps
        ],
    }


def _predicted_seconds(step: Rounds | Scoring, vocab_size: int, levels: int) -> float | None:
    """Predicts the step's time from its compiled HLO.

    Returns None unless the device is one of the `GPUS`, whose data sheets the prediction needs.
    """
    gpu = next(
        (each for each in GPUS.values() if each.name == jax.local_devices()[0].device_kind), None
    )
    if gpu is None:
        return None
    try:
        return predict_round(
            step.compiled().as_text() or "", gpu, vocab_size=vocab_size, levels=levels
        ).total.seconds
    # XLA may change the format of its HLO text. A failure to parse it must not cost the measured times, which
    # matter more.
    except Exception as error:
        say(f"no prediction, since the compiled module could not be read: {one_line(error)}")
        return None


def format_trial(report: Mapping[str, Any]) -> str:
    checks = [
        f"- {'ok' if each['passed'] else 'FAILED'}: {each['check']} ({each['found']})"
        for each in report["checks"]
    ]
    if kept := report.get("kept_program"):
        checks.append(
            f"- a kept program {'reloads' if kept['reloads'] else 'does not reload'} ({kept['found']})"
        )
    trials = ["", kernel_trials.format_trials(report["trials"])] if "trials" in report else []
    rows: list[Sequence[str]] = []
    notes = []
    for bits in map(str, sorted(BITS, reverse=True)):
        width = report["widths"].get(
            bits, {"left_out": "time ran out; run the command again to add it"}
        )
        notes.append(
            f"{bits} bits: "
            + (width.get("left_out") or f"{width['weight_bytes'] / 1e9:.2f} GB of weights")
        )
        if "compiler_options" in width:
            options = ", ".join(
                f"{name}={value}" for name, value in width["compiler_options"].items()
            )
            notes[-1] += f", with {options or 'no compiler options'}"
        for step in width.get("steps", ()):
            costliest = ", ".join(
                f"{each['name']} {each['share']:.0%}" for each in step["operations"][:3]
            )
            times = map(
                kernel_trials.format_milliseconds, (step["seconds"], step.get("predicted_seconds"))
            )
            shares = f"{step['plain_steps']:.2f}", f"{step['bandwidth_share']:.0%}"
            rows.append([bits, step["step"], *times, *shares, costliest])
    notes += [
        format_bandwidth(report),
        ", ".join(f"{name} {value}" for name, value in report["settings"].items()),
    ]
    header = [
        "bits",
        "step",
        "ms",
        "predicted ms",
        "plain steps",
        "memory bandwidth",
        "costliest operations",
    ]
    return "\n".join([*checks, *trials, "", format_table(header, rows, notes)])
