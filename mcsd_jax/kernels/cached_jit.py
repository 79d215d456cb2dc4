"""`jax.jit` with compiled programs that are stored on disk, so that a later run neither traces nor compiles them.

JAX's own cache finds a program by its lowered text, and so has to trace it first. We find a program by what its trace
would depend on: the package's source, the libraries and their settings, the device, and the arguments' structure.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import cachetools
import jax

from mcsd_jax.kernels import hardware
from mcsd_jax.kernels.cache_settings import compiling_to_keep, trace_settings
from mcsd_jax.kernels.compile_progress import announce_compilation
from mcsd_jax.kernels.graphs import compile_with_loops
from mcsd_jax.kernels.program_files import load_program, program_path, save_program
from mcsd_jax.kernels.signatures import Signature

_MAX_PROGRAMS_IN_MEMORY = 128  # This limit is for each function.


class CachedJit:
    """`jax.jit` with compiled programs that are stored on disk, so that a later process need not trace them.

    The function must not be a closure, and all of its keyword arguments must be static.

    On a mesh, under a transformation, or with a user's own code in the arguments, this is plain `jax.jit`.

    Args:
        doing: the program's purpose, printed while it compiles. Leave this empty for a program that compiles quickly.
        flat: whether the function's first two arguments are a `Signature` and the list of leaves that it describes. A
            model is passed like this, so that its pytree is not flattened again at every call.
        graphs_loops: whether a stored program is compiled by `compile_with_loops`.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        static: Sequence[str] = (),
        *,
        doing: str = "",
        flat: bool = False,
        graphs_loops: bool = False,
        **options: Any,
    ) -> None:
        @functools.wraps(function)
        def traced(*arguments: Any, **settings: Any) -> Any:
            if doing:
                announce_compilation(doing)
            return function(*arguments, **settings)

        self._name = f"{function.__module__}.{function.__name__}"
        self._flat = flat
        self._graphs_loops = graphs_loops
        self._jit = functools.cache(
            lambda compiler_options: jax.jit(
                traced,
                static_argnums=(0,) if flat else (),
                static_argnames=static,
                compiler_options=dict(compiler_options),
                **options,
            )
        )
        self._programs: cachetools.LRUCache[object, jax.stages.Compiled | None] = (
            cachetools.LRUCache(_MAX_PROGRAMS_IN_MEMORY)
        )
        # The lock guards `_programs`, since one thread may compile ahead of time while another runs the ready programs.
        self._lock = threading.Lock()

    def __call__(self, *arguments: Any, **static: Any) -> Any:
        program = self._program(arguments, static)
        if program is None:
            return self._jitted(arguments)(*arguments, **static)
        return program(*self._runtime_arguments(arguments))

    def compiled(self, *arguments: Any, **static: Any) -> jax.stages.Compiled:
        """Compiles ahead of time, so that a later call compiles nothing. The arrays may be `ShapeDtypeStruct`s."""
        return self._program(arguments, static) or self.lower(*arguments, **static).compile()

    def lower(self, *arguments: Any, **static: Any) -> jax.stages.Lowered:
        return self._jitted(arguments).lower(*arguments, **static)

    def _jitted(self, arguments: tuple[Any, ...]) -> jax.stages.Wrapped:
        return self._jit(arguments[0].compiler_options if self._flat else ())

    def _runtime_arguments(self, arguments: tuple[object, ...]) -> tuple[object, ...]:
        """Returns the arguments that a compiled program takes, which do not include the static `Signature`."""
        return arguments[1:] if self._flat else arguments

    def _program(
        self, arguments: tuple[Any, ...], static: dict[str, object]
    ) -> jax.stages.Compiled | None:
        """Returns the compiled program for these arguments, or None if the call has to go through plain `jax.jit`."""
        settings = trace_settings()
        if settings is None or not jax.sharding.get_abstract_mesh().empty:
            return None
        signatures: tuple[Signature, ...]
        if self._flat:
            signatures = arguments[0], Signature.of(*jax.tree.flatten(arguments[2:]))
        else:
            signatures = (Signature.of(*jax.tree.flatten(arguments)),)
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
        path = program_path(self._name, signatures, static, settings, device)
        if path is None:
            return None
        inputs = jax.tree.structure((self._runtime_arguments(arguments), {}))
        program = load_program(path, inputs, device)
        if program is None:
            with compiling_to_keep(device.platform):
                lowered = self.lower(*arguments, **static)
                program = (
                    compile_with_loops(lowered, [device])
                    if self._graphs_loops
                    else lowered.compile()
                )
            save_program(path, program)
        return program
