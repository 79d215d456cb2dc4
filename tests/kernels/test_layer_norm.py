"""The native layer norm."""

import jax
import numpy as np
import pytest

from mcsd_jax.kernels.norm import rms_norm


@pytest.mark.parametrize("weight", [None, np.full(770, 2, np.float16)], ids=["no weight", "weight"])
def test_layer_norm_gives_a_token_the_same_bits_beside_any_others(kernels, weight):
    x = np.random.default_rng(0).standard_normal((16, 770), np.float32) + 0.3
    norm = jax.jit(lambda x: rms_norm(x, weight, epsilon=0.0, offset=0.0, centred=True))
    expected = (
        (x - x.mean(-1, keepdims=True)) / x.std(-1, keepdims=True) * (1 if weight is None else 2)
    )
    np.testing.assert_allclose(norm(x), expected, atol=1e-5)
    np.testing.assert_array_equal(norm(x), np.concatenate([norm(row[None]) for row in x]))
