"""Seconds from the shell to a whole answer, by `mcsd serve` and by `mcsd generate`, on a first start and on later ones.

Each command gets an empty cache folder of its own. The server is stopped once it has answered.

    python benchmarks/server_start.py -- --target-model NAME --draft-model NAME
"""

import argparse
import functools
import json
import os
import statistics
import subprocess
import sys
import tempfile

from serving_process import sent, started

from mcsd_jax.system.timing import Stopwatch, in_turns

PROMPT = "Explain in a few sentences why the sky is blue."


def generate(flags: list[str], new_tokens: int, cache: str) -> float:
    """Returns the seconds that `mcsd generate` takes to start and to answer, with this cache folder."""
    os.environ["MCSD_CACHE_DIR"] = cache
    command = [sys.executable, "-m", "mcsd_jax", "generate", PROMPT, "--temperature", "0", *flags]
    watch = Stopwatch()
    subprocess.run(
        [*command, "--max-new-tokens", str(new_tokens)], stdout=subprocess.DEVNULL, check=True
    )
    return watch.seconds()


def serve(flags: list[str], new_tokens: int, cache: str) -> float:
    """Returns the seconds that `mcsd serve` takes to start and to answer one request, with this cache folder."""
    os.environ["MCSD_CACHE_DIR"] = cache
    body = {
        "messages": [{"role": "user", "content": PROMPT}],
        "temperature": 0,
        "max_tokens": new_tokens,
    }
    watch = Stopwatch()
    with (
        started(flags, compiled=False) as (_, address),
        sent(address, "/v1/chat/completions", body) as connection,
    ):
        reply = json.load(connection.getresponse())
        seconds = watch.seconds()
    if "choices" not in reply:
        raise SystemExit(f"the server gave no answer: {reply}")
    return seconds


def report(start: str, seconds: dict[str, list[float]]) -> None:
    by_generate = statistics.median(seconds["generate"])
    by_server = statistics.median(seconds["serve"])
    print(
        f"{start}: generate {by_generate:.1f} s, serve {by_server:.1f} s, {by_server / by_generate:.2f}x",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--new-tokens", type=int, default=128)
    parser.add_argument("--repeats", type=int, default=3, help="of the later start")
    parser.add_argument("flags", nargs="+", help="for both commands")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        runs = {
            run.__name__: functools.partial(
                run, arguments.flags, arguments.new_tokens, f"{folder}/{run.__name__}"
            )
            for run in (generate, serve)
        }
        report("first start", in_turns(runs, 1))
        report("later start", in_turns(runs, arguments.repeats))


if __name__ == "__main__":
    main()
