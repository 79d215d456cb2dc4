import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import mcsd_jax as mcsd
from mcsd_jax.models.cache.full import Layer, Pending


def case(dtype, *, lengths, tokens=3, pending=2, heads=2, group=2, dim=5):
    """Arguments of `attend`, for the second layer of a cache."""
    random, batch, lengths = np.random.default_rng(0), len(lengths), np.array(lengths, np.int32)

    def pair(*shape):
        return random.standard_normal((2, *shape, dim), np.float32).astype(dtype)

    cache = mcsd.Cache(
        tuple(map(Layer, *pair(2, batch, heads, 256))), lengths, None, jnp.dtype(dtype)
    )
    if pending:
        places = lengths[:, None] + random.integers(3, size=(batch, pending), dtype=np.int32)
        held = Pending(
            mcsd.KeyValues(*pair(2, batch, heads, pending)),
            places,
            random.random((batch, tokens, pending)) < 0.5,
        )
        cache = dataclasses.replace(cache, pending=held)
    positions = lengths[:, None] + random.integers(4, size=(batch, tokens), dtype=np.int32)
    mask = (random.random((batch, tokens, tokens)) < 0.5) | np.eye(tokens, dtype=bool)
    queries = 2 * random.standard_normal((batch, heads * group, tokens, dim), np.float32)
    return queries, *pair(batch, heads, tokens), positions, mask, cache


def attend(queries, keys, values, positions, mask, cache, **settings):
    return mcsd.attend(
        queries, keys, values, positions=positions, mask=mask, cache=cache, layer=1, **settings
    )


def reference(queries, keys, values, positions, mask, cache, window=None, softcap=None):
    """One query at a time, over only the keys that it sees."""
    outputs, group = np.zeros(queries.shape), queries.shape[1] // keys.shape[1]
    for row, head, token in np.ndindex(queries.shape[:3]):
        slots = np.arange(cache.capacity)
        parts = [(*cache.layers[1], slots, slots < cache.lengths[row])]
        parts.append((keys, values, positions[row], mask[row, token]))
        if held := cache.pending:
            parts.append(
                (
                    held.entries.keys[1],
                    held.entries.values[1],
                    held.positions[row],
                    held.visible[row, token],
                )
            )
        parts = [(k[row, head // group], v[row, head // group], *rest) for k, v, *rest in parts]
        k, v, places, seen = map(np.concatenate, zip(*parts, strict=True))
        seen &= positions[row, token] - places < (window or np.inf)
        scores = k[seen].astype(float) @ queries[row, head, token] / np.sqrt(k.shape[1])
        scores = softcap * np.tanh(scores / softcap) if softcap else scores
        weights = np.exp(scores - scores.max())
        outputs[row, head, token] = weights @ v[seen].astype(float) / weights.sum()
    return outputs


def tolerance(dtype):
    """An accelerator rounds the queries and the weights to the cache's dtype, where a CPU widens the cache."""
    return 2e-5 if dtype == jnp.float32 or jax.default_backend() == "cpu" else 2e-2


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@settings(max_examples=8)
@given(
    shape=st.fixed_dictionaries(
        {
            "lengths": st.lists(st.integers(0, 256), min_size=1, max_size=2),
            "tokens": st.sampled_from([1, 3, 35]),
            "pending": st.sampled_from([0, 5]),
            "group": st.sampled_from([1, 3]),
            "dim": st.sampled_from([1, 6, 64, 80]),
        }
    ),
    window=st.sampled_from([None, 2, 140]),
    softcap=st.sampled_from([None, 1.5]),
)
def test_attention_equals_the_reference(jit, dtype, shape, window, softcap):
    arguments, options = case(dtype, **shape), {"window": window, "softcap": softcap}
    outputs = jit(functools.partial(attend, **options))(*arguments)
    np.testing.assert_allclose(outputs, reference(*arguments, **options), atol=tolerance(dtype))


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_a_nan_reaches_the_tokens_that_see_it_and_no_others(jit, dtype):
    arguments = _, keys, values, _, _, cache = case(dtype, lengths=[40, 3], tokens=9)
    keys[0, 0, 1, 0] = values[0, 1, 2] = cache.pending.entries.values[1, 1, 0, 1] = np.nan
    expected = reference(*arguments)
    assert 0 < np.isnan(expected).mean() < 0.5
    np.testing.assert_allclose(jit(attend)(*arguments), expected, atol=tolerance(dtype))


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize("lengths", [[7], [0, 253, 100]])
def test_each_row_is_appended_at_its_own_length(jit, dtype, lengths):
    cache, counts = case(dtype, lengths=lengths)[-1], np.array([2, 3, 0][: len(lengths)], np.int32)
    expected = np.stack([layer.keys for layer in cache.layers])
    new = np.arange(1, 7).reshape(2, 1, 1, 3, 1).astype(dtype) * np.ones_like(expected[:, :, :, :3])
    longer = jit(mcsd.Cache.append)(cache, mcsd.KeyValues(new, -new), counts)
    for row, (start, count) in enumerate(zip(lengths, counts, strict=True)):
        expected[:, row, :, start : start + 3] = new[:, row] * (np.arange(3) < count)[:, None]
    np.testing.assert_array_equal(np.stack([layer.keys for layer in longer.layers]), expected)
    np.testing.assert_array_equal(longer.lengths, lengths + counts)


def test_a_model_that_scans_over_its_layers_reads_each_ones_cache():
    *arrays, cache = queries, keys, values, positions, mask, _ = case(jnp.float32, lengths=[40, 3])

    def at(layer):
        return mcsd.attend(
            queries, keys, values, positions=positions, mask=mask, cache=cache, layer=layer
        )

    first, second = jax.lax.map(at, jnp.arange(2))
    np.testing.assert_allclose(second, reference(*arrays, cache), atol=2e-5)
    assert np.abs(first - second).max() > 0.1
