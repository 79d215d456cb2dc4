"""Sends a server mixed requests from several clients, among them bad ones and dropped connections.

Each good request must get the same answer as it does on an idle server.

It starts a server of its own on loopback, with the flags after `--`, and prints that server's memory as it goes:

    python benchmarks/serving_soak.py --requests 2000 -- --target-model NAME --draft-model NAME --dtype float32
"""

import argparse
import collections
import concurrent.futures
import json
import random
import re
import sys
import time

import psutil
from serving_process import Json, sent, started

from mcsd_jax.system.timing import Stopwatch

CHAT = "/v1/chat/completions"
TEXT = "/v1/completions"
SENTENCE = "Name a bird that cannot fly, and say in a few words why the sky over the sea is blue"
SCHEMA = {"type": "object", "properties": {"yes": {"type": "boolean"}}, "required": ["yes"]}
BAD: tuple[Json, ...] = (
    {"temperature": -1},
    {"n": 10**6},
    {"unknown": 1},
    {"stop": ["a"] * 99},
    {"logit_bias": {"999999999": 1}},
    {"regex": "("},
    {"messages": [], "prompt": ""},
)


def good_request(draw: random.Random) -> tuple[str, Json]:
    text = " ".join(draw.choices(SENTENCE.split(), k=draw.randint(1, 60)))
    body: Json = {
        "seed": draw.randrange(999),
        "temperature": draw.choice([0, 0.7, 1]),
        "max_tokens": draw.randint(1, 32),
    }
    options: Json = {
        "n": 2,
        "stop": ["e ", "\n"],
        "top_p": 0.9,
        "presence_penalty": 1,
        "logit_bias": {"7": 3},
    }
    options["response_format"] = {"type": "json_schema", "json_schema": {"schema": SCHEMA}}
    body |= {name: value for name, value in options.items() if draw.random() < 0.2}
    if draw.random() < 0.5:
        return CHAT, body | {
            "messages": [{"role": "user", "content": text}],
            "logprobs": draw.random() < 0.3,
        }
    if draw.random() < 0.3:
        body |= {"echo": True, "logprobs": 1}
    return TEXT, body | {"prompt": text}


def answer(address: str, path: str, body: Json) -> dict[int, tuple[str, list[int]]]:
    """Returns each choice's text and tokens, from a whole reply or from a stream."""
    with sent(address, path, body | {"return_token_ids": True}) as connection:
        data = connection.getresponse().read()
    chunks = re.findall(rb"^data: (\{.*)$", data, re.MULTILINE) if body.get("stream") else [data]
    choices: dict[int, tuple[str, list[int]]] = collections.defaultdict(lambda: ("", []))
    for choice in (choice for chunk in chunks for choice in json.loads(chunk)["choices"]):
        new = (
            choice["text"]
            if path == TEXT
            else (choice.get("message") or choice["delta"])["content"] or ""
        )
        text, tokens = choices[choice["index"]]
        choices[choice["index"]] = text + new, tokens + choice["token_ids"]
    return choices


def soak(
    address: str, server: psutil.Process, arguments: argparse.Namespace
) -> collections.Counter[str]:
    goods = [good_request(random.Random(number)) for number in range(arguments.distinct)]
    alone = [answer(address, *good) for good in goods]

    def one(number: int) -> str:
        draw = random.Random(-number - 1)
        kind = draw.random()
        index = draw.randrange(len(goods))
        path = goods[index][0]
        body = goods[index][1] | {"stream": draw.random() < 0.5}
        if kind < 0.15:
            with sent(address, path, body | draw.choice(BAD)) as connection:
                return "refused" if connection.getresponse().status == 400 else "WRONG STATUS"
        if kind < 0.3:
            with sent(address, path, body | {"max_tokens": 500}):
                time.sleep(draw.random() / 20)
            return "dropped"
        return "same as alone" if answer(address, path, body) == alone[index] else "WRONG ANSWER"

    counts: collections.Counter[str] = collections.Counter()
    watch = Stopwatch()
    with concurrent.futures.ThreadPoolExecutor(arguments.clients) as pool:
        for done, outcome in enumerate(pool.map(one, range(arguments.requests)), 1):
            counts[outcome] += 1
            if done % max(arguments.requests // 10, 1) == 0:
                megabytes = server.memory_info().rss / 1e6
                seconds = watch.seconds()
                print(
                    f"{done:6} requests {seconds:6.0f} s {megabytes:8.1f} MB {dict(counts)}",
                    flush=True,
                )
    return counts


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--requests", type=int, default=2000)
    parser.add_argument(
        "--distinct", type=int, default=100, help="good requests, each of which is first sent alone"
    )
    parser.add_argument("--clients", type=int, default=12)
    parser.add_argument("flags", nargs="+", help="for mcsd serve")
    arguments = parser.parse_args()
    with started(arguments.flags) as (process, address):
        counts = soak(address, psutil.Process(process.pid), arguments)
    return int(process.returncode != 0 or any(outcome.startswith("WRONG") for outcome in counts))


if __name__ == "__main__":
    sys.exit(main())
