"""Where a step's time goes, from JAX's profiler."""

import collections
import re
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax

# Operations of these kinds only wrap other operations, so counting them would count time twice.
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
        # The kind of "%fusion.12 = ..." is "fusion".
        instruction = name.removeprefix("%").partition(" ")[0]
        kind = re.sub(r"([._]\d+|\.clone)+$", "", instruction)
        if kind not in _CONTAINERS:
            times[kind].append(nanoseconds)
    total = sum(map(sum, times.values())) or 1
    ranked = sorted(times.items(), key=lambda item: -sum(item[1]))
    return [
        {"name": kind, "calls": len(own), "share": sum(own) / total} for kind, own in ranked[:count]
    ]


def _operations(profile: jax.profiler.ProfileData) -> Iterator[tuple[str, float]]:
    """Yields the name and the nanoseconds of each XLA operation in a profile.

    A TPU records them on a line called "XLA Ops", a GPU on its streams, and a CPU among the events of its threads.
    """
    planes = list(profile.planes)
    devices = [plane for plane in planes if plane.name.startswith("/device:")]
    for plane in devices or planes:
        for line in plane.lines:
            if devices and not line.name.startswith(("XLA Ops", "Stream")):
                continue
            for event in line.events:
                if devices or "hlo_op" in dict(event.stats):
                    yield event.name, event.duration_ns
