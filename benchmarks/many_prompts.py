"""Slots and prefixes against fixed batches, and against a llama-server if its address is given.

Run from the repository's root. It resumes from runs/.
"""

import argparse
import concurrent.futures
import functools
import itertools
import json
from collections.abc import Callable
from pathlib import Path

import mcsd_jax as mcsd
from mcsd_jax.lab.bench.llama_cpp import time_llama_cpp
from mcsd_jax.pipeline.job import Job
from mcsd_jax.system.files import write_json
from mcsd_jax.system.timing import Stopwatch
from mcsd_jax.text.prompt_files import read_prompts

SETS = ("alpaca_seed_tasks.jsonl", "wmt_ende.json", "gsm8k_test.jsonl", "HumanEval.jsonl.gz")
OUT = Path("runs/many-prompts.json")


def prompts_in(name: str, count: int) -> list:
    return [row.prompt for row in read_prompts(f"data/{name}", limit=count)]


def jobs_of(pipe: mcsd.Pipeline) -> dict[str, Job]:
    worked = read_prompts("data/gsm8k_train_first1000.jsonl", limit=20)
    examples = pipe.tokenizer.encode(
        "".join(f"{row.prompt}\n{row.columns['answer']}\n\n" for row in worked)
    )
    system = {"role": "system", "content": pipe.tokenizer.decode(examples[:1000])}
    behind = [
        [system, {"role": "user", "content": each}] for each in prompts_in("gsm8k_test.jsonl", 32)
    ]
    mixed = list(itertools.chain(*zip(*(prompts_in(name, 16) for name in SETS), strict=True)))
    prepare = functools.partial(pipe.prepare, temperature=0, batch_size=8, tree="none")
    jobs = {
        "shared prompt": prepare(behind, max_new_tokens=64),
        "mixed": prepare(mixed, max_new_tokens=256),
    }
    alone = {"max_new_tokens": 64, "batch_size": 1}
    return jobs | {f"alone {number}": prepare(mixed[number], **alone) for number in range(8)}


def in_batches(job: Job, budget: int | None = None) -> int:
    """Each batch is one compiled call, which reads every prompt and lasts as long as its longest answer."""
    total = 0
    for indices in job.batches():
        tasks = [job.task(index) for index in indices]
        lengths = [len(task.tokens) for task in tasks]
        result = mcsd.generate(
            job.pipe.planner.target,
            None,
            [task.tokens + [0] * (max(lengths) - len(task.tokens)) for task in tasks],
            lengths=lengths,
            budgets=budget,
            max_new_tokens=tasks[0].settings.max_new_tokens,
            sampling=mcsd.Sampling(temperature=0),
        )
        total += int(result.lengths.sum())
    return total


def in_slots(job: Job) -> int:
    job.pipe.prefix_cache.clear()
    return sum(len(answer.tokens) for answer in job.answers())


def on_server(url: str, job: Job) -> int:
    def ask(index: int) -> int:
        return time_llama_cpp([url], [0], job, [index], cache_prompt=True)["tokens"]

    with concurrent.futures.ThreadPoolExecutor(job.batch_size) as clients:
        return sum(clients.map(ask, range(len(job))))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--llama-cpp", metavar="URL", help="a llama-server with the same model and 8 slots"
    )
    url = parser.parse_args().llama_cpp
    report = json.loads(OUT.read_text()) if OUT.exists() else {}
    for turn, (name, job) in enumerate(
        jobs_of(mcsd.Pipeline.from_pretrained("HuggingFaceTB/SmolLM2-360M-Instruct")).items()
    ):
        systems: dict[str, Callable[[Job], int]] = {"batches": in_batches, "slots": in_slots}
        systems |= (
            {"llama-server": functools.partial(on_server, url)}
            if url and job.batch_size > 1
            else {}
        )
        in_batches(job, budget=0)
        job.warm_up()
        for system in sorted(
            systems.keys() - report.setdefault(name, {}).keys(), reverse=turn % 2 == 1
        ):
            watch = Stopwatch()
            tokens = systems[system](job)
            report[name][system] = {"tokens": tokens, "seconds": round(watch.seconds(), 2)}
            write_json(OUT, report)
        print(name, report[name], flush=True)


if __name__ == "__main__":
    main()
