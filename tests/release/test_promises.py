"""Programs that follow a release's manual keep working, and what it stored still opens.

Never edit a release's folder. `manuals/` lists what each release's manual shows, and nothing else is pinned.
"""

import json
import runpy
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mcsd_jax as mcsd
from mcsd_jax.lab.bench.accelerator import format_trial, try_device
from mcsd_jax.lab.bench.steps import format_step_costs
from tests import tiny
from tests.marks import thoroughly
from tests.release import record
from tests.test_examples import ROOT, with_tiny_models

HERE = Path(__file__).parent
RELEASES = sorted(path.parent for path in HERE.glob("*/interface.json"))
LATEST = "4f88586"
# These defaults are None now, which stands for the same.
SAME_MEANING = {
    ("Pipeline.prepare", "max_new_tokens"): "128",
    ("generate", "verifier"): "'without_replacement'",
}
SAME_MEANING |= {
    ("generate", "min_depth"): "2",
    ("generate", "tree_attention"): "True",
    ("generate", "lookup"): "False",
}
SAME_MEANING["generate", "tree"] = (
    "'4x2x2'"  # A CPU now gets a faster tree, with the same distribution.
)
TRAINED = [
    out for out, command in record.COMMANDS.items() if command[0] not in ("generate", "bench")
]


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def release(request, tmp_path, monkeypatch):
    """A copy of a release's folder, which becomes the current one."""
    monkeypatch.chdir(folder := shutil.copytree(request.param, tmp_path / request.param.name))
    return folder


def releases_with(*names):
    """Runs a test on each of these files, in each release that wrote it."""
    cases = [(folder, name) for folder in RELEASES for name in names if (folder / name).exists()]
    ids = [f"{folder.name}-{name}" for folder, name in cases]
    return pytest.mark.parametrize(("release", "name"), cases, ids=ids, indirect=["release"])


def stored(name):
    return json.loads(Path(name).read_text())


def forbid(monkeypatch, function, what):
    monkeypatch.setattr(function, lambda *_, **__: pytest.fail(f"{what} again"))


def broken_arguments(name, shown, then, now):
    """Those of the `shown` arguments that a call can no longer give as it did, and any that it now has to add."""
    places = [
        [key for key, (kind, _) in each.items() if kind.startswith("POSITIONAL")]
        for each in (then, now)
    ]
    takes_any = any(kind == "VAR_KEYWORD" for kind, _ in now.values())

    def is_kept(key):
        if key in places[0]:
            if places[1][places[0].index(key) :][:1] != [key]:
                return False
        elif key not in now:
            return takes_any
        default = SAME_MEANING.get((name, key), "None") if now[key][1] == "None" else now[key][1]
        return then[key][1] in ("required", now[key][1], default)

    required = [
        key
        for key, (kind, default) in now.items()
        if default == "required" and not kind.startswith("VAR")
    ]
    return [key for key in shown if not is_kept(key)] + [key for key in required if key not in then]


def test_names_arguments_and_flags_that_the_manual_shows_are_still_there(release):
    then, now, broken = stored("interface.json"), record.interface(), []
    for name, shown in stored(HERE / "manuals" / f"{release.name}.json").items():
        if name.startswith("mcsd "):
            for flag in (f"{name} {flag}" for flag in shown):
                (count, *choices), (count_now, *choices_now) = then[flag], now.get(flag, ["gone"])
                broken += [flag] * (count != count_now or not set(choices) <= set(choices_now))
        elif name not in now or (isinstance(then[name], int) and now[name] != then[name]):
            broken.append(name)
        elif shown:
            broken += [
                f"{name}({key})" for key in broken_arguments(name, shown, then[name], now[name])
            ]
    assert broken == []


