import jax
import jax.numpy as jnp
import numpy as np
import pytest

from mcsd_jax.models.products import linear


@pytest.fixture(autouse=True)
def on_a_cpu_that_streams_int8(monkeypatch):
    monkeypatch.setattr("mcsd_jax.hardware.streamed_int8_rows", lambda: 4)


@pytest.mark.parametrize("rows", [(1, 1), (1, 2), (2, 2), (1, 5)])
@pytest.mark.parametrize("outputs", [(6,), (7,), (2, 3)])
def test_int8_product_is_exact(rows, outputs):
    random = np.random.default_rng(0)
    inputs, weight = (random.integers(-127, 128, (*shape, 40), dtype=np.int8) for shape in (rows, outputs))
    expected = np.tensordot(inputs.astype(int), weight.astype(int), (-1, -1))
    np.testing.assert_array_equal(jax.jit(lambda *pair: linear(*pair))(inputs, weight), expected)


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="guards against a rewrite of the CPU's compiler")
def test_loop_of_int8_products_keeps_no_wider_copy_of_the_weight():
    def repeat(inputs, weight, times):
        return jax.lax.fori_loop(0, times, lambda _, x: (linear(x, weight) >> 9).astype(jnp.int8), inputs)

    weight = np.ones((512, 512), np.int8)
    compiled = jax.jit(repeat).lower(np.ones((1, 2, 512), np.int8), weight, 3).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < weight.nbytes / 2
