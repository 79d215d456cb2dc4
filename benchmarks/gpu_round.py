"""Predicts a round of a Llama model with DFlash in the engine's loop, for a GPU that need not be there.

Run it as `make gpu-round ARGS="--batch 32 --capacity 8000"`, which installs the compiler. Counts are exact for the
compiled module, and times are predictions.
"""

import argparse
from pathlib import Path

from tabulate import tabulate

import mcsd_jax as mcsd
from mcsd_jax.lab.bench.compile_only import (
    Machine,
    counted,
    engine_loop,
    engine_prefill,
    llama_with_dflash,
    planned_bytes,
)
from mcsd_jax.lab.bench.prediction import GPUS, Cost, predict_round
from mcsd_jax.lab.bench.shapes import SHAPES

LEVELS = 8


def table(costs: dict[str, Cost], rows: int) -> str:
    costliest = sorted(costs.items(), key=lambda item: -item[1].seconds)[:rows]
    lines = [
        (name, 1e3 * cost.seconds, cost.kernels, cost.bytes_moved / 1e9, cost.waits)
        for name, cost in costliest
    ]
    return tabulate(lines, ["", "predicted ms", "kernels", "GB", "waits"], floatfmt=".2f")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    llamas = [name for name in SHAPES if name.startswith("llama")]
    parser.add_argument("--target-model", choices=llamas, default="llama-3-8b")
    parser.add_argument("--gpu", choices=GPUS, default="H100")
    for name, default in {
        "layers": 32,
        "batch": 1,
        "capacity": 256,
        "bits": 16,
        "nodes": 32,
        "lines": 0,
    }.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--plain", action="store_true", help="decode with no draft")
    parser.add_argument(
        "--prefill", action="store_true", help="also compile the prefill, for its memory"
    )
    parser.add_argument("--save", type=Path, help="write the compiled module's text here")
    options = parser.parse_args()

    machine = Machine(options.gpu)
    model, drafter = llama_with_dflash(
        machine, shape=options.target_model, layers=options.layers, bits=options.bits
    )
    tree = None if options.plain else f"dynamic:size={options.nodes},depth={LEVELS},beam=8"
    plan = mcsd.Plan(tree=tree, verifier="coupled", min_depth=1)
    loop = engine_loop(
        machine, model, drafter, plan, batch_size=options.batch, capacity=options.capacity
    )
    text = loop.as_text() or ""
    if options.save:
        options.save.write_text(text)
    plain, filtered = (
        predict_round(
            text, GPUS[options.gpu], vocab_size=model.vocab_size, levels=LEVELS, filters=filters
        )
        for filters in (False, True)
    )
    print(
        table(
            plain.by_part | {"round": plain.total, "round with top-k and top-p": filtered.total}, 99
        )
    )
    if options.lines:
        print(table(filtered.by_line, options.lines))
    weights, ours = counted(
        model, drafter, plan, batch_size=options.batch, capacity=options.capacity
    )
    memory = [("round", planned_bytes(loop), weights + ours.batch + ours.round)]
    if options.prefill:
        prefill = engine_prefill(machine, model, drafter, capacity=options.capacity)
        memory.append(("prefill", planned_bytes(prefill), weights + ours.waiting + ours.prefill))
    rows = [(name, planned / 1e9, count / 1e9) for name, planned, count in memory]
    print(
        tabulate(
            [*rows, ("all at once", None, (weights + ours.total) / 1e9)],
            ["GB", "compiler", "our count"],
            floatfmt=".2f",
        )
    )


if __name__ == "__main__":
    main()
