"""Kernels on trial: a GPU's or a TPU's kernel serves only after it has matched and beaten plain JAX on that device.

A trial is held while a program is lowered, since only then is it known which device the program is for, and that no
gradient, `vmap` or export will be asked of the kernel. A verdict covers only the exact shapes that were tried.
"""

import concurrent.futures
import contextlib
import dataclasses
import enum
import functools
import importlib.metadata
import os
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import jaxlib
import numpy as np
from jaxtyping import Array, PyTree

from mcsd_jax.kernels import hardware
from mcsd_jax.system import source
from mcsd_jax.system.errors import one_line
from mcsd_jax.system.fingerprints import fingerprint
from mcsd_jax.system.memo import remembered
from mcsd_jax.system.notes import say
from mcsd_jax.system.timing import Stopwatch, in_turns

Operands = tuple[PyTree, ...]

# A vector of the result may differ by this share of its length. Rounding to 16 bits costs a quarter.
TOLERANCE = 0.02
_MAX_TIME_RATIO = 0.95  # A smaller gain could be noise.
_CALLS_PER_TIMING = 10
_TIMINGS = 5
_NOISE_PERIOD = 65537  # This is a prime, so the rows of an array differ.


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Kernel:
    """A kernel that may replace its `twin` in plain JAX. Both take the same operands, and return one array.

    Attributes:
        platform: the `platform` of the devices that it is for.
        examples: given the operands' shapes, yields operands on which the two must agree. The first are also timed.
        settings: whatever `run` depends on besides its operands.
        shardings: on a mesh, how to split each operand so that every device can work alone. The result is split like
            the first operand. Without them, a program for a mesh gets the twin.
    """

    name: str
    platform: str
    run: Callable[..., Array]
    twin: Callable[..., Array]
    examples: Callable[..., Iterator[Operands]]
    settings: str = ""
    shardings: Operands | None = None


class Outcome(enum.StrEnum):
    WON = "won"
    SLOWER = "not faster"
    WRONG = "wrong"
    FAILED = "failed"
    NO_MEMORY = "out of memory"


class Verdict(NamedTuple):
    """The outcome of one trial. The times are those of one call, if the trial got as far as timing."""

    kernel: str
    operands: str
    outcome: str
    detail: str = ""
    seconds: float | None = None
    twin_seconds: float | None = None


class Conditions(NamedTuple):
    """All that verdicts on a device depend on, besides our source. `obstacle` says why no trial can be held, if so."""

    obstacle: str | None
    versions: tuple[str | None, ...] = ()


_verdicts: dict[str, Verdict] = {}
_ONE_AT_A_TIME = threading.Lock()


@functools.cache
def conditions(device: hardware.Device) -> Conditions:
    """Returns the conditions on a device. Whatever is kept between processes and may hold a kernel is named by them."""
    if os.environ.get("MCSD_TRIALS") == "0":
        return Conditions("MCSD_TRIALS=0")
    # Hosts must compile the same program, and cannot confer while it is lowered, since one may be lowering alone.
    if jax.process_count() > 1:
        return Conditions("the run has several hosts")
    # A lowered program may run on any of the devices.
    if len({each.device_kind for each in device.client.local_devices()}) > 1:
        return Conditions("the devices are of different kinds")
    versions = [
        device.device_kind,
        device.client.platform_version,
        jax.__version__,
        jaxlib.__version__,
    ]
    if device.platform == "gpu":
        if not hardware.has_triton(device):
            return Conditions("the kernels need an NVIDIA GPU from the A100 on")
        try:
            versions.append(importlib.metadata.version("tokamax"))
        except importlib.metadata.PackageNotFoundError:
            return Conditions("tokamax is missing; install mcsd-jax[gpu-kernels]")
    return Conditions(
        None, (*versions, os.environ.get("XLA_FLAGS"), os.environ.get("LIBTPU_INIT_ARGS"))
    )


def verdicts() -> list[Verdict]:
    """Returns the verdicts that this process has reached or looked up."""
    return list(_verdicts.values())


def wins(kernel: Kernel, shapes: Operands, device: hardware.Device) -> bool:
    """Returns whether the kernel may serve operands of these shapes. It holds a trial unless a verdict is kept."""
    if conditions(device).obstacle:
        return False
    name = fingerprint(
        [source.digest(), conditions(device), kernel.name, kernel.settings, repr(shapes)]
    )
    with _ONE_AT_A_TIME:
        if name not in _verdicts:
            # A new thread is outside the caller's trace, mesh and other contexts.
            with concurrent.futures.ThreadPoolExecutor(1) as thread:
                _verdicts[name] = thread.submit(
                    _kept_verdict, name, kernel, shapes, device
                ).result()
    return _verdicts[name].outcome == Outcome.WON


