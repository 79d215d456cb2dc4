import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import mcsd_jax as mcsd
from mcsd_jax.kernels import native
from mcsd_jax.kernels.grouped import grouped_linear
from mcsd_jax.kernels.norm import rms_norm
from mcsd_jax.kernels.products import linear
from mcsd_jax.kernels.quantized import PANEL
from mcsd_jax.kernels.rounding import rounded
from tests import tiny

DTYPES = [jnp.float16, jnp.bfloat16, jnp.float32]


def met_by(inputs, dtype):
    """The inputs as a product with such a weight takes them. Only the native kernel leaves them whole for float16."""
    return np.float64(inputs if dtype == jnp.float16 and native.load() else inputs.astype(dtype))


def reference(inputs, weight):
    with np.errstate(invalid="ignore"):
        return np.tensordot(met_by(inputs, weight.dtype), np.float64(weight), (-1, -1))


@pytest.mark.parametrize("dtype", DTYPES)
@settings(max_examples=8)
@given(
    rows=st.tuples(st.integers(1, 3), st.integers(1, 35)),
    outputs=st.sampled_from([(1,), (7,), (2, 3), (2, 101), (389,)]),
    width=st.integers(1, 150),
)
def test_product_equals_the_reference(jit, dtype, rows, outputs, width):
    random = np.random.default_rng(0)
    inputs, weight = (
        random.standard_normal((*shape, width), np.float32) for shape in (rows, outputs)
    )
    held = weight.astype(dtype)
    # A GPU rounds the inputs for some shapes, and not for others.
    if jax.default_backend() != "cpu":
        inputs = np.float32(inputs.astype(dtype))
    np.testing.assert_allclose(
        jit(linear)(inputs, held), reference(inputs, held), rtol=1e-5, atol=3e-5
    )


@pytest.mark.parametrize("dtype", DTYPES)
def test_values_that_are_not_finite_reach_their_own_outputs_and_no_others(jit, dtype):
    random = np.random.default_rng(0)
    inputs, weight = (
        random.standard_normal((1, 6, 37), np.float32),
        random.standard_normal((11, 37), np.float32),
    )
    inputs[0, 1, 36], inputs[0, 4, 0], weight[3, 0], weight[10, 36] = (
        np.nan,
        np.inf,
        -np.inf,
        np.nan,
    )
    held = weight.astype(dtype)
    outputs, expected = np.asarray(jit(linear)(inputs, held)), reference(inputs, held)
    np.testing.assert_array_equal(
        np.isfinite(outputs[0]), np.outer(np.isfinite(inputs[0]).all(1), np.isfinite(weight).all(1))
    )
    np.testing.assert_allclose(outputs, expected, atol=1e-5)


@pytest.mark.parametrize("dtype", DTYPES)
@settings(max_examples=12)
@given(chosen=st.lists(st.integers(0, 4), min_size=1, max_size=5), rows=st.sampled_from([3, 23]))
def test_each_row_meets_only_its_own_expert(jit, dtype, chosen, rows):
    random, experts = np.random.default_rng(0), np.sort(np.resize(chosen, rows))
    inputs, weight = (
        random.standard_normal((rows, 70), np.float32),
        random.standard_normal((5, 9, 70), np.float32),
    )
    weight[np.setdiff1d(range(5), experts)] = np.nan
    weight = weight.astype(dtype)
    expected = np.einsum("ri,roi->ro", met_by(inputs, dtype), np.float64(weight)[experts])
    np.testing.assert_allclose(
        jit(grouped_linear)(inputs, experts, weight), expected, rtol=1e-5, atol=3e-5
    )


@pytest.mark.parametrize(
    ("dtype", "width"), [(jnp.bfloat16, 37), (jnp.float16, 21), (jnp.float32, 3), (jnp.float32, 64)]
)
def test_norm_equals_the_reference(jit, dtype, width):
    random = np.random.default_rng(0)
    x, weight = (
        random.standard_normal((2, 3, width), np.float32),
        random.standard_normal(width).astype(dtype),
    )
    x[0, 0], x[1, 1, 2] = 0, np.nan
    expected = (
        x / np.sqrt(np.square(x).mean(-1, keepdims=True) + 0.01) * (weight.astype(np.float32) + 1)
    )
    normed = jit(lambda *arrays: rms_norm(*arrays, epsilon=0.01, offset=1.0))(x, weight)
    np.testing.assert_allclose(normed, expected, rtol=1e-5)


on_cpu = pytest.mark.skipif(
    jax.default_backend() != "cpu", reason="guards against a rewrite of the CPU's compiler"
)
# This undoes conftest.py.
USERS_COMPILER = {"xla_cpu_use_fusion_emitters": True} if jax.__version_info__ < (0, 11) else {}


@on_cpu
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float32])
@pytest.mark.parametrize("rows", [(1, 1), (1, 2), (2, 4)])
@pytest.mark.parametrize("outputs", [(1024,), (2, 1024)])
def test_loop_of_products_keeps_no_copy_of_the_weight(jit, dtype, rows, outputs):
    def repeat(inputs, weight, times):
        return jax.lax.fori_loop(
            0, times, lambda _, x: linear(x, weight).reshape(*rows, -1, 1024).max(2), inputs
        )

    weight = np.ones((*outputs, 1024), dtype)
    compiled = (
        jit(repeat).lower(np.ones((*rows, 1024), np.float32), weight, 3).compile(USERS_COMPILER)
    )
    assert compiled.memory_analysis().temp_size_in_bytes < weight.nbytes / 2


@on_cpu
@pytest.mark.parametrize("bits", [4, 8])
def test_loop_of_quantised_products_widens_one_matrix_at_a_time(jit, bits):
    def repeat(inputs, weights, times):
        return jax.lax.fori_loop(
            0, times, lambda _, x: functools.reduce(linear, weights, x), inputs
        )

    weights = [rounded(jnp.ones((256, 256), jnp.bfloat16), bits=bits, panel=PANEL)] * 12
    compiled = (
        jit(repeat).lower(np.ones((1, 2, 256), np.float32), weights, 3).compile(USERS_COMPILER)
    )
    assert compiled.memory_analysis().temp_size_in_bytes < 4 * 256 * 256 * 4


@on_cpu
def test_decoding_in_bfloat16_keeps_no_copy_of_the_embeddings(jit):
    def decode(model, prompt):
        return mcsd.generate(
            model, model, prompt, key=jax.random.key(0), max_new_tokens=8, tree="2x1"
        ).tokens

    model = tiny.model(
        vocab=4096,
        hidden_size=512,
        layers=1,
        tie_word_embeddings=True,
        placing={"dtype": "bfloat16"},
    )
    compiled = jit(decode).lower(model, np.ones((1, 40), np.int32)).compile(USERS_COMPILER)
    assert (
        compiled.memory_analysis().temp_size_in_bytes < model.weights["embedding.weight"].nbytes / 2
    )
