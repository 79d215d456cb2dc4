import json
import re

import pytest

import mcsd_jax as mcsd
from mcsd_jax.lab.bench import plots, reports, turns
from mcsd_jax.lab.bench.shapes import SHAPES
from mcsd_jax.lab.bench.summary import format_by_set, summarise
from mcsd_jax.lab.bench.sweep import sweep
from mcsd_jax.models.families import describe
from mcsd_jax.models.layout import count_parameters, layout

pytestmark = pytest.mark.slow


def test_figures_are_ratios_of_totals():
    def run(system, tokens, seconds, **counts):
        return {
            "system": system,
            "temperature": 0,
            "group": "set",
            "tokens": tokens,
            "seconds": seconds,
            **counts,
        }

    counts = {"rounds": 5, "levels": 15, "drafted": 35, "accepted": 6, "surplus": 1}
    runs = [
        run("plain", 10, 5, rounds=10),
        run("ours", 10, 1, **counts),
        run("plain", 10, 5, rounds=10),
        run("ours", 10, 4, **counts),
    ]
    plain, ours = summarise(runs, baseline="plain")
    assert (plain["speed_up"], plain["acceptance_rate"]) == (1, None)
    expected = {
        "speed_up": 2,
        "tokens_per_second": 4,
        "tokens_per_call": 2,
        "tokens_per_call_with_surplus": 2.2,
    }
    expected |= {
        "acceptance_rate": 0.4,
        "discard_rate": 2.9,
        "verification_rate": 0.5,
        "tokens_per_second_range": [2.5, 10],
    }
    assert ours.items() >= expected.items()
    assert ours["against"]["plain"]["interval"] == [1.25, 5]


def test_systems_take_turns_and_the_report_records_its_settings(bench, tmp_path):
    status, table, _ = bench("--temperature", 0, 1, "--out", tmp_path / "report.json")
    report = json.loads((tmp_path / "report.json").read_text())
    order = [(run["prompt"], run["temperature"], run["system"]) for run in report["runs"]]
    assert order[:4] == [
        (0, temperature, system) for temperature in (0, 1) for system in ("plain", "speculative")
    ]
    assert order[4:6] == [(1, 0, "speculative"), (1, 0, "plain")]
    assert (status, len(order), len(report["summary"])) == (0, 12, 4)
    assert (
        report["settings"]["plans"]["plain"]["tree"] is None
        and report["settings"]["sampling"][1]["temperature"] == 1
    )
    assert report["peak_memory_bytes"] > report["weight_bytes"] > 0 and report[
        "compile_seconds"
    ].keys() == {
        "plain",
        "speculative",
    }
    assert all(
        word in table
        for word in ("speed-up", "tokens/call", "acceptance", "compilation", "peak memory")
    )


def test_interrupted_bench_goes_on_and_another_run_is_refused(bench, tmp_path, monkeypatch):
    out, timed, time_ours = tmp_path / "report.json", [], turns._time_ours

    def interrupt_the_fourth(*arguments):
        timed.append(None)
        if len(timed) == 4:
            raise KeyboardInterrupt
        return time_ours(*arguments)

    monkeypatch.setattr(turns, "_time_ours", interrupt_the_fourth)
    assert bench("--out", out)[0] == 130
    first = json.loads(out.read_text())["runs"]
    report = json.loads(bench("--out", out, "--json")[1])
    assert (len(first), len(report["runs"]), len(timed), report["runs"][:3]) == (3, 6, 7, first)
    status, _, errors = bench("--out", out, "--seed", 1)
    assert (status, "differs in seed" in errors, json.loads(out.read_text())) == (2, True, report)
    assert "temperature (0.0 then, 1.0 now)" in bench("--out", out, "--temperature", 1)[2]
    out.write_text("my notes")
    assert "write to another file" in bench("--out", out)[2] and out.read_text() == "my notes"


@pytest.mark.parametrize(
    ("name", "value"), [("kernels", None), ("mcsd_jax", "0.1.0"), ("hardware", "another")]
)
def test_report_from_elsewhere_opens_if_finished_and_gets_no_more_timings(
    bench, tmp_path, monkeypatch, name, value
):
    monkeypatch.setattr(
        reports,
        "environment",
        lambda target, own=reports.environment: own(target) | {"kernels": "a"},
    )
    report = json.loads(bench("--out", out := tmp_path / "report.json", "--json")[1])
    report["settings"] = {key: each for key, each in report["settings"].items() if key != name}
    report["settings"] |= {name: value} if value else {}  # the first release named no kernels
    out.write_text(written := json.dumps(report))
    status, table, errors = bench("--out", out, "--plot", tmp_path / "plot.png")
    assert (status, "warning" in errors, out.read_text()) == (0, False, written) and (
        tmp_path / "plot.png"
    ).exists()
    assert f"{report['summary'][0]['tokens_per_second']:.2f}" in table and (
        "XLA kernels" in table
    ) == (not value)
    out.write_text(json.dumps({key: each for key, each in report.items() if key != "summary"}))
    assert f"differs in {name}" in bench("--out", out)[2]


