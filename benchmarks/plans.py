"""Times `tree="auto"` beside a grid of plans, on four prompt sets at temperature 1. Run from the repository's root.

Under `coupled` every plan writes the same text, so their times compare directly. Other rules write other texts.
"""

import argparse
import collections
import time
from typing import Any

import numpy as np
from tabulate import tabulate

import mcsd_jax as mcsd
from mcsd_jax.planning.steering import Tally
from mcsd_jax.text.prompt_files import read_prompts

FILES = {
    "Alpaca": "alpaca_seed_tasks.jsonl",
    "WMT": "wmt_ende.json",
    "GSM8K": "gsm8k_test.jsonl",
    "HumanEval": "HumanEval.jsonl.gz",
}
SMALL_TREE = {"tree": "dynamic:size=4,depth=3", "stop_threshold": 0.6, "min_depth": 1}
GRID: dict[str, dict[str, Any]] = {
    "plain": {"tree": "none"},
    "auto": {},
    "chain of 1": {"tree": "chain:1"},
    "chain of 2": {"tree": "chain:2"},
    "pruned tree of 4": SMALL_TREE | {"node_threshold": 0.3},
}
ONLY_AT_BATCH_1: dict[str, dict[str, Any]] = {
    "chain of 3": {"tree": "chain:3"},
    "chain that stops at 0.4": {"tree": "chain:7", "stop_threshold": 0.4, "min_depth": 1},
    "chain of 2, traversal": {"tree": "chain:2", "verifier": "traversal"},
    "tree of 4, traversal": SMALL_TREE | {"verifier": "traversal"},
    "plain, traversal": {"tree": "none", "verifier": "traversal"},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target")
    parser.add_argument("draft")
    parser.add_argument("--batch-size", type=int, default=1)
    parser.add_argument("--batches", type=int, default=3, help="of each set")
    parser.add_argument("--skip", type=int, default=0)
    parser.add_argument("--max-new-tokens", type=int, default=64)
    parser.add_argument("--only", nargs="+", help="the plans to time, plain first")
    arguments = parser.parse_args()
    pipeline, batch = mcsd.Pipeline.from_pretrained(arguments.target, arguments.draft), arguments.batch_size
    grid = GRID | (ONLY_AT_BATCH_1 if batch == 1 else {})
    names = arguments.only or list(grid)
    shared = {"temperature": 1, "max_new_tokens": arguments.max_new_tokens, "batch_size": batch, "prefix_cache": False}

    totals: dict[tuple[str, str], np.ndarray] = collections.defaultdict(lambda: np.zeros(2))
    stated: dict[str, Tally] = collections.defaultdict(Tally)
    for number in range(arguments.batches):
        for turn, (group, file) in enumerate(FILES.items(), number * len(FILES)):
            rows = read_prompts(f"data/{file}", skip=arguments.skip + number * batch, limit=batch)
            for name in np.roll(names, turn).tolist():
                job = pipeline.prepare([row.prompt for row in rows], seed=turn, **shared, **grid[name])
                if turn == 0:
                    job.warm_up()
                start = time.perf_counter()
                tokens = sum(len(answer.tokens) for answer in job.answers())
                for each in (group, "all"):
                    totals[name, each] += tokens, time.perf_counter() - start
                    stated[each].seconds += job.tally.seconds
                    stated[each].plain_seconds += job.tally.plain_seconds

    groups, speeds = [*FILES, "all"], {key: tokens / seconds for key, (tokens, seconds) in totals.items()}
    table = [[name, *(speeds[name, group] / speeds["plain", group] for group in groups)] for name in names]
    table.append(["auto, as it states", *(stated[group].speed_up for group in groups)])
    table.append(["plain, in tokens/s", *(speeds["plain", group] for group in groups)])
    print(tabulate(table, ["Speed-up", *groups], "github", floatfmt=".2f"))


if __name__ == "__main__":
    main()
