"""Programs written against a release keep working, and what it stored still opens. Never edit a release's folder."""

import json
import runpy
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest

import mcsd_jax as mcsd
from mcsd_jax.lab.bench.steps import format_step_costs
from tests import tiny
from tests.release import record

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/interface.json"))
# These defaults are None now, which stands for the same.
SAME_MEANING = {("Pipeline.prepare", "max_new_tokens"): "128", ("logprobs", "prompt_lengths"): "0"}
SAME_MEANING |= {("generate", "verifier"): "'without_replacement'", ("generate", "min_depth"): "2"}
SAME_MEANING |= {("generate", "tree_attention"): "True", ("generate", "lookup"): "False"}


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def release(request, tmp_path, monkeypatch):
    monkeypatch.chdir(folder := shutil.copytree(request.param, tmp_path / "release"))
    return folder


def stored(name):
    return json.loads(Path(name).read_text())


def breaks(name, then, now):
    if isinstance(then, list):  # a flag
        return now[0] != then[0] or not set(then[1:]) <= set(now[1:])
    if not isinstance(then, dict):
        return now != then
    then, now = (
        {
            key: [kind, SAME_MEANING.get((name, key), default) if default == "None" else default]
            for key, (kind, default) in each.items()
        }
        for each in (then, now)
    )
    by_place = [[key for key, (kind, _) in each.items() if kind.startswith("POSITIONAL")] for each in (then, now)]
    return (
        any(now.get(key) != value for key, value in then.items())
        or by_place[1][: len(by_place[0])] != by_place[0]
        or any(default == "required" for key, (_, default) in now.items() if key not in then)
    )


def test_names_arguments_and_flags_are_still_there(release):
    now = record.interface()
    assert [
        name for name, then in stored("interface.json").items() if name not in now or breaks(name, then, now[name])
    ] == []


def test_model_written_against_the_protocol_serves_as_target_and_draft(release):
    model, (tokens, lengths) = runpy.run_path("model.py")["PlainModel"].init(jax.random.key(0)), tiny.prompts([3, 6])
    mcsd.check_model(model)
    result = mcsd.generate(model, model, tokens, lengths=lengths, max_new_tokens=6, tree="2x1", sampling=tiny.GREEDY)
    np.testing.assert_array_equal(result.tokens, tiny.greedy_reference(model, tokens, lengths, 6))
    assert result.stats.rounds.tolist() == [2, 2]


def test_model_plan_config_and_step_costs_open(release, mcsd_command):
    np.testing.assert_allclose(mcsd.logits(mcsd.load_model("target"), record.TOKENS), stored("logits.json"), atol=1e-4)
    assert mcsd.Plan.from_dict(stored("plan.json")).to_dict() == stored("plan.json")
    status, out, _ = mcsd_command("generate", "--config", "tuned.yaml", "ab", "--json", "--max-new-tokens", 2)
    assert status == 0 and f"tree: {json.loads(out)['plan']['tree'] or 'none'}" in Path("tuned.yaml").read_text()
    assert "whole round" in format_step_costs(stored("steps.json"))


def test_results_are_resumed(release, mcsd_command):
    before = Path("results.jsonl").read_text()
    Path("prompts.txt").write_text(Path("prompts.txt").read_text() + "gh\n")
    assert mcsd_command(*record.COMMANDS["results.jsonl"], "--out", "results.jsonl")[0] == 0
    assert json.loads(Path("results.jsonl").read_text().removeprefix(before))["prompt"] == "gh"


@pytest.mark.parametrize(("out", "load"), [("head", mcsd.load_head), ("distilled", mcsd.load_model)])
def test_stored_answers_and_training_state_give_the_same_result_with_no_new_work(release, mcsd_command, out, load):
    def work():
        return {
            path: path.stat().st_mtime_ns for path in Path(f"{out}-work").glob("*/*") if path.name != "answers.json"
        }

    before, files = jax.tree.leaves(load(out)), work()
    shutil.rmtree(out)
    assert (mcsd_command(*record.COMMANDS[out], "--out", out)[0], work()) == (0, files)
    for ours, theirs in zip(jax.tree.leaves(load(out)), before, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-3)


@pytest.mark.filterwarnings("ignore:.*begun without the native kernels")
@pytest.mark.parametrize("out", [name for name in record.COMMANDS if name.endswith(".json")])
def test_report_is_resumed_with_all_its_runs(release, mcsd_command, monkeypatch, out):
    report = stored(out)
    machine = {name: report["settings"][name] for name in ("hardware", "mcsd_jax", "jax", "transformers")}
    monkeypatch.setattr("mcsd_jax.lab.bench.reports.environment", lambda target: {"kernels": "XLA", **machine})
    assert (mcsd_command(*record.COMMANDS[out], "--out", out)[0], stored(out)["runs"]) == (0, report["runs"])
