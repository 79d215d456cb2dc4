import functools
import http.server
import io
import itertools
import json
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mcsd_jax as mcsd
from mcsd_jax.decode.plan import Plan, parse_plans
from mcsd_jax.lab.bench.acceptance import BOUND, GREEDY, independent_draws_bound
from mcsd_jax.lab.bench.rules import compare_rules
from mcsd_jax.lab.bench.summary import format_report
from mcsd_jax.lab.bench.sweep import format_sweep
from mcsd_jax.lab.corpus.acceptance import acceptance_at_k
from mcsd_jax.lab.tune.estimate import Estimator
from mcsd_jax.text.prompt_files import PromptRow
from mcsd_jax.verify import VERIFIERS
from tests import tiny

pytestmark = pytest.mark.slow

PNG = b"\x89PNG"


def test_list_in_a_plan_gives_a_plan_for_each_value():
    plans = parse_plans(
        '{"tree": ["2", "chain:5"], "stop-threshold": ["0.5", 0.9], "use-head": "true"}'
    )
    assert plans == [
        Plan(tree=t, stop_threshold=h, use_head=True)
        for t in ("2", "1x1x1x1x1")
        for h in (0.5, 0.9)
    ]


def test_compare_takes_a_stored_plan_that_names_a_drafter():
    plan = Plan(tree="2x1", drafter="Eagle3", stop_threshold=0.5)
    assert parse_plans(json.dumps(plan.to_dict())) == [plan]


def test_compare_refuses_several_thresholds_for_one_plan(bench):
    status, _, error = bench("--compare", '{"tree": "2", "stop_threshold": [[0.3, 0.5]]}')
    assert (status, "stop_threshold must be" in error) == (2, True)


def test_auto_among_the_plans_is_sent_to_the_tree_setting(bench):
    status, _, error = bench("--compare", "auto")
    assert status != 0 and "give it by itself, as tree=auto" in error


def test_sweep_resumes_and_names_the_best_plan_of_each_kind(bench, pipeline, tmp_path, monkeypatch):
    plans = "1", "1x1", '{"tree": "1x1", "stop_threshold": [0.2, 0.99], "min_depth": 1}'
    flags = "--experiment", "sweep", "--temperature", 1, "--out", tmp_path / "sweep.json"
    counted, count = [], Estimator.count
    monkeypatch.setattr(
        Estimator, "count", lambda self, plan: counted.append(plan) or count(self, plan)
    )
    status, table, _ = bench(*flags, "--compare", *plans[:2])
    assert status == 0 and "discard rate" in table
    report = json.loads(
        bench(*flags, "--compare", *plans, "--json", "--plot", tmp_path / "sweep.png")[1]
    )
    assert len(counted) == len(set(counted)) == 5 and (
        tmp_path / "sweep.png"
    ).read_bytes().startswith(PNG)
    best = {
        row["kind"]: row["tokens_per_second"] for row in report["summary"] if row["best_of_kind"]
    }
    assert best.keys() == {"plain decoding", "chain, fixed", "chain, confidence"}
    for row in report["summary"]:
        assert row["against"][row["kind"]]["ratio"] == pytest.approx(
            row["tokens_per_second"] / best[row["kind"]]
        )
        assert row["tokens_per_second"] <= best[row["kind"]]
    status, _, errors = bench(*flags, "--compare", '{"tree": "2", "verifier": "univer"}')
    assert (status, "can be replayed only with" in errors) == (2, True)
    mcsd.save_head(tiny.random_head(pipeline.draft), tmp_path / "head")
    assert "differs in head" in bench(*flags, "--compare", "1", "--head", tmp_path / "head")[2]


def test_acceptance_rises_with_k_and_stays_under_the_bound(bench, tmp_path):
    flags = "--experiment", "acceptance", "--temperature", 0, 1, "--out", tmp_path / "report.json"
    # On a short text, noise hides the little that `univer` gains from k.
    flags += (
        "--max-new-tokens",
        128,
    )
    report = json.loads(bench(*flags, "--json", "--plot", tmp_path / "plot.png")[1])
    rates = {row["rule"]: np.array(row["rates"]) for row in report["summary"]}
    assert rates.keys() == {*VERIFIERS, GREEDY, BOUND}
    assert (tmp_path / "plot.png").read_bytes().startswith(PNG)
    assert all(0 <= each[0] < each[-1] <= 1 for each in rates.values())
    assert (rates["naive"] < rates[BOUND]).all()
    assert (
        "k = 8" in bench(*flags)[1] and json.loads((tmp_path / "report.json").read_text()) == report
    )


