"""Compiles a program with its loops inside a CUDA graph, where that is safe.

Otherwise the host decides after each pass whether a loop goes on. A call then returns only when its loop has ended, and
the GPU idles for some milliseconds while the host launches the next one.
"""

import os
import re
from collections.abc import Collection

import jax
import jaxlib.version

from mcsd_jax.kernels import hardware

_OPTION = "xla_gpu_enable_command_buffer"
# The option replaces XLA's list of what a graph may hold, so this is that list with WHILE added.
_COMMANDS = "CONDITIONAL,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL,DYNAMIC_SLICE_FUSION,FUSION,WHILE"
_FIRST_JAXLIB = (0, 11, 2)


def compile_with_loops(
    lowered: jax.stages.Lowered, devices: Collection[hardware.Device]
) -> jax.stages.Compiled:
    """Like `lowered.compile()`, for a program that is launched again and again."""
    if _suits(devices):
        program = lowered.compile({_OPTION: _COMMANDS})
        if _is_ordered(program.as_text()):
            return program
    return lowered.compile()


def _suits(devices: Collection[hardware.Device]) -> bool:
    """XLA leaves loops out of graphs by default, so we put them in only where we have run that: on one Hopper GPU."""
    return (
        len(devices) == 1
        and all(map(hardware.is_hopper, devices))
        and jaxlib.version.__version_info__ >= _FIRST_JAXLIB
        and _OPTION not in os.environ.get("XLA_FLAGS", "")
    )


def _is_ordered(module: str | None) -> bool:
    """Returns whether the condition of every loop in this compiled HLO runs a kernel.

    In a graph, a loop waits only for its condition's kernels. A condition that just reads a flag, as in `update_if`,
    has none. That loop and all that follows it then start too early, and give wrong results with no error.
    """
    if not module:
        return False
    computations = dict(re.findall(r"^%(\S+) \([^\n]*\n(.*?)^\}", module, re.MULTILINE | re.DOTALL))
    conditions = re.findall(r"\bcondition=%?([\w.\-]+)", module)
    return all(re.search(r" (fusion|compare)\(", computations.get(name, "")) for name in conditions)
