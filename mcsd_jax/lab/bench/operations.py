"""Where a step's time goes, from JAX's profiler."""

import collections
import re
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax

# These only contain other operations.
_CONTAINERS = ("while", "cond", "conditional", "call", "command_buffer")


def costliest_operations(step: Callable[[], object], count: int = 10) -> list[dict[str, Any]]:
    """Returns the `count` kinds of operation that take the most time in one call of `step`."""
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder, profiler_options=options):
            jax.block_until_ready(step())
        profile = jax.profiler.ProfileData.from_file(str(next(Path(folder).rglob("*.xplane.pb"))))
    times: dict[str, list[float]] = collections.defaultdict(list)
    for name, nanoseconds in _operations(profile):
        if (
            kind := re.sub(r"([._]\d+|\.clone)+$", "", name.removeprefix("%").partition(" ")[0])
        ) not in _CONTAINERS:
            times[kind].append(nanoseconds)
    total = sum(map(sum, times.values())) or 1
    ranked = sorted(times.items(), key=lambda item: -sum(item[1]))
    return [
        {"name": kind, "calls": len(own), "share": sum(own) / total} for kind, own in ranked[:count]
    ]


def _operations(profile: jax.profiler.ProfileData) -> Iterator[tuple[str, float]]:
    """Yields each operation's name and nanoseconds, from a TPU's own line, a GPU's streams or a CPU's threads."""
    planes = list(profile.planes)
    devices = [plane for plane in planes if plane.name.startswith("/device:")]
    for line in (
        line
        for plane in devices
        for line in plane.lines
        if line.name.startswith(("XLA Ops", "Stream"))
    ):
        yield from ((event.name, event.duration_ns) for event in line.events)
    for line in (line for plane in planes if not devices for line in plane.lines):
        yield from (
            (event.name, event.duration_ns)
            for event in line.events
            if "hlo_op" in dict(event.stats)
        )
