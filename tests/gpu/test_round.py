"""The round as XLA's GPU compiler builds it, at Llama-3-8B's widths with two layers. `make gpu` runs these."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mcsd_jax as mcsd
from mcsd_jax.kernels.products import linear
from mcsd_jax.kernels.quantized import Coding, Quantized, bytes_of
from mcsd_jax.lab.bench.compile_only import (
    Machine,
    counted,
    engine_loop,
    engine_prefill,
    llama_with_dflash,
    planned_bytes,
)
from mcsd_jax.lab.bench.prediction import GPUS, predict_round

pytestmark = pytest.mark.gpu

LAYERS, LEVELS = 2, 8
TREE = mcsd.Plan(tree=f"dynamic:size=32,depth={LEVELS},beam=8", verifier="coupled", min_depth=1)
PLAIN = mcsd.Plan(verifier="coupled")
CACHE_BYTES_PER_TOKEN = 2 * 8 * 128 * 2  # This is for one layer.


def predicted(program, machine, model, *, levels=LEVELS, filters=False):
    return predict_round(
        program.as_text(),
        GPUS[machine.gpu],
        vocab_size=model.vocab_size,
        levels=levels,
        filters=filters,
    )


def matrix_bytes(model):
    return bytes_of(
        {path: weight for path, weight in model.weights.items() if path != "embedding.weight"}
    )


def assert_our_count_covers(loop, model, drafter, plan, **sizes):
    weights, ours = counted(model, drafter, plan, **sizes)
    assert 1 <= (weights + ours.batch + ours.round) / planned_bytes(loop) <= 1.2


def test_a_large_batch_on_an_h100_copies_no_cache_and_never_waits():
    machine, rows, capacity = Machine("H100"), 32, 8192
    model, drafter = llama_with_dflash(machine, layers=LAYERS)
    loop = engine_loop(machine, model, drafter, TREE, batch_size=rows, capacity=capacity)
    usual, filtered = (
        predicted(loop, machine, model, filters=filters) for filters in (False, True)
    )
    one_layer = rows * capacity * CACHE_BYTES_PER_TOKEN
    logits = rows * 32 * model.vocab_size * 4

    assert usual.by_part["cache"].bytes_moved < one_layer / 4
    assert usual.total.bytes_moved < 48e9
    assert usual.by_part["passes over the vocabulary"].bytes_moved < 24 * logits
    assert 0 < filtered.total.seconds - usual.total.seconds < 5e-3
    assert filtered.total.waits == 0
    assert loop.memory_analysis().temp_size_in_bytes < 4.5 * one_layer
    assert_our_count_covers(loop, model, drafter, TREE, batch_size=rows, capacity=capacity)


def test_a_4_bit_tree_on_an_a100_reads_only_its_codes():
    machine = Machine("A100")
    model, drafter = llama_with_dflash(machine, layers=LAYERS, bits=4)
    loop = engine_loop(machine, model, drafter, TREE, batch_size=1, capacity=512)
    cost = predicted(loop, machine, model)
    read = matrix_bytes(model) + bytes_of(model.weights["output.weight"]) + bytes_of(drafter)

    assert cost.by_part["matrix products"].bytes_moved < 1.25 * read
    assert cost.total.kernels < 400
    assert cost.total.waits == 0
    assert loop.memory_analysis().temp_size_in_bytes < 0.25e9
    assert_our_count_covers(loop, model, drafter, TREE, batch_size=1, capacity=512)


def test_a_plain_4_bit_step_on_a_t4_writes_no_matrix_as_floats():
    machine = Machine("T4")
    model, drafter = llama_with_dflash(machine, layers=LAYERS, bits=4)
    assert mcsd.compiler_options(model) == {}, "a T4 has no Triton"
    loop = engine_loop(machine, model, drafter, PLAIN, batch_size=1, capacity=4096)
    cost = predicted(loop, machine, model)

    assert cost.total.bytes_moved < 1.3 * matrix_bytes(model)
    assert cost.total.waits == 0
    assert loop.memory_analysis().temp_size_in_bytes < 0.05e9


def test_our_count_covers_a_prefill_on_an_l4():
    machine = Machine("L4")
    model, drafter = llama_with_dflash(machine, layers=LAYERS)
    weights, ours = counted(model, drafter, TREE, batch_size=1, capacity=4096)
    program = engine_prefill(machine, model, drafter, capacity=4096)
    # A prefill leaves many weights unread, such as the output layer, so only the rest is compared.
    temporaries = program.memory_analysis().temp_size_in_bytes
    assert temporaries <= ours.prefill <= temporaries + weights / 5


def test_generates_defaults_on_an_l4_copy_no_cache():
    machine, rows, width = Machine("L4"), 4, 1792
    model, drafter = llama_with_dflash(machine, layers=LAYERS)

    def answer(model, drafter, tokens, key):
        return mcsd.generate(model, drafter, tokens, key=key).tokens

    arguments = machine.holding((np.zeros((rows, width), np.int32), jax.random.key(0)))
    program = machine.compile(jax.jit(answer).lower(model, drafter, *arguments))
    cost = predicted(program, machine, model, levels=3)
    read = matrix_bytes(model) + bytes_of(model.weights["output.weight"]) + bytes_of(drafter)

    # A copy that XLA adds has no line of source, and so counts as "other". Copying one layer's keys would break this.
    assert (
        cost.by_part["cache"] + cost.by_part["other"]
    ).bytes_moved < rows * width * CACHE_BYTES_PER_TOKEN
    assert cost.by_part["matrix products"].bytes_moved < 1.25 * read
    assert (
        cost.by_part["passes over the vocabulary"].bytes_moved
        < 24 * rows * 32 * model.vocab_size * 4
    )
    assert cost.total.bytes_moved < 8.5e9
    # Under the default rule, drafting and verifying each have one loop.
    assert cost.total.waits <= 2 * (3 + 1)
    assert program.memory_analysis().temp_size_in_bytes < 1e9


def test_a_layer_on_a_mesh_has_two_collectives_and_gathers_no_cache():
    machine, rows, capacity = Machine("H100", count=4), 8, 2048
    model, drafter = llama_with_dflash(machine, layers=LAYERS)
    cost = predicted(
        engine_loop(machine, model, drafter, PLAIN, batch_size=rows, capacity=capacity),
        machine,
        model,
    )

    # The embedding and the logits have one each.
    assert 0 < cost.total.collectives <= 2 * LAYERS + 2
    assert (
        cost.total.bytes_moved
        < 1.3 * (matrix_bytes(model) + LAYERS * rows * capacity * CACHE_BYTES_PER_TOKEN) / 4
    )
    assert cost.total.waits == 0


ROWS, COLUMNS = 14336, 4096


def layout(codes, coding, scales, offsets=()):
    def factors(kinds):
        return tuple(
            jax.ShapeDtypeStruct((ROWS, COLUMNS // group), dtype) for group, dtype in kinds
        )

    codes = jax.ShapeDtypeStruct((ROWS, COLUMNS), codes)
    return Quantized(factors(scales), codes, coding, factors(offsets), dtype=np.dtype(jnp.bfloat16))


TWO_LEVELS = [(32, jnp.int8), (256, jnp.float16)]
LAYOUTS = {
    "GPTQ, AWQ, MLX": layout(jnp.int4, Coding(4), [(128, jnp.float16)], [(128, jnp.float16)]),
    "Q4_0": layout(jnp.int4, Coding(4, 8), [(32, jnp.float16)]),
    "Q4_K": layout(jnp.int4, Coding(4), TWO_LEVELS, TWO_LEVELS),
    "Q6_K": layout(jnp.int8, Coding(6, 32), [(16, jnp.int8), (256, jnp.float16)]),
    "Q8_0": layout(jnp.int8, Coding(8), [(32, jnp.float16)]),
    "int8": layout(jnp.int8, Coding(8), [(COLUMNS, jnp.bfloat16)]),
    "FP8": layout(jnp.float8_e4m3fn, Coding(8), [(128, jnp.float32)]),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_quantised_product_in_a_loop_writes_no_floats(name):
    machine = Machine("H100")
    weight, inputs = machine.holding(
        (LAYOUTS[name], jax.ShapeDtypeStruct((1, 32, COLUMNS), jnp.float32))
    )

    @functools.partial(jax.jit, compiler_options=mcsd.compiler_options(weight))
    def repeated(weight, inputs):
        def step(inputs):
            return linear(inputs, weight).reshape(1, 32, -1, COLUMNS // 2).sum(2).repeat(2, -1)

        return jax.lax.while_loop(lambda inputs: inputs[0, 0, 0] > 0, step, inputs)

    program = machine.compile(repeated.lower(weight, inputs))
    cost = predict_round(program.as_text(), GPUS["H100"], vocab_size=ROWS, levels=1).total
    # As floats it would add 4 bytes for each weight.
    assert cost.bytes_moved < bytes_of(weight) + 0.7 * ROWS * COLUMNS
