import json

import pytest

from mcsd_jax import Plan
from tests import tiny

pytestmark = pytest.mark.slow


@pytest.fixture
def tune(folders, mcsd_command):
    models = "--target-model", folders[0], "--draft-model", folders[1], "--dtype", "float32"
    return lambda *flags: mcsd_command("tune", *models, *flags)


def test_tuned_config_gives_the_fastest_plan_tried(
    tune, mcsd_command, pipeline, tmp_path, monkeypatch
):
    def timings(timers, repeats):
        """Of a device on which up to 4 nodes are free, and more are dear."""
        return {role: {1: [1e-6] * repeats} for role in timers} | {
            "target": {4: [1.0] * repeats, 5: [9.0] * repeats}
        }

    monkeypatch.setattr("mcsd_jax.planning.timers.run", timings)
    (tmp_path / "prompts.txt").write_text("One\nTwo\n")
    config = tmp_path / "tuned.yaml"
    status, out, table = tune(
        "--prompts", tmp_path / "prompts.txt", "--max-new-tokens", 24, "--out", config, "--json"
    )
    report = json.loads(out)
    assert (status, report["plan"]["verifier"]) == (0, "coupled") and report["plan"]["tree"]
    assert table.count("min depth 1") == 2 and table.count("| tree ") == len(report["trials"]) - 2
    assert {"1x1", "1x1x1", None} < {trial["plan"]["tree"] for trial in report["trials"]}
    speeds = {json.dumps(trial["plan"]): trial["speed_up"] for trial in report["trials"]}
    assert (
        speeds[json.dumps(report["plan"])]["ratio"]
        > max(each["ratio"] for each in speeds.values()) / 1.01
    )
    row = json.loads(
        mcsd_command("generate", "--config", config, "Hi", "--json", "--max-new-tokens", 8)[1]
    )
    assert (row["plan"], row["tokens"]) == (
        report["plan"],
        pipeline.generate("Hi", max_new_tokens=8).tokens,
    )
    before = config.read_bytes()
    assert (tune("--out", config)[0], config.read_bytes()) == (2, before)


def test_config_may_say_plain_decoding(tune, mcsd_command, tmp_path, monkeypatch):
    monkeypatch.setattr(
        "mcsd_jax.planning.measure.measure", lambda *_: tiny.measurement(acceptance=0.0)
    )
    _, config, errors = tune("--temperature", 0.7, "--no-chat")
    (tmp_path / "tuned.yaml").write_text(config)
    row = json.loads(
        mcsd_command("generate", "--config", tmp_path / "tuned.yaml", "Hi", "--json")[1]
    )
    assert "picked plain decoding" in errors and (row["plan"]["tree"], row["drafted"]) == (None, 0)
    assert (
        row["settings"]["temperature"],
        row["settings"]["prompt_tokens"],
        "verifier" in config,
    ) == (0.7, 2, False)


def test_config_keeps_look_up_where_it_wins_alone(tune, mcsd_command, tmp_path, monkeypatch):
    monkeypatch.setattr(
        "mcsd_jax.planning.planner.Planner.automatic_plan",
        lambda *_, **__: Plan(lookup=True, verifier="coupled"),
    )
    tune("--out", tmp_path / "tuned.yaml", "--logit-bias", '{"3": -1.5}')
    row = json.loads(
        mcsd_command("generate", "--config", tmp_path / "tuned.yaml", "Hi", "--json")[1]
    )
    assert (row["plan"], row["settings"]["logit_bias"]) == (
        Plan(lookup=True, verifier="coupled").to_dict(),
        {"3": -1.5},
    )


def test_a_work_folder_in_the_place_of_the_config_is_refused_first(tune, tmp_path):
    status, _, errors = tune("--out", tmp_path / "tuned", "--work", tmp_path / "tuned" / "work")
    assert (status, "--out is a file" in errors, (tmp_path / "tuned").exists()) == (2, True, False)