@pytest.mark.torch
def test_peers_run_at_their_fastest_dtype(bench):
    pytest.importorskip("torch")
    report = json.loads(
        bench("--peers", "plain", "assisted", "--json", "--temperature", 0, 1, "--limit", 1)[1]
    )
    assert {run["system"] for run in report["runs"]} == {
        "plain",
        "speculative",
        "transformers plain",
        "transformers assisted",
    }
    assert all(0 < run["rounds"] <= run["tokens"] <= 8 for run in report["runs"])
    for name, seconds in report["peer_trials"].items():
        assert seconds[report["peer_dtypes"][name]] == min(seconds.values())


def test_step_costs_report_times_and_nothing_that_depends_on_the_weights(bench):
    status, out, _ = bench(
        "--random-weights",
        "--json",
        "--tree",
        "2x1",
        "--context",
        8,
        "--nodes",
        8,
        16,
        "--peak-bandwidth",
        10,
    )
    steps = {step["step"]: step for step in json.loads(out)["steps"]}
    assert (status, list(steps)) == (
        0,
        [
            "plain step",
            "score 8 nodes",
            "score 16 nodes",
            "whole round",
            "round without its models",
            "prefill",
        ],
    )
    # A step reads all but the table that is only looked up.
    read = 4 * (264 * 16 + 3 * 16 + 2 * 16 * 16 + 2 * 8 * 16 + 3 * 32 * 16)
    assert steps["plain step"]["bandwidth_share"] == pytest.approx(
        read / steps["plain step"]["seconds"] / 10e9
    )
    assert "accept" not in out and "speed" not in out


@pytest.mark.parametrize(
    ("name", "count"),
    [("llama-3-8b", 8_030_261_248), ("llama-3.2-1b", 1_235_814_400), ("llama-2-7b", 6_738_415_616)],
)
def test_named_architectures_have_their_published_sizes(name, count):
    assert count_parameters(layout(describe(SHAPES[name]))) == count


def test_names_of_sets_stay_text_in_tables_and_legends():
    names = ["a|b", "_x", "c\x1b[2J\nd"]
    runs = [
        {"system": system, "temperature": 0, "group": name, "tokens": 4, "seconds": 1, "rounds": 2}
        for system in ("plain", "ours")
        for name in names
    ]
    summary = summarise(runs, baseline="plain")
    cells = [
        re.split(r"(?<!\\)\|", line)[3].strip() for line in format_by_set(summary).split("\n")[2:-2]
    ]
    assert cells == [r"a\|b", r"\_x", r"c\x1b[2J\nd"]
    [legend] = plots._timings({"summary": summary}).legends
    assert [text.get_text() for text in legend.get_texts()] == ["a|b", "_x", r"c\x1b[2J\nd"]


def test_a_comparison_is_not_resumed_with_other_settings_for_any_system(pipeline, tmp_path):
    def compare(**own):
        systems = {"first": {"tree": "none"}, "second": {"tree": "none", **own}}
        return mcsd.compare(
            pipeline, ["Hi"], systems, plain=False, max_new_tokens=2, out=tmp_path / "out.json"
        )

    compare(max_new_tokens=3)
    with pytest.raises(mcsd.InputError, match="differs in max_new_tokens"):
        compare(max_new_tokens=4)
    with pytest.raises(mcsd.InputError, match="in place of samples"):
        compare(samples=2)
    with pytest.raises(mcsd.InputError, match="stop_threshold must be one number"):
        compare(stop_threshold=[0.3, 0.5])
    for own in ({"draft": pipeline.target}, {"processor": lambda logits, prefix: 2 * logits}):
        with pytest.raises(mcsd.InputError, match="differs in systems"):
            compare(max_new_tokens=3, **own)


def test_a_sweep_refuses_what_a_replay_cannot_show(pipeline):
    for plan in (mcsd.Plan(tree="2", tree_attention=False), mcsd.Plan(tree="2", tail_rows=1)):
        with pytest.raises(mcsd.InputError, match="a replay cannot show"):
            sweep(pipeline, [], [plan])
