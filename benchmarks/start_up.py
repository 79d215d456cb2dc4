"""Seconds from the shell to the first token, beside a `transformers` script. It needs the torch extra.

Run `python benchmarks/start_up.py TARGET DRAFT ORIGINAL`, where the last is the target as `transformers` reads it.
"""

import functools
import os
import statistics
import subprocess
import sys
import tempfile
import time

from mcsd_jax.system.timing import in_turns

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
    began = time.perf_counter()
    settings = os.environ | {"MCSD_CACHE_DIR": cache}
    with subprocess.Popen(
        [sys.executable, *arguments],
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        env=settings,
    ) as run:
        run.stdout.read(1)
        seconds = time.perf_counter() - began
        run.communicate()
    if run.returncode:
        raise subprocess.CalledProcessError(run.returncode, arguments)
    return seconds


def main(target: str, draft: str, original: str) -> None:
    ours = [
        "-m",
        "mcsd_jax",
        "generate",
        PROMPT,
        "--target-model",
        target,
        "--draft-model",
        draft,
        "--stream",
    ]
    with tempfile.TemporaryDirectory() as cache:
        print(f"ours, the very first time: {first_output(ours, cache):.1f} s")
        systems = {"ours": ours, "transformers": ["-c", THEIRS, original]}
        runs = {
            name: functools.partial(first_output, arguments, cache)
            for name, arguments in systems.items()
        }
        for name, seconds in in_turns(runs, 3).items():
            print(f"{name}: {statistics.median(seconds):.1f} s")


if __name__ == "__main__":
    main(*sys.argv[1:])
