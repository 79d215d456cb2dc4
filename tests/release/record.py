"""Records a release: its interface, the programs in its manual, and a sample of each format as it writes them.

Run this file with that release's checkout on `PYTHONPATH`, in an empty folder named for its commit. Then list what
its manual shows in `manuals/COMMIT.json`: each name with its arguments, and each command with its flags.
"""

import argparse
import contextlib
import dataclasses
import enum
import inspect
import io
import json
import re
from pathlib import Path

import numpy as np

import mcsd_jax as mcsd
from mcsd_jax import cli

MODELS = (
    "--target-model",
    "target",
    "--draft-model",
    "draft",
    "--dtype",
    "float32",
    "--max-new-tokens",
    "4",
)
ON_PROMPTS = *MODELS, "--prompts", "prompts.txt", "--seed", "0", "--temperature", "1"
DRAFTER = (
    "train-drafter",
    "--target-model",
    "target",
    *MODELS[4:],
    "--seed",
    "0",
    "--layers",
    "0",
    "0",
    "0",
)
DRAFTER += "--vocabulary", "6", "--steps", "2", "--epochs", "2"
BENCH = "bench", *ON_PROMPTS, "--limit", "1", "--compare", "2"
# Each writes the file or folder that it is listed under. Run again, it goes on from it.
COMMANDS = {
    "results.jsonl": ("generate", *ON_PROMPTS, "--tree", "2"),
    "samples.jsonl": (
        *(
            "generate",
            *MODELS,
            "--prompts",
            "answered.jsonl",
            "--seed",
            "0",
            "--temperature",
            "1",
            "--tree",
            "2",
        ),
        *(
            "--samples",
            "2",
            "--top-logprobs",
            "2",
            "--keep-columns",
            "--stop",
            "hh",
            "--logit-bias",
            '{"3": -1}',
        ),
    ),
    "head": ("train-head", *ON_PROMPTS, "--blocks", "1", "--draws", "1"),
    "fed-head": ("train-head", *ON_PROMPTS, "--blocks", "1", "--draws", "1", "--judges", "fed"),
    "distilled": ("distill", *ON_PROMPTS[:-2]),
    "drafter": (*DRAFTER, "--prompts", "prompts.txt"),
    "drafter-of-given": (*DRAFTER, "--prompts", "answered.jsonl", "--answer-field", "answer"),
    "drafter-without-states": (*DRAFTER, "--prompts", "prompts.txt", "--no-keep-states"),
    "timings.json": BENCH,
    **{f"{name}.json": (*BENCH, "--experiment", name) for name in ("sweep", "acceptance", "rules")},
}
ACCELERATOR = "accelerator", "--target-model", "tiny", "--draft-model", "tiny", "--nodes", "2"
TOKENS = [[1, 2, 3]]


def arguments(function):
    def described(parameter):
        default = parameter.default
        is_simple = isinstance(default, str | int | float | tuple | None)
        return [
            parameter.kind.name,
            "required" if default is parameter.empty else repr(default) if is_simple else "",
        ]

    return {
        name: described(parameter)
        for name, parameter in inspect.signature(function).parameters.items()
    }


def interface():
    """Each exported name and member with its arguments, and each flag with what it takes."""
    found = {}
    for name in mcsd.__all__:
        value = getattr(mcsd, name)
        if isinstance(value, enum.EnumType):
            found |= {f"{name}.{member.name}": member.value for member in value}
            continue
        found[name] = (
            {} if inspect.isclass(value) and issubclass(value, Exception) else arguments(value)
        )
        fields = (
            [field.name for field in dataclasses.fields(value)]
            if dataclasses.is_dataclass(value)
            else []
        )
        for member in [*dir(value), *fields] if inspect.isclass(value) else ():
            if not member.startswith("_") or (member == "__call__" and member in vars(value)):
                method = getattr(value, member, None)
                is_method = inspect.isfunction(method) or inspect.ismethod(method)
                found[f"{name}.{member}"] = arguments(method) if is_method else None
    for name, command in cli._COMMANDS.items():
        command.add_arguments(parser := argparse.ArgumentParser())
        for action in parser._actions:
            takes = [action.nargs, *(action.choices or ())]
            found |= {
                f"mcsd {name} {flag}": takes for flag in action.option_strings or [action.dest]
            }
    return found


