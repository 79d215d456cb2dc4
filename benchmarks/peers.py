"""Our defaults beside other programs on the same machine, in decoding and in prefill. All take turns on each prompt.

A peer is a server that you have started: a `llama-server` of llama.cpp or a fork, or `openvino_server.py`. Run from
the repository's root, as docs/performance.md shows.
"""

import argparse
import functools
import statistics
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import prompt_sets
from tabulate import tabulate

import mcsd_jax as mcsd
from mcsd_jax.lab.bench.llama_cpp import time_llama_cpp
from mcsd_jax.lab.bench.summary import PLAIN, format_report
from mcsd_jax.lab.bench.turns import time_systems
from mcsd_jax.pipeline.job import Job
from mcsd_jax.system.timing import in_turns, seconds_of
from mcsd_jax.text.prompt_files import read_prompts

Servers = Mapping[str, Sequence[str]]  # By name, one address, or one for each temperature.


def decoding(pipe: mcsd.Pipeline, servers: Servers, options: argparse.Namespace) -> str:
    """Times whole answers, greedy and sampled, and returns the table."""
    systems: dict[str, dict[str, Any]] = {PLAIN: {"tree": "none"}}
    if pipe.draft is not None:
        systems["ours"] = {}
    systems["ours, no draft"] = {"draft": None}
    if options.prompts == "edits":
        rows = prompt_sets.edits(options.limit)
        systems["look-up, no draft"] = {"draft": None, "tree": "none", "lookup": True}
    else:
        rows = prompt_sets.mixed(options.data, options.limit)
    report = time_systems(
        pipe,
        rows,
        systems,
        temperatures=options.temperatures,
        servers=servers,
        out=options.out,
        max_new_tokens=options.max_new_tokens,
    )
    return format_report(report)


def prefill(pipe: mcsd.Pipeline, servers: Servers, options: argparse.Namespace) -> str:
    """Times the first token after prompts of real text, with no draft on any side."""
    # A question of GSM8K has over 20 tokens.
    count = max(options.lengths) // 20 + 1
    questions = read_prompts(options.data / "gsm8k_test.jsonl", limit=count)
    tokens = [token for row in questions for token in pipe.encode(row.prompt, chat=False)]

    def theirs(urls: Sequence[str], job: Job) -> float:
        return time_llama_cpp(urls, [0.0], job, [0])["seconds"]

    table = []
    for length in options.lengths:
        job = pipe.prepare(
            [tokens[:length]], max_new_tokens=1, temperature=0.0, tree="none", prefix_cache=False
        )
        job.warm_up()
        systems: dict[str, Callable[[], float]] = {
            "ours": functools.partial(seconds_of, functools.partial(job.run, [0]))
        }
        systems |= {name: functools.partial(theirs, urls, job) for name, urls in servers.items()}
        seconds = in_turns(systems, options.repeats)
        table.append(
            {"prefill of": length}
            | {name: length / statistics.median(seconds[name]) for name in systems}
        )
    return tabulate(table, headers="keys", floatfmt=".0f")


def parse_servers(arguments: Sequence[str]) -> Servers:
    """Reads arguments of the form `NAME=URL` or `NAME=URL,URL`."""
    servers = {}
    for argument in arguments:
        name, _, urls = argument.partition("=")
        servers[name] = urls.split(",")
    return servers


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target")
    parser.add_argument("draft", nargs="?")
    parser.add_argument(
        "--prompts",
        choices=("mixed", "edits"),
        default="mixed",
        help="to decode: --limit rows of each of four data sets, or --limit requests to edit a program",
    )
    parser.add_argument("--temperatures", nargs="+", type=float, default=[0.0, 1.0])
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
    if options.decoding is not None:
        print(decoding(pipe, parse_servers(options.decoding), options), flush=True)
    if options.prefill is not None:
        print(prefill(pipe, parse_servers(options.prefill), options))


if __name__ == "__main__":
    main()
