"""Servers with OpenAI's interface, in turns: tokens per second and time to the first token, for 1 and 8 clients.

Start each server on the same model, and run from the repository's root:

    python benchmarks/serving.py --url mcsd=http://127.0.0.1:8000/v1 llama.cpp=http://127.0.0.1:8080/v1 \
        --target-model FILE --draft-model FILE

Every side gets the same token ids, and decodes as many tokens. No prompt is sent to a side twice, so none is served
from a cache. `Pipeline` runs in this process, with as many slots as there are clients.
"""

import argparse
import concurrent.futures
import functools
import itertools
import json
import statistics
import urllib.request
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tabulate import tabulate

import mcsd_jax as mcsd
from mcsd_jax.system.timing import Stopwatch, take_turns
from mcsd_jax.text.prompt_files import read_prompts

# These are named for every side, since the defaults of the servers differ.
NO_FILTERS = {"top_k": 0, "top_p": 1.0, "min_p": 0.0}

Prompts = Sequence[list[int]]
Outcome = tuple[int, list[float]]  # These are the new tokens, and the seconds to each first token.


def ask(url: str, arguments: argparse.Namespace, prompt: list[int]) -> tuple[int, float]:
    """Streams one answer from a server. Returns its number of tokens, and the seconds to the first."""
    body = {
        "prompt": prompt,
        "max_tokens": arguments.new_tokens,
        "temperature": arguments.temperature,
        "seed": 1,
    }
    body |= NO_FILTERS | {
        "ignore_eos": True,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    request = urllib.request.Request(
        f"{url}/completions", json.dumps(body).encode(), {"Content-Type": "application/json"}
    )
    watch = Stopwatch()
    first = None
    tokens = 0
    with urllib.request.urlopen(request) as response:
        for chunk in (json.loads(line[6:]) for line in response if line.startswith(b"data: {")):
            if "error" in chunk:
                raise RuntimeError(f"{url}: {chunk['error']}")
            if first is None and any(choice["text"] for choice in chunk["choices"]):
                first = watch.seconds()
            tokens = (chunk.get("usage") or {}).get("completion_tokens", tokens)
    return tokens, first or watch.seconds()


def from_server(url: str, arguments: argparse.Namespace, prompts: Prompts, clients: int) -> Outcome:
    """Sends the prompts to a server, `clients` at a time."""
    with concurrent.futures.ThreadPoolExecutor(clients) as pool:
        tokens, firsts = zip(
            *pool.map(functools.partial(ask, url, arguments), prompts), strict=True
        )
    return sum(tokens), list(firsts)


def settings(arguments: argparse.Namespace, clients: int) -> dict[str, Any]:
    sampling = {"temperature": arguments.temperature, "seed": 1, **NO_FILTERS}
    return {
        "max_new_tokens": arguments.new_tokens,
        "eos_ids": [],
        "batch_size": clients,
        **sampling,
    }


def from_pipeline(
    pipe: mcsd.Pipeline, arguments: argparse.Namespace, prompts: Prompts, clients: int
) -> Outcome:
    """Answers the prompts in this process, `clients` at a time. The first tokens are not timed."""
    answers = pipe.generate(prompts, progress=False, **settings(arguments, clients))
    return sum(len(answer.tokens) for answer in answers), []


def time_sides(
    sides: Mapping[str, Callable[[Prompts, int], Outcome]], turns: Sequence[Prompts], clients: int
) -> list[list[object]]:
    """Lets the sides take turns on each list of prompts, and returns a row of the table for each side."""

    def timed(name: str, prompts: Prompts) -> tuple[float, list[float]]:
        watch = Stopwatch()
        tokens, first_token_seconds = sides[name](prompts, clients)
        return tokens / watch.seconds(), first_token_seconds

    speeds: dict[str, list[float]] = {name: [] for name in sides}
    waits: dict[str, list[float]] = {name: [] for name in sides}
    systems = {name: functools.partial(timed, name) for name in sides}
    for name, _, (speed, first_token_seconds) in take_turns(systems, turns):
        speeds[name].append(speed)
        waits[name] += first_token_seconds
    table = []
    for name, own in speeds.items():
        row: list[object] = [clients, name, statistics.median(own), min(own), max(own)]
        if waits[name]:
            row += [statistics.median(waits[name]), max(waits[name])]
        table.append(row)
    return table


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--url", nargs="+", required=True, metavar="NAME=URL")
    parser.add_argument("--target-model", required=True)
    parser.add_argument("--draft-model")
    parser.add_argument("--prompts", default="data/gsm8k_test.jsonl")
    parser.add_argument("--clients", type=int, nargs="+", default=[1, 8])
    parser.add_argument(
        "--per-client", type=int, default=2, help="requests of each client in a turn"
    )
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--new-tokens", type=int, default=96)
    parser.add_argument("--temperature", type=float, default=0.0)
    arguments = parser.parse_args()

    pipe = mcsd.Pipeline.from_pretrained(arguments.target_model, arguments.draft_model)
    fresh = (pipe.encode(row.prompt) for row in read_prompts(arguments.prompts))
    sides: dict[str, Callable[[Prompts, int], Outcome]] = {
        name: functools.partial(from_server, url, arguments)
        for name, url in (u.split("=", 1) for u in arguments.url)
    }
    sides["Pipeline"] = functools.partial(from_pipeline, pipe, arguments)
    table = []
    for clients in arguments.clients:
        first, *turns = (
            list(itertools.islice(fresh, clients * arguments.per_client))
            for _ in range(arguments.turns + 1)
        )
        pipe.prepare([*itertools.chain(first, *turns)], **settings(arguments, clients)).warm_up()
        for side in sides.values():
            side(first[:clients], clients)
        table += time_sides(sides, turns, clients)
    headers = (
        "Clients",
        "Side",
        "Tokens/s",
        "Slowest turn",
        "Fastest turn",
        "First token, s",
        "Longest, s",
    )
    print(tabulate(table, headers, "github", floatfmt=".2f"))


if __name__ == "__main__":
    main()
