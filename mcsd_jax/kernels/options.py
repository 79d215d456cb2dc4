"""The options that XLA needs for a model. They can be given only to the outermost `jit` of a program."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.extend
import jaxlib.version
from jaxtyping import PyTree

from mcsd_jax.kernels import hardware
from mcsd_jax.kernels.products import is_fusable
from mcsd_jax.kernels.quantized import Quantized

Options = dict[str, bool | int]

# The second option applies to every product in a program, so only programs that need the first get them.
_FUSING_QUANTIZED: Options = {
    "xla_gpu_experimental_enable_subchannel_dequantisation_fusion": True,
    "xla_gpu_experimental_force_split_k": 1,
}
_FIRST_JAXLIB = (0, 10, 2)  # An earlier one may not know these options, and would raise.


def compiler_options(model: PyTree) -> Options:
    """Returns what your own `jax.jit` needs, as its `compiler_options`, to run this model fast on its devices.

    It is empty unless the model has quantised weights on a GPU. Without the options the results are the same, but a
    tree is scored more slowly. For a target and a draft, pass both in a tuple.
    """
    weights = [
        leaf for leaf in jax.tree.leaves(model, is_leaf=_is_quantized) if _is_quantized(leaf)
    ]
    sharding = next(
        (getattr(weight.codes, "sharding", None) for weight in weights if is_fusable(weight)), None
    )
    if sharding is None or jaxlib.version.__version_info__ < _FIRST_JAXLIB:
        return {}
    return dict(_FUSING_QUANTIZED) if hardware.has_triton(next(iter(sharding.device_set))) else {}


def jit_with_options(function: Callable[..., Any], **settings: Any) -> Callable[..., Any]:
    """Like `jax.jit`, but a call that is not inside another trace gets the options for its first argument."""

    @functools.cache
    def jitted(*options: tuple[str, bool | int]) -> Callable[..., Any]:
        return jax.jit(function, compiler_options=dict(options), **settings)

    @functools.wraps(function)
    def call(model: PyTree, *arguments: Any) -> Any:
        is_outermost = jax.default_backend() == "gpu" and not _is_tracing()
        options = compiler_options(model) if is_outermost else {}
        return jitted(*options.items())(model, *arguments)

    return call


def _is_tracing() -> bool:
    """Returns whether a transformation is under way, even if it has traced none of a call's arguments."""
    with jax.core.eval_context():
        untraced = jax.extend.core.get_opaque_trace_state()
    return jax.extend.core.get_opaque_trace_state() != untraced


def _is_quantized(leaf: object) -> bool:
    return isinstance(leaf, Quantized)
