"""What the devices are, how much memory they have, and which dtype suits them."""

import contextlib
import functools
import os
import platform
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import psutil

from mcsd_jax.kernels import native
from mcsd_jax.system import pool

Device = Any  # This is `jax.Device`, which type checkers cannot follow.

# Ampere, as in the A100, is the first CUDA compute capability that supports bfloat16.
_AMPERE = 8.0
_HOPPER = 9.0
# The files that give a container's memory limit, usage and page cache: under "" for cgroup v2, and "memory" for v1.
_CGROUP_FILES = {
    "": ("memory.max", "memory.current", "{}_file"),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_{}_file"),
}


def native_build(devices: Sequence[Device]) -> str | None:
    """Returns the hash that names the build of our C++ CPU kernels, or None if these devices do not run them."""
    return native.load() if _is_one_cpu(devices) else None


def expects_native(devices: Sequence[Device]) -> bool:
    """Starts building the native CPU kernels in the background, and returns whether that is likely to succeed."""
    return _is_one_cpu(devices) and native.begin()


def _is_one_cpu(devices: Sequence[Device]) -> bool:
    return len(devices) == 1 and devices[0].platform == "cpu"


def fastest_dtype(
    devices: Sequence[Device], stored: str, parameters: int, *, overflows_float16: bool
) -> str:
    """Chooses the dtype that `"auto"` means, for a checkpoint of that many `parameters` in the dtype `stored`."""
    device = devices[0]
    if device.platform == "cpu":
        is_safe_16_bits = stored == "bfloat16" or (stored == "float16" and not overflows_float16)
        if is_safe_16_bits and expects_native(devices):
            return stored
        return "float32" if 4 * parameters < 0.75 * host_memory() else "bfloat16"
    if device.platform == "gpu":
        capability = _cuda_capability(device)
        if stored == "float16" or (capability is not None and capability < _AMPERE):
            return "float32" if overflows_float16 else "float16"
    return "bfloat16"


def has_triton(device: Device) -> bool:
    """Returns whether XLA compiles this device's matmuls with Triton, as it does from the A100 on, but not on a T4."""
    return device.platform == "gpu" and (_cuda_capability(device) or 0) >= _AMPERE


def is_hopper(device: Device) -> bool:
    """Returns whether the device is a GPU of the H100's generation."""
    return _cuda_capability(device) == _HOPPER


def _cuda_capability(device: Device) -> float | None:
    capability = str(getattr(device, "compute_capability", ""))
    return float(capability) if capability.replace(".", "").isdigit() else None


def local(devices: Sequence[Device]) -> list[Device]:
    """Returns the devices that belong to this process."""
    return [device for device in devices if device.process_index == device.client.process_index()]


def free_memory(device: Device) -> int | None:
    """Returns the bytes that are free on the device, or None if it does not report them."""
    stats = device.memory_stats() or {}
    return stats["bytes_limit"] - stats.get("bytes_in_use", 0) if "bytes_limit" in stats else None


def pool_advice(device: Device) -> str:
    """Returns advice to append to an out-of-memory error if JAX is limited to its default 75% of a GPU, or else ""."""
    if device.platform != "gpu" or any(name in os.environ for name in pool.SETTINGS):
        return ""
    return f", or set {pool.FRACTION}={pool.LARGER_FRACTION} before JAX starts, since it takes only 75% of a GPU"


def peak_memory(devices: Sequence[Device]) -> int:
    """Returns this process's peak memory use in bytes, on its fullest device. For a CPU, that is the peak RSS."""
    stats = [device.memory_stats() or {} for device in local(devices)]
    if peaks := [each["peak_bytes_in_use"] for each in stats if "peak_bytes_in_use" in each]:
        return max(peaks)
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    import resource  # Windows lacks this module.

    bytes_per_unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * bytes_per_unit


def description(devices: Sequence[Device]) -> str:
    """Describes the devices in words. Stored timings are reused only where the description is the same."""
    if devices[0].platform != "cpu":
        return f"{len(devices)} x {devices[0].device_kind}"
    info = cpu_info()
    flags = info.get("flags", "").split()
    vectors = next(
        (name for name in ("avx512_bf16", "avx512f", "avx2") if name in flags), platform.machine()
    )
    # A virtual machine may report one name for several generations of a processor, so we add the family and model
    # numbers.
    generation = [f"{key} {info[key]}" for key in ("cpu family", "model") if key in info]
    name = info.get("model name") or platform.processor()
    return f"{name} ({', '.join([*generation, vectors])}), {os.cpu_count()} cores"


def host_memory() -> int:
    """Returns the bytes of main memory, or the container's limit if that is lower."""
    return min([psutil.virtual_memory().total, *(limit for limit, _ in _container_limits())])


def free_host_memory() -> int:
    """Returns the bytes of main memory that this process can still take."""
    return min(
        [psutil.virtual_memory().available, *(limit - used for limit, used in _container_limits())]
    )


def _container_limits(root: Path = Path("/")) -> Iterator[tuple[int, int]]:
    """Yields the memory limit and usage, in bytes, of each Linux cgroup that holds this process.

    The usage leaves out the page cache, since the kernel frees that on demand.
    """
    listing = root / "proc/self/cgroup"
    for line in listing.read_text().splitlines() if listing.exists() else ():
        _, controller, group = line.split(":", 2)
        if controller not in _CGROUP_FILES:
            continue
        limit, usage, droppable = _CGROUP_FILES[controller]
        for level in (Path(group), *Path(group).parents):
            folder = root / "sys/fs/cgroup" / controller / level.relative_to("/")
            # A container may hide these files, and a group with no limit has "max" in place of a number.
            with contextlib.suppress(OSError, ValueError):
                counts = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                files = sum(
                    int(counts.get(droppable.format(kind), 0)) for kind in ("active", "inactive")
                )
                yield int((folder / limit).read_text()), int((folder / usage).read_text()) - files


@functools.cache
def cpu_info() -> dict[str, str]:
    """Returns the first processor's entry in `/proc/cpuinfo`, or nothing on other systems."""
    path = Path("/proc/cpuinfo")
    lines = path.read_text().split("\n\n")[0].splitlines() if path.exists() else []
    return {key.strip(): value.strip() for key, _, value in (line.partition(":") for line in lines)}
