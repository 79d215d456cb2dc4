import pytest

from mcsd_jax.lab.bench import accelerator, exactness
from mcsd_jax.loading.files import CheckpointError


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


def test_a_width_that_does_not_fit_or_has_no_time_is_named_and_a_later_run_goes_on(monkeypatch, tmp_path):
    clock, timed = iter(range(0, 10**5, 100)), []

    def time_width(name, draft, bits, *_):
        timed.append(bits)
        if bits == 16:
            raise CheckpointError("it needs 9 bytes per device, and has 1 free; split it")
        return {"weight_bytes": 2e9, "steps": []}

    monkeypatch.setattr(accelerator, "_time_width", time_width)
    monkeypatch.setattr(accelerator.Stopwatch, "seconds", lambda _: next(clock))
    monkeypatch.setattr(exactness, "run_checks", lambda: [{"check": "a check", "passed": False, "found": "a fault"}])
    settings = {"nodes": 4, "peak_bandwidth": 1e9, "out": tmp_path / "report.json"}
    text = accelerator.format_trial(accelerator.try_device("tiny", "tiny", minutes=6, **settings))
    assert all(
        each in text for each in ("FAILED: a check", "16 bits: it needs 9", "4 bits: 2.00 GB", "8 bits: time ran")
    )
    accelerator.try_device("tiny", "tiny", minutes=60, **settings)
    assert timed == [16, 4, 8]
