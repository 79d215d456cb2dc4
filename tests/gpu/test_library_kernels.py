"""What can be checked of the GPU's kernels with no GPU: our arithmetic around them, and that they compile."""

import re
import sys

import jax
import jax.numpy as jnp
import pytest

from mcsd_jax.kernels import trials
from mcsd_jax.kernels.grouped import grouped_linear
from mcsd_jax.kernels.products import linear
from mcsd_jax.kernels.quantized import bytes_of
from mcsd_jax.lab.bench.compile_only import Machine
from mcsd_jax.lab.bench.prediction import GPUS
from tests.kernels.on_trial import (
    LAYOUTS,
    attention_case,
    offered,
    quantized,
    shaped,
    worst_difference,
)

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(sys.version_info < (3, 12), reason="tokamax needs Python 3.12"),
]


@pytest.fixture
def through_xla(monkeypatch):
    """Gives our adapters the library's back end in plain XLA, which has the same interface."""
    from tokamax._src.ops.attention.base import DotProductAttention

    monkeypatch.setattr("mcsd_jax.kernels.gpu._attention", DotProductAttention)
    monkeypatch.setattr("mcsd_jax.kernels.gpu._RAGGED_DOT", "xla")


def experts_case(weight, rows):
    return (
        grouped_linear,
        shaped(rows, weight.shape[-1], dtype=jnp.float32),
        shaped(rows, dtype=jnp.int32),
        weight,
    )


@pytest.mark.usefixtures("through_xla")
@pytest.mark.parametrize(
    "case",
    [
        attention_case(),
        attention_case(batch=1, capacity=1280),
        attention_case(window=200, sinks=True, softcap=2.0, pending=3),
        experts_case(shaped(4, 24, 256), rows=9),
        experts_case(quantized("GPTQ", 4, 24, 256), rows=9),
    ],
    ids=[
        "attention",
        "a span for each tile",
        "window, sinks and soft cap",
        "experts",
        "quantised experts",
    ],
)
def test_the_adapters_equal_their_twins(case):
    assert worst_difference("gpu", *case) < trials.TOLERANCE / 2


def compiled(name, monkeypatch, operation, *shapes):
    machine = Machine(name)
    monkeypatch.setattr("jax.extend.backend.get_default_device", lambda: machine.devices[0])
    kernel = offered("gpu", operation, *shapes)
    device = jax.sharding.AbstractDevice(GPUS[name].name, GPUS[name].cores, "gpu")
    mesh = jax.sharding.AbstractMesh((), (), abstract_device=device)
    with jax.sharding.use_abstract_mesh(mesh), trials.usual_settings():
        # The library chooses its kernel while it is traced, so each GPU gets a new function.
        program = machine.compile(
            jax.jit(lambda *operands: kernel.run(*operands)).lower(*machine.holding(shapes))
        )
    assert re.search(r'custom_call_target="[^"]*(mosaic_gpu|triton)', program.as_text())
    return program.memory_analysis().temp_size_in_bytes


@pytest.mark.parametrize("name", ["H100", "A100", "L4"])
@pytest.mark.parametrize("batch", [1, 32])
def test_attention_compiles_and_stores_neither_scores_nor_a_copy_of_the_cache(
    name, batch, monkeypatch
):
    case = attention_case(batch=batch, heads=32, kv_heads=8, tokens=32, dim=128, capacity=8192)
    keys, _ = case[4].cached
    # A small batch has a copy of the queries and of the result for each span of the cache.
    assert compiled(name, monkeypatch, *case) < bytes_of(keys) * (0.75 if batch == 1 else 0.25)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_our_quantised_product_compiles_for_an_h100_and_writes_no_floats(layout, monkeypatch):
    weight = quantized(layout, 2, 14336, 4096)
    inputs = shaped(1, 32, 4096, dtype=jnp.float32)
    assert compiled("H100", monkeypatch, linear, inputs, weight) < bytes_of(weight.codes) / 2


def test_quantised_experts_compile_for_an_h100_and_are_not_copied(monkeypatch):
    weight = quantized("GPTQ", 128, 768, 2048)
    assert (
        compiled("H100", monkeypatch, *experts_case(weight, rows=256)) < bytes_of(weight.codes) / 2
    )


def test_16_bit_experts_compile_for_an_h100_and_are_copied_at_most_once(monkeypatch):
    weight = shaped(128, 768, 2048)
    assert compiled("H100", monkeypatch, *experts_case(weight, rows=4096)) < 1.1 * bytes_of(weight)
