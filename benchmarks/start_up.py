"""Seconds from the shell to the first token, beside a `transformers` script, which needs the torch extra."""

import argparse
import functools
import os
import statistics
import subprocess
import sys
import tempfile

from mcsd_jax.system.timing import Stopwatch, in_turns

PROMPT = "What is the capital of France?"
THEIRS = f"""
import sys
from transformers import AutoModelForCausalLM, AutoTokenizer

tokenizer, model = AutoTokenizer.from_pretrained(sys.argv[1]), AutoModelForCausalLM.from_pretrained(sys.argv[1])
chat = [{{"role": "user", "content": {PROMPT!r}}}]
inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt", return_dict=True)
print(tokenizer.decode(model.generate(**inputs, max_new_tokens=1)[0, -1]), flush=True)
"""


def first_output(arguments: list[str], cache: str) -> float:
    """Runs Python with these arguments and this cache folder, and returns the seconds to its first output."""
    watch = Stopwatch()
    settings = os.environ | {"MCSD_CACHE_DIR": cache}
    with subprocess.Popen(
        [sys.executable, *arguments],
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        env=settings,
    ) as run:
        assert run.stdout is not None
        run.stdout.read(1)
        seconds = watch.seconds()
        run.communicate()
    if run.returncode:
        raise subprocess.CalledProcessError(run.returncode, arguments)
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target")
    parser.add_argument("draft")
    parser.add_argument("original", nargs="?", help="the target as transformers reads it")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    models = ["--target-model", arguments.target, "--draft-model", arguments.draft]
    commands = {"ours": ["-m", "mcsd_jax", "generate", PROMPT, *models, "--stream"]}
    if arguments.original is not None:
        commands["transformers"] = ["-c", THEIRS, arguments.original]
    with tempfile.TemporaryDirectory() as cache:
        systems = {
            name: functools.partial(first_output, command, cache)
            for name, command in commands.items()
        }
        print(f"ours, the very first time: {systems['ours']():.1f} s")
        for name, seconds in in_turns(systems, arguments.repeats).items():
            print(f"{name}: {statistics.median(seconds):.1f} s")


if __name__ == "__main__":
    main()
