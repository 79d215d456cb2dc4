"""Tests each of our GPU or TPU kernels against its plain JAX version, for correctness and speed, at realistic sizes.

`kernels/trials.py` calls such a test a trial.
"""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from mcsd_jax.kernels import hardware, trials
from mcsd_jax.kernels.attention import Earlier, attention
from mcsd_jax.kernels.grouped import grouped_linear
from mcsd_jax.kernels.platforms import ACCELERATOR
from mcsd_jax.kernels.products import linear
from mcsd_jax.kernels.quantized import Coding, Quantized
from mcsd_jax.lab.bench.summary import format_table
from mcsd_jax.models.architecture import Architecture

_CAPACITY = 8192
_BATCH = 8
# The experts' matmul is tested at Qwen3-30B-A3B's sizes: its number of experts, their width and the model's width. A
# token goes to 8 experts.
_EXPERTS = 128, 768, 2048
_CHOSEN_EXPERTS = 8


def hold_trials(architecture: Architecture, nodes: int) -> dict[str, Any]:
    """Tests our custom kernels against XLA's code on this device, at a model's sizes, and returns the `verdicts`.

    If this device can run no such trial, the result's `obstacle` says why.
    """
    device = jax.local_devices()[0]
    dtype = hardware.fastest_dtype([device], "bfloat16", 0, overflows_float16=False)
    obstacle: str | None = "they are for a GPU or a TPU"
    if device.platform != "cpu":
        obstacle = trials.conditions(device).obstacle
    if not obstacle:
        for operation, *shapes in _calls(architecture, nodes, jnp.dtype(dtype)):
            # Lowering is enough: a custom kernel is tested against XLA's code when a program that uses it is lowered.
            jax.jit(operation).lower(*shapes)
    return {
        "obstacle": obstacle,
        "lacks_library": not trials.suits_library(device),
        "verdicts": [verdict._asdict() for verdict in trials.verdicts()],
    }


def _calls(architecture: Architecture, nodes: int, dtype: jnp.dtype) -> Iterator[tuple[Any, ...]]:
    """Yields each operation to test, followed by the shapes of its operands: attention, a 4-bit matmul, and the
    experts' matmul.

    An operation that has no custom kernel for this device is yielded too, but nothing is tested for it.
    """
    shaped = jax.ShapeDtypeStruct

    def attending(batch: int, tokens: int) -> tuple[Callable[..., jax.Array], *tuple[Any, ...]]:
        def keys_and_values(positions: int) -> tuple[jax.ShapeDtypeStruct, jax.ShapeDtypeStruct]:
            keys = shaped((batch, architecture.kv_heads, positions, architecture.head_dim), dtype)
            return keys, keys

        firsts = shaped((batch, tokens), jnp.int32)
        lengths = shaped((batch,), jnp.int32)
        layer = shaped((), jnp.int32)
        return (
            functools.partial(attention, window=None, softcap=None),
            shaped((batch, architecture.heads, tokens, architecture.head_dim), jnp.float32),
            keys_and_values(tokens),
            shaped((batch, tokens, tokens), bool),
            Earlier._make([keys_and_values(_CAPACITY), firsts, lengths, None, layer]),
        )

    def at_4_bits(shape: tuple[int, ...], group: int) -> Quantized:
        factors = (shaped((*shape[:-1], max(shape[-1] // group, 1)), dtype),)
        return Quantized(factors, shaped(shape, jnp.int4), Coding(4), factors, dtype=dtype)

    yield attending(1, nodes)
    yield attending(_BATCH, 1)
    yield attending(_BATCH, nodes)
    yield attending(1, ACCELERATOR.prefill_chunk(1))
    width = architecture.width
    for tokens in (1, nodes):
        yield linear, shaped((1, tokens, width), jnp.float32), at_4_bits((4 * width, width), 32)
    rows = nodes * _CHOSEN_EXPERTS
    for weight in (shaped(_EXPERTS, dtype), at_4_bits(_EXPERTS, 128)):
        yield (
            grouped_linear,
            shaped((rows, _EXPERTS[2]), jnp.float32),
            shaped((rows,), jnp.int32),
            weight,
        )


def format_trials(found: Mapping[str, Any]) -> str:
    if found["obstacle"]:
        return f"No kernel was tried: {found['obstacle']}."
    rows = [
        [
            *(verdict[field] for field in ("kernel", "operands", "outcome")),
            *(
                format_milliseconds(verdict[field], digits=3)
                for field in ("seconds", "twin_seconds")
            ),
            verdict["detail"],
        ]
        for verdict in found["verdicts"]
    ]
    header = ["kernel", "operands", "trial", "ms", "plain JAX's ms", "detail"]
    notes = ["A kernel serves only where it won."]
    if found.get("lacks_library"):
        notes.append("For attention's and the experts' kernels, install mcsd-jax[gpu-kernels].")
    return format_table(header, rows, notes)


def format_milliseconds(seconds: float | None, digits: int = 2) -> str:
    return "-" if seconds is None else f"{1e3 * seconds:.{digits}f}"
