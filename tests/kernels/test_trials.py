"""Trials of kernels. The kernels here are declared to be this device's, and their times are made up."""

import functools
import json
import os
import subprocess
import sys
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas
from jax.sharding import NamedSharding, PartitionSpec

import mcsd_jax as mcsd
from mcsd_jax.kernels import attention, program_files, tpu, trials
from mcsd_jax.kernels.cached_jit import CachedJit
from mcsd_jax.kernels.dispatch import native_or
from mcsd_jax.kernels.products import linear
from mcsd_jax.kernels.trials import Outcome
from tests import tiny
from tests.kernels.on_trial import attention_case, offered, quantized, shaped

INPUTS, WEIGHT = np.ones((2, 4), np.float32), np.ones((4, 4), np.float32)
BY_TWIN, BY_KERNEL = 4, 4 + 2**-8


def product(inputs, weight):
    return jnp.matmul(inputs, weight, precision="highest")


def nearly_product(inputs, weight):
    """Agrees with its twin, but a result shows which of them made it."""
    return product(inputs, weight) * (BY_KERNEL / BY_TWIN)


def with_kernel(run=nearly_product, **options):
    def examples(*shapes):
        yield trials.noise(shapes)

    kernel = trials.Kernel(
        name="a product",
        platform=jax.default_backend(),
        run=run,
        twin=product,
        examples=examples,
        **options,
    )
    return lambda inputs, weight=WEIGHT: native_or(
        product, product, inputs, weight, on_trial=[kernel]
    )


def result(run=nearly_product, inputs=INPUTS):
    return float(jax.jit(with_kernel(run))(inputs)[0, 0])


def outcomes():
    return [verdict.outcome for verdict in trials.verdicts()]


def new_process():
    trials._verdicts.clear()
    trials.conditions.cache_clear()


