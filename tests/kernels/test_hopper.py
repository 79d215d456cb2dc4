"""Our quantised product for Hopper GPUs. One trial stands for all of its shapes, so these tests cover the others."""

import dataclasses
import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from mcsd_jax.kernels import hardware, trials
from mcsd_jax.kernels.products import linear
from tests.kernels.on_trial import LAYOUTS, offered, quantized, shaped

on_hopper = pytest.mark.skipif(
    not hardware.is_hopper(jax.devices()[0]), reason="needs a GPU of the H100's generation"
)


def assert_equals_float64(layout, dtype, tokens, *shape):
    weight = dataclasses.replace(quantized(layout, *shape), dtype=np.dtype(dtype))
    inputs = shaped(1, tokens, shape[-1], dtype=jnp.float32)
    kernel = offered("gpu", linear, inputs, weight)
    [(inputs, weight)] = kernel.examples(inputs, weight)
    expected = np.inner(np.float64(inputs), np.float64(jax.device_get(weight).dequantized()))
    error = trials.difference(jax.jit(kernel.run)(inputs, weight), expected)
    assert error < 2 * jnp.finfo(dtype).eps


@on_hopper
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_format_gives_the_product_of_its_floats(layout, dtype):
    assert_equals_float64(layout, dtype, 5, 2, 192, 1280)


@on_hopper
@pytest.mark.parametrize(
    ("tokens", "rows", "columns"),
    [(1, 64, 256), (8, 4096, 14336), (33, 3584, 3584), (128, 11008, 4096), (17, 49152, 768)],
)
@pytest.mark.parametrize("layout", ["rounded here", "GPTQ", "Q6_K"])
def test_every_size_gives_the_product_of_its_floats(layout, tokens, rows, columns):
    assert_equals_float64(layout, jnp.bfloat16, tokens, rows, columns)


@pytest.mark.parametrize(
    ("tokens", "rows", "columns"), [(129, 64, 256), (1, 72, 256), (1, 64, 384)]
)
def test_shapes_that_fill_no_whole_blocks_and_long_calls_are_left_to_xla(tokens, rows, columns):
    assert not offered("gpu", linear, shaped(1, tokens, columns), quantized("GPTQ", rows, columns))


def test_all_matrices_of_one_format_and_width_share_a_trial():
    first, second = (
        offered("gpu", linear, shaped(1, tokens, 256), quantized("Q4_K", *rows, 256))
        for tokens, rows in [(1, [64]), (20, [2, 128])]
    )
    assert first.trial_shapes == second.trial_shapes is not None


ANSWER = """
import mcsd_jax as mcsd
from mcsd_jax.kernels import trials
from tests import tiny
sizes = {"vocab": 320, "context": 600, "hidden_size": 256, "intermediate_size": 512, "head_dim": 64}
target = mcsd.quantize(tiny.model(placing={"dtype": "bfloat16"}, **sizes), bits=4)
answer = mcsd.Pipeline(target, None, tiny.tokenizer()).generate([1, 2], tree="none", seed=0, max_new_tokens=9)
print(answer.tokens, *{verdict.outcome for verdict in trials.verdicts()})
"""


@on_hopper
@pytest.mark.slow
def test_a_loop_that_holds_the_kernel_gives_the_same_text_in_a_new_process(tmp_path):
    environment = os.environ | {"MCSD_CACHE_DIR": str(tmp_path)}
    first, second = (
        subprocess.run(
            [sys.executable, "-c", ANSWER],
            env=environment,
            capture_output=True,
            text=True,
            check=True,
        )
        for _ in range(2)
    )
    assert first.stdout.endswith("] won\n")
    assert second.stdout.partition("]")[0] == first.stdout.partition("]")[0]
