"""Times small requests beside costly constraints, huge replies and clients that read nothing.

It starts a server of its own on loopback, with the flags after `--`, and kills it if it and its child processes pass a
cap on memory. It fails if any small request takes over twice its usual time plus a second.

    python benchmarks/serving_isolation.py -- --target-model NAME --context 400 --slots 8
"""

import argparse
import collections
import concurrent.futures
import contextlib
import itertools
import json
import socket
import statistics
import sys
import threading
import time
from collections.abc import Callable

import psutil
from serving_process import Json, sent, started

from mcsd_jax.system.timing import Stopwatch

TEXT = "/v1/completions"
SMALL = {"prompt": "The sky is", "max_tokens": 8, "temperature": 0}


def with_schema(schema: Json) -> Json:
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}


def chain_of_references(length: int) -> Json:
    links = {f"{number}": {"$ref": f"#/$defs/{number + 1}"} for number in range(length)}
    return {"$ref": "#/$defs/0", "$defs": links | {f"{length}": {"type": "null"}}}


def many_multiples(count: int) -> Json:
    return {"anyOf": [{"type": "integer", "multipleOf": 9999 - number} for number in range(count)]}


def chain_of_terminals(length: int) -> str:
    return (
        "start: T0\n"
        + "".join(f"T{number}: T{number + 1}\n" for number in range(length))
        + f'T{length}: "a"'
    )


# These functions make constraints that are costly to compile or to run. Each takes a number that makes its
# constraint unlike any earlier one, so that no cache helps the server.
COSTLY: dict[str, Callable[[int], Json]] = {
    "chain of $refs": lambda number: with_schema(chain_of_references(1400 + number % 100)),
    "large multipleOf": lambda number: with_schema(
        {"type": "integer", "multipleOf": 999983 + number}
    ),
    "many multipleOf": lambda number: with_schema(many_multiples(600 + number % 400)),
    "many multipleOf, 128 prompts": lambda number: (
        with_schema(many_multiples(200 + number % 400)) | {"prompt": ["a"] * 128}
    ),
    "endless first mask": lambda number: {"regex": f"a{{{2 * 10**9 + number}}}"},
    "endless later mask": lambda number: {"regex": f"[bc]a{{{2 * 10**9 + number}}}"},
    "chain of terminals": lambda number: {"grammar": chain_of_terminals(4000 + number % 100)},
    "ambiguous grammar": lambda number: {
        "grammar": f'start: s "{number}"\ns: s s s | s s | /[a-z ]/'
    },
}


def timed(address: str, path: str, body: Json | None = None) -> float:
    watch = Stopwatch()
    with sent(address, path, body) as connection:
        response = connection.getresponse()
        reply = response.read()
    if response.status != 200:
        sys.exit(f"a small request got {response.status}: {reply!r}")
    return watch.seconds()


def time_small_requests(address: str, number: int) -> dict[str, float]:
    answer = {"type": "integer", "minimum": 0, "maximum": 100 + number}
    schema = {
        "type": "object",
        "properties": {"n": answer},
        "required": ["n"],
        "additionalProperties": False,
    }
    return {
        "8 tokens": timed(address, TEXT, SMALL),
        "8 tokens under a new schema": timed(address, TEXT, SMALL | with_schema(schema)),
        "/health": timed(address, "/health"),
    }


def send_costly(address: str, kind: str, count: int) -> collections.Counter[str]:
    """Sends requests of one kind in turn, leaves every second one early, and counts the outcomes."""
    outcomes: collections.Counter[str] = collections.Counter()
    for number in range(count):
        with sent(address, TEXT, SMALL | COSTLY[kind](number)) as connection:
            if number % 2:
                time.sleep(0.3)
                outcomes["left"] += 1
            else:
                outcomes[str(connection.getresponse().status)] += 1
    return outcomes


def huge_request(address: str) -> Json:
    """Returns a short request whose reply has close to the most log-probabilities that the server allows."""
    with sent(address, "/v1/models") as connection:
        context = json.load(connection.getresponse())["data"][0]["max_model_len"]
    return {
        "prompt": [5] * min(context - 1, 380),
        "n": 128,
        "max_tokens": 0,
        "echo": True,
        "logprobs": 20,
    }


