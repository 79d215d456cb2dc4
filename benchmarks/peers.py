"""Our defaults beside other programs on the same machine, in decoding and in prefill. All take turns on each prompt.

A peer is a server that you have started: a `llama-server` of llama.cpp or a fork, or `openvino_server.py`. Run from
the repository's root, as docs/performance.md shows.
"""

import argparse
import functools
import itertools
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path

from tabulate import tabulate

import mcsd_jax as mcsd
from mcsd_jax.lab.bench.llama_cpp import time_llama_cpp
from mcsd_jax.lab.bench.summary import PLAIN, format_report
from mcsd_jax.lab.bench.turns import time_systems
from mcsd_jax.pipeline.job import Job
from mcsd_jax.system.timing import in_turns, seconds_of
from mcsd_jax.text.prompt_files import read_prompts

FILES = ("alpaca_seed_tasks.jsonl", "wmt_ende.json", "gsm8k_test.jsonl", "HumanEval.jsonl.gz")
TEMPERATURES = (0.0, 1.0)

Servers = Mapping[str, Sequence[str]]  # By name, one address, or one for each temperature.


def decoding(pipe: mcsd.Pipeline, servers: Servers, options: argparse.Namespace) -> str:
    rows = [row for name in FILES for row in read_prompts(options.data / name, limit=options.limit)]
    systems = {PLAIN: {"tree": "none"}, "ours": {}, "ours, no draft": {"draft": None}}
    report = time_systems(
        pipe,
        rows,
        systems,
        temperatures=TEMPERATURES,
        servers=servers,
        out=options.out,
        max_new_tokens=options.max_new_tokens,
    )
    return format_report(report)


def prefill(pipe: mcsd.Pipeline, servers: Servers, options: argparse.Namespace) -> str:
    """Times the first token after prompts of real text, with no draft on any side."""
    questions = read_prompts(options.data / "gsm8k_test.jsonl", limit=max(options.lengths) // 20)
    tokens = list(
        itertools.chain.from_iterable(pipe.encode(row.prompt, chat=False) for row in questions)
    )

    def theirs(urls: Sequence[str], job: Job) -> float:
        return time_llama_cpp(urls, [0.0], job, [0])["seconds"]

    table = []
    for length in options.lengths:
        job = pipe.prepare(
            [tokens[:length]], max_new_tokens=1, temperature=0.0, tree="none", prefix_cache=False
        )
        job.warm_up()
        systems = {"ours": functools.partial(seconds_of, functools.partial(job.run, [0]))}
        systems |= {name: functools.partial(theirs, urls, job) for name, urls in servers.items()}
        seconds = in_turns(systems, options.repeats)
        table.append(
            {"prefill of": length}
            | {name: length / statistics.median(seconds[name]) for name in systems}
        )
    return tabulate(table, headers="keys", floatfmt=".0f")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target")
    parser.add_argument("draft")
    parser.add_argument(
        "--decoding", nargs="*", metavar="NAME=URL[,URL]", help="time whole answers beside these"
    )
    parser.add_argument(
        "--prefill",
        nargs="*",
        metavar="NAME=URL",
        help="time the prefill beside these, in tokens/s",
    )
    parser.add_argument(
        "--lengths", nargs="+", type=int, default=[500, 3000], help="of the prompts to prefill"
    )
    for name, default in {"limit": 2, "max-new-tokens": 64, "repeats": 3}.items():
        parser.add_argument(f"--{name}", type=int, default=default, help="default: %(default)s")
    parser.add_argument("--data", type=Path, default="data", help="the folder of the prompt files")
    parser.add_argument("--out", type=Path, help="keep the report on decoding there")
    options = parser.parse_args()
    pipe = mcsd.Pipeline.from_pretrained(options.target, options.draft)
    for measure, named in ((decoding, options.decoding), (prefill, options.prefill)):
        if named is not None:
            servers = {
                name: urls.split(",") for name, _, urls in (each.partition("=") for each in named)
            }
            print(measure(pipe, servers, options), flush=True)


if __name__ == "__main__":
    main()
