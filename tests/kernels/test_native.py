"""Building the kernels, and checking them without XLA on each instruction set."""

import errno
import os
import shlex
import subprocess
import sys
import types
from pathlib import Path

import pytest

from mcsd_jax.kernels import hardware, native

AVX2 = "-mavx2 -mfma -mf16c"
# The processor's features that each build needs, and its flags.
BUILDS = {
    "portable": ("", ""),
    "avx2": ("avx2 fma", AVX2),
    "avx-512": ("avx512bw", f"{AVX2} -mavx512bw"),
    "avx-512 with bfloat16": ("avx512bw avx512_bf16", f"{AVX2} -mavx512bw -mavx512bf16"),
    "avx-512 with vnni": ("avx512bw avx512_vnni", f"{AVX2} -mavx512bw -mavx512vnni"),
    "avx2 with vnni": ("avx2 avx_vnni", f"{AVX2} -mavxvnni"),
    "arm with dot products": ("asimddp", "-march=armv8.2-a+dotprod"),
    "the tiles of avx-512, with vnni imitated": (
        "avx2 fma",
        f"{AVX2} -DVECTOR_BYTES=64 -DIMITATE_VNNI -Wno-psabi",
    ),
}


@pytest.mark.sanitizer
@pytest.mark.parametrize("build", BUILDS)
def test_kernels_equal_plain_loops_and_touch_only_their_own_memory(kernels, build, tmp_path):
    features, flags = (each.split() for each in BUILDS[build])
    if not set(features) <= {
        flag for key in ("flags", "Features") for flag in hardware.cpu_info().get(key, "").split()
    }:
        pytest.skip("this processor cannot run it")
    compiler, source = (
        shlex.split(os.environ.get("CXX", "c++")),
        Path(__file__).with_name("check.cc"),
    )
    checked = [
        "-O1",
        "-Wall",
        "-Werror",
        "-fsanitize=address,undefined",
        "-fno-sanitize-recover=all",
    ]
    if "avx512bw" in features:  # GCC 12's own AVX-512 headers set this warning off.
        checked += ["-Wno-unknown-warning-option", "-Wno-maybe-uninitialized"]
    subprocess.run(
        [
            *compiler,
            *native.FLAGS,
            *flags,
            *checked,
            "-I",
            native.SOURCES,
            source,
            "-o",
            tmp_path / "check",
        ],
        check=True,
    )
    assert subprocess.run([tmp_path / "check"], check=True, stdout=subprocess.PIPE).stdout.endswith(
        b" 0 wrong\n"
    )


@pytest.fixture
def load(monkeypatch, tmp_path):
    """`native.load` in a new process, as it were, with an empty cache folder."""
    monkeypatch.setenv("MCSD_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("MCSD_NATIVE", raising=False)
    return native._loaded.__wrapped__


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("MCSD_NATIVE", "0", "MCSD_NATIVE=0"),
        ("CXX", "no-such-compiler", "no no-such-compiler"),
        ("CXX", "false", "false failed"),
    ],
)
def test_one_line_says_why_xla_serves(load, monkeypatch, capsys, name, value, cause):
    monkeypatch.setenv(name, value)
    assert load() is None
    output, errors = capsys.readouterr()
    assert cause in errors and errors.count("\n") == 1 and not output


def test_a_build_is_kept_for_its_source_and_processor_and_a_damaged_one_is_made_again(
    kernels, load, monkeypatch, tmp_path
):
    (sources := tmp_path / "cpp").mkdir()
    (sources / "handlers.cc").write_text("int first;")
    monkeypatch.setattr(native, "SOURCES", sources)
    monkeypatch.setattr(native, "_TARGETS", ())
    built = tmp_path / "cache" / "kernels" / f"{load()}.so"
    before = built.stat().st_ino
    assert (load(), built.stat().st_ino) == (built.stem, before)

    (sources / "handlers.cc").write_text("int second;")
    other_source = load()
    monkeypatch.setenv("CXX", f"{os.environ.get('CXX', 'c++')} -D__SOME_FEATURE__")
    other_processor = load()
    assert {path.stem for path in built.parent.iterdir()} == {
        built.stem,
        other_source,
        other_processor,
    }
    assert len({built.stem, other_source, other_processor}) == 3

    monkeypatch.setenv("MCSD_CACHE_DIR", str(tmp_path / "damaged"))
    (damaged := tmp_path / "damaged" / "kernels" / f"{other_processor}.so").parent.mkdir(
        parents=True
    )
    damaged.write_bytes((whole := (built.parent / damaged.name).read_bytes())[: len(whole) // 2])
    assert load() == other_processor and damaged.stat().st_size == len(whole)


def test_kernels_are_built_elsewhere_when_the_cache_folder_is_full(
    kernels, load, monkeypatch, tmp_path
):
    (sources := tmp_path / "cpp").mkdir()
    (sources / "handlers.cc").write_text("int first;")
    monkeypatch.setattr(native, "SOURCES", sources)
    monkeypatch.setattr(native, "_TARGETS", ())
    run = native._run

    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    def run_unless_it_writes_to_the_cache(*command):
        return full() if tmp_path / "cache" in Path(command[-1]).parents else run(*command)

    monkeypatch.setattr(native, "_run", run_unless_it_writes_to_the_cache)
    monkeypatch.setattr(os, "fsync", full)
    assert load() is not None
    assert not list((tmp_path / "cache" / "kernels").iterdir())


def test_a_compilers_path_keeps_its_backslashes_on_windows(monkeypatch):
    monkeypatch.setattr(sys, "platform", "win32")
    monkeypatch.setenv("CXX", r'"C:\Program Files\g++.exe" -IC:\include')
    assert native._compiler() == [r"C:\Program Files\g++.exe", r"-IC:\include"]


def test_peak_memory_needs_no_unix_module_on_windows(monkeypatch):
    monkeypatch.setattr(sys, "platform", "win32")
    monkeypatch.setitem(sys.modules, "resource", None)
    monkeypatch.setattr(
        "psutil.Process.memory_info", lambda _: types.SimpleNamespace(peak_wset=123)
    )
    assert hardware.peak_memory([]) == 123
