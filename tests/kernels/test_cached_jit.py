"""Programs that are kept between processes."""

import dataclasses
import os
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import mcsd_jax as mcsd
from mcsd_jax.core.sharding import Placement
from mcsd_jax.engine.programs import Caller, program
from mcsd_jax.kernels.cache_settings import compiling_to_keep
from mcsd_jax.kernels.cached_jit import CachedJit
from mcsd_jax.kernels.compile_progress import with_progress
from mcsd_jax.system.fingerprints import UnknownValueError, fingerprint
from tests import tiny


@pytest.fixture
def new_process(tmp_path, monkeypatch):
    """Gives the function as a new process would have it, and a list that grows whenever it is traced."""
    monkeypatch.setenv("MCSD_CACHE_DIR", str(tmp_path))
    traces = []

    def scaled(arrays, *, by=2):
        traces.append(by)
        return jax.tree.map(lambda array: by * array, arrays)

    return lambda: CachedJit(scaled, ["by"], doing="a product"), traces


def test_a_later_process_traces_nothing_and_says_nothing(new_process, capsys):
    make, traces = new_process
    results = [make()({"a": np.arange(3)}, by=3)["a"].tolist() for _ in range(2)]
    assert (results, traces, capsys.readouterr().err) == (
        [[0, 3, 6]] * 2,
        [3],
        "mcsd: compiling a product\n",
    )
    assert jax.config.values["jax_enable_compilation_cache"]


def test_whatever_would_change_the_trace_gets_a_program_of_its_own(new_process):
    make, traces = new_process
    ones = np.ones(3, np.float32)
    for arrays, by in [
        (ones, 2),
        (ones, 2.5),
        (ones[:2], 2),
        (np.int32(ones), 2),
        ([ones], 2),
        ({"b": ones}, 2),
    ]:
        np.testing.assert_array_equal(
            jax.tree.leaves(make()(arrays, by=by))[0], by * jax.tree.leaves(arrays)[0]
        )
    with jax.default_matmul_precision("highest"):
        make()(ones, by=2)
    assert len(traces) == 7


def test_a_damaged_program_is_made_again(new_process, tmp_path):
    make, traces = new_process
    make()(np.ones(2))
    [path] = (tmp_path / "programs").iterdir()
    path.write_bytes(path.read_bytes()[:-9])
    assert [make()(np.ones(2)).tolist() for _ in range(2)] == [[2, 2]] * 2 and len(traces) == 2


def test_a_users_own_code_is_never_kept_since_it_may_change(new_process, tmp_path):
    make, _ = new_process
    assert make()(tiny.Bigram(np.ones(2, np.float32))).table.tolist() == [2, 2]
    assert jax.jit(make())(np.ones(2)).tolist() == [2, 2]
    assert not list(tmp_path.glob("programs/*"))
    with pytest.raises(UnknownValueError):
        fingerprint(mcsd.Verifier("with_replacement", lambda *given: given))


def test_models_share_a_name_only_if_they_share_a_trace():
    model = tiny.model()
    renamed = type(model)(
        model.architecture,
        model.weights,
        dataclasses.replace(model.source, name="x"),
        model.placement,
    )
    others = (
        renamed,
        tiny.model(rope_theta=9.0),
        tiny.model(hidden_act="gelu"),
        tiny.model(eos_token_id=3),
    )
    names = [fingerprint(jax.tree.structure(each)) for each in (model, *others)]
    assert names[0] == names[1] and len(set(names)) == 4


