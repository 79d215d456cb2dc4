import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mcsd_jax as mcsd
from mcsd_jax.models.products import linear
from tests import tiny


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


on_cpu = pytest.mark.skipif(jax.default_backend() != "cpu", reason="guards against a rewrite of the CPU's compiler")
USERS_COMPILER = {"xla_cpu_use_fusion_emitters": True} if jax.__version_info__ < (0, 11) else {}  # undoes conftest.py


@on_cpu
@pytest.mark.parametrize("dtype", [jnp.int8, jnp.bfloat16, jnp.float32])
@pytest.mark.parametrize("rows", [(1, 1), (1, 2), (2, 4)])
@pytest.mark.parametrize("outputs", [(1024,), (2, 1024)])
def test_loop_of_products_keeps_no_copy_of_the_weight(dtype, rows, outputs):
    def repeat(inputs, weight, times):
        def step(_, x):
            return linear(x, weight).reshape(*rows, -1, 1024).max(2).astype(dtype)

        return jax.lax.fori_loop(0, times, step, inputs)

    weight = np.ones((*outputs, 1024), dtype)
    compiled = jax.jit(repeat).lower(np.ones((*rows, 1024), dtype), weight, 3).compile(USERS_COMPILER)
    assert compiled.memory_analysis().temp_size_in_bytes < weight.nbytes / 2


@on_cpu
def test_decoding_in_bfloat16_keeps_no_copy_of_the_embeddings():
    def decode(model, prompt):
        return mcsd.generate(model, model, prompt, key=jax.random.key(0), max_new_tokens=8, tree="2x1").tokens

    model = tiny.model(vocab=4096, hidden_size=512, layers=1, tie_word_embeddings=True, placing={"dtype": "bfloat16"})
    compiled = jax.jit(decode).lower(model, np.ones((1, 40), np.int32)).compile(USERS_COMPILER)
    assert compiled.memory_analysis().temp_size_in_bytes < model.weights["embedding.weight"].nbytes / 2
