"""Compiled programs that are kept between processes, so that a later run neither traces nor compiles them.

JAX's own cache finds a program by its lowered text, and so has to trace it first. We find a program by what its trace
would depend on: the package's source, the libraries and their settings, the device, and the arguments' structure.
"""

import contextlib
import dataclasses
import functools
import os
import pickle
import sys
import threading
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import cachetools
import flax
import jax
import jaxlib
import numpy as np
from jax.experimental import serialize_executable
from jax.experimental.compilation_cache import compilation_cache

from mcsd_jax.kernels import hardware
from mcsd_jax.system import source
from mcsd_jax.system.fingerprints import UnknownValueError, fingerprint
from mcsd_jax.system.folders import cache_folder, read_cached, write_cached
from mcsd_jax.system.notes import say
from mcsd_jax.system.structures import Structure

_MOST_IN_MEMORY = 64  # Each function keeps this many programs.


@dataclasses.dataclass(frozen=True)
class Signature:
    """The structure, types and devices of some arguments. Make one for a model once, so that no call walks its arrays.

    Attributes:
        types: the shape, dtype and weak typing of each leaf.
        devices: the devices that any of the arrays are committed to.
        compiler_options: the items of what `mcsd.compiler_options` gives for the arrays.
    """

    structure: Structure
    types: tuple[tuple[tuple[int, ...], np.dtype, bool], ...]
    devices: frozenset[hardware.Device]
    is_concrete: bool
    compiler_options: tuple[tuple[str, bool | int], ...] = ()

    @classmethod
    def of(cls, leaves: Sequence[jax.Array], structure: jax.tree_util.PyTreeDef) -> "Signature":
        is_concrete = not any(isinstance(leaf, (jax.core.Tracer, jax.ShapeDtypeStruct)) for leaf in leaves)
        placed = (leaf.devices() for leaf in leaves if is_concrete and getattr(leaf, "committed", False))
        types = tuple((each.shape, each.dtype, each.weak_type) for each in map(jax.typeof, leaves))
        return cls(Structure(structure), types, frozenset().union(*placed), is_concrete)

    def __hash__(self) -> int:
        # A model has hundreds of leaves, and equality settles the rest.
        return hash((len(self.types), self.types[:32]))


class Kept:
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
                    f"tracing {doing}, to find it in JAX's cache or to compile it"
                    if _may_be_cached()
                    else f"compiling {doing}"
                )
            return function(*arguments, **settings)

        self._name, self._flat = f"{function.__module__}.{function.__name__}", int(flat)
        self._jit = functools.cache(
            lambda compiler_options: jax.jit(
                traced,
                static_argnums=(0,) * flat,
                static_argnames=static,
                compiler_options=dict(compiler_options),
                **options,
            )
        )
        self._programs: cachetools.LRUCache[object, jax.stages.Compiled | None] = cachetools.LRUCache(_MOST_IN_MEMORY)

    def __call__(self, *arguments: Any, **static: Any) -> Any:
        if (program := self._program(arguments, static)) is None:
            return self._jitted(arguments)(*arguments, **static)
        return program(*arguments[self._flat :])

    def compiled(self, *arguments: Any, **static: Any) -> jax.stages.Compiled:
        return self._program(arguments, static) or self.lower(*arguments, **static).compile()

    def lower(self, *arguments: Any, **static: Any) -> jax.stages.Lowered:
        return self._jitted(arguments).lower(*arguments, **static)

    def _jitted(self, arguments: tuple[Any, ...]) -> jax.stages.Wrapped:
        return self._jit(arguments[0].compiler_options if self._flat else ())

    def _program(self, arguments: tuple[Any, ...], static: dict[str, Any]) -> jax.stages.Compiled | None:
        if (settings := _SETTINGS.current()) is None or not jax.sharding.get_abstract_mesh().empty:
            return None
        signatures = *arguments[: self._flat], Signature.of(*jax.tree.flatten(arguments[2 * self._flat :]))
        devices = frozenset().union(*(each.devices for each in signatures))
        if len(devices) > 1 or not all(each.is_concrete for each in signatures):
            return None
        key = signatures, tuple(static.items()), settings
        with contextlib.suppress(KeyError):
            return self._programs[key]
        device = next(iter(devices or jax.device_put(0).devices()))
        self._programs[key] = program = self._load_or_compile(signatures, settings, device, arguments, static)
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
                (each.structure, repr(each.types), bool(each.devices), each.compiler_options) for each in signatures
            ]
            name = fingerprint([self._name, _environment(device), described, static, settings])
        except (UnknownValueError, OSError):  # An OSError means that the package's files are being replaced.
            return None
        if (folder := cache_folder("programs")) is None or not source.is_unchanged():
            return None
        inputs = jax.tree.structure((arguments[self._flat :], {}))
        with contextlib.suppress(Exception):  # A file that is missing or damaged is made again.
            code, outputs = pickle.loads(zlib.decompress(read_cached(folder / name)))
            return serialize_executable.deserialize_and_load(code, inputs, outputs, device.client, [device])
        with _JAX_CACHE_PAUSED:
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
            text = repr([item for item in values.items() if "cache" not in item[0]]) if _is_keeping() else None
            self._last = now, text
        return text


def _is_keeping() -> bool:
    """We keep nothing if the user has turned JAX's cache off, or has given it a folder that machines may share."""
    settings, folder = jax.config.values, cache_folder("compiled")
    is_ours = folder is not None and settings["jax_compilation_cache_dir"] in (None, str(folder))
    is_usual = not settings["jax_disable_jit"] and jax.process_count() == 1
    return is_ours and is_usual and (settings["jax_enable_compilation_cache"] or _JAX_CACHE_PAUSED.threads > 0)


class _Pause:
    """Turns JAX's cache off while any thread compiles, since a CPU program from that cache cannot be saved again."""

    def __init__(self) -> None:
        self.threads, self._lock = 0, threading.Lock()

    def __enter__(self) -> None:
        self._count(1)

    def __exit__(self, *_: object) -> None:
        self._count(-1)

    def _count(self, change: int) -> None:
        with self._lock:
            self.threads += change
            jax.config.update("jax_enable_compilation_cache", not self.threads)
            compilation_cache.reset_cache()


_JAX_CACHE_PAUSED, _SETTINGS = _Pause(), _Settings()


def _may_be_cached() -> bool:
    return jax.config.values["jax_enable_compilation_cache"] and jax.config.values["jax_compilation_cache_dir"]


@functools.cache
def _environment(device: hardware.Device) -> list[object]:
    """Returns all that a program depends on besides its arguments and JAX's settings."""
    # These are the imported versions, since a notebook may have installed others since.
    versions = [library.__version__ for library in (jax, jaxlib, flax, np)]
    flags = [os.environ.get(name) for name in ("XLA_FLAGS", "LIBTPU_INIT_ARGS")]
    processor = hardware.description([device]), hardware.cpu_info().get("flags"), hardware.cpu_info().get("Features")
    runtime = sys.version, device.id, device.client.platform_version, hardware.native_build([device])
    return [source.digest(), versions, flags, processor, runtime]
