"""JAX's persistent cache, and the folder that holds it."""

import os
import subprocess
import sys
import zlib

import jax
import pytest

from mcsd_jax.system import folders
from mcsd_jax.system.folders import cache_folder
from mcsd_jax.system.jax_cache import keep_compiled_programs, remove_damaged


@pytest.mark.skipif(sys.platform != "linux", reason="each system has a folder of its own")
def test_cache_folder_is_the_documented_one_unless_the_user_names_another_or_none(
    tmp_path, monkeypatch
):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.delenv("MCSD_CACHE_DIR")
    assert cache_folder("x") == tmp_path / ".cache/mcsd_jax/x"
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))
    assert cache_folder("x") == tmp_path / "xdg/mcsd_jax/x"
    (tmp_path / "file").touch()
    for none in ("", str(tmp_path / "file")):
        monkeypatch.setenv("MCSD_CACHE_DIR", none)
        assert cache_folder("x") is None


@pytest.mark.parametrize(("users", "expected"), [(None, "ours/compiled"), ("theirs", "theirs")])
def test_compiled_programs_are_kept_unless_the_user_chose_where(
    tmp_path, monkeypatch, users, expected
):
    monkeypatch.setenv("MCSD_CACHE_DIR", str(tmp_path / "ours"))
    jax.config.update("jax_compilation_cache_dir", users and str(tmp_path / users))
    try:
        keep_compiled_programs()
        assert jax.config.jax_compilation_cache_dir == str(tmp_path / expected)
        assert jax.config.jax_compilation_cache_max_size == (-1 if users else 2**31)
    finally:
        jax.config.update("jax_compilation_cache_max_size", -1)
        jax.config.update("jax_compilation_cache_dir", None)


def test_truncated_or_empty_compiled_program_is_removed_and_a_whole_one_stays(tmp_path):
    script = "import jax, mcsd_jax.system.jax_cache as c; c.keep_compiled_programs()"
    script += "; jax.jit(abs)(1); jax.jit(lambda x: -x)(1)"
    environment = os.environ | {
        "MCSD_CACHE_DIR": str(tmp_path),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    subprocess.run([sys.executable, "-c", script], env=environment, check=True)
    cut, *whole = sorted((tmp_path / "compiled").glob("*-cache"))
    cut.write_bytes(cut.read_bytes()[:-20])
    cut.with_name("empty-cache").touch()
    remove_damaged(cut.parent)
    assert whole and sorted(cut.parent.glob("*-cache")) == whole


def test_an_entry_of_an_unbounded_cache_gets_the_time_that_a_bounded_one_needs(tmp_path):
    (tmp_path / "old-cache").write_bytes(zlib.compress(b"program"))
    remove_damaged(tmp_path)
    last_use = int.from_bytes((tmp_path / "old-atime").read_bytes(), "little")
    assert last_use == (tmp_path / "old-cache").stat().st_mtime_ns


def test_a_write_deletes_the_least_recently_used_files_and_what_a_kill_left(tmp_path, monkeypatch):
    monkeypatch.setattr(folders, "MAX_BYTES", 3 * 10**5)
    (tmp_path / "tmp1234").mkdir()
    for age, name in enumerate(["tmp1234", ".x.7.partial", "first", "second", "third"]):
        if not (tmp_path / name).exists():
            (tmp_path / name).write_bytes(bytes(10**5))
        os.utime(tmp_path / name, (age, age))
    folders.read_cached(tmp_path / "first")
    assert folders.write_cached(tmp_path / "fourth", bytes(10**5))
    assert {path.name for path in tmp_path.iterdir()} == {"first", "third", "fourth"}
