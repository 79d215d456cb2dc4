"""Compiled programs that are kept between processes, so that a later run neither traces nor compiles them.

JAX's own cache finds a program by its lowered text, and so has to trace it first. We find a program by what its trace
would depend on: the package's source, the libraries and their settings, the device, and the arguments' structure.
"""

import contextlib
import contextvars
import dataclasses
import functools
import os
import pickle
import sys
import threading
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import cachetools
import flax
import jax
import jaxlib
import numpy as np
from jax.experimental import serialize_executable
from jax.experimental.compilation_cache import compilation_cache

from mcsd_jax.kernels import hardware, trials
from mcsd_jax.system import source
from mcsd_jax.system.fingerprints import UnknownValueError, fingerprint
from mcsd_jax.system.folders import cache_folder, read_cached, write_cached
from mcsd_jax.system.notes import say
from mcsd_jax.system.structures import Structure

_MOST_IN_MEMORY = 128  # Each function keeps this many programs.
_PROGRESS = contextvars.ContextVar("progress", default="")


@contextlib.contextmanager
def with_progress(text: str) -> Iterator[None]:
    """Adds `text`, such as "2 of 5", to what is said of each program that this thread compiles in the block."""
    token = _PROGRESS.set(f" ({text})")
    try:
        yield
    finally:
        _PROGRESS.reset(token)


def committed_devices(leaf: object) -> set[hardware.Device]:
    """Returns the devices that an array is committed to. A shape stands for a committed array if it has a sharding."""
    sharding = getattr(leaf, "sharding", None)
    return (
        sharding.device_set if sharding is not None and getattr(leaf, "committed", True) else set()
    )


@dataclasses.dataclass(frozen=True)
class Signature:
    """The structure, types and devices of some arguments. Make one for a model once, so that no call walks its arrays.

    Attributes:
        types: the shape, dtype and weak typing of each leaf.
        devices: the devices that any of the arrays are committed to.
        is_concrete: whether none of them is being traced.
        compiler_options: the items of what `mcsd.compiler_options` gives for the arrays.
    """

    structure: Structure
    types: tuple[tuple[tuple[int, ...], np.dtype, bool], ...]
    devices: frozenset[hardware.Device]
    is_concrete: bool
    compiler_options: tuple[tuple[str, bool | int], ...] = ()

    @classmethod
    def of(cls, leaves: Sequence[jax.Array], structure: jax.tree_util.PyTreeDef) -> "Signature":
        is_concrete = not any(isinstance(leaf, jax.core.Tracer) for leaf in leaves)
        placed = map(committed_devices, leaves) if is_concrete else ()
        types = tuple((each.shape, each.dtype, each.weak_type) for each in map(jax.typeof, leaves))
        return cls(Structure(structure), types, frozenset().union(*placed), is_concrete)

    def __hash__(self) -> int:
        # A model has hundreds of leaves, and equality settles the rest.
        return hash((len(self.types), self.types[:32]))


