import json

import pytest

from mcsd_jax import Plan
from mcsd_jax.core.tree import parse_tree
from mcsd_jax.lab.tune.estimate import Estimator
from tests import tiny


@pytest.fixture
def tune(folders, mcsd_command):
    models = "--target-model", folders[0], "--draft-model", folders[1], "--dtype", "float32"
    return lambda *flags: mcsd_command("tune", *models, *flags)


@pytest.mark.slow
def test_tuned_config_gives_the_fastest_plan_tried(tune, mcsd_command, pipeline, tmp_path, monkeypatch):
    class Costs(dict):
        """A device on which up to 4 nodes are free, and more are dear."""

        def __init__(self, *_, **__):
            roles, widths = ("target", "draft", "int8 draft"), (1, 2, 4, 8, 11, 16, "prefill")
            super().__init__({f"{role}, {width}": [1e-6] for role in roles for width in widths})
            self.update({f"target, {width}": [1.0 if width <= 4 else 9.0] for width in widths[:-1]})

    monkeypatch.setattr(Estimator, "time", Costs)
    (tmp_path / "prompts.txt").write_text("One\nTwo\n")
    config = tmp_path / "tuned.yaml"
    status, out, table = tune("--prompts", tmp_path / "prompts.txt", "--max-new-tokens", 24, "--out", config, "--json")
    report = json.loads(out)
    assert (status, parse_tree(report["plan"]["tree"]).size, report["plan"]["verifier"]) == (0, 4, "traversal")
    assert table.count("min depth 1") == 2 and table.count("| tree ") == len(report["trials"]) - 2
    speeds = {json.dumps(trial["plan"] | {"verifier": "traversal"}): trial["speed_up"] for trial in report["trials"]}
    assert speeds[json.dumps(report["plan"])]["ratio"] > max(each["ratio"] for each in speeds.values()) / 1.01
    row = json.loads(mcsd_command("generate", "--config", config, "Hi", "--json", "--max-new-tokens", 8)[1])
    assert (row["plan"], row["tokens"]) == (report["plan"], pipeline.generate("Hi", max_new_tokens=8).tokens)
    before = config.read_bytes()
    assert (tune("--out", config)[0], config.read_bytes()) == (2, before)


def test_config_may_say_plain_decoding(tune, mcsd_command, tmp_path, monkeypatch):
    monkeypatch.setattr("mcsd_jax.planning.measure.measure", lambda *_: tiny.measurement(acceptance=0.0))
    _, config, errors = tune("--temperature", 0.7, "--no-chat")
    (tmp_path / "tuned.yaml").write_text(config)
    row = json.loads(mcsd_command("generate", "--config", tmp_path / "tuned.yaml", "Hi", "--json")[1])
    assert "picked plain decoding" in errors and (row["plan"]["tree"], row["drafted"]) == (None, 0)
    assert (row["settings"]["temperature"], row["settings"]["prompt_tokens"], "verifier" in config) == (0.7, 2, False)


def test_config_keeps_look_up_where_it_wins_alone(tune, mcsd_command, tmp_path, monkeypatch):
    monkeypatch.setattr("mcsd_jax.planning.planner.Planner.automatic_plan", lambda *_: Plan(lookup=True))
    tune("--out", tmp_path / "tuned.yaml", "--logit-bias", '{"3": -1.5}')
    row = json.loads(mcsd_command("generate", "--config", tmp_path / "tuned.yaml", "Hi", "--json")[1])
    assert (row["plan"], row["settings"]["logit_bias"]) == (Plan(lookup=True).to_dict(), {"3": -1.5})
