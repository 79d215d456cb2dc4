"""The native gated activation."""

import jax
import numpy as np
import pytest

from mcsd_jax.kernels.swiglu import swiglu


def reference(both):
    gate, up = np.moveaxis(both.astype(np.float64), -2, 0)
    with np.errstate(over="ignore", invalid="ignore"):
        return gate / (1 + np.exp(-gate)) * up


@pytest.mark.parametrize(("tokens", "width"), [(3, 37), (40, 8192)])
def test_a_token_gets_the_reference_and_the_same_bits_beside_any_others(kernels, tokens, width):
    both = 5 * np.random.default_rng(0).standard_normal((tokens, 2, width), np.float32)
    both[1] = 0
    activate = jax.jit(lambda both: swiglu(both))
    together = activate(both)
    np.testing.assert_allclose(together, reference(both), rtol=2e-6, atol=1e-9)
    np.testing.assert_array_equal(together, np.concatenate([activate(row[None]) for row in both]))


def test_extreme_gates_saturate_and_a_nan_is_kept(kernels):
    gates = [-1e36, -100, 100, 1e36, np.inf, -np.inf, np.nan]
    both = np.array([[gates, np.ones(7)], [np.zeros(7), np.full(7, np.nan)]], np.float32)
    found = jax.jit(lambda both: swiglu(both))(both)
    np.testing.assert_allclose(found, reference(both), rtol=1e-6, atol=1e-30)
