import jax
import numpy as np

from mcsd_jax.kernels.top_k import top_k


def test_two_levels_find_what_a_sort_does_with_ties_and_ruled_out_tokens():
    values = np.random.default_rng(0).integers(300, size=(3, 9001)).astype(np.float32)
    values[2, :8995] = -np.inf
    best, ids = jax.jit(top_k, static_argnums=1)(values, 20)
    expected = np.argsort(-values, stable=True)[:, :20]
    np.testing.assert_array_equal(ids, expected)
    np.testing.assert_array_equal(best, np.take_along_axis(values, expected, 1))
