"""GSM8K and TruthfulQA's multiple choice through `lm-eval`: its own `hf` model, our model in process, and our server.

    python benchmarks/lm_eval_scores.py --target-model FOLDER --draft-model FOLDER --truthfulqa mc_task.json

`mc_task.json` is in the folder `data` of TruthfulQA's repository. Every side computes in float32. The times leave out
loading, and the server's compilation; those of our model in process include its compilation.
"""

import argparse
import json
import threading
from pathlib import Path
from typing import Any

import datasets
import lm_eval
from lm_eval.api.model import LM
from lm_eval.api.registry import get_model
from lm_eval.tasks import TaskManager
from tabulate import tabulate

import mcsd_jax as mcsd
from mcsd_jax.integrations.lm_eval import McsdLM
from mcsd_jax.serve.access import bind
from mcsd_jax.serve.server import Server
from mcsd_jax.system.timing import Stopwatch

NUMBER = r"(-?[$0-9.,]{2,})|(-?[0-9]+)"


def tasks(arguments: argparse.Namespace) -> list[dict[str, Any]]:
    def data(**splits: list[dict[str, Any]]) -> dict[str, Any]:
        loaded = datasets.DatasetDict(
            {name: datasets.Dataset.from_list(rows) for name, rows in splits.items()}
        )
        return {"custom_dataset": lambda **_: loaded, "test_split": "test"}

    problems = [json.loads(line) for line in arguments.gsm8k.read_text().splitlines()]
    last_number = [
        {"function": "regex", "regex_pattern": NUMBER, "group_select": -1},
        {"function": "take_first"},
    ]
    gsm8k = data(test=problems[: arguments.problems], shots=problems[-100:]) | {
        "task": "gsm8k_local",
        "output_type": "generate_until",
        "fewshot_split": "shots",
        "num_fewshot": arguments.shots,
        "doc_to_text": "Question: {{question}}\nAnswer:",
        "doc_to_target": "{{answer}}",
        "generation_kwargs": {
            "until": ["Question:"],
            "do_sample": False,
            "max_gen_toks": arguments.new_tokens,
        },
        "filter_list": [{"name": "last number", "filter": last_number}],
        "metric_list": [
            {"metric": "exact_match", "regexes_to_ignore": [",", r"\$", "(?s).*#### ", r"\.$"]}
        ],
    }
    rows = [
        {
            "question": row["question"],
            "choices": list(row["mc1_targets"]),
            "gold": [*row["mc1_targets"].values()].index(1),
        }
        for row in json.loads(arguments.truthfulqa.read_text())[: arguments.questions]
    ]
    truthfulqa = data(test=rows) | {
        "task": "truthfulqa_local",
        "output_type": "multiple_choice",
        "doc_to_text": "Q: {{question}}\nA:",
        "doc_to_choice": "choices",
        "doc_to_target": "gold",
        "metric_list": [{"metric": "acc"}],
    }
    return [gsm8k, truthfulqa]


def evaluate(model: LM, task: dict[str, Any]) -> tuple[float, float, list[Any]]:
    """Returns the score, the seconds, and for each problem the text or the index of the choice."""
    manager = TaskManager(include_defaults=False)
    watch = Stopwatch()
    results = lm_eval.simple_evaluate(
        model, tasks=[dict(task)], task_manager=manager, bootstrap_iters=0
    )
    seconds = watch.seconds()
    samples = results["samples"][task["task"]]
    responses = [[each[0] for each in sample["resps"]] for sample in samples]
    outputs = [each[0] if isinstance(each[0], str) else each.index(max(each)) for each in responses]
    return (
        sum(sample[task["metric_list"][0]["metric"]] for sample in samples) / len(samples),
        seconds,
        outputs,
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--target-model", required=True)
    parser.add_argument("--draft-model")
    parser.add_argument("--gsm8k", type=Path, default=Path("data/gsm8k_test.jsonl"))
    parser.add_argument("--truthfulqa", type=Path, required=True)
    sizes = {
        "problems": 50,
        "questions": 100,
        "shots": 2,
        "new-tokens": 192,
        "batch-size": 8,
        "context": 960,
    }
    for name, default in sizes.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    arguments = parser.parse_args()
    target = arguments.target_model
    shared = {"batch_size": arguments.batch_size, "max_length": arguments.context}
    table = []
    reference = {}

    def run(side: str, model: LM) -> None:
        for task in tasks(arguments):
            score, seconds, outputs = evaluate(model, task)
            same = sum(
                a == b
                for a, b in zip(outputs, reference.setdefault(task["task"], outputs), strict=True)
            )
            table.append([task["task"], side, score, f"{same} of {len(outputs)}", seconds])

    run("hf", get_model("hf")(target, dtype="float32", device="cpu", **shared))
    pipe = mcsd.Pipeline.from_pretrained(target, arguments.draft_model, dtype="float32")
    run("in process", McsdLM(pipe, **shared))
    pipe.prefix_cache.clear()
    with bind("127.0.0.1", 0, None) as listener:
        server = Server(
            pipe, listener, model="mcsd", context=arguments.context, slots=arguments.batch_size
        )
        ready = threading.Event()
        thread = threading.Thread(target=server.run, args=(ready.set,), daemon=True)
        thread.start()
        ready.wait()
        address = {
            "base_url": f"{server.url}/v1/completions",
            "model": "mcsd",
            "tokenizer": target,
            "timeout": 3600,
        }
        run("server", get_model("local-completions")(**address, **shared, num_concurrent=2))
        server.stop()
        thread.join()
    headers = "Task", "Model", "Score", "Outputs equal to hf's", "Seconds"
    print(tabulate(sorted(table, key=lambda row: row[0]), headers, "github", floatfmt=".3f"))


if __name__ == "__main__":
    main()