@contextlib.contextmanager
def usual_settings() -> Iterator[None]:
    """Makes a kernel trace the same way in a caller's program as in its trial."""
    with (
        jax.enable_x64(False),
        jax.default_matmul_precision("default"),
        jax.numpy_dtype_promotion("standard"),
        jax.numpy_rank_promotion("allow"),
    ):
        yield


def noise(shapes: PyTree, scale: float = 1.0) -> PyTree:
    """Returns random arrays on the device: normal floats of that `scale`, or integers that fit in a signed byte."""
    random = np.random.default_rng(0)

    def array(shape: jax.ShapeDtypeStruct) -> Array:
        is_float = jnp.issubdtype(shape.dtype, jnp.floating)
        period = (
            random.normal(0, scale, _NOISE_PERIOD)
            if is_float
            else random.integers(-128, 128, _NOISE_PERIOD)
        )
        return jax.device_put(np.resize(period.astype(shape.dtype), shape.shape))

    return jax.tree.map(array, shapes)


def difference(result: Array, expected: Array) -> float:
    """Returns the largest distance between two vectors, as a share of the expected one's length. A NaN stays one."""
    ours, theirs = (np.asarray(array, np.float32) for array in (result, expected))
    lengths = np.linalg.norm(theirs, axis=-1).clip(np.finfo(np.float32).tiny)
    return float((np.linalg.norm(ours - theirs, axis=-1) / lengths).max())


def _kept_verdict(name: str, kernel: Kernel, shapes: Operands, device: hardware.Device) -> Verdict:
    verdict = functools.partial(Verdict, kernel.name, _described(shapes))
    if not source.is_unchanged():
        return verdict(Outcome.FAILED, "the package's files have changed since they were imported")

    def kept(make: Callable[[], Verdict], *, refresh: bool = False) -> Verdict:
        return remembered(
            "trials",
            name,
            lambda: make()._asdict(),
            lambda stored: Verdict(**stored),
            refresh=refresh,
        )

    def hold() -> Verdict:
        say(f"trying a kernel for {kernel.name} on {_described(shapes)}")
        # If the kernel hangs or ends the process, the next process finds this verdict, and does not try again.
        kept(lambda: verdict(Outcome.FAILED, "its trial never finished"), refresh=True)
        try:
            with jax.default_device(device), usual_settings():
                return verdict(*_compare(kernel, shapes, device))
        except Exception as error:  # Compilers and libraries have errors of every kind.
            is_memory = isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in str(error)
            return verdict(
                Outcome.NO_MEMORY if is_memory else Outcome.FAILED, one_line(error)[:300]
            )

    hold_once = functools.cache(hold)
    found = kept(hold_once)
    # This process may have more memory to spare than the one that reached the verdict.
    return kept(hold_once, refresh=True) if found.outcome == Outcome.NO_MEMORY else found


def _compare(kernel: Kernel, shapes: Operands, device: hardware.Device) -> tuple[Any, ...]:
    """Returns the fields of a verdict, from the outcome on."""
    ours = jax.jit(kernel.run).lower(*shapes).compile()
    twin = jax.jit(kernel.twin).lower(*shapes).compile()
    # Half of the free memory is left alone, since an engine may be decoding on another thread.
    free = hardware.free_memory(device)
    plan = twin.memory_analysis()
    if (
        free is not None
        and plan
        and 2 * (needed := plan.argument_size_in_bytes + plan.temp_size_in_bytes) > free
    ):
        return (
            Outcome.NO_MEMORY,
            f"it needs {needed / 1e9:.2f} GB, which is over half of what is free",
        )
    examples = [jax.device_put(operands) for operands in kernel.examples(*shapes)]
    error = np.max([difference(ours(*operands), twin(*operands)) for operands in examples])
    detail = f"differs by {error:.2%}"
    if not error <= TOLERANCE:
        return Outcome.WRONG, detail
    seconds, twin_seconds = _times(ours, twin, examples[0])
    outcome = Outcome.WON if seconds < _MAX_TIME_RATIO * twin_seconds else Outcome.SLOWER
    return outcome, detail, seconds, twin_seconds


def _times(
    ours: jax.stages.Compiled, twin: jax.stages.Compiled, operands: Operands
) -> tuple[float, float]:
    """Returns each program's least seconds for a call. Calls are queued, so the host's part overlaps the device's."""

    def seconds(program: jax.stages.Compiled) -> float:
        watch = Stopwatch()
        for _ in range(_CALLS_PER_TIMING):
            result = program(*operands)
        return watch.seconds(result) / _CALLS_PER_TIMING

    times = in_turns({"ours": lambda: seconds(ours), "twin": lambda: seconds(twin)}, _TIMINGS)
    return min(times["ours"]), min(times["twin"])


def _described(shapes: Operands) -> str:
    """Names the first operand and the largest of the others, which are the inputs and the cache or the weight."""
    first, *others = jax.tree.leaves(shapes)
    largest = max(others, key=lambda shape: shape.size)
    return " and ".join(f"{each.dtype}{list(each.shape)}" for each in (first, largest))
