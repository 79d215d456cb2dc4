"""Under `JAX_PLATFORMS=cuda` or `tpu`, JAX has no CPU backend. These tests hide it from whoever asks for it by name."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src import xla_bridge

import mcsd_jax as mcsd
from mcsd_jax.core import constraints
from mcsd_jax.core.processors import Prefix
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
    with pytest.raises(RuntimeError, match="Unknown backend"):
        jax.local_devices(backend="cpu")


class OnlySevens:
    length = 0

    def __init__(self):
        self.calls = 0

    def allowed(self, path):
        self.calls += 1
        return np.array([1 << 7], np.uint32)

    def forced(self, path):
        return [7]


@pytest.mark.parametrize("devices", [1, 2])
def test_a_program_asks_the_host_once_for_a_constraints_tokens(devices):
    @jax.jit
    def ask(tickets):
        lengths = jnp.ones((2, 1), jnp.int32)
        prefixes = Prefix(jnp.zeros((2, 1, 4), jnp.int32), lengths, lengths)
        return constraints.allowed_tokens(tickets, prefixes, 9), constraints.forced_tokens(tickets, prefixes, 2)

    constraint = OnlySevens()
    tickets = np.array([constraints.NO_TICKET, constraints.ticket_for(constraint)], np.int32)
    mesh = jax.sharding.Mesh(jax.devices()[:devices], "data")
    allowed, forced = jax.device_get(ask(jax.device_put(tickets, jax.NamedSharding(mesh, jax.P("data")))))
    assert allowed[0].all() and np.flatnonzero(allowed[1]).tolist() == [7]
    assert forced.tolist() == [[[-1, -1]], [[7, -1]]]
    assert constraint.calls == 1


@pytest.mark.slow
def test_a_server_warms_up_and_a_constraint_holds():
    pipe = mcsd.Pipeline(tiny.Bigram.of(np.ones(258)), None, tiny.tokenizer())
    with serving.running(pipe, slots=1, context=60):
        pass
    assert pipe.generate("Well?", choices=["yes", "no"], temperature=1).text in ("yes", "no")


@pytest.mark.slow
def test_a_drafter_can_be_checked():
    mcsd.check_drafter(mcsd.TreeDrafter(Summing()), tiny.Bigram.of([0.5, 0.3, 0.1, 0.1]), tree="1")