def test_rules_expect_the_tokens_that_the_papers_formulas_give(tmp_path):
    def model(first_two):
        return tiny.Bigram.of([*first_two, *[0] * 256])

    pipeline = mcsd.Pipeline(model([1 / 3, 2 / 3]), model([2 / 3, 1 / 3]), tiny.tokenizer())
    plans = parse_plans('{"tree": "1x1", "verifier": ["without_replacement", "traversal"]}')
    run = functools.partial(
        compare_rules, pipeline, [PromptRow("Hi", "set")] * 4, plans, out=tmp_path / "rules.json"
    )
    report = run(temperatures=[1], max_new_tokens=512)
    # The example of Sun et al. (arXiv 2403.10444): 10/9 accepted token by token, and 11/9 as a whole path.
    assert [row["tokens_per_call"] for row in report["summary"]] == pytest.approx(
        [19 / 9, 20 / 9], abs=0.06
    )
    low, high = report["summary"][1]["gain"]["interval"]
    assert 1.02 < low < high < 1.09 and run(temperatures=[1], max_new_tokens=512) == report


def test_rules_that_draw_differently_get_trees_of_their_own(bench):
    flags = (
        "--experiment",
        "rules",
        "--compare",
        '{"tree": "3", "verifier": ["naive", "univer"]}',
        "--temperature",
        1,
    )
    naive, univer = json.loads(bench(*flags, "--json")[1])["summary"]
    assert 1 <= naive["tokens_per_call"] < univer["tokens_per_call"] <= 2
    assert "no picture" in bench(*flags, "--plot", "rules.png")[2]


def test_bound_is_the_least_over_all_sets():
    p, q = np.array([0.5, 0.0, 0.2, 0.3]), np.array([0.1, 0.6, 0.3, 0.0])
    sets = np.array(list(itertools.product([0, 1], repeat=4)))
    expected = [1 + (sets @ p - (sets @ q) ** k).min() for k in range(1, 9)]
    np.testing.assert_allclose(
        independent_draws_bound(jnp.array(p), jnp.array(q)), expected, atol=1e-6
    )


def test_timings_are_plotted_with_names_as_text(bench, tmp_path):
    rows = [{"prompt": "Hi", "category": name} for name in (r"$\notmath$", "b", "c", "d", "e", "b")]
    (tmp_path / "prompts.json").write_text(json.dumps(rows))
    flags = "--limit-per-category", 1, "--plot", tmp_path / "plot.png", "--json"
    # The names stand in the legend, and then on the axis.
    assert [
        json.loads(bench(*flags, "--limit", limit)[1])["settings"]["prompts"] for limit in (1, 6)
    ] == [1, 5]
    assert (tmp_path / "plot.png").read_bytes().startswith(PNG)


@pytest.mark.parametrize("experiment", ["time", "sweep"])
def test_table_has_a_row_for_each_category(bench, tmp_path, experiment):
    (tmp_path / "prompts.json").write_text(
        json.dumps([{"prompt": "Hi", "category": name} for name in "abcde"])
    )
    flags = "--out", tmp_path / "report.json", "--plot", tmp_path / "plot.png"
    table = bench("--experiment", experiment, "--compare", "1", "--temperature", 1, *flags)[
        1
    ].partition("\n\n")[0]
    shown = [[cell.strip() for cell in line.split("|")[3:5]] for line in table.splitlines()[-5:]]
    groups = json.loads((tmp_path / "report.json").read_text())["summary"][-1]["groups"]
    assert shown == [[name, f"{groups[name]['tokens_per_call']:.2f}"] for name in "abcde"]
    assert (tmp_path / "plot.png").read_bytes().startswith(PNG)


def test_table_by_set_has_every_plan_that_was_asked_for():
    ratio = {"ratio": 1.0, "interval": None}
    figures = {
        "tokens_per_call": 1.0,
        "discard_rate": 0.0,
        "verification_rate": 1.0,
        "speed_up": ratio,
    }
    row = figures | {"temperature": 1, "baseline": "first", "groups": {"a": figures, "b": figures}}
    row |= {"against": {str(Plan()): ratio}, "against_without_prefill": {}}
    summary = [
        row | {"system": name, "best_of_kind": name == "best"}
        for name in ("first", "best", "slower")
    ]
    settings = dict.fromkeys(["prompts", "batch_size", "dtype", "kernels", "jax", "hardware"])
    by_set = format_sweep({"summary": summary, "settings": settings}).partition("\n\n")[0]
    assert [by_set.count(name) for name in ("first", "best", "slower")] == [2, 2, 2]


def test_plans_that_print_alike_each_get_a_row(bench):
    plans = '{"lookup": true, "verifier": ["naive", "traversal"]}'
    report = json.loads(bench("--compare", plans, "--no-run-baseline", "--limit", 1, "--json")[1])
    assert [plan["verifier"] for plan in report["settings"]["plans"].values()] == [
        "naive",
        "traversal",
    ]


