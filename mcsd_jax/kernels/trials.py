"""Trials of GPU and TPU kernels: a kernel is used only after it has matched and outrun plain JAX on that device.

A trial runs while a program is lowered. Only then do we know which device the program is for, and that the kernel will
not be differentiated, batched by `vmap` or exported.
"""

import concurrent.futures
import contextlib
import dataclasses
import enum
import functools
import importlib.metadata
import os
import statistics
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import jaxlib
import numpy as np
from jaxtyping import Array, PyTree

from mcsd_jax.kernels import hardware
from mcsd_jax.kernels.graphs import compile_with_loops
from mcsd_jax.system import source
from mcsd_jax.system.errors import one_line
from mcsd_jax.system.fingerprints import fingerprint
from mcsd_jax.system.memo import remembered
from mcsd_jax.system.notes import say
from mcsd_jax.system.timing import in_turns, looped, seconds_per_pass

Operands = tuple[PyTree, ...]

# A kernel is rejected if any output vector differs from plain JAX's by more than this relative L2 error. Rounding to 16
# bits alone causes about a quarter of that.
TOLERANCE = 0.02
# A kernel is used only if it takes under this fraction of plain JAX's time, since a smaller gain could be noise.
_MAX_TIME_RATIO = 0.95
_PASSES_PER_TIMING = 64
_TIMINGS = 5
# Random test arrays repeat one sequence of this length, which is quick to make. It is prime, so that rows differ.
_NOISE_PERIOD = 65537


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Kernel:
    """An accelerator's kernel, `run`, that may replace `twin`, which is the same operation in plain JAX.

    Both take the same operands, and return one array.

    Attributes:
        platform: "gpu" or "tpu".
        examples: given the operands' shapes, yields operands on which the two must agree. The first are also timed.
        runs_on: whether the kernel is worth trying on a device of its platform.
        trial_shapes: the operands' shapes for a trial whose verdict holds for this call too. By default a verdict holds
            only for the very shapes that were tried.
        settings: describes whatever `run` depends on besides its operands, so that each setting is tested separately.
        shardings: on a mesh, how to shard each operand so that no device needs another's data. The result is sharded
            like the first operand. If this is None, a program for a mesh uses `twin`.
    """

    name: str
    platform: str
    run: Callable[..., Array]
    twin: Callable[..., Array]
    examples: Callable[..., Iterator[Operands]]
    runs_on: Callable[[hardware.Device], bool] = lambda _: True
    trial_shapes: Operands | None = None
    settings: str = ""
    shardings: Operands | None = None


class Outcome(enum.StrEnum):
    WON = "won"
    SLOWER = "not faster"
    WRONG = "wrong"
    FAILED = "failed"
    NO_MEMORY = "out of memory"


class Verdict(NamedTuple):
    """The result of a trial, which tests whether a kernel agrees with plain JAX and is faster.

    `seconds` is the time of one call of the kernel, and `twin_seconds` that of plain JAX. Both are None if the trial
    ended before the timing.
    """

    kernel: str
    operands: str
    outcome: str
    detail: str = ""
    seconds: float | None = None
    twin_seconds: float | None = None


class Conditions(NamedTuple):
    """The software and hardware on which a kernel is tested against plain JAX. The result is valid only for these.

    If no kernel can be tested, `obstacle` says why.
    """

    obstacle: str | None
    versions: tuple[str | None, ...] = ()


_verdicts: dict[str, Verdict] = {}
_ONE_AT_A_TIME = threading.Lock()


@functools.cache
def conditions(device: hardware.Device) -> Conditions:
    """Returns the device's kind, library versions and compiler flags, or the reason why no kernel can be tested on it.

    These are part of the cache key of stored test results and compiled programs.
    """
    if os.environ.get("MCSD_TRIALS") == "0":
        return Conditions("MCSD_TRIALS=0")
    # All hosts must compile the same program, but their timings could favour different kernels. Nor can they share one
    # host's choice during lowering, since that host may be lowering a program that the others are not.
    if jax.process_count() > 1:
        return Conditions("the run has several hosts")
    # A lowered program may run on any of the local devices, so a kernel's test on one device must hold for all.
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
        versions.append(_library_version())
    return Conditions(
        None, (*versions, os.environ.get("XLA_FLAGS"), os.environ.get("LIBTPU_INIT_ARGS"))
    )


