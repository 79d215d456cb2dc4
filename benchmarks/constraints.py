"""Answers under real JSON schemas: checks each answer, and times a few beside constrained plain decoding.

The schemas are those of JSONSchemaBench (Geng et al., arXiv 2501.10868): the `data` folder of
guidance-ai/jsonschemabench on GitHub. It needs `jsonschema`.
"""

import argparse
import collections
import json
import random
import re
import time
from pathlib import Path

import jsonschema

import mcsd_jax as mcsd

SYSTEMS = {
    "plain": {"tree": "none", "draft_forced": False},
    "forced tokens alone": {"tree": "none"},
    "default": {},
}


def request_for(path: Path, limit: int, *, shows_schema: bool) -> mcsd.Request:
    schema = json.loads(path.read_bytes())
    prompt = "Write a short example in JSON" + (
        f" for this schema: {json.dumps(schema)}" if shows_schema else "."
    )
    return mcsd.Request(prompt, schema=schema, max_new_tokens=limit, temperature=0.7, seed=0)


def check(pipeline: mcsd.Pipeline, paths: list[Path], limit: int) -> None:
    engine = mcsd.Engine(pipeline, slots=8)
    outcomes = collections.Counter()
    schemas = {}
    for path in paths:
        request = request_for(path, limit, shows_schema=False)
        try:
            schemas[engine.add(request)] = request.schema
        except mcsd.InputError as error:
            outcomes["refused: " + re.sub(r".*enforced: ", "", str(error))[:60]] += 1
    while engine.busy:
        for update in (update for update in engine.step() if update.answer):
            outcome = update.answer.finish_reason.name
            if outcome == "EOS":
                validator = jsonschema.validators.validator_for(schemas[update.id])(
                    schemas[update.id]
                )
                outcome = (
                    "valid" if validator.is_valid(json.loads(update.answer.text)) else "NOT VALID"
                )
            outcomes[outcome] += 1
    print(*(f"{count:4} {outcome}" for outcome, count in outcomes.most_common()), sep="\n")


def compare(pipeline: mcsd.Pipeline, paths: list[Path], limit: int) -> None:
    """Times decoding without the prefill, which an untimed first answer leaves in the prefix cache."""
    seconds = collections.Counter()
    rounds = collections.Counter()
    texts = collections.defaultdict(list)
    for number, path in enumerate(paths):
        request = request_for(path, limit, shows_schema=True)
        for name, plan in SYSTEMS.items():
            try:
                job = pipeline.prepare(request, **plan)
            except mcsd.InputError:
                break
            if number == 0:
                job.warm_up()
            pipeline.generate(request.prompt, max_new_tokens=1, schema=request.schema, **plan)
            start = time.perf_counter()
            [answer] = job.answers()
            seconds[name] += time.perf_counter() - start
            rounds[name] += answer.stats.rounds
            texts[name].append(answer.tokens)
    for name in SYSTEMS:
        tokens = sum(map(len, texts[name]))
        same = texts[name] == texts["plain"]
        print(
            f"{name}: {tokens / seconds[name]:.1f} tokens/s, {seconds['plain'] / seconds[name]:.2f}x, ",
            end="",
        )
        print(
            f"{tokens / rounds[name]:.2f} tokens per call; {len(texts[name])} texts, identical: {same}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=("check", "compare"))
    parser.add_argument("folder", type=Path)
    parser.add_argument("models", nargs="+", help="the target, and any draft")
    parser.add_argument("--count", type=int, default=200)
    parser.add_argument("--max-bytes", type=int, default=10**6, help="of a schema")
    parser.add_argument("--max-new-tokens", type=int, default=384)
    arguments = parser.parse_args()
    paths = sorted(
        path
        for path in arguments.folder.rglob("*.json")
        if path.stat().st_size <= arguments.max_bytes
    )
    task = check if arguments.task == "check" else compare
    pipeline = mcsd.Pipeline.from_pretrained(*arguments.models)
    task(pipeline, random.Random(0).sample(paths, arguments.count), arguments.max_new_tokens)


if __name__ == "__main__":
    main()