@pytest.mark.slow
def test_a_second_command_lowers_nothing_and_gives_the_same_text(folders, tmp_path, pytestconfig):
    (tmp_path / "kernels").symlink_to(pytestconfig.cache.mkdir("mcsd") / "kernels")
    models = (
        "--target-model",
        folders[0],
        "--draft-model",
        folders[1],
        "--int8-draft",
        "--tree",
        "2x1",
    )
    command = [
        sys.executable,
        "-m",
        "mcsd_jax",
        "generate",
        "Hi",
        *models,
        "--temperature",
        "1",
        "--seed",
        "0",
    ]
    settings = os.environ | {"MCSD_CACHE_DIR": str(tmp_path), "JAX_LOG_COMPILES": "1"}
    first, second = (
        subprocess.run(command, env=settings, capture_output=True, text=True, check=True)
        for _ in range(2)
    )
    assert "compiling the decoding loop" in first.stderr and "to MLIR" in first.stderr
    assert "ompiling" not in second.stderr and "to MLIR" not in second.stderr
    assert first.stdout == second.stdout


def test_a_warm_call_touches_no_folder_and_still_notices_a_change_of_settings(
    new_process, monkeypatch
):
    make, traces = new_process
    (kept := make())(ones := np.ones(2))
    with monkeypatch.context() as patch:
        patch.setattr("pathlib.Path.mkdir", lambda *_, **__: pytest.fail("made a folder"))
        assert kept(ones).tolist() == [2, 2]
    with jax.default_matmul_precision("highest"):
        kept(ones)
    kept(ones)
    assert len(traces) == 2


def edited_class(factor):
    """Each call stands for one run of a notebook's cell."""

    @jax.tree_util.register_dataclass
    @dataclasses.dataclass(frozen=True)
    class Edited:
        array: np.ndarray

        def __call__(self, logits, prefix=None):
            return factor * self.array + logits

    return Edited(np.ones(2, np.float32))


def test_an_edited_class_runs_its_own_program(new_process):
    run = program()(lambda model, logits: model(logits))
    results = [
        Caller(edited_class(factor), Placement())(run, np.zeros(2)).tolist() for factor in (2, 3)
    ]
    assert results == [[2, 2], [3, 3]]


def test_an_edited_processor_runs_its_own_program():
    run = jax.jit(lambda sampling: sampling.processor(np.zeros(2), None))
    assert [run(mcsd.Sampling(processor=edited_class(factor))).tolist() for factor in (2, 3)] == [
        [2, 2],
        [3, 3],
    ]


def test_nothing_is_kept_once_the_packages_files_have_changed(tmp_path):
    shutil.copytree(Path(mcsd.__file__).parent, tmp_path / "mcsd_jax")
    script = """
import pathlib, mcsd_jax, numpy
from mcsd_jax.kernels.cached_jit import CachedJit
CachedJit(lambda x: x + 1)(numpy.ones(1))
kept = list(pathlib.Path("cache/programs").iterdir())
with open("mcsd_jax/verify/naive.py", "a") as file:
    file.write("# An edit.")
CachedJit(lambda x: x + 1)(numpy.ones(2))
assert len(kept) == 1 and list(pathlib.Path("cache/programs").iterdir()) == kept
"""
    settings = os.environ | {"MCSD_CACHE_DIR": "cache", "MCSD_NATIVE": "0"}
    subprocess.run([sys.executable, "-c", script], env=settings, cwd=tmp_path, check=True)


@pytest.mark.parametrize(("platform", "is_on"), [("cpu", False), ("gpu", True), ("tpu", True)])
def test_an_accelerator_compiles_with_jaxs_cache_on_so_that_autotuning_is_kept(platform, is_on):
    with compiling_to_keep(platform):
        assert jax.config.values["jax_enable_compilation_cache"] is is_on


def test_a_program_that_is_compiled_from_shapes_serves_the_arrays_and_says_how_far_along_it_is(
    new_process, capsys
):
    make, traces = new_process
    kept = make()
    ones = jax.device_put(np.ones(2, np.float32), jax.devices()[0])
    with with_progress("2 of 3"):
        kept.compiled(jax.ShapeDtypeStruct(ones.shape, ones.dtype, sharding=ones.sharding))
    assert kept(ones).tolist() == [2, 2]
    assert (len(traces), capsys.readouterr().err) == (1, "mcsd: compiling a product (2 of 3)\n")
