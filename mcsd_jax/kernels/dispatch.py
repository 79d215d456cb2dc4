"""A JAX primitive that chooses between a fast kernel and the same operation in plain JAX.

A custom call has no gradient, no batching or partitioning rule, and cannot be exported. While a program is traced, we
cannot tell whether it will need those. So we bind a primitive, whose rules for differentiation, batching and lowering
each choose the implementation that they can use.
"""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend import core
from jax.interpreters import ad, batching, mlir
from jaxtyping import Array, PyTree

from mcsd_jax.kernels import native, trials

Form = Callable[..., Any]

NATIVE_FLOATS = ("float32", "bfloat16", "float16")

_kernel = core.Primitive("mcsd_kernel")


def native_or(
    portable: Form,
    custom_call: Form,
    *operands: PyTree,
    on_tpu: Form | None = None,
    on_trial: Sequence[trials.Kernel] = (),
    transposed: Form | None = None,
) -> Array:
    """Returns `portable(*operands)`, computed by the fastest implementation that the program can use.

    Pass every array as an operand, since these functions must not close over any.

    Args:
        portable: the operation in plain JAX.
        custom_call: calls our C++ kernel. It replaces `portable` in a program for a single CPU device.
        on_tpu: replaces `portable` in a program for a TPU.
        on_trial: GPU or TPU kernels to test against `portable`. One that agrees with it and is faster on this device is
            preferred to all the above.
        transposed: for an operation that is linear in its first operand, `transposed(cotangent, *other_operands)` is
            the backward pass. It is used when no other operand needs a gradient; otherwise JAX differentiates
            `portable`.
    """
    leaves, structure = jax.tree.flatten(operands)
    traced = jax.make_jaxpr(portable)(*operands)
    return _kernel.bind(
        *leaves,
        portable=lambda *leaves: core.jaxpr_as_fun(traced)(*leaves)[0],
        custom_call=_of_leaves(custom_call, structure),
        on_tpu=on_tpu and _of_leaves(on_tpu, structure),
        on_trial=tuple(on_trial),
        transposed=transposed and _of_leaves(transposed, structure),
        structure=structure,
        result=traced.out_avals[0],
    )


def _of_leaves(form: Form, structure: jax.tree_util.PyTreeDef) -> Form:
    return lambda *leaves: form(*jax.tree.unflatten(structure, leaves))


def _lower(
    context: mlir.LoweringRuleContext,
    *operands: Any,
    platform: str | None,
    portable: Form,
    custom_call: Form,
    on_tpu: Form | None,
    on_trial: Sequence[trials.Kernel],
    structure: jax.tree_util.PyTreeDef,
    **_: object,
) -> Any:
    def lowered(form: Form) -> Any:
        return mlir.lower_fun(form, multiple_results=False)(context, *operands)

    module = context.module_context
    runs_here = not module.lowering_parameters.for_export
    for kernel in on_trial:
        if runs_here and kernel.platform == platform:
            # A kernel that worked when tested alone may still fail to lower inside the caller's program. We then fall
            # back on plain JAX.
            with contextlib.suppress(Exception), trials.usual_settings():
                if winner := _winner(kernel, context, structure):
                    return lowered(_of_leaves(winner, structure))
    if platform == "cpu" and runs_here and _is_alone(module) and native.load():
        return lowered(custom_call)
    return lowered(on_tpu if platform == "tpu" and on_tpu else portable)


def _winner(
    kernel: trials.Kernel, context: mlir.LoweringRuleContext, structure: jax.tree_util.PyTreeDef
) -> Form | None:
    """Returns the function that runs `kernel`, if that matches and outruns plain JAX on this device, or else None.

    On a mesh, the kernel is tested on the shapes of one shard, and is returned inside a `shard_map`.
    """
    module = context.module_context
    device = jax.local_devices()[0]
    # A program may be lowered for a device that this machine lacks, and then we cannot test the kernel.
    if module.backend is not device.client or device.platform != kernel.platform:
        return None
    if not kernel.runs_on(device):
        return None
    types: Sequence[Any] = context.avals_in
    if any(each.dtype.itemsize == 8 for each in types):  # Kernels are traced without 64-bit types.
        return None
    shapes = jax.tree.unflatten(
        structure, [jax.ShapeDtypeStruct(each.shape, each.dtype) for each in types]
    )
    if _is_alone(module) or _is_in_shard_map(module):
        return kernel.run if trials.wins(kernel, shapes, device) else None
    if kernel.shardings is None:
        return None
    shards = jax.tree.map(
        lambda whole, by: whole.update(shape=by.shard_shape(whole.shape)), shapes, kernel.shardings
    )
    if not trials.wins(kernel, shards, device):
        return None
    specs = jax.tree.map(lambda sharding: sharding.spec, kernel.shardings)
    return jax.shard_map(
        kernel.run,
        mesh=kernel.shardings[0].mesh,
        in_specs=specs,
        out_specs=specs[0],
        check_vma=False,
    )


def _is_alone(module: mlir.ModuleContext) -> bool:
    """Returns whether the program is being lowered for exactly one device."""
    return getattr(module.axis_context, "num_devices", None) == 1


def _is_in_shard_map(module: mlir.ModuleContext) -> bool:
    """Returns whether we are inside a `shard_map` over every axis of the mesh, so that operands are local shards."""
    axes: Any = module.axis_context
    return hasattr(axes, "manual_axes") and set(axes.manual_axes) == set(axes.mesh.axis_names)


def _differentiate(
    primals: Sequence[Array], tangents: Sequence[Any], **forms: Any
) -> tuple[Array, Array]:
    moving = {
        index: tangent for index, tangent in enumerate(tangents) if not isinstance(tangent, ad.Zero)
    }
    if forms["transposed"] and list(moving) == [0]:
        return _kernel.bind(*primals, **forms), _kernel.bind(moving[0], *primals[1:], **forms)

    def of_moving(moved: dict[int, Array]) -> Array:
        return forms["portable"](
            *(moved.get(index, primal) for index, primal in enumerate(primals))
        )

    return jax.jvp(of_moving, ({index: primals[index] for index in moving},), (moving,))


def _transpose(
    cotangent: Any, first: ad.UndefinedPrimal, *others: Array, **forms: Any
) -> list[Array | None]:
    gradient = forms["transposed"](ad.instantiate_zeros(cotangent), *others)
    return [gradient.astype(first.aval.dtype), *[None] * len(others)]


def _batch(
    _: object, operands: Sequence[Array], axes: Sequence[int | None], **forms: Any
) -> tuple[Array, int | None]:
    if all(axis is None for axis in axes):
        return _kernel.bind(*operands, **forms), None
    return jax.vmap(forms["portable"], tuple(axes))(*operands), 0


_kernel.def_impl(lambda *operands, portable, **_: portable(*operands))
_kernel.def_abstract_eval(lambda *_, result, **__: result)
mlir.register_lowering(_kernel, functools.partial(_lower, platform=None))
mlir.register_lowering(_kernel, functools.partial(_lower, platform="cpu"), platform="cpu")
mlir.register_lowering(_kernel, functools.partial(_lower, platform="gpu"), platform="cuda")
mlir.register_lowering(_kernel, functools.partial(_lower, platform="tpu"), platform="tpu")
ad.primitive_jvps[_kernel] = _differentiate
ad.primitive_transposes[_kernel] = _transpose
batching.fancy_primitive_batchers[_kernel] = _batch