def suits_library(device: hardware.Device) -> bool:
    """Returns false for a GPU if tokamax is missing, which has its kernels for attention and for experts."""
    return device.platform != "gpu" or _library_version() is not None


@functools.cache
def _library_version() -> str | None:
    try:
        return importlib.metadata.version("tokamax")
    except importlib.metadata.PackageNotFoundError:
        return None


def verdicts() -> list[Verdict]:
    """Returns the results of all tests of a kernel against plain JAX that this process has run or read from disk."""
    return list(_verdicts.values())


def wins(kernel: Kernel, shapes: Operands, device: hardware.Device) -> bool:
    """Returns whether the kernel agrees with plain JAX and is faster, for these shapes on this device.

    The test runs only once, and its result is stored on disk.
    """
    if conditions(device).obstacle:
        return False
    shapes = kernel.trial_shapes or shapes
    name = fingerprint(
        [source.digest(), conditions(device), kernel.name, kernel.settings, repr(shapes)]
    )
    with _ONE_AT_A_TIME:
        if name not in _verdicts:
            # JAX's contexts are thread-local, so we test the kernel on a new thread, outside the caller's trace and
            # mesh.
            with concurrent.futures.ThreadPoolExecutor(1) as thread:
                _verdicts[name] = thread.submit(
                    _kept_verdict, name, kernel, shapes, device
                ).result()
    return _verdicts[name].outcome == Outcome.WON


@contextlib.contextmanager
def usual_settings() -> Iterator[None]:
    """Resets JAX's dtype and precision options, so that a kernel is traced the same way in its test and in use."""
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
    """Returns the max relative L2 error over the vectors on the last axis. It is NaN if either array has a NaN."""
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
        # We store a failed result before the test starts. If the kernel hangs or crashes this process, the next process
        # then will not retry that kernel.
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
    # A test that ran out of memory in an earlier process is run again, since this process may have more free memory.
    return kept(hold_once, refresh=True) if found.outcome == Outcome.NO_MEMORY else found


def _compare(kernel: Kernel, shapes: Operands, device: hardware.Device) -> tuple[Any, ...]:
    """Compares the kernel's results and speed with plain JAX's. Returns a `Verdict`'s fields, from `outcome` on."""
    ours, twin = (
        compile_with_loops(jax.jit(looped(form)).lower(1, *shapes), [device])
        for form in (kernel.run, kernel.twin)
    )
    # Testing a kernel may use only half of the free memory, since an engine may be decoding on another thread.
    free = hardware.free_memory(device)
    memory = twin.memory_analysis()
    if free is not None and memory:
        needed = memory.argument_size_in_bytes + memory.temp_size_in_bytes
        if 2 * needed > free:
            detail = f"it needs {needed / 1e9:.2f} GB, which is over half of what is free"
            return Outcome.NO_MEMORY, detail
    examples = [jax.device_put(operands) for operands in kernel.examples(*shapes)]
    error = np.max([difference(ours(1, *operands), twin(1, *operands)) for operands in examples])
    detail = f"differs by {error:.2%}"
    if not error <= TOLERANCE:
        return Outcome.WRONG, detail
    seconds, twin_seconds = _times(ours, twin, examples[0])
    outcome = Outcome.WON if seconds < _MAX_TIME_RATIO * twin_seconds else Outcome.SLOWER
    return outcome, detail, seconds, twin_seconds


def _times(
    ours: jax.stages.Compiled, twin: jax.stages.Compiled, operands: Operands
) -> tuple[float, float]:
    """Returns the median time of one pass of each `looped` program."""

    def seconds(program: jax.stages.Compiled) -> float:
        return seconds_per_pass(lambda passes: program(passes, *operands), _PASSES_PER_TIMING)

    times = in_turns({"ours": lambda: seconds(ours), "twin": lambda: seconds(twin)}, _TIMINGS)
    return statistics.median(times["ours"]), statistics.median(times["twin"])


def _described(shapes: Operands) -> str:
    """Describes a kernel's operands for messages: the dtype and shape of the inputs, and of the KV cache or weight."""
    first, *others = jax.tree.leaves(shapes)
    largest = max(others, key=lambda shape: shape.size)
    return " and ".join(f"{each.dtype}{list(each.shape)}" for each in (first, largest))
