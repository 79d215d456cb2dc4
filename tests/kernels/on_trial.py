"""The kernels that an operation puts on trial, and operands for them."""

import jax
import jax.numpy as jnp
import numpy as np

from mcsd_jax.kernels import trials
from mcsd_jax.kernels.attention import Earlier, attention
from mcsd_jax.kernels.quantized import Coding, Quantized

TWO_LEVELS = [(32, jnp.int8), (256, jnp.float16)]
# Each layout has its codes' type, their coding, and the group and type of each factor of the scales and the offsets.
LAYOUTS = {
    "rounded here": (jnp.int4, Coding(4), [(32, jnp.bfloat16)], [(32, jnp.bfloat16)]),
    "GPTQ": (jnp.int4, Coding(4), [(128, jnp.float16)], [(128, jnp.float16)]),
    "Q4_K": (jnp.int4, Coding(4), TWO_LEVELS, TWO_LEVELS),
    "Q6_K": (jnp.int8, Coding(6, 32), [(16, jnp.int8), (256, jnp.float16)], []),
    "FP8": (jnp.float8_e4m3fn, Coding(8), [(256, jnp.float32)], []),
}


def shaped(*shape, dtype=jnp.bfloat16):
    return jax.ShapeDtypeStruct(shape, dtype)


def quantized(layout, *shape):
    codes, coding, *kinds = LAYOUTS[layout]
    scales, offsets = (
        tuple(shaped(*shape[:-1], shape[-1] // group, dtype=dtype) for group, dtype in kind)
        for kind in kinds
    )
    return Quantized(
        scales, shaped(*shape, dtype=codes), coding, offsets, dtype=np.dtype(jnp.bfloat16)
    )


def offered(platform, operation, *shapes):
    """Returns the kernel that the operation offers for a platform, or None."""

    def kernels(jaxpr):
        for equation in jaxpr.eqns:
            yield from equation.params.get("on_trial", ())
            if equation.primitive.name == "jit":
                yield from kernels(equation.params["jaxpr"])

    return next(
        (each for each in kernels(jax.make_jaxpr(operation)(*shapes)) if each.platform == platform),
        None,
    )


def attention_case(
    *,
    batch=8,
    heads=4,
    kv_heads=2,
    tokens=5,
    dim=16,
    capacity=1024,
    pending=0,
    latent=0,
    sinks=False,
    **settings,
):
    """Returns attention with these settings, and the shapes of its operands."""
    dtype = settings.pop("dtype", jnp.bfloat16)

    def pair(*shape):
        return shaped(*shape, latent or dim, dtype=dtype), shaped(*shape, dim, dtype=dtype)

    indices = shaped(batch, tokens, dtype=jnp.int32), shaped(batch, dtype=jnp.int32)
    held = pair(2, batch, kv_heads, pending) if pending else None
    shapes = (
        shaped(batch, heads, tokens, dim + latent, dtype=jnp.float32),
        pair(batch, kv_heads, tokens),
        shaped(batch, tokens, pending + tokens, dtype=bool),
        Earlier(pair(batch, kv_heads, capacity), *indices, held, shaped(dtype=jnp.int32)),
        shaped(heads, dtype=jnp.float32) if sinks else None,
    )
    return lambda *operands: attention(
        *operands, **{"window": None, "softcap": None, **settings}
    ), *shapes


def worst_difference(platform, operation, *shapes):
    """Compares the operation's kernel with its twin, on the examples of its trial."""
    kernel = offered(platform, operation, *shapes)
    ours, twin = jax.jit(kernel.run), jax.jit(kernel.twin)
    return np.max(
        [trials.difference(ours(*each), twin(*each)) for each in kernel.examples(*shapes)]
    )
