"""The quantised weight, and products with it."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mcsd_jax.kernels import products
from mcsd_jax.kernels.fused import fusable_product, is_fusable, summed_products
from mcsd_jax.kernels.grouped import grouped_linear
from mcsd_jax.kernels.products import linear, look_up
from mcsd_jax.kernels.quantized import PANEL, Coding, Quantized
from mcsd_jax.loading.checksums import checksum
from mcsd_jax.loading.identity import weights_digest
from mcsd_jax.loading.quantized.base import DOUBLED_E2M1

CODINGS = [
    Coding(4),
    Coding(3, 4),
    Coding(5),
    Coding(6, 32),
    Coding(8),
    Coding(8, -128),
    DOUBLED_E2M1,
]


def random_weight(coding, shape, groups, *, has_offsets=True, shuffled=False, dtype=jnp.bfloat16):
    """With its floats, worked out column by column."""
    random, width = np.random.default_rng(0), shape[-1]
    codes = random.integers(2**coding.bits, size=shape, dtype=np.uint8)
    fine, offsets = (
        random.standard_normal((*shape[:-1], groups)).astype(each)
        for each in (jnp.float8_e4m3fn, np.float16)
    )
    coarse, group_of = (
        random.random((*shape[:-1], 1), np.float32) / coding.largest,
        np.arange(width) * groups // width,
    )
    values = np.array(coding.table)[codes] if coding.table else np.int64(codes.view(np.int8))
    floats = (values - coding.zero) * np.float64(fine)[
        ..., group_of
    ] * coarse - has_offsets * offsets[..., group_of]
    order = (
        np.broadcast_to(random.permutation(width).astype(np.int32), (*shape[:-2], 1, width))
        if shuffled
        else None
    )
    weight = Quantized.of(
        codes,
        coding,
        (fine, coarse),
        offsets=(offsets,) * has_offsets,
        order=order,
        dtype=np.dtype(dtype),
    )
    return weight, floats[..., order.reshape(-1, width)[0].argsort()] if shuffled else floats


@given(
    coding=st.sampled_from(CODINGS),
    rows=st.sampled_from([(1,), (16,), (37,), (2, 5), (3, 32)]),
    groups=st.integers(1, 3),
    size=st.sampled_from([1, 6, 16, 32, 48]),
    has_offsets=st.booleans(),
    shuffled=st.booleans(),
)
def test_no_arrangement_changes_a_weight(coding, rows, groups, size, has_offsets, shuffled):
    weight, floats = random_weight(
        coding, (*rows, groups * size), groups, has_offsets=has_offsets, shuffled=shuffled
    )
    in_panels, ways = weight.arranged(PANEL), 2 - size % 2
    assert in_panels.panel == (PANEL if size % 16 == 0 else 1)
    for each in (weight, in_panels, in_panels.arranged(1), weight.divisible(ways)):
        assert each.shape == floats.shape
        np.testing.assert_allclose(each.dequantized(), floats, rtol=1e-5, atol=1e-6)
    assert all(
        array.shape[-1] == 1 or array.shape[-1] % ways == 0
        for array in jax.tree.leaves(weight.divisible(ways))
    )
    np.testing.assert_allclose(
        in_panels.first_rows(19).dequantized(), floats[..., :19, :], rtol=1e-5, atol=1e-6
    )


@pytest.mark.parametrize(("dtype", "error"), [(jnp.float32, 1e-5), (jnp.bfloat16, 0.02)])
@settings(max_examples=5)
@given(
    coding=st.sampled_from(CODINGS),
    rows=st.sampled_from([(37,), (2, 21)]),
    tokens=st.sampled_from([1, 9]),
    shuffled=st.booleans(),
)
def test_product_equals_that_with_the_floats(jit, dtype, error, coding, rows, tokens, shuffled):
    weight, floats = random_weight(
        coding, (*rows, 96), 3, shuffled=shuffled and len(rows) == 1, dtype=dtype
    )
    inputs = np.random.default_rng(1).standard_normal((2, tokens, 96), np.float32)
    expected = np.tensordot(inputs, floats, (-1, -1))
    np.testing.assert_allclose(
        jit(linear)(inputs, weight.arranged(PANEL)), expected, atol=2 * error * expected.std()
    )


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="only a CPU holds weights in panels")
@pytest.mark.parametrize("coding", [Coding(5, 16), Coding(6, 32)])
def test_codes_of_five_and_six_bits_stay_at_their_size_in_panels(coding):
    weight, floats = random_weight(coding, (32, 256), 16)
    in_panels = weight.arranged(PANEL)
    inputs = np.random.default_rng(1).standard_normal((1, 19, 256), np.float32)
    together = linear(inputs, in_panels)

    assert in_panels.codes.nbytes == 32 * 256 * coding.bits // 8
    assert in_panels.kind == weight.kind
    assert (checksum(in_panels), weights_digest(in_panels)) == (
        checksum(weight),
        weights_digest(weight),
    )
    np.testing.assert_allclose(look_up(in_panels, np.array([31, 4])), floats[[31, 4]], atol=1e-5)
    np.testing.assert_allclose(together, inputs @ floats.T, atol=0.04 * together.std())
    np.testing.assert_allclose(linear(inputs[:, :3], in_panels), together[:, :3], atol=1e-4)


def test_each_row_meets_only_its_own_quantised_expert(jit):
    weight, floats = random_weight(Coding(4), (4, 19, 64), 2, shuffled=True, dtype=jnp.float32)
    inputs, experts = (
        np.random.default_rng(1).standard_normal((7, 64), np.float32),
        np.array([0, 0, 0, 2, 3, 3, 3]),
    )
    inputs[1] = 0
    expected = np.einsum("ri,roi->ro", inputs, floats[experts])
    np.testing.assert_allclose(
        jit(grouped_linear)(inputs, experts, weight.arranged(PANEL)), expected, atol=1e-4
    )


@pytest.mark.parametrize("panel", [1, PANEL])
def test_rows_are_looked_up_in_any_arrangement(panel):
    (weight, floats), indices = (
        random_weight(DOUBLED_E2M1, (37, 32), 2, shuffled=True),
        np.array([[0, 36, 17], [16, 5, 99]]),
    )
    np.testing.assert_allclose(
        look_up(weight.arranged(panel), indices), floats[indices.clip(max=36)], atol=1e-5
    )


def test_a_tokens_result_is_the_same_to_the_bit_beside_any_others(kernels):
    weight = random_weight(Coding(4), (40, 128), 4)[0].arranged(PANEL)
    inputs = (
        np.random.default_rng(1).standard_normal((1, 19, 128), np.float32)
        * np.logspace(-3, 3, 19)[:, None]
    )
    together = linear(inputs := np.float32(inputs), weight)
    for some in (slice(0, 1), slice(4, 9), slice(11, 19)):
        np.testing.assert_array_equal(linear(inputs[:, some], weight), together[:, some])


def test_gradients_reach_the_inputs_through_a_quantised_weight():
    weight, floats = random_weight(Coding(4, 8), (20, 32), 1, has_offsets=False)
    weight = dataclasses.replace(weight, dtype=np.dtype("float32")).arranged(PANEL)
    gradient = jax.jit(jax.grad(lambda inputs, weight: linear(inputs, weight).sum()))(
        jnp.ones((1, 1, 32)), weight
    )
    np.testing.assert_allclose(gradient[0, 0], floats.sum(0), atol=1e-5)


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_an_accelerator_widens_the_weight_behind_a_barrier_inside_the_loop(platform):
    def repeat(inputs, weight, times):
        return jax.lax.fori_loop(0, times, lambda _, x: linear(x, weight), inputs)

    weight = random_weight(DOUBLED_E2M1, (64, 64), 2)[0]
    text = jax.export.export(jax.jit(repeat), platforms=[platform])(
        jnp.ones((1, 2, 64)), weight, 3
    ).mlir_module()
    [loop] = [line for line in text.splitlines() if "stablehlo.while" in line]
    assert "64x32xui8" in loop and "64x64x" not in loop and "stablehlo.gather" not in text
    assert text.index("stablehlo.while") < text.index("optimization_barrier") < text.index("64x64x")


@pytest.mark.parametrize("form", ["summed", "in parts"])
def test_the_forms_for_an_accelerator_equal_the_product_with_the_floats(form, monkeypatch):
    monkeypatch.setattr(products, "_MAX_DEQUANTIZED", 100)
    weight, floats = random_weight(Coding(4), (24, 64), 2, dtype=jnp.float32)
    inputs = np.random.default_rng(1).standard_normal((2, 3, 64), np.float32)
    found = jax.jit(summed_products if form == "summed" else products._widened_product)(
        inputs, weight
    )
    np.testing.assert_allclose(found, inputs @ floats.T, atol=1e-4)


def some_weight(kind):
    """Each way in which a format spreads its zero, scales and offsets."""
    random, shape = np.random.default_rng(0), (2, 8, 256)

    def factor(groups, dtype=np.float16):
        return (0.5 + random.random((*shape[:2], groups))).astype(dtype)

    nibbles, bf16 = random.integers(16, size=shape, dtype=np.uint8), np.dtype(jnp.bfloat16)
    return {
        "zero": Quantized.of(nibbles, Coding(4, 8), (factor(8),), dtype=bf16),
        "offsets": Quantized.of(
            nibbles, Coding(4), (factor(8, bf16),), offsets=(8 * factor(8),), dtype=bf16
        ),
        "two levels": Quantized.of(
            nibbles, Coding(4), (factor(8), factor(1)), offsets=(factor(4), factor(1)), dtype=bf16
        ),
        "six bits": Quantized.of(4 * nibbles, Coding(6, 32), (factor(16), factor(1)), dtype=bf16),
    }[kind]


@pytest.mark.parametrize("kind", ["zero", "offsets", "two levels", "six bits"])
def test_the_form_that_a_gpu_fuses_has_the_same_weights_and_products(kind):
    original = some_weight(kind)
    weight = jax.jit(Quantized.as_int4)(original)
    assert (
        weight.has_int4 == (kind != "six bits")
        and weight.nbytes == original.nbytes
        and is_fusable(weight)
    )
    np.testing.assert_allclose(
        jax.jit(Quantized.floats)(weight), original.floats(), rtol=1e-6, atol=1e-6
    )
    np.testing.assert_array_equal(jax.device_get(weight).as_nibbles().codes, original.codes)
    assert (checksum(weight), weights_digest(weight)) == (
        checksum(original),
        weights_digest(original),
    )

    inputs = np.random.default_rng(1).standard_normal((1, 5, 256)).astype(jnp.bfloat16)
    expected = np.einsum("bti,soi->btso", inputs.astype(np.float32), original.floats())
    for product in (fusable_product, linear):
        assert (
            np.abs(jax.jit(product)(inputs, weight) - expected).max()
            < 0.01 * np.abs(expected).max()
        )
