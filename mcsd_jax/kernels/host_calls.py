"""Calls from a compiled program to Python, by which `check_drafter` sees the tokens that a drafter samples in its loop.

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


def call_host(function: OnHost, result: jax.ShapeDtypeStruct, *operands: Array) -> Array:
    """Calls a Python `function` from inside a compiled program, even if its result is never used.

    On a mesh the function is called once, with the unsharded arrays. It must not keep them, since XLA reuses their
    memory.
    """
    return _host_call.bind(
        *operands, function=function, result=jax.core.ShapedArray(result.shape, result.dtype)
    )


def _result_and_effects(*_: object, result: jax.core.ShapedArray, **__: object) -> tuple[Any, Any]:
    # JAX drops an unused call unless it has a side effect. We borrow the effect of `jax.debug.callback`, which is
    # allowed inside every loop and branch.
    return result, jax.make_jaxpr(lambda: jax.debug.callback(print))().effects


def _call_at_once(*operands: Array, function: OnHost, **_: object) -> Array:
    return jax.device_put(function(*map(np.asarray, operands)))


def _lower(context: mlir.LoweringRuleContext, *operands: Any, function: OnHost, **_: object) -> Any:
    # JAX has no public name for the sharding that runs an operation on a mesh's first device alone.
    sharding = callback._callback_op_sharding(
        context.module_context.axis_context, None, context.avals_out
    )
    results, _token, _kept_alive = mlir.emit_python_callback(
        context,
        lambda *arrays: (function(*arrays),),
        None,
        list(operands),
        context.avals_in,  # type: ignore[arg-type]
        context.avals_out,
        has_side_effect=True,
        returns_token=False,
        sharding=sharding,
    )
    return results


_host_call.def_impl(_call_at_once)
_host_call.def_effectful_abstract_eval(_result_and_effects)
# On a TPU each callback needs a communication channel of its own, so JAX must not reuse one call's lowering for
# another.
mlir.register_lowering(_host_call, _lower, cacheable=False)
