import json
import types

import jax
import jax.numpy as jnp
import pytest

from mcsd_jax.kernels import trials
from mcsd_jax.kernels.rounding import rounded
from mcsd_jax.lab.bench import accelerator, exactness, kernel_trials, prediction, reports
from mcsd_jax.lab.bench.shapes import shape_config
from mcsd_jax.lab.bench.steps import bytes_on_device
from mcsd_jax.loading.files import CheckpointError
from mcsd_jax.models.families import describe
from tests.kernels.on_trial import offered


@pytest.mark.slow
@pytest.mark.parametrize("check", [exactness._greedy, exactness._sampled])
def test_the_checks_catch_tokens_that_come_from_the_draft(check, monkeypatch):
    generate = exactness.generate
    monkeypatch.setattr(
        exactness,
        "generate",
        lambda target, draft, *rest, **more: generate(draft, draft, *rest, **more),
    )
    assert not check(exactness.small_model(), exactness.small_model(noise=0.5))[0]


def test_a_width_that_does_not_fit_or_has_no_time_is_named_and_a_later_run_goes_on(
    monkeypatch, tmp_path
):
    clock, timed = iter(range(0, 10**5, 100)), []

    def time_width(name, draft, bits, *_):
        timed.append(bits)
        if bits == 16:
            raise CheckpointError("it needs 9 bytes per device, and has 1 free; split it")
        return {"weight_bytes": 2e9, "steps": []}

    monkeypatch.setattr(accelerator, "_time_width", time_width)
    monkeypatch.setattr(accelerator.Stopwatch, "seconds", lambda _: next(clock))
    monkeypatch.setattr(
        exactness, "run_checks", lambda: [{"check": "a check", "passed": False, "found": "a fault"}]
    )
    monkeypatch.setattr(
        exactness, "check_program_cache", lambda: {"reloads": False, "found": "a cause"}
    )
    settings = {"nodes": 4, "peak_bandwidth": 1e9, "out": tmp_path / "report.json"}
    text = accelerator.format_trial(accelerator.try_device("tiny", "tiny", minutes=6, **settings))
    assert all(
        each in text
        for each in (
            "FAILED: a check",
            "16 bits: it needs 9",
            "4 bits: 2.00 GB",
            "8 bits: time ran",
        )
    )
    accelerator.try_device("tiny", "tiny", minutes=60, **settings)
    assert timed == [16, 4, 8]


STEP = {
    "step": "plain step",
    "seconds": 0.007,
    "plain_steps": 1.0,
    "bandwidth_share": 0.5,
    "operations": [],
}


def first_version(path, bits, **environment):
    """Writes a report with only the fields that release 0.3 wrote."""
    settings = {
        "target": "tiny",
        "draft": "tiny",
        "tree": "dynamic:size=4,depth=3,beam=1,children=4",
        "context": 512,
    }
    report = {
        "format": "accelerator",
        "version": 1,
        "settings": reports.environment(exactness.small_model()) | settings | environment,
        "widths": {each: {"weight_bytes": 2e9, "steps": [STEP]} for each in bits},
        "checks": [{"check": "a check", "passed": True, "found": "no fault"}],
        "bandwidth": {"bytes_per_second": 1e9, "from": "given"},
    }
    path.write_text(json.dumps(report))
    return report


def resumed(path):
    return accelerator.try_device(
        "tiny", "tiny", nodes=4, minutes=60, peak_bandwidth=None, out=path
    )


def test_a_finished_report_of_release_0_3_opens_anywhere_and_gains_nothing(tmp_path):
    stored = first_version(
        tmp_path / "report.json", ["16", "8", "4"], hardware="1 x another device"
    )
    assert resumed(tmp_path / "report.json") == stored
    assert "7.00" in accelerator.format_trial(stored)


def test_an_unfinished_report_of_release_0_3_gains_trials_options_and_predictions(
    monkeypatch, tmp_path
):
    first_version(tmp_path / "report.json", ["16", "8"])
    verdict = trials.Verdict(
        "attention", "some shapes", trials.Outcome.WON, "no difference", 1e-4, 3e-4
    )
    width = {
        "weight_bytes": 1e9,
        "compiler_options": {"an_option": 1},
        "steps": [STEP | {"predicted_seconds": 0.005}],
    }
    monkeypatch.setattr(accelerator, "_time_width", lambda *_: width)
    monkeypatch.setattr(
        kernel_trials, "hold_trials", lambda *_: {"obstacle": None, "verdicts": [verdict._asdict()]}
    )
    monkeypatch.setattr(
        exactness, "check_program_cache", lambda: {"reloads": True, "found": "as it should"}
    )
    resumed(tmp_path / "report.json")
    text = " ".join(
        accelerator.format_trial(json.loads((tmp_path / "report.json").read_text())).split()
    )
    assert "- a kept program reloads" in text
    assert "| attention | some shapes | won | 0.100 | 0.300 |" in text
    assert "| 16 | plain step | 7.00 | - |" in text
    assert "| 4 | plain step | 7.00 | 5.00 |" in text
    assert "4 bits: 1.00 GB of weights, with an_option=1" in text


@pytest.mark.slow
@pytest.mark.parametrize("has_folder", [True, False])
def test_a_kept_program_is_said_to_reload_only_if_it_does(has_folder, monkeypatch, tmp_path):
    monkeypatch.setenv("MCSD_CACHE_DIR", str(tmp_path) if has_folder else "")
    assert exactness.check_program_cache()["reloads"] is has_folder


@pytest.mark.parametrize(("platform", "experts"), [("tpu", 0), ("gpu", 2)])
def test_every_kernel_of_a_platform_is_put_on_trial(platform, experts):
    calls = kernel_trials._calls(describe(shape_config("llama-3-8b")), 32, jnp.dtype("bfloat16"))
    kernels = [offered(platform, *call) for call in calls]
    expected = ["attention"] * 4 + ["quantised products"] * 2 + ["experts"] * experts
    assert [kernel.name for kernel in kernels if kernel] == expected


def test_only_a_gpu_whose_data_sheet_is_known_gets_a_prediction(monkeypatch):
    module = """ENTRY %main (x: f32[1000000000]) -> f32[1000000000] {
      %x = f32[1000000000]{0} parameter(0)
      ROOT %copy = f32[1000000000]{0} copy(%x)
    }"""
    step = types.SimpleNamespace(compiled=lambda: types.SimpleNamespace(as_text=lambda: module))
    known = prediction.GPUS["H100"]._replace(name=jax.devices()[0].device_kind)
    monkeypatch.setattr(accelerator, "GPUS", {"H100": known._replace(name="another")})
    assert accelerator._predicted_seconds(step, 10, 1) is None
    monkeypatch.setattr(accelerator, "GPUS", {"H100": known})
    assert accelerator._predicted_seconds(step, 10, 1) == pytest.approx(8e9 / 3352e9 / 0.85)


def test_two_int4_codes_count_as_one_byte():
    nibbles = rounded(jnp.ones((8, 64), jnp.bfloat16), bits=4)
    assert (
        bytes_on_device(nibbles.as_int4())
        == bytes_on_device(nibbles)
        == 8 * 64 // 2 + 2 * 8 * 2 * 2
    )