def test_a_plot_that_cannot_be_written_is_refused_before_any_timing(bench, tmp_path):
    status, _, errors = bench(
        "--plot", tmp_path / "prompts.json" / "plot.png", "--out", tmp_path / "out.json"
    )
    assert (status, "is not a folder" in errors, (tmp_path / "out.json").exists()) == (
        2,
        True,
        False,
    )


def test_acceptance_under_coupled_is_the_chance_that_the_picks_agree():
    p, q = np.array([0.5, 0.0, 0.2, 0.3]), np.array([0.1, 0.6, 0.3, 0.0])
    uniforms = jax.random.uniform(jax.random.key(0), (4000, 3, 2))
    rates = jax.vmap(
        lambda each: acceptance_at_k(jnp.array(p), jnp.array(q), each, VERIFIERS["coupled"])
    )(uniforms)
    # One child has a closed form (Daliri et al.). Three are all that the draft can propose, which leaves out token 3.
    agree = sum(1 / np.maximum(p / p[token], q / q[token]).sum() for token in (0, 2))
    np.testing.assert_allclose(rates.mean(0)[::2], [agree, 0.7], atol=0.01)


def test_resumed_bench_keeps_its_automatic_plan(bench, tmp_path, monkeypatch):
    first = json.loads(bench("--out", tmp_path / "report.json", "--json")[1])
    monkeypatch.setattr(
        "mcsd_jax.planning.measure.measure", lambda *_: tiny.measurement(acceptance=0.0)
    )
    assert (
        json.loads(bench("--out", tmp_path / "report.json", "--json")[1])["settings"]
        == first["settings"]
    )


def test_llama_cpp_gets_the_same_tokens_and_settings(bench, pipeline):
    requests = []

    class Server(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            requests.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(200)
            self.end_headers()
            self.wfile.write(
                json.dumps({"timings": {"predicted_n": 8, "draft_n_accepted": 6}}).encode()
            )

    with http.server.HTTPServer(("127.0.0.1", 0), Server) as server:
        threading.Thread(target=server.serve_forever).start()
        url = f"http://127.0.0.1:{server.server_port}"
        flags = "--llama-cpp", url, "--llama-cpp-plain", url, "--limit", 1, "--temperature", 0.5
        _, out, _ = bench(
            *flags,
            "--presence-penalty",
            0.25,
            "--frequency-penalty",
            0.125,
            "--logit-bias",
            '{"7": -Infinity, "9": 2}',
            "--json",
        )
        server.shutdown()
    expected = {
        "prompt": pipeline.tokenizer.encode("One"),
        "temperature": 0.5,
        "top_k": 0,
        "cache_prompt": False,
    }
    expected |= {
        "presence_penalty": 0.25,
        "frequency_penalty": 0.125,
        "logit_bias": [[7, False], [9, 2]],
    }
    expected |= {"samplers": ["penalties", "temperature", "top_k", "top_p", "min_p"]}
    timed = [run for run in json.loads(out)["runs"] if run["system"].startswith("llama.cpp")]
    assert (len(requests), len(timed)) == (4, 2), "each server first gives an untimed answer"
    assert requests[0] == requests[1] and requests[0].items() >= expected.items()
    assert requests[0]["repeat_last_n"] >= len(requests[0]["prompt"]) + requests[0]["n_predict"]
    calls = {row["system"]: row["tokens_per_call"] for row in json.loads(out)["summary"]}
    assert calls["llama.cpp"] == calls["llama.cpp plain"] == 4
    assert "plain against llama.cpp plain at temperature 0.5" in format_report(json.loads(out))
    assert "cannot be given the same min_new_tokens" in bench(*flags, "--min-new-tokens", 2)[2]
    status, _, errors = bench(*flags)
    assert (status, "no answer from a llama-server" in errors) == (2, True)


def test_tree_picture_shows_the_tokens_that_the_round_emitted():
    class Tokenizer:
        def decode(self, tokens):
            return f"${tokens[0]}\\x$"

    options = {"max_new_tokens": 12, "tree": "2x2", "sampling": tiny.GREEDY, "trace": True}
    result = mcsd.generate(*tiny.pair(), [[1, 2, 3]], **options)
    figure = mcsd.plot_tree(jax.device_get(result), Tokenizer(), round=1)
    figure.savefig(io.BytesIO())
    start, end = np.cumsum(result.trace.accepted[0].sum(-1))[:2]
    boxes = figure.axes[0].texts
    lit = [
        box.get_text() for box in boxes if len(set(box.get_bbox_patch().get_facecolor()[:3])) > 1
    ]
    assert (len(boxes), lit) == (
        8,
        [repr(Tokenizer().decode([token])) for token in result.tokens[0, start:end]],
    )