@pytest.mark.filterwarnings("ignore:.*template")
def test_settings_that_the_manual_shows_are_accepted_though_no_signature_may_name_them(pipeline):
    settings = {
        "max_new_tokens": 4,
        "temperature": 1,
        "top_k": 5,
        "top_p": 0.9,
        "min_p": 0.1,
        "stop": ["x"],
        "seed": 1,
    }
    settings |= {
        "repetition_penalty": 1.1,
        "presence_penalty": 0.1,
        "frequency_penalty": 0.1,
        "logit_bias": {3: 1.0},
    }
    settings |= {
        "min_new_tokens": 1,
        "processor": None,
        "draft_sampling": mcsd.Sampling(),
        "eos_ids": [2],
        "chat": True,
    }
    settings |= {
        "tools": None,
        "chat_template_kwargs": {},
        "continue_final_message": False,
        "top_logprobs": 2,
    }
    settings |= {"skip_special_tokens": False, "samples": 2, "batch_size": 2, "prefix_cache": False}
    plan = {
        "tree": "2x1",
        "verifier": "univer",
        "stop_threshold": 0.5,
        "min_depth": 1,
        "int8_draft": True,
    }
    plan |= {
        "draft_vocabulary": 100,
        "lookup": True,
        "tail_rows": 1,
        "use_head": False,
        "tree_attention": True,
    }
    assert pipeline.prepare(["Hi"], **settings, **plan).plan == mcsd.Plan(**plan)
    assert pipeline.prepare(["Hi"], plan=mcsd.Plan(**plan)).plan == mcsd.Plan(**plan)
    for manual in HERE.glob("manuals/*.json"):
        assert set(stored(manual).get("Pipeline.prepare", ())) <= {"prompts", "plan", *settings}


def changed_programs():
    """A program that the manual still has, word for word, is run by `test_examples.py`."""
    current = record.programs(ROOT).values()
    changed = [
        path
        for path in sorted(HERE.glob("*/programs/*.py"))
        if not any(path.read_text() in program for program in current)
    ]
    # The latest release's manual shows all that the earlier ones did.
    return [path if path.parents[1].name == LATEST else thoroughly(path)[0] for path in changed]