@pytest.fixture(autouse=True)
def timed(monkeypatch, tmp_path):
    """Makes every kernel twice as fast as its twin, and lists the shapes of the inputs that were timed."""
    shapes = []

    def times(ours, twin, operands):
        shapes.append(operands[0].shape)
        return 1.0, 2.0

    monkeypatch.setenv("MCSD_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(trials, "_times", times)
    new_process()
    yield shapes
    new_process()


def test_a_kernel_that_agrees_and_is_faster_serves_and_a_later_process_holds_no_trial(
    timed, capsys
):
    assert result() == result() == BY_KERNEL
    new_process()
    assert result() == BY_KERNEL
    assert timed == [(2, 4)]
    assert (
        capsys.readouterr().err
        == "mcsd: trying a kernel for a product on float32[2, 4] and float32[4, 4]\n"
    )


def refuses(inputs, weight):
    raise NotImplementedError("no such device")


@pytest.mark.parametrize(
    ("run", "outcome"),
    [
        (lambda inputs, weight: (inputs @ weight).at[1].multiply(1.05), Outcome.WRONG),
        (lambda inputs, weight: (inputs @ weight).at[1, 1].set(jnp.nan), Outcome.WRONG),
        (refuses, Outcome.FAILED),
    ],
    ids=["one row is off", "NaN", "raises"],
)
def test_a_kernel_that_is_wrong_or_raises_loses(run, outcome):
    assert result(run) == BY_TWIN
    assert outcomes() == [outcome]


@pytest.mark.parametrize("seconds", [2.0, 0.99])
def test_a_kernel_that_is_not_clearly_faster_loses(seconds, monkeypatch):
    monkeypatch.setattr(trials, "_times", lambda *_: (seconds, 1.0))
    assert result() == BY_TWIN
    assert outcomes() == [Outcome.SLOWER]


def test_a_verdict_covers_only_its_own_shapes():
    def first_rows(inputs, weight):
        return nearly_product(inputs, weight).at[2:].set(0)

    assert result(first_rows) == BY_KERNEL
    assert result(first_rows, np.ones((3, 4), np.float32)) == BY_TWIN


def test_a_verdict_covers_only_its_own_versions(timed, monkeypatch):
    result()
    new_process()
    monkeypatch.setattr(trials.jaxlib, "__version__", "another")
    result()
    assert len(timed) == 2


def test_a_damaged_verdict_is_reached_again(timed, tmp_path):
    result()
    [path] = (tmp_path / "trials").iterdir()
    path.write_text(json.dumps({"outcome": "won"}))
    new_process()
    assert (result(refuses), outcomes()) == (BY_TWIN, [Outcome.FAILED])


def test_a_kernel_that_ended_its_process_is_not_tried_again():
    with pytest.raises(SystemExit):
        result(lambda *_: sys.exit())
    new_process()
    assert result() == BY_TWIN
    assert trials.verdicts()[0].detail == "its trial never finished"


def test_a_trial_that_ran_out_of_memory_is_held_again_by_the_next_process():
    def too_large(inputs, weight):
        raise RuntimeError("RESOURCE_EXHAUSTED: Out of memory")

    assert result(too_large) == BY_TWIN
    new_process()
    assert result() == BY_KERNEL


def test_a_trial_never_takes_most_of_the_free_memory(monkeypatch):
    monkeypatch.setattr(trials.hardware, "free_memory", lambda _: INPUTS.nbytes + WEIGHT.nbytes + 1)
    assert (result(), outcomes()) == (BY_TWIN, [Outcome.NO_MEMORY])


def test_a_winner_that_fails_in_the_callers_program_leaves_the_twin():
    assert result() == BY_KERNEL
    assert result(refuses) == BY_TWIN


def test_a_trial_is_not_disturbed_by_the_callers_loop_or_settings():
    twice = jax.jit(
        lambda inputs: jax.lax.fori_loop(0, 2, lambda _, each: with_kernel()(each), inputs)
    )
    inputs = jnp.asarray(INPUTS)
    with jax.transfer_guard("disallow"), jax.numpy_dtype_promotion("strict"):
        outputs = twice(inputs)
    assert outputs[0, 0] == BY_KERNEL**2


def test_gradients_vmap_export_and_a_mesh_get_the_twin_and_no_trial():
    operation = with_kernel()
    split = jax.device_put(
        INPUTS, NamedSharding(mcsd.make_mesh(data=2, model=1), PartitionSpec("data"))
    )
    results = [
        jax.jit(jax.grad(lambda inputs: operation(inputs).sum()))(INPUTS),
        jax.jit(jax.vmap(operation))(INPUTS[None]),
        jax.export.export(jax.jit(operation))(INPUTS).call(INPUTS),
        jax.jit(operation)(split),
    ]
    assert all((each == BY_TWIN).all() for each in results)
    assert outcomes() == []


def test_inside_shard_map_a_kernel_is_tried_on_one_devices_part(timed):
    mesh, rows = mcsd.make_mesh(data=2, model=1), PartitionSpec("data")
    by_device = jax.shard_map(
        with_kernel(), mesh=mesh, in_specs=rows, out_specs=rows, check_vma=False
    )
    assert (
        jax.jit(by_device)(jax.device_put(INPUTS, NamedSharding(mesh, rows))) == BY_KERNEL
    ).all()
    assert timed == [(1, 4)]


def test_several_hosts_all_get_the_twin_whatever_verdict_one_has_kept(monkeypatch):
    assert result() == BY_KERNEL
    new_process()
    monkeypatch.setattr(jax, "process_count", lambda: 2)
    assert result() == BY_TWIN


def test_turning_trials_off_also_retires_a_kept_program_that_holds_a_kernel(monkeypatch):
    def run_kept():
        new_process()
        program_files._environment.cache_clear()
        return CachedJit(with_kernel())(INPUTS)[0, 0]

    assert run_kept() == run_kept() == BY_KERNEL
    assert outcomes() == [], "the program was not loaded"
    monkeypatch.setenv("MCSD_TRIALS", "0")
    assert run_kept() == BY_TWIN
    monkeypatch.delenv("MCSD_TRIALS")
    assert run_kept() == BY_KERNEL


def gpu_of(capability):
    return types.SimpleNamespace(
        platform="gpu",
        compute_capability=capability,
        device_kind="a GPU",
        client=jax.devices()[0].client,
    )


def test_a_gpu_that_can_hold_no_trial_says_why():
    assert "A100" in trials.conditions.__wrapped__(gpu_of("7.5")).obstacle


def test_without_the_library_only_a_hopper_gpu_tries_a_kernel_and_only_our_own(monkeypatch):
    monkeypatch.setattr(trials, "_library_version", lambda: None)
    ours = offered("gpu", linear, shaped(1, 4, 256), quantized("GPTQ", 64, 256))
    librarys = offered("gpu", *attention_case())
    assert trials.conditions.__wrapped__(gpu_of("9.0")).obstacle is None
    assert [ours.runs_on(gpu_of(each)) for each in ("8.9", "9.0", "10.0")] == [False, True, False]
    assert not librarys.runs_on(gpu_of("9.0"))


def test_a_kernel_that_is_not_for_this_device_is_not_tried():
    assert jax.jit(with_kernel(runs_on=lambda _: False))(INPUTS)[0, 0] == BY_TWIN
    assert outcomes() == []


def test_one_trial_may_stand_for_other_shapes(timed):
    operation = with_kernel(
        trial_shapes=(shaped(8, 4, dtype=jnp.float32), shaped(4, 4, dtype=jnp.float32))
    )
    assert jax.jit(operation)(INPUTS)[0, 0] == jax.jit(operation)(INPUTS[:1])[0, 0] == BY_KERNEL
    assert timed == [(8, 4)]


@pytest.fixture
def tpu_attention_on_a_cpu(monkeypatch):
    monkeypatch.setattr(
        pallas, "pallas_call", functools.partial(pallas.pallas_call, interpret=True)
    )
    monkeypatch.setitem(sys.modules, "mcsd_jax.kernels.cpu", tpu)
    monkeypatch.setattr(attention, "_platforms_with_kernel", lambda *_: ("cpu",))
    jax.clear_caches()
    yield
    jax.clear_caches()


@pytest.mark.slow
@pytest.mark.usefixtures("tpu_attention_on_a_cpu")
@pytest.mark.parametrize(
    ("fault", "outcome"),
    [
        (lambda firsts, lengths: (firsts, lengths), Outcome.WON),
        (lambda firsts, lengths: (firsts + 1, lengths), Outcome.WRONG),
        (lambda firsts, lengths: (firsts, lengths.clip(1)), Outcome.WRONG),
    ],
    ids=["right", "misses a key", "reads an empty row"],
)
def test_the_tpus_attention_loses_its_trial_if_it_is_off_by_one(fault, outcome, monkeypatch):
    right = tpu.over_cache
    monkeypatch.setattr(
        tpu, "over_cache", lambda *given, **rest: right(*given[:3], *fault(*given[3:]), **rest)
    )
    operation, *shapes = attention_case(batch=1, window=200)
    jax.jit(operation).lower(*shapes)
    assert outcomes() == [outcome]


@pytest.mark.slow
@pytest.mark.usefixtures("tpu_attention_on_a_cpu")
def test_on_a_mesh_each_device_runs_the_attention_kernel_on_its_own_rows_and_heads(timed):
    mesh = jax.sharding.Mesh(np.reshape(jax.devices()[:4], (2, 2)), ("data", "model"))
    sharding = NamedSharding(mesh, PartitionSpec("data", "model"))
    operation, *shapes = attention_case(batch=2, sinks=True, pending=2, sharding=sharding)
    kernel = offered("cpu", operation, *shapes)
    operands = next(kernel.examples(*shapes))
    split = jax.device_put(operands, kernel.shardings)
    lowered = jax.jit(operation).lower(*split)
    assert timed == [(1, 2, 5, 16)]
    assert "manual_computation" in lowered.as_text()
    assert (
        trials.difference(lowered.compile()(*split), jax.jit(kernel.twin)(*operands))
        < trials.TOLERANCE / 2
    )


@pytest.mark.slow
@pytest.mark.usefixtures("tpu_attention_on_a_cpu")
def test_a_sharded_model_decodes_with_a_kernel_that_won(monkeypatch):
    served = []
    over_cache = tpu.over_cache

    def noted(queries, *arrays, **settings):
        served.append(not jax.sharding.get_abstract_mesh().empty)
        return over_cache(queries, *arrays, **settings)

    monkeypatch.setattr(tpu, "over_cache", noted)
    model = tiny.model(layers=1, placing={"mesh": jax.make_mesh((2, 2), ("data", "model"))})
    tokens, lengths = tiny.prompts([3, 9])
    result = mcsd.generate(
        model, None, tokens, lengths=lengths, max_new_tokens=6, sampling=tiny.GREEDY
    )
    np.testing.assert_array_equal(
        result.tokens, tiny.greedy_reference(tiny.model(layers=1), tokens, lengths, 6)
    )
    assert set(outcomes()) == {Outcome.WON}
    assert any(served), "the kernel was traced only in its trial"


@pytest.mark.slow
def test_a_cpu_neither_imports_nor_tries_a_kernel():
    script = """
import sys, jax
from mcsd_jax.kernels import trials
from mcsd_jax.kernels.products import linear
from tests import tiny
from tests.kernels.on_trial import *
for operation, *shapes in (attention_case(), (linear, shaped(1, 4, 256), quantized("GPTQ", 8, 256))):
    assert offered("tpu", operation, *shapes)
    jax.jit(operation).lower(*shapes)
assert not trials.verdicts()
assert not {"mcsd_jax.kernels.tpu", "mcsd_jax.kernels.gpu", "jax.experimental.pallas"} & set(sys.modules)
"""
    subprocess.run(
        [sys.executable, "-c", script], check=True, env=os.environ | {"MCSD_NATIVE": "0"}
    )
