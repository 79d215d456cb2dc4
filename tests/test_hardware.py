import pytest

from mcsd_jax import hardware


def test_generations_of_a_processor_with_one_name_are_told_apart(monkeypatch):
    monkeypatch.setattr("mcsd_jax.hardware.on_cpu", lambda: True)
    monkeypatch.setattr("os.cpu_count", lambda: 2)

    def described(**info):
        info |= {"model name": "AMD EPYC", "flags": "avx2 avx512f"}
        monkeypatch.setattr("mcsd_jax.hardware.cpu_info", lambda: info)
        return hardware.description()

    assert described(**{"cpu family": "25", "model": "17"}) == "AMD EPYC (cpu family 25, model 17, avx512f), 2 cores"
    assert described(**{"cpu family": "26", "model": "2"}) == "AMD EPYC (cpu family 26, model 2, avx512f), 2 cores"
    assert described() == "AMD EPYC (avx512f), 2 cores"


@pytest.mark.parametrize(
    ("vendor", "family", "flags", "memory", "expected"),
    [
        ("AuthenticAMD", "26", "avx512f avx512_bf16", 32e9, "bfloat16"),
        ("AuthenticAMD", "26", "avx2", 32e9, "float32"),
        ("AuthenticAMD", "25", "avx512f avx512_bf16", 32e9, "float32"),
        ("GenuineIntel", "6", "avx512f avx512_bf16", 32e9, "float32"),
        ("GenuineIntel", "6", "avx2", 8e9, "bfloat16"),
    ],
)
def test_a_cpu_gets_bfloat16_only_where_it_is_faster_or_needed(monkeypatch, vendor, family, flags, memory, expected):
    if not hardware.on_cpu():
        pytest.skip("an accelerator does not depend on its host's processor")
    info = {"vendor_id": vendor, "cpu family": family, "flags": flags}
    monkeypatch.setattr("mcsd_jax.hardware.cpu_info", lambda: info)
    monkeypatch.setattr("mcsd_jax.hardware.host_memory", lambda: memory)
    assert hardware.fastest_dtype("bfloat16", 2 * 10**9, overflows_float16=False) == expected