@pytest.mark.examples
@pytest.mark.parametrize(
    "path", changed_programs(), ids=lambda path: f"{path.parents[1].name}-{path.stem}"
)
def test_program_from_the_manual_runs(path, folders, drafter_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code = with_tiny_models(path.read_text(), (*folders, drafter_folder))
    # The suite has set up its devices.
    code = code.replace('jax.config.update("jax_num_cpu_devices", 4)', "")
    exec(compile(code, path.name, "exec"), {"__name__": __name__})


def test_model_written_against_the_protocol_serves_as_target_and_draft(release):
    model, (tokens, lengths) = (
        runpy.run_path("model.py")["PlainModel"].init(jax.random.key(0)),
        tiny.prompts([3, 6]),
    )
    mcsd.check_model(model)
    result = mcsd.generate(
        model, model, tokens, lengths=lengths, max_new_tokens=6, tree="2x1", sampling=tiny.GREEDY
    )
    np.testing.assert_array_equal(result.tokens, tiny.greedy_reference(model, tokens, lengths, 6))
    assert result.stats.rounds.tolist() == [2, 2]


def test_expander_that_gives_only_expand_drafts_a_tree():
    """The manual of 0bfe73e describes this program in words."""

    @jax.tree_util.register_static
    class Repeats(mcsd.Expander):
        def expand(self, state, work, frontier, context):
            logits = 9 * jax.nn.one_hot(frontier.tokens, context.target.vocab_size)
            return jnp.zeros((*frontier.positions.shape, 1)), logits, work

    target, (tokens, lengths) = tiny.model(), tiny.prompts([3, 6])
    settings = {"lengths": lengths, "max_new_tokens": 6, "tree": "2x1", "sampling": tiny.GREEDY}
    result = mcsd.generate(target, mcsd.TreeDrafter(Repeats()), tokens, **settings)
    np.testing.assert_array_equal(result.tokens, tiny.greedy_reference(target, tokens, lengths, 6))
    np.testing.assert_array_equal(result.stats.drafted, 4 * result.stats.rounds)


@releases_with("target", "exported-target")
def test_model_gives_the_logits_that_it_gave(release, name):
    np.testing.assert_allclose(
        mcsd.logits(mcsd.load_model(name, dtype="float32"), record.TOKENS),
        stored("logits.json"),
        atol=1e-4,
    )


@releases_with("drafter", "exported-drafter")
def test_drafter_proposes_what_it_proposed(release, name):
    assert record.proposals(name) == stored("proposals.json")


def test_plan_config_and_step_costs_open(release, mcsd_command):
    assert mcsd.Plan.from_dict(stored("plan.json")).to_dict() == stored("plan.json")
    status, out, _ = mcsd_command(
        "generate", "--config", "tuned.yaml", "ab", "--json", "--max-new-tokens", 2
    )
    assert (
        status == 0
        and f"tree: {json.loads(out)['plan']['tree'] or 'none'}" in Path("tuned.yaml").read_text()
    )
    assert "whole round" in format_step_costs(stored("steps.json"))


@releases_with("accelerator.json")
def test_devices_report_is_shown_without_timing_it_again(release, name, monkeypatch):
    report = stored(name)
    machine = {
        key: report["settings"][key]
        for key in ("hardware", "mcsd_jax", "jax", "transformers", "kernels")
    }
    monkeypatch.setattr("mcsd_jax.lab.bench.reports.environment", lambda target: machine)
    resumed = try_device("tiny", "tiny", nodes=2, minutes=0, peak_bandwidth=None, out=Path(name))
    assert "plain step" in format_trial(resumed)
    assert stored(name)["widths"] == report["widths"]


@releases_with("results.jsonl", "samples.jsonl")
def test_results_are_resumed(release, name, mcsd_command):
    before, command = Path(name).read_text(), record.COMMANDS[name]
    prompts = Path(command[command.index("--prompts") + 1])
    prompts.write_text(prompts.read_text() + ("gh\n" if prompts.suffix == ".txt" else '"gh"\n'))
    assert mcsd_command(*command, "--out", name)[0] == 0
    assert {
        json.loads(line)["prompt"]
        for line in Path(name).read_text().removeprefix(before).splitlines()
    } == {"gh"}


def weights(name):
    if "drafter" in name:
        return jax.tree.leaves(mcsd.load_drafter(name, mcsd.load_model("target", dtype="float32")))
    return jax.tree.leaves(mcsd.load_head(name) if "head" in name else mcsd.load_model(name))


@releases_with(*TRAINED)
def test_work_folder_gives_the_same_weights_with_no_new_answers_or_training(
    release, name, mcsd_command, monkeypatch
):
    before = weights(name)
    shutil.rmtree(name)
    forbid(monkeypatch, "mcsd_jax.decode.decoder.Decoder.advance", "the answers were generated")
    forbid(monkeypatch, "optax.apply_updates", "it was trained")
    assert mcsd_command(*record.COMMANDS[name], "--out", name)[0] == 0
    for ours, theirs in zip(weights(name), before, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-3)


@pytest.mark.slow
@releases_with(*TRAINED)
def test_stored_answers_teach_what_they_taught(release, name, mcsd_command, monkeypatch):
    """Without its training state, a work folder still holds all that the weights were made from."""
    before = weights(name)
    for save in [
        Path(name),
        *(manifest.parent for manifest in Path(f"{name}-work").glob("*/mcsd.json")),
    ]:
        shutil.rmtree(save)
    forbid(monkeypatch, "mcsd_jax.decode.decoder.Decoder.advance", "the answers were generated")
    # That release had only this form.
    form = ("--judges", "fed") if (release.name, name) == ("0b72b9b", "head") else ()
    assert mcsd_command(*record.COMMANDS[name], *form, "--out", name)[0] == 0
    for ours, theirs in zip(weights(name), before, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-3)


@pytest.mark.filterwarnings("ignore:.*begun without the native kernels")
@releases_with(*(name for name in record.COMMANDS if name.endswith(".json")), "comparison.json")
def test_report_is_resumed_with_all_its_runs(release, name, mcsd_command, monkeypatch):
    report = stored(name)
    machine = {
        key: report["settings"][key] for key in ("hardware", "mcsd_jax", "jax", "transformers")
    }
    monkeypatch.setattr(
        "mcsd_jax.lab.bench.reports.environment", lambda target: {"kernels": "XLA", **machine}
    )
    if name in record.COMMANDS:
        assert mcsd_command(*record.COMMANDS[name], "--out", name)[0] == 0
    else:
        record.compare()
    assert stored(name)["runs"] == report["runs"]
