"""Measures the host's work in each step of an engine whose rows all stream and have a stop string.

On a CPU, a real model's rounds would compete with the host for cores. So a round here is that of a tiny model,
followed by a sleep that stands for an accelerator's time. As on a GPU, the call lasts as long as the round. The
gap between two such calls is the time for which the device would be idle.
"""

import argparse
import itertools
import statistics
import time
from unittest import mock

import jax

import mcsd_jax as mcsd
from mcsd_jax.engine.batch import Batch


class SlowDevice:
    """Wraps a batch's compiled loop, and makes each call last `seconds` longer.

    `calls` records each call's start, the CPU time of its dispatch, and its end.
    """

    def __init__(self, loop: jax.stages.Compiled, seconds: float) -> None:
        self.calls: list[tuple[float, float, float]] = []
        self._loop = loop
        self._seconds = seconds

    def __call__(self, *arguments: object) -> object:
        began = time.perf_counter()
        used = time.thread_time()
        results = self._loop(*arguments)
        dispatch = time.thread_time() - used
        jax.block_until_ready(results[1])
        time.sleep(self._seconds)
        self.calls.append((began, dispatch, time.perf_counter()))
        return results


def milliseconds(seconds: list[float]) -> str:
    median = statistics.median(seconds)
    ninth_decile = statistics.quantiles(seconds, n=10)[-1]
    return f"{1e3 * median:.2f} ms (9 in 10 under {1e3 * ninth_decile:.2f})"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--target-model", required=True)
    parser.add_argument("--draft-model")
    parser.add_argument("--tree", default="2x1")
    parser.add_argument("--rows", type=int, default=64)
    parser.add_argument("--new-tokens", type=int, default=450, help="must outlast the steps")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--round-ms", type=float, default=20, help="the device's time for a round")
    arguments = parser.parse_args()
    pipe = mcsd.Pipeline.from_pretrained(arguments.target_model, arguments.draft_model)
    engine = mcsd.Engine(
        pipe, slots=arguments.rows, tree=arguments.tree if arguments.draft_model else "none"
    )
    engine.runs_ahead = True
    devices: list[SlowDevice] = []
    compiled_loop = Batch.compiled_loop

    def slow_loop(batch: Batch) -> SlowDevice:
        devices.append(SlowDevice(compiled_loop(batch), arguments.round_ms / 1e3))
        return devices[-1]

    with mock.patch.object(Batch, "compiled_loop", slow_loop):
        report_steps(engine, devices, arguments)


def report_steps(
    engine: mcsd.Engine, devices: list[SlowDevice], arguments: argparse.Namespace
) -> None:
    """Fills the engine's batch, runs the steps, and prints their times. The last of `devices` is the one in use."""
    for row in range(arguments.rows):
        engine.add(
            mcsd.Request(
                f"Row {row}",
                temperature=1,
                seed=row,
                max_new_tokens=arguments.new_tokens,
                eos_ids=[],
                stop="\n\nQ:",
            )
        )
    while engine.waiting:
        engine.step()
    engine.step()
    first = len(devices[-1].calls) + 1
    work = []
    for _ in range(arguments.steps):
        began = time.thread_time()
        texts = [update.text for update in engine.step()]
        work.append(time.thread_time() - began)
        if len(texts) != arguments.rows:
            raise SystemExit("some rows have ended; take fewer --steps")
    calls = devices[-1].calls[first:]
    gaps = [later[0] - earlier[2] for earlier, later in itertools.pairwise(calls)]
    dispatches = [dispatch for _, dispatch, _ in calls[1:]]
    print(f"{arguments.rows} rows, {len(gaps)} steps")
    print(
        f"not overlapped: {milliseconds([gap + each for gap, each in zip(gaps, dispatches, strict=True)])}"
    )
    print(f"  between two calls: {milliseconds(gaps)}")
    print(f"  JAX's dispatch of a call: {milliseconds(dispatches)}")
    print(f"overlapped with the device: {milliseconds(work)}")


if __name__ == "__main__":
    main()
