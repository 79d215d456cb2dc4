import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding, PartitionSpec

import mcsd_jax as mcsd
from mcsd_jax.kernels.products import linear
from mcsd_jax.kernels.quantized import PANEL
from mcsd_jax.kernels.rounding import rounded
from tests import tiny

pytestmark = pytest.mark.usefixtures("kernels")
INPUTS, WEIGHT = (
    np.random.default_rng(0).standard_normal(shape, np.float32) for shape in [(2, 3, 8), (4, 8)]
)
EXPECTED = INPUTS @ WEIGHT.T


def decode(model, prompt):
    return mcsd.generate(
        model, model, prompt, max_new_tokens=6, tree="2", sampling=tiny.GREEDY
    ).tokens


def test_decoding_on_one_cpu_calls_every_kernel_and_its_export_calls_none():
    arguments = tiny.model(layers=1), tiny.prompts([5])[0].astype(np.int32)
    text, exported = (
        jax.jit(decode).lower(*arguments).as_text(),
        jax.export.export(jax.jit(decode))(*arguments),
    )
    assert (
        all(f"mcsd_{name}" in text for name in ("linear", "norm", "attention", "write"))
        and "dot_general" not in text
    )
    assert "custom_call @mcsd" not in exported.mlir_module()
    np.testing.assert_array_equal(exported.call(*arguments), decode(*arguments))


def test_gradients_of_any_order_and_operand():
    def loss(product):
        return lambda inputs, weight: jnp.sin(product(inputs, weight)).sum()

    for transform in (
        jax.grad,
        lambda f: jax.grad(jax.checkpoint(f), 1),
        lambda f: jax.hessian(f, 1),
    ):
        ours, plain = (
            jax.jit(transform(loss(product))) for product in (linear, lambda x, w: x @ w.T)
        )
        np.testing.assert_allclose(ours(INPUTS, WEIGHT), plain(INPUTS, WEIGHT), atol=1e-4)


@pytest.mark.parametrize("bits", [None, 8, 4])
def test_backward_pass_through_a_frozen_bfloat16_weight_multiplies_in_bfloat16(bits):
    random = np.random.default_rng(0)
    weight = jnp.asarray(random.normal(size=(2, 20, 64)), jnp.bfloat16)
    weight = rounded(weight, bits=bits, panel=PANEL) if bits else weight
    cotangent = random.normal(size=(1, 3, 2, 20)).astype(jnp.bfloat16).astype(np.float32)
    gradient = jax.grad(lambda inputs, weight: (linear(inputs, weight) * cotangent).sum())
    lowered = jax.jit(gradient).lower(inputs := np.ones((1, 3, 64), np.float32), weight)
    assert (
        "(tensor<1x3x2x20xbf16>, tensor<2x20x64xbf16>) -> tensor<1x3x64xf32>" in lowered.as_text()
    )
    expected = np.tensordot(
        cotangent, weight.dequantized() if bits else weight.astype(np.float32), 2
    )
    assert np.linalg.norm(lowered.compile()(inputs, weight) - expected) < 0.005 * np.linalg.norm(
        expected
    )


def test_vmap_over_either_operand_or_neither():
    twice = np.stack([EXPECTED, 2 * EXPECTED])
    np.testing.assert_allclose(
        jax.vmap(linear, (1, None))(np.stack([INPUTS, 2 * INPUTS], 1), WEIGHT), twice, atol=1e-5
    )
    np.testing.assert_allclose(
        jax.vmap(linear, (None, 0))(INPUTS, np.stack([WEIGHT, 2 * WEIGHT])), twice, atol=1e-5
    )
    np.testing.assert_allclose(
        jax.vmap(lambda x: x * linear(INPUTS, WEIGHT))(np.array([1.0, 2.0])), twice, atol=1e-5
    )


def test_generate_under_vmap():
    model, prompts = tiny.model(layers=1), tiny.prompts([5, 5])[0].astype(np.int32)
    expected = tiny.greedy_reference(model, prompts, np.array([5, 5]), 6)
    np.testing.assert_array_equal(
        jax.vmap(decode, (None, 0))(model, prompts[:, None])[:, 0], expected
    )


def test_arrays_that_the_caller_has_split_stay_split():
    mesh, rows = mcsd.make_mesh(data=2, model=1), PartitionSpec("data")
    inputs = jax.device_put(INPUTS, NamedSharding(mesh, rows))
    for product in (
        linear,
        jax.shard_map(linear, mesh=mesh, in_specs=(rows, PartitionSpec()), out_specs=rows),
    ):
        outputs = jax.jit(product)(inputs, WEIGHT)
        assert outputs.sharding.shard_shape(outputs.shape)[0] == 1
        np.testing.assert_allclose(outputs, EXPECTED, atol=1e-5)


def test_a_tokens_product_does_not_depend_on_the_others():
    random = np.random.default_rng(0)
    inputs, weight = (
        random.standard_normal((1, 7, 300), np.float32),
        random.standard_normal((500, 300), np.float32),
    )
    np.testing.assert_array_equal(linear(inputs, weight)[:, 5:6], linear(inputs[:, 5:6], weight))


def test_without_jit():
    with jax.disable_jit():
        np.testing.assert_allclose(linear(INPUTS, WEIGHT), EXPECTED, atol=1e-5)
