"""The TPU's kernels, in Pallas's interpreter and as they are lowered for a TPU."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas import tpu as pltpu

from mcsd_jax.kernels import tpu, trials
from mcsd_jax.kernels.products import linear
from tests.kernels.on_trial import (
    LAYOUTS,
    attention_case,
    offered,
    quantized,
    shaped,
    worst_difference,
)

ROUNDING = trials.TOLERANCE / 2


def slow(*values, id):
    return pytest.param(*values, id=id, marks=pytest.mark.slow)


@pytest.fixture
def interpreter():
    """It raises on a read out of bounds, and fills memory with NaN until that is written."""
    with pltpu.force_tpu_interpret_mode():
        yield


@pytest.mark.usefixtures("interpreter")
@pytest.mark.parametrize(
    "settings",
    [
        pytest.param(
            {"window": 200, "sinks": True, "softcap": 2.0, "pending": 3},
            id="window, sinks and soft cap",
        ),
        slow({"window": 1000, "wraps": True}, id="ring"),
        slow(
            {"heads": 8, "dim": 128, "tokens": 32, "batch": 3, "capacity": 1152}, id="Llama's heads"
        ),
        slow({"tokens": 150, "batch": 3, "window": 100}, id="prefill"),
        slow({"tokens": 1, "kv_heads": 1, "latent": 8, "dtype": jnp.float16}, id="latent"),
    ],
)
def test_attention_equals_its_twin_on_ragged_lengths(settings):
    assert worst_difference("tpu", *attention_case(**settings)) < ROUNDING


@pytest.mark.usefixtures("interpreter")
def test_attention_uses_no_block_before_the_window_or_past_the_length():
    firsts, lengths = np.array([[0], [0], [600]], np.int32), np.array([0, 512, 700], np.int32)
    values = np.full((3, 1, 1536, 8), np.nan, np.float32)
    values[1, :, :512] = values[2, :, 512:1024] = 1
    _, mass, total = tpu.over_cache(
        np.zeros((3, 1, 1, 8), np.float32), values, values, firsts, lengths, softcap=None
    )
    assert mass.ravel().tolist() == total[..., 0].ravel().tolist() == [0, 512, 100]


@pytest.mark.usefixtures("interpreter")
@pytest.mark.parametrize(
    "layout", [name if name == "rounded here" else slow(name, id=name) for name in LAYOUTS]
)
def test_the_quantised_product_equals_its_twin(layout, monkeypatch):
    # The last block of rows is then partly filled.
    monkeypatch.setattr(tpu, "_MAX_WEIGHT_ROWS", 128)
    monkeypatch.setattr(tpu, "_MAX_WEIGHT_COLUMNS", 256)
    inputs = shaped(2, 3, 512, dtype=jnp.float32)
    assert worst_difference("tpu", linear, inputs, quantized(layout, 2, 80, 512)) < ROUNDING


def test_a_product_that_the_kernel_cannot_take_is_not_offered():
    assert offered("tpu", linear, shaped(1, 4, 160), quantized("rounded here", 8, 160)) is None
    assert offered("tpu", linear, shaped(1, 512, 256), quantized("rounded here", 8, 256)) is None


LLAMA = {"heads": 32, "kv_heads": 8, "dim": 128, "capacity": 8192}
PUBLISHED = {
    "a tree": attention_case(**LLAMA, batch=32, tokens=32),
    "a plain step": attention_case(**LLAMA, batch=1, tokens=1),
    "prefill": attention_case(**LLAMA, batch=1, tokens=512),
    "gpt-oss": attention_case(heads=64, kv_heads=8, dim=64, capacity=4096, tokens=7, sinks=True),
    "Gemma 2": attention_case(
        heads=16, kv_heads=8, dim=256, capacity=4224, window=4096, wraps=True, softcap=50.0
    ),
    "DeepSeek": attention_case(heads=128, kv_heads=1, dim=512, latent=64, capacity=2048),
    "4 bits": (linear, shaped(1, 32, 14336), quantized("rounded here", 4096, 14336)),
    "GPTQ's output layer": (linear, shaped(1, 1, 4096), quantized("GPTQ", 128256, 4096)),
}


@pytest.mark.slow
@pytest.mark.parametrize("chip", ["TPU v5 lite", "TPU v6 lite"])
@pytest.mark.parametrize("case", PUBLISHED)
def test_the_kernels_export_at_published_sizes(chip, case):
    operation, *shapes = PUBLISHED[case]
    kernel = offered("tpu", operation, *shapes)
    mesh = jax.sharding.AbstractMesh(
        (), (), abstract_device=jax.sharding.AbstractDevice(chip, 1, "tpu")
    )
    with jax.sharding.use_abstract_mesh(mesh), trials.usual_settings():
        exported = jax.export.export(jax.jit(kernel.run), platforms=["tpu"])(*shapes)
    assert "@tpu_custom_call" in exported.mlir_module()