def read_whole(address: str, body: Json) -> collections.Counter[str]:
    with sent(address, TEXT, body) as connection:
        response = connection.getresponse()
        return collections.Counter({f"{response.status}, {len(response.read()) / 1e6:.0f} MB": 1})


class MemoryCap(threading.Thread):
    """Kills a server whose processes together pass a cap, and notes the most that they held."""

    def __init__(self, server: psutil.Process, cap_bytes: float) -> None:
        super().__init__(daemon=True)
        self._server = server
        self._cap_bytes = cap_bytes
        self.first_bytes = self.peak_bytes = self._held_bytes()

    def run(self) -> None:
        with contextlib.suppress(psutil.NoSuchProcess):
            while self.peak_bytes <= self._cap_bytes:
                time.sleep(0.5)
                self.peak_bytes = max(self.peak_bytes, self._held_bytes())
            print("the server has passed the cap on memory", file=sys.stderr)
            self._server.kill()

    def _held_bytes(self) -> int:
        total = self._server.memory_info().rss
        for child in self._server.children(recursive=True):
            with contextlib.suppress(psutil.Error):
                memory = child.memory_full_info()
                # The children share most of their pages, so each counts only its proportional share (PSS).
                total += getattr(memory, "pss", memory.uss)
        return total


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--requests", type=int, default=8, help="of each kind of costly constraint")
    parser.add_argument(
        "--stalled", type=int, default=4, help="streams that are never read, and silent connections"
    )
    parser.add_argument("--memory-gb", type=float, default=4)
    parser.add_argument("flags", nargs="+", help="for mcsd serve")
    arguments = parser.parse_args()
    numbers = itertools.count()

    with contextlib.ExitStack() as stalled, started(arguments.flags) as (process, address):
        cap = MemoryCap(psutil.Process(process.pid), arguments.memory_gb * 1e9)
        cap.start()
        alone = [time_small_requests(address, next(numbers)) for _ in range(11)]
        huge = huge_request(address)
        # Scoring the prompt is ordinary work, and is cached from here on.
        read_whole(address, huge | {"n": 1})

        for _ in range(arguments.stalled):
            stalled.enter_context(sent(address, TEXT, huge | {"stream": True, "n": 32}))
            host, _, port = address.rpartition(":")
            stalled.enter_context(socket.create_connection((host, int(port))))
        with concurrent.futures.ThreadPoolExecutor(len(COSTLY) + 1) as pool:
            loads = {
                kind: pool.submit(send_costly, address, kind, arguments.requests) for kind in COSTLY
            }
            loads["a million log-probabilities"] = pool.submit(read_whole, address, huge)
            beside = []
            while not all(load.done() for load in loads.values()):
                beside.append(time_small_requests(address, next(numbers)))
                time.sleep(0.1)

        stalled.enter_context(sent(address, TEXT, huge | {"stream": True})).getresponse()
        stopping = Stopwatch()
        process.terminate()
        process.wait()
        stopping_seconds = stopping.seconds()

    for kind, load in loads.items():
        print(f"{kind:30} {dict(load.result())}")
    print(f"\nSeconds, over {len(beside)} tries{'usual':>13} {'median':>8} {'worst':>8} {'bar':>8}")
    is_within_bar = True
    for name in alone[0]:
        usual = statistics.median(times[name] for times in alone)
        loaded = [times[name] for times in beside]
        bar = 2 * usual + 1
        is_within_bar &= max(loaded) <= bar
        print(
            f"{name:28} {usual:8.3f} {statistics.median(loaded):8.3f} {max(loaded):8.3f} {bar:8.3f}"
        )
    print(
        f"\nMemory: {cap.first_bytes / 1e6:.0f} MB at first, {cap.peak_bytes / 1e6:.0f} MB at most"
    )
    print(
        f"SIGTERM beside an unread stream: status {process.returncode} after {stopping_seconds:.1f} s"
    )
    return int(not is_within_bar or process.returncode != 0)


if __name__ == "__main__":
    sys.exit(main())
