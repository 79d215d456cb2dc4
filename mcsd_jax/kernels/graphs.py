"""The compiler option that puts whole loops in a CUDA graph.

Without it the host decides after each pass whether a loop goes on. So a call returns only when its loop has ended, and
the GPU idles for some milliseconds while the host launches the next one.
"""

import os
from collections.abc import Sequence

import jaxlib.version

from mcsd_jax.kernels import hardware

_OPTION = "xla_gpu_enable_command_buffer"
# The option replaces XLA's list of what a graph may hold, so this is that list with WHILE added.
_COMMANDS = "CONDITIONAL,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL,DYNAMIC_SLICE_FUSION,FUSION,WHILE"
_FIRST_JAXLIB = (0, 11)  # We have run loops in a graph on no earlier one.


def loop_options(devices: Sequence[hardware.Device]) -> dict[str, str]:
    """Returns the option for one NVIDIA GPU, unless the user's `XLA_FLAGS` sets it. A mesh gets none."""
    is_suited = len(devices) == 1 and hardware.is_nvidia(devices[0])
    is_ours_to_set = _OPTION not in os.environ.get("XLA_FLAGS", "")
    if is_suited and is_ours_to_set and jaxlib.version.__version_info__ >= _FIRST_JAXLIB:
        return {_OPTION: _COMMANDS}
    return {}