def programs(root):
    """The Python code of each page and notebook in a checkout. A notebook's first cell only installs the package."""
    found = {}
    for page in [root / "README.md", *sorted(root.glob("docs/*.md"))]:
        found[page.stem] = "\n".join(
            re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)
        )
    for path in sorted(root.glob("notebooks/*.ipynb")):
        cells = [
            "".join(cell["source"])
            for cell in json.loads(path.read_text())["cells"]
            if cell["cell_type"] == "code"
        ]
        found[path.stem] = re.sub(r"(?m)^%.*\n", "", "".join(f"{cell}\n" for cell in cells[1:]))
    return {name: code for name, code in found.items() if code}


def write_programs():
    root = Path(mcsd.__file__).parent.parent
    Path("programs").mkdir()
    for name, code in programs(root).items():
        Path("programs", f"{name}.py").write_text(code)
    Path("model.py").write_text((root / "docs" / "examples" / "plain_jax_model.py").read_text())


def write_models():
    import tokenizers
    import transformers

    backend = tokenizers.Tokenizer(
        tokenizers.models.BPE({letter: i for i, letter in enumerate("abcdefgh")}, [])
    )
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend)
    config = {
        "model_type": "llama",
        "vocab_size": 8,
        "hidden_size": 4,
        "intermediate_size": 4,
        "eos_token_id": None,
    }
    config |= {"num_hidden_layers": 1, "num_attention_heads": 2, "tie_word_embeddings": True}
    layer, random = "model.layers.0", np.random.default_rng(0)
    shapes = {"model.embed_tokens": (8, 4), "model.norm": (4,)}
    shapes |= {f"{layer}.{name}_layernorm": (4,) for name in ("input", "post_attention")}
    shapes |= {f"{layer}.self_attn.{name}_proj": (4, 4) for name in "qkvo"}
    shapes |= {f"{layer}.mlp.{name}_proj": (4, 4) for name in ("gate", "up", "down")}
    for name in ("draft", "target"):
        params = {
            f"{module}.weight": random.standard_normal(shape, np.float32)
            for module, shape in shapes.items()
        }
        mcsd.save_model(model := mcsd.from_params(config, params), name, tokenizer=tokenizer)
    return model


def run(*command):
    with contextlib.redirect_stdout(io.StringIO()):
        assert cli.main(command) == 0, command


def compare():
    pipeline = mcsd.Pipeline.from_pretrained("target", "draft", dtype="float32")
    systems, settings = {"mine": {"tree": "2"}}, {"max_new_tokens": 4, "seed": 0, "progress": False}
    return mcsd.compare(pipeline, ["ab"], systems, out="comparison.json", **settings)


def proposals(name):
    """The tokens that a stored drafter proposes in each round of a greedy answer."""
    target = mcsd.load_model("target", dtype="float32")
    settings = {
        "max_new_tokens": 6,
        "tree": "3x2",
        "sampling": mcsd.Sampling(temperature=0),
        "trace": True,
    }
    return mcsd.generate(
        target, mcsd.load_drafter(name, target), np.array(TOKENS), **settings
    ).trace.tokens.tolist()


def main():
    lines = ",\n".join(
        f"{json.dumps(name)}: {json.dumps(value)}" for name, value in interface().items()
    )
    Path("interface.json").write_text(f"{{\n{lines}\n}}\n")
    write_programs()
    Path("logits.json").write_text(json.dumps(mcsd.logits(write_models(), TOKENS).tolist()))
    plan = mcsd.Plan(
        tree="dynamic:size=4", verifier="traversal", stop_threshold=0.5, int8_draft=True
    )
    Path("plan.json").write_text(json.dumps(plan.to_dict()))
    Path("prompts.txt").write_text("ab\ncd\nef\n")
    rows = [
        {"prompt": prompt, "answer": answer}
        for prompt, answer in (("ab", "cdc"), ("cd", "efg"), ("ef", "ga"))
    ]
    Path("answered.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    for out, command in COMMANDS.items():
        run(*command, "--out", out)
    mcsd.save_model(
        target := mcsd.load_model("target", dtype="float32"),
        "exported-target",
        format="safetensors",
    )
    mcsd.save_drafter(mcsd.load_drafter("drafter", target), "exported-drafter", format="specforge")
    Path("proposals.json").write_text(json.dumps(proposals("drafter")))
    compare()
    run("tune", *MODELS, "--out", "tuned.yaml")
    run(
        "bench",
        *MODELS,
        "--random-weights",
        "--tree",
        "1",
        "--context",
        "4",
        "--nodes",
        "2",
        "--out",
        "steps.json",
    )
    run(*ACCELERATOR, "--out", "accelerator.json")


if __name__ == "__main__":
    main()
