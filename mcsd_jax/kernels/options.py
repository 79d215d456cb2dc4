"""The options that XLA needs for a model. They can be given only to the outermost `jit` of a program."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.extend
import jaxlib.version
from jaxtyping import PyTree

from mcsd_jax.kernels import hardware
from mcsd_jax.kernels.fused import is_fusable
from mcsd_jax.kernels.quantized import Quantized

Options = dict[str, bool | int]

# These let XLA dequantise a weight inside its matmul. The second option affects every matmul in the program, so we set
# them only for models with quantised weights.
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
    """Like `jax.jit`, but compiles with the `compiler_options` of the model that is the function's first argument.

    Inside another `jit` or transformation it passes no options, since JAX allows them only on the outermost `jit`.
    """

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
    """Returns whether we are inside `jit`, `grad` or the like. This also works when no argument is a tracer."""
    with jax.core.eval_context():
        untraced = jax.extend.core.get_opaque_trace_state()
    return jax.extend.core.get_opaque_trace_state() != untraced


def _is_quantized(leaf: object) -> bool:
    return isinstance(leaf, Quantized)
