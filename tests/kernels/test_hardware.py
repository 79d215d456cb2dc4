import types

import pytest

from mcsd_jax.kernels import hardware, native
from mcsd_jax.system.folders import cache_folder

CPU = types.SimpleNamespace(platform="cpu")


def test_generations_of_a_processor_with_one_name_are_told_apart(monkeypatch):
    monkeypatch.setattr("os.cpu_count", lambda: 2)

    def described(**info):
        info |= {"model name": "AMD EPYC", "flags": "avx2 avx512f"}
        monkeypatch.setattr(hardware, "cpu_info", lambda: info)
        return hardware.description([CPU])

    assert (
        described(**{"cpu family": "25", "model": "17"})
        == "AMD EPYC (cpu family 25, model 17, avx512f), 2 cores"
    )
    assert (
        described(**{"cpu family": "26", "model": "2"})
        == "AMD EPYC (cpu family 26, model 2, avx512f), 2 cores"
    )
    assert described() == "AMD EPYC (avx512f), 2 cores"


@pytest.mark.parametrize(
    ("devices", "build", "stored", "memory", "expected"),
    [
        (1, "a build", "bfloat16", 32e9, "bfloat16"),
        (1, "a build", "float32", 32e9, "float32"),
        (1, "a build", "float16", 32e9, "float16"),
        (1, None, "float16", 32e9, "float32"),  # bfloat16 would round it
        (1, None, "bfloat16", 32e9, "float32"),
        (2, "a build", "bfloat16", 32e9, "float32"),  # a mesh runs XLA's products
        (1, None, "bfloat16", 8e9, "bfloat16"),
    ],
)
def test_a_cpu_gets_16_bits_only_where_they_are_faster_or_needed(
    monkeypatch, devices, build, stored, memory, expected
):
    monkeypatch.setattr(native, "begin", lambda: bool(build))
    monkeypatch.setattr(hardware, "host_memory", lambda: memory)
    assert (
        hardware.fastest_dtype([CPU] * devices, stored, 2 * 10**9, overflows_float16=False)
        == expected
    )


def test_an_accelerators_choices_do_not_depend_on_its_host(monkeypatch):
    monkeypatch.setattr(native, "load", lambda: pytest.fail("only a CPU needs the kernels"))
    t4 = types.SimpleNamespace(platform="gpu", compute_capability="7.5", device_kind="Tesla T4")
    assert hardware.fastest_dtype([t4], "bfloat16", 10**9, overflows_float16=False) == "float16"
    assert hardware.description([t4, t4]) == "2 x Tesla T4"


@pytest.mark.parametrize(
    ("listing", "folder", "files"),
    [
        (
            "0::/jobs/mine",
            "jobs",
            {"memory.max": 900, "memory.current": 700, "memory.stat": "inactive_file 200"},
        ),
        (
            "3:cpu:/\n4:memory:/hidden",
            "memory",
            {
                "memory.limit_in_bytes": 900,
                "memory.usage_in_bytes": 700,
                "memory.stat": "total_active_file 200",
            },
        ),
    ],
)
def test_containers_limit_bounds_the_memory(tmp_path, monkeypatch, listing, folder, files):
    for name, text in {
        "proc/self/cgroup": listing,
        **{f"sys/fs/cgroup/{folder}/{n}": t for n, t in files.items()},
    }.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(hardware._container_limits, "__defaults__", (tmp_path,))
    assert (hardware.host_memory(), hardware.free_host_memory()) == (900, 400)


def test_the_cache_needs_no_home_folder(monkeypatch, tmp_path):
    monkeypatch.delenv("HOME", raising=False)
    monkeypatch.setattr("pwd.getpwuid", {}.__getitem__)  # as in a container whose user has no entry
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setenv("MCSD_CACHE_DIR", str(tmp_path))
    assert cache_folder("a") == tmp_path / "a"
    monkeypatch.delenv("MCSD_CACHE_DIR")
    assert cache_folder("a") is None
