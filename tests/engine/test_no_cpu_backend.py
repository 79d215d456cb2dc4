"""Under `JAX_PLATFORMS=cuda` or `tpu`, JAX has no CPU backend. These tests hide it from whoever asks for it by name."""

import jax
import numpy as np
import pytest
from jax._src import xla_bridge

import mcsd_jax as mcsd
from tests import serving, tiny
from tests.engine.test_slots import Summing


@pytest.fixture(autouse=True)
def no_cpu_backend(monkeypatch):
    get_backend = xla_bridge.get_backend

    def without_cpu(platform=None):
        if platform == "cpu":
            raise RuntimeError("Unknown backend cpu. Available backends are ['cuda']")
        return get_backend(platform)

    monkeypatch.setattr(xla_bridge, "get_backend", without_cpu)
    xla_bridge.local_devices.cache_clear()  # An earlier test may have asked for the CPU's devices.
    with pytest.raises(RuntimeError, match="Unknown backend"):
        jax.local_devices(backend="cpu")


@pytest.mark.slow
def test_a_server_warms_up_and_a_constraint_holds():
    pipe = mcsd.Pipeline(tiny.Bigram.of(np.ones(258)), None, tiny.tokenizer())
    with serving.running(pipe, slots=1, context=60):
        pass
    assert pipe.generate("Well?", choices=["yes", "no"], temperature=1).text in ("yes", "no")


@pytest.mark.slow
def test_a_drafter_can_be_checked():
    mcsd.check_drafter(mcsd.TreeDrafter(Summing()), tiny.Bigram.of([0.5, 0.3, 0.1, 0.1]), tree="1")
