"""What suits the machine at hand. Only speed and memory depend on this module."""

import functools
import os
import platform
import sys
from pathlib import Path

import jax


def on_cpu() -> bool:
    return jax.default_backend() == "cpu"


def attention_block() -> int:
    """Cache slots read per step. A step of the loop costs an accelerator far more than a few unused slots do."""
    return 128 if on_cpu() else 2048


def prefill_chunk(batch: int) -> int:
    """Prompt tokens per row and call: enough to keep the multipliers busy, and few enough to waste little padding."""
    if not on_cpu():
        return max(512 // batch, 64)
    rows_at_full_speed = 32 if "avx512f" in cpu_info().get("flags", "") else 16  # bound by arithmetic, not by memory
    return max(rows_at_full_speed // batch, 8)


def streamed_int8_rows() -> int:
    """The most rows for which a CPU's plain vector instructions beat XLA's int8 kernel. With VNNI the two tie."""
    flags = cpu_info().get("flags", "")
    return 4 if "avx2" in flags and "vnni" not in flags else 0


def cache_stages(max_new_tokens: int) -> list[int]:
    """The new tokens that a cache holds at first, and each time that it grows, which compiles the round again.

    Clearing a large cache takes a CPU as long as a short answer does. An accelerator does it in milliseconds.
    """
    early = (256, 4096) if on_cpu() else ()
    return [*(room for room in early if 4 * room < max_new_tokens), max_new_tokens]


def default_batch() -> int:
    """Prompts that a pipeline decodes at once on each device."""
    return 4 if on_cpu() else 16


def fastest_dtype(stored: str, parameters: int, *, overflows_float16: bool) -> str:
    """The dtype behind `"auto"`, for a checkpoint of that many parameters `stored` in some dtype."""
    device = jax.local_devices()[0]
    if device.platform == "cpu":
        fits = 4 * parameters < 0.75 * host_memory()
        return "float32" if fits and not (stored == "bfloat16" and _cpu_is_fast_at_bfloat16()) else "bfloat16"
    if device.platform == "gpu":
        capability = str(getattr(device, "compute_capability", ""))
        has_bfloat16 = not capability.replace(".", "").isdigit() or float(capability) >= 8
        if stored == "float16" or not has_bfloat16:
            return "float32" if overflows_float16 else "float16"
    return "bfloat16"


def free_memory(device: jax.Device) -> int | None:  # type: ignore[name-defined]
    """Bytes that the device can still give, if it says."""
    stats = device.memory_stats() or {}
    return stats["bytes_limit"] - stats.get("bytes_in_use", 0) if "bytes_limit" in stats else None


def peak_memory() -> int:
    """The most bytes that this process has held on its fullest device, or for a CPU in main memory."""
    if peaks := [
        stats["peak_bytes_in_use"]
        for d in jax.local_devices()
        if "peak_bytes_in_use" in (stats := d.memory_stats() or {})
    ]:
        return max(peaks)
    import resource  # not on Windows, where the rest of this module works

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def description() -> str:
    """The devices in words. Stored timings are reused only where these are the same."""
    if not on_cpu():
        return f"{jax.device_count()} x {jax.devices()[0].device_kind}"
    info = cpu_info()
    flags = info.get("flags", "").split()
    vectors = next((name for name in ("avx512_bf16", "avx512f", "avx2") if name in flags), platform.machine())
    # Virtual machines give several generations of a processor one name.
    generation = [f"{key} {info[key]}" for key in ("cpu family", "model") if key in info]
    name = info.get("model name") or platform.processor()
    return f"{name} ({', '.join([*generation, vectors])}), {os.cpu_count()} cores"


def host_memory() -> float:
    """Bytes of main memory, or infinity where the system does not say."""
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if hasattr(os, "sysconf") else float("inf")


@functools.cache
def cpu_info() -> dict[str, str]:
    """The first processor's entry in `/proc/cpuinfo`, or nothing on other systems."""
    path = Path("/proc/cpuinfo")
    lines = path.read_text().split("\n\n")[0].splitlines() if path.exists() else []
    return {key.strip(): value.strip() for key, _, value in (line.partition(":") for line in lines)}


def _cpu_is_fast_at_bfloat16() -> bool:
    # Intel's processors and Zen 4 have the same instructions, but multiply a tree's worth of rows faster in float32.
    info, zen_5 = cpu_info(), 26
    recent_amd = info.get("vendor_id") == "AuthenticAMD" and int(info.get("cpu family", 0)) >= zen_5
    return recent_amd and "avx512_bf16" in info.get("flags", "")