class CachedJit:
    """`jax.jit` with programs that are kept on disk. The function's keywords must be static, with no closure.

    On a mesh, under a transformation, or with a user's own code in the arguments, this is plain `jax.jit`.

    Args:
        doing: what the program is for, if compiling it takes long enough to tell the user.
        flat: whether the function's first two arguments are a `Signature` and the leaves that it describes.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        static: Sequence[str] = (),
        *,
        doing: str = "",
        flat: bool = False,
        **options: Any,
    ) -> None:
        @functools.wraps(function)
        def traced(*arguments: Any, **settings: Any) -> Any:
            if doing:
                say(
                    f"tracing {doing}{_PROGRESS.get()}, to find it in JAX's cache or to compile it"
                    if _may_be_cached()
                    else f"compiling {doing}{_PROGRESS.get()}"
                )
            return function(*arguments, **settings)

        self._name = f"{function.__module__}.{function.__name__}"
        self._flat = int(flat)
        self._jit = functools.cache(
            lambda compiler_options: jax.jit(
                traced,
                static_argnums=(0,) * flat,
                static_argnames=static,
                compiler_options=dict(compiler_options),
                **options,
            )
        )
        self._programs: cachetools.LRUCache[object, jax.stages.Compiled | None] = (
            cachetools.LRUCache(_MOST_IN_MEMORY)
        )
        # One thread may compile ahead while another calls what is ready.
        self._lock = threading.Lock()

    def __call__(self, *arguments: Any, **static: Any) -> Any:
        if (program := self._program(arguments, static)) is None:
            return self._jitted(arguments)(*arguments, **static)
        return program(*arguments[self._flat :])

    def compiled(self, *arguments: Any, **static: Any) -> jax.stages.Compiled:
        """Compiles what a call would run. Shapes may stand in for the arrays, and the call then compiles nothing."""
        return self._program(arguments, static) or self.lower(*arguments, **static).compile()

    def lower(self, *arguments: Any, **static: Any) -> jax.stages.Lowered:
        return self._jitted(arguments).lower(*arguments, **static)

    def _jitted(self, arguments: tuple[Any, ...]) -> jax.stages.Wrapped:
        return self._jit(arguments[0].compiler_options if self._flat else ())

    def _program(
        self, arguments: tuple[Any, ...], static: dict[str, Any]
    ) -> jax.stages.Compiled | None:
        if (settings := _SETTINGS.current()) is None or not jax.sharding.get_abstract_mesh().empty:
            return None
        signatures = (
            *arguments[: self._flat],
            Signature.of(*jax.tree.flatten(arguments[2 * self._flat :])),
        )
        devices = frozenset().union(*(each.devices for each in signatures))
        if len(devices) > 1 or not all(each.is_concrete for each in signatures):
            return None
        key = signatures, tuple(static.items()), settings
        with self._lock, contextlib.suppress(KeyError):
            return self._programs[key]
        device = next(iter(devices or jax.device_put(0).devices()))
        program = self._load_or_compile(signatures, settings, device, arguments, static)
        with self._lock:
            self._programs[key] = program
        return program

    def _load_or_compile(
        self,
        signatures: Sequence[Signature],
        settings: str,
        device: hardware.Device,
        arguments: tuple[object, ...],
        static: dict[str, object],
    ) -> jax.stages.Compiled | None:
        try:
            described = [
                (each.structure, repr(each.types), bool(each.devices), each.compiler_options)
                for each in signatures
            ]
            name = fingerprint([self._name, _environment(device), described, static, settings])
        # An OSError means that the package's files are being replaced.
        except (UnknownValueError, OSError):
            return None
        if (folder := cache_folder("programs")) is None or not source.is_unchanged():
            return None
        inputs = jax.tree.structure((arguments[self._flat :], {}))
        with contextlib.suppress(Exception):  # A file that is missing or damaged is made again.
            code, outputs = pickle.loads(zlib.decompress(read_cached(folder / name)))
            return serialize_executable.deserialize_and_load(
                code, inputs, outputs, device.client, [device]
            )
        with compiling_to_keep(device.platform):
            program = self.lower(*arguments, **static).compile()
        if source.is_unchanged():  # Tracing may have imported further modules.
            with contextlib.suppress(Exception):  # Some devices cannot write their programs.
                code, _, outputs = serialize_executable.serialize(program)
                write_cached(folder / name, zlib.compress(pickle.dumps((code, outputs)), 1))
        return program


class _Settings:
    """JAX's settings as text, which is worked out again only after one of them has changed."""

    def __init__(self) -> None:
        self._last: tuple[object, str | None] = None, None

    def current(self) -> str | None:
        """Returns the settings that could change a trace, or None if no program is to be kept."""
        seen, text = self._last
        values = dict(jax.config.values)
        if (now := (values, os.environ.get("MCSD_CACHE_DIR"))) != seen:
            text = (
                repr([item for item in values.items() if "cache" not in item[0]])
                if _is_keeping()
                else None
            )
            self._last = now, text
        return text


def _is_keeping() -> bool:
    """We keep nothing if the user has turned JAX's cache off, or has given it a folder that machines may share."""
    settings = jax.config.values
    folder = cache_folder("compiled")
    is_ours = folder is not None and settings["jax_compilation_cache_dir"] in (None, str(folder))
    is_usual = not settings["jax_disable_jit"] and jax.process_count() == 1
    return is_ours and is_usual and _JAX_CACHE_PAUSED.is_on_otherwise()


def compiling_to_keep(platform: str) -> contextlib.AbstractContextManager[None]:
    """Turns JAX's cache off for a CPU, whose programs cannot be saved again once they have come from that cache.

    On an accelerator it stays on, since XLA keeps the results of its autotuning only while it is.
    """
    return _JAX_CACHE_PAUSED if platform == "cpu" else contextlib.nullcontext()


class _Pause:
    """Turns JAX's cache off while any thread is inside the block."""

    def __init__(self) -> None:
        self.threads = 0
        self._lock = threading.Lock()

    def __enter__(self) -> None:
        self._count(1)

    def __exit__(self, *_: object) -> None:
        self._count(-1)

    def is_on_otherwise(self) -> bool:
        """Returns whether JAX's cache is on, or is off only for this pause."""
        with self._lock:
            return self.threads > 0 or jax.config.values["jax_enable_compilation_cache"]

    def _count(self, change: int) -> None:
        with self._lock:
            self.threads += change
            jax.config.update("jax_enable_compilation_cache", not self.threads)
            compilation_cache.reset_cache()


_JAX_CACHE_PAUSED = _Pause()
_SETTINGS = _Settings()


def _may_be_cached() -> bool:
    return (
        jax.config.values["jax_enable_compilation_cache"]
        and jax.config.values["jax_compilation_cache_dir"]
    )


@functools.cache
def _environment(device: hardware.Device) -> list[object]:
    """Returns all that a program depends on besides its arguments and JAX's settings."""
    # These are the imported versions, since a notebook may have installed others since.
    versions = [library.__version__ for library in (jax, jaxlib, flax, np)]
    flags = [os.environ.get(name) for name in ("XLA_FLAGS", "LIBTPU_INIT_ARGS")]
    processor = (
        hardware.description([device]),
        hardware.cpu_info().get("flags"),
        hardware.cpu_info().get("Features"),
    )
    runtime = (
        sys.version,
        device.id,
        device.client.platform_version,
        hardware.native_build([device]),
    )
    return [source.digest(), versions, flags, processor, runtime, trials.conditions(device)]
