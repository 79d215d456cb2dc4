"""Times `tree="auto"` beside a grid of plans, on four prompt sets at temperature 1. Run from the repository's root.

Each plan has an engine, and the engines take turns step by step, so that all meet the same noise. Under `coupled` every
plan writes the same text. Another rule writes another, so its decoding time is scaled to the same number of tokens.
"""

import argparse
import collections
import time
from typing import Any

import jax
import numpy as np
from tabulate import tabulate

import mcsd_jax as mcsd
from mcsd_jax.pipeline.job import Job
from mcsd_jax.text.prompt_files import read_prompts

FILES = {
    "Alpaca": "alpaca_seed_tasks.jsonl",
    "WMT": "wmt_ende.json",
    "GSM8K": "gsm8k_test.jsonl",
    "HumanEval": "HumanEval.jsonl.gz",
}
SMALL_TREE = {"tree": "dynamic:size=4,depth=3", "stop_threshold": 0.45, "min_depth": 1}
GRID: dict[str, dict[str, Any]] = {
    "plain": {"tree": "none"},
    "auto": {},
    "chain of 1": {"tree": "chain:1"},
    "pruned tree of 4": SMALL_TREE | {"node_threshold": 0.2},
}
ONLY_AT_BATCH_1: dict[str, dict[str, Any]] = {
    "chain of 2": {"tree": "chain:2"},
    "chain of 3": {"tree": "chain:3"},
    "chain that stops at 0.45": {"tree": "chain:3", "stop_threshold": 0.45, "min_depth": 1},
    "chain of 2, traversal": {"tree": "chain:2", "verifier": "traversal"},
    "tree of 4, traversal": SMALL_TREE | {"verifier": "traversal"},
    "plain, traversal": {"tree": "none", "verifier": "traversal"},
}


class Runner:
    """One plan's engine, with all of a job's prompts in its queue."""

    def __init__(self, job: Job) -> None:
        self.engine = job.engine(len(job))
        self.unfinished = len(job)
        self.tokens = 0
        self.prefill_seconds = 0.0
        self.decoding_seconds = 0.0
        self._lengths: dict[int, int] = {}
        for index in range(len(job)):
            self.engine.add_task(job.task(index))

    @property
    def progress(self) -> tuple[int, int, float]:
        return -self.unfinished, sum(self._lengths.values()), self.prefill_seconds

    def step(self) -> None:
        is_decoding = self.engine.waiting < self.unfinished
        start = time.perf_counter()
        updates = self.engine.step(for_throughput=is_decoding or self.engine.slots > 1)
        # A prefill would otherwise run on into the next engine's turn.
        jax.block_until_ready(jax.live_arrays())
        if is_decoding:
            self.decoding_seconds += time.perf_counter() - start
        else:
            self.prefill_seconds += time.perf_counter() - start
        for update in updates:
            self._lengths[update.id] = len(
                (update.answer or self.engine.answer_so_far(update.id)).tokens
            )
            if update.answer:
                self.unfinished, self.tokens = (
                    self.unfinished - 1,
                    self.tokens + self._lengths.pop(update.id),
                )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target")
    parser.add_argument("draft")
    parser.add_argument("--batch-size", type=int, default=1)
    parser.add_argument("--prompts", type=int, default=3, help="of each set")
    parser.add_argument("--skip", type=int, default=0)
    parser.add_argument("--max-new-tokens", type=int, default=64)
    parser.add_argument("--only", nargs="+", help="the plans to time, plain and auto among them")
    arguments = parser.parse_args()
    pipeline = mcsd.Pipeline.from_pretrained(arguments.target, arguments.draft)
    batch = arguments.batch_size
    grid = GRID | (ONLY_AT_BATCH_1 if batch == 1 else {})
    shared = {
        "temperature": 1,
        "max_new_tokens": arguments.max_new_tokens,
        "batch_size": batch,
        "prefix_cache": False,
    }

    # Each cell holds what plain decoding took, and what the row's plan took.
    seconds: dict[str, list[tuple[float, float]]] = collections.defaultdict(list)
    for seed, file in enumerate(FILES.values()):
        prompts = [
            row.prompt
            for row in read_prompts(f"data/{file}", skip=arguments.skip, limit=arguments.prompts)
        ]
        jobs = {
            name: pipeline.prepare(prompts, seed=seed, **shared, **grid[name])
            for name in arguments.only or grid
        }
        for job in jobs.values() if seed == 0 else ():
            job.warm_up()
        runners = {name: Runner(job) for name, job in jobs.items()}
        while busy := [runner for runner in runners.values() if runner.unfinished]:
            min(busy, key=lambda runner: runner.progress).step()
        plain = runners["plain"]
        for name, runner in runners.items():
            own = runner.prefill_seconds + runner.decoding_seconds * plain.tokens / runner.tokens
            seconds[name].append((plain.prefill_seconds + plain.decoding_seconds, own))
        seconds["auto, as it states"].append(
            (jobs["auto"].cost_estimate.plain_seconds, jobs["auto"].cost_estimate.seconds)
        )

    table = [
        [name, *np.divide(*np.array([*cells, np.sum(cells, 0)]).T)]
        for name, cells in seconds.items()
    ]
    print(tabulate(table, ["Speed-up", *FILES, "All"], "github", floatfmt=".2f"))


if __name__ == "__main__":
    main()
