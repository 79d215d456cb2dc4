"""Calls from a compiled program to Python, which work on any choice of JAX's backends.

JAX's own callbacks first copy their arguments to a CPU device, and so fail under `JAX_PLATFORMS=cuda` or `tpu`. This
primitive is lowered to the same operation, but hands over the NumPy arrays as they arrive.
"""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax._src import callback
from jax.extend import core
from jax.interpreters import mlir
from jaxtyping import Array

OnHost = Callable[..., np.ndarray]

_host_call = core.Primitive("mcsd_host_call")


def call_host(function: OnHost, result: jax.ShapeDtypeStruct, *operands: Array, is_pure: bool = True) -> Array:
    """Returns `function(*operands)`. On a mesh it is called once, with whole arrays, which it must not keep.

    Args:
        is_pure: whether the compiler may drop the call if its result is not used.
    """
    shaped = jax.core.ShapedArray(result.shape, result.dtype)
    return _host_call.bind(*operands, function=function, result=shaped, is_pure=is_pure)


def _result_and_effects(*_: object, result: jax.core.ShapedArray, is_pure: bool, **__: object) -> tuple[Any, Any]:
    # The effect of a debugging callback is one that JAX allows in every loop and branch.
    return result, set() if is_pure else jax.make_jaxpr(lambda: jax.debug.callback(print))().effects


def _call_at_once(*operands: Array, function: OnHost, **_: object) -> Array:
    return jax.device_put(function(*map(np.asarray, operands)))


def _lower(context: mlir.LoweringRuleContext, *operands: Any, function: OnHost, is_pure: bool, **_: object) -> Any:
    # JAX has no public name for the sharding that runs an operation on a mesh's first device alone.
    sharding = callback._callback_op_sharding(context.module_context.axis_context, None, context.avals_out)
    results, _token, _kept_alive = mlir.emit_python_callback(
        context,
        lambda *arrays: (function(*arrays),),
        None,
        list(operands),
        context.avals_in,  # type: ignore[arg-type]
        context.avals_out,
        has_side_effect=not is_pure,
        returns_token=False,
        sharding=sharding,
    )
    return results


_host_call.def_impl(_call_at_once)
_host_call.def_effectful_abstract_eval(_result_and_effects)
# On a TPU each call needs a channel of its own, so no two may share one lowering.
mlir.register_lowering(_host_call, _lower, cacheable=False)
