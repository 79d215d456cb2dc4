import dataclasses
import functools

import numpy as np
import pytest

from mcsd_jax.draft.convert import as_drafter
from mcsd_jax.kernels.platforms import ACCELERATOR, CPU
from mcsd_jax.planning import timed_calls, timers
from mcsd_jax.planning.costs import SHORT_CAPACITY
from tests import drafters, tiny

TEXT = [1, 2]
USED, UNUSED = "used cache of the target", "unused cache of the target"


@pytest.fixture
def on(monkeypatch):
    """Has the timers take the host for that platform, with few sizes."""

    def use(platform, **changes):
        few = {
            "timed_tokens": (1,),
            "timed_attention": (1,),
            "timed_draft_tokens": (2, 8),
            "long_context": 384,
        }
        monkeypatch.setattr(
            timers, "platform_of", lambda _: dataclasses.replace(platform, **few | changes)
        )

    return use


@functools.cache
def deep_model():
    return tiny.model(layers=12, context=512)


def test_cost_of_a_call_scales_its_timed_layers_to_all_and_leaves_out_the_launch(on, monkeypatch):
    on(CPU, timed_passes=2)
    timed = timers.of_target(deep_model(), TEXT)
    # Each timing has a warm-up, an empty loop and a full one: of 6 layers, the output, 6 layers with a long context.
    clock = iter([9.0, 1.0, 7.0, 9.0, 2.0, 3.0, 9.0, 1.0, 13.0])
    monkeypatch.setattr("mcsd_jax.system.timing.seconds_of", lambda function: next(clock))
    assert timed["target"][1]() == 2 * 3 + 0.5
    further_bytes = deep_model().init_cache(1, 1).bytes_per_row(384 - 128)
    assert timed[USED][1]() * further_bytes == pytest.approx(2 * (6 - 3))
    assert timed[UNUSED][1]() == 0


@pytest.fixture
def timed_caches(monkeypatch):
    """Lists the capacity and the length of the cache in each timer of a model's layers."""
    seen = []
    timer = timed_calls.Programs.timer

    def noted(self, loop, static, *arguments):
        if loop is timed_calls._body:
            *_, cache, length = arguments
            seen.append((cache.capacity, int(length)))
        return timer(self, loop, static, *arguments)

    monkeypatch.setattr(timed_calls.Programs, "timer", noted)
    return seen


def test_a_cpu_times_a_long_context_with_no_further_program(on, compilations, timed_caches):
    on(CPU)
    timers.run(timers.of_target(tiny.model(layers=5, context=512), TEXT), 1)
    assert timed_caches == [(512, 128), (512, 384)]
    assert compilations.count("jit(_body)") == 1


@pytest.mark.slow
def test_an_accelerator_times_a_large_cache_both_full_and_unused(on, timed_caches, monkeypatch):
    on(ACCELERATOR)
    timed = timers.of_target(deep_model(), TEXT)
    timings = timers.run(timed, 1)
    assert timed_caches == [(SHORT_CAPACITY, 128), (512, 384), (512, 128)]
    assert np.isfinite([timings[USED][1], timings[UNUSED][1]]).all()
    monkeypatch.setattr(timed_calls, "seconds_per_pass", lambda *_: 1e3)
    assert timed[USED][1]() > 0 and timed[UNUSED][1]() > 0


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "platform"), [("dflash", ACCELERATOR), ("eagle3", CPU)])
def test_a_drafter_is_timed_by_the_level_unless_all_levels_always_run(on, kind, platform):
    on(platform, timed_draft_tokens=(8,) if kind == "dflash" else (2, 8))
    target = tiny.model(layers=6, context=512)
    timings = timers.run(
        timers.of_drafter(target, as_drafter(drafters.random(kind, target)), TEXT), 2
    )
    assert all(np.isfinite(each).all() for curve in timings.values() for each in curve.values())
    assert (max(timings["drafter's level"][8]) == 0) == (kind == "dflash")
    assert set(timings["used cache of the draft"]) == ({8} if kind == "dflash" else {2, 8})


def test_a_sliding_layers_cache_stops_growing_at_its_window():
    kinds = ["sliding_attention", "full_attention", "sliding_attention"]
    model = tiny.model(
        layers=3, context=512, model_type="mistral", sliding_window=200, layer_types=kinds
    )
    [(window, sliding), (endless, full)] = sorted(timers.cache_sizes(model, None)["target"].items())
    assert (window, sliding) == (256, 2 * full) and endless > 10**9
