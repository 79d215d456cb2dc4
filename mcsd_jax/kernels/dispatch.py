"""One operation with two forms: a native kernel, and ordinary JAX for wherever that cannot go.

A custom call has no gradient, no batching or partitioning rule, and cannot be exported. Whether a program will need
those is unknown while it is traced, so the choice is a primitive, and each transformation makes it for itself.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend import core
from jax.interpreters import ad, batching, mlir
from jaxtyping import Array, PyTree

from mcsd_jax.kernels import native

Form = Callable[..., Any]

NATIVE_FLOATS = ("float32", "bfloat16", "float16")

_kernel = core.Primitive("mcsd_kernel")


def native_or(portable: Form, custom_call: Form, *operands: PyTree, on_tpu: Form | None = None) -> Array:
    """Returns `portable(*operands)`. A program for one CPU runs `custom_call` instead, and one for a TPU `on_tpu`.

    Pass every array as an operand, since these functions must not close over any.
    """
    leaves, structure = jax.tree.flatten(operands)
    traced = jax.make_jaxpr(portable)(*operands)
    return _kernel.bind(
        *leaves,
        portable=lambda *leaves: core.jaxpr_as_fun(traced)(*leaves)[0],
        custom_call=lambda *leaves: custom_call(*jax.tree.unflatten(structure, leaves)),
        on_tpu=on_tpu and (lambda *leaves: on_tpu(*jax.tree.unflatten(structure, leaves))),
        result=traced.out_avals[0],
    )


def _lower(
    context: mlir.LoweringRuleContext,
    *operands: Any,
    portable: Form,
    custom_call: Form,
    on_cpu: bool = False,
    **_: object,
) -> Any:
    module = context.module_context
    alone = getattr(module.axis_context, "num_devices", None) == 1
    is_native = on_cpu and alone and not module.lowering_parameters.for_export and native.load()
    return mlir.lower_fun(custom_call if is_native else portable, multiple_results=False)(context, *operands)


def _lower_for_tpu(
    context: mlir.LoweringRuleContext, *operands: Any, portable: Form, on_tpu: Form | None, **_: object
) -> Any:
    return mlir.lower_fun(on_tpu or portable, multiple_results=False)(context, *operands)


def _differentiate(primals: Sequence[Array], tangents: Sequence[Any], *, portable: Form, **_: object) -> Any:
    moving = {index: tangent for index, tangent in enumerate(tangents) if not isinstance(tangent, ad.Zero)}

    def of_moving(moved: dict[int, Array]) -> Array:
        return portable(*(moved.get(index, primal) for index, primal in enumerate(primals)))

    return jax.jvp(of_moving, ({index: primals[index] for index in moving},), (moving,))


def _batch(_: object, operands: Sequence[Array], axes: Sequence[int | None], **forms: Any) -> tuple[Array, int | None]:
    if all(axis is None for axis in axes):
        return _kernel.bind(*operands, **forms), None
    return jax.vmap(forms["portable"], tuple(axes))(*operands), 0


_kernel.def_impl(lambda *operands, portable, **_: portable(*operands))
_kernel.def_abstract_eval(lambda *_, result, **__: result)
mlir.register_lowering(_kernel, _lower)
mlir.register_lowering(_kernel, functools.partial(_lower, on_cpu=True), platform="cpu")
mlir.register_lowering(_kernel, _lower_for_tpu, platform="tpu")
ad.primitive_jvps[_kernel] = _differentiate
batching.fancy_primitive_batchers[_kernel] = _batch
